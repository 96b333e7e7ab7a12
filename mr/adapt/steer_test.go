package adapt_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestNewBlocksAreAdvisedAndPrefetchedForTheirStreamsDevice(t *testing.T) {
	devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	s := mrtest.Stream(t, devices[1])
	r := adapt.Prefetch(adapt.Advise(managed.New(devices[0]), managed.AccessedBy, managed.OnDevice), managed.OnDevice)
	onStream, _ := obsTake(t, r, 4096, s)
	onHost, _ := obsTake(t, r, 4096, nil)
	require.NoError(t, s.Synchronize(t.Context()))

	placement, _ := gpu.Placement(driver.Addr(onStream) + 4095)
	assert.Equal(t, sim.Placement{Location: 1, AccessedBy: []int{1}}, placement)
	placement, _ = gpu.Placement(driver.Addr(onHost))
	assert.Equal(t, sim.Placement{Location: driver.CPU, AccessedBy: []int{0}}, placement)
}

func TestARefusedPrefetchGivesTheBlockBack(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	gpu.Inject(sim.Fault{Call: sim.CallPrefetch})
	_, err := adapt.Prefetch(managed.New(dev), managed.OnHost).Allocate(mr.Layout{Size: 4096}, mrtest.Stream(t, dev))
	assert.ErrorContains(t, err, "Prefetch")
	assert.Zero(t, gpu.Live().Allocations)
}
