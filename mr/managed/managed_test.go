package managed_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestKeepsTheContract(t *testing.T) {
	for name, resource := range map[string]func(*mr.Device) mr.MemoryResource[managed.Ptr]{
		"global": managed.New, "host attached": managed.NewHostAttached,
	} {
		t.Run(name, func(t *testing.T) {
			mrtest.Check(t, resource, nil, mrtest.Options{})
			testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) { mrtest.Check(t, resource, nil, g.CheckOptions()) })
		})
	}
}

func TestAdviceAndPrefetchReachTheDriver(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	s := mrtest.Stream(t, devs[1])
	b, err := mr.Make[byte](managed.New(devs[0]), 64, s)
	require.NoError(t, err)
	defer b.Free()
	placement := func() sim.Placement {
		require.NoError(t, s.Synchronize(t.Context()))
		p, _ := gpu.Placement(driver.Addr(b.Ptr()))
		return p
	}
	require.NoError(t, errors.Join(
		managed.Advise(devs[1], b.Ptr(), 64, managed.AccessedBy, managed.OnDevice),
		managed.Advise(devs[1], b.Ptr(), 64, managed.PreferredLocation, managed.OnHost),
		managed.Prefetch(b.Ptr(), 64, managed.OnDevice, s),
		managed.Prefetch(0, 0, managed.OnDevice, s),
	))
	assert.Equal(t, sim.Placement{Location: 1, Preferred: []int{driver.CPU}, AccessedBy: []int{1}}, placement())
	require.NoError(t, managed.Prefetch(b.Ptr(), 64, managed.OnHost, s))
	assert.Equal(t, driver.CPU, placement().Location)

	assert.ErrorContains(t, managed.Advise(devs[0], b.Ptr(), 64, 0, managed.OnHost), "unknown advice 0")
	assert.ErrorIs(t, managed.Advise(nil, b.Ptr(), 64, managed.ReadMostly, managed.OnHost), mr.ErrNoDevice)
	assert.ErrorIs(t, managed.Prefetch(b.Ptr(), -1, managed.OnHost, s), mr.ErrInvalidLayout)
	assert.ErrorContains(t, managed.Prefetch(b.Ptr(), 64, managed.OnHost, nil), "needs a stream")
	require.NoError(t, s.Close())
	assert.ErrorIs(t, managed.Prefetch(b.Ptr(), 64, managed.OnHost, s), mr.ErrClosed)
}
