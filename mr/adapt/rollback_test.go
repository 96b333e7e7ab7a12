package adapt_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestBlockWhoseRollbackFailsIsFreedLater(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	for _, r := range []mr.MemoryResource[device.Ptr]{adapt.Zero(device.New(dev)), adapt.Guard(device.New(dev))} {
		clearFault := gpu.Inject(sim.Fault{Nth: 3, Sticky: true}) // after Do and Alloc
		_, err := r.Allocate(mr.Layout{Size: 100}, s)
		require.Error(t, err)
		clearFault()
		require.NotZero(t, gpu.Used(0))
		require.NoError(t, dev.Synchronize(t.Context()))
		require.Zero(t, gpu.Used(0))
	}
}
