package device_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestAsyncThatCannotFreeItsInitialSizeLeaksNothing(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	clearFault := gpu.Inject(sim.Fault{Call: sim.CallFreeAsync, Sticky: true})
	_, err := device.NewAsync(dev, device.AsyncOptions{InitialSize: 1 << 20})
	require.Error(t, err)
	clearFault()
	require.NoError(t, dev.Synchronize(t.Context()))
	require.Equal(t, sim.Objects{Contexts: 1}, gpu.Live())
}
