package gpucheck

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

type deviceResource = mr.MemoryResource[device.Ptr]

func TestContractOfTheBaseResources(t *testing.T) {
	t.Run("device", conforms(device.New, nil))
	t.Run("managed", conforms(newModestManaged, nil))
	t.Run("pinned", conforms(pinned.New, nil))
	t.Run("async", conforms(device.New, func(t testing.TB, upstream deviceResource) deviceResource {
		async, err := device.NewAsync(mr.DeviceOf(upstream), device.AsyncOptions{})
		require.NoError(t, err)
		return async
	}))
}

func TestContractOfThePools(t *testing.T) {
	t.Run("device", conforms(device.New, chunked))
	t.Run("managed", conforms(newModestManaged, chunked))
	t.Run("pinned", conforms(pinned.New, chunked))
	t.Run("paged", conforms(device.New, func(t testing.TB, upstream deviceResource) deviceResource {
		return newPaged(t, mr.DeviceOf(upstream), pool.Options{})
	}))
}

func conforms[P mr.Pointer](
	base func(*mr.Device) mr.MemoryResource[P], build func(testing.TB, mr.MemoryResource[P]) mr.MemoryResource[P],
) func(*testing.T) {
	return func(t *testing.T) {
		each(t, func(r rig) {
			hold := func(s *mr.Stream) func() { return r.Hold(s.Handle()) }
			mrtest.Check(r.t, base, build, mrtest.Options{Device: r.dev, Hold: hold})
		})
	}
}

func chunked[P mr.Pointer](t testing.TB, upstream mr.MemoryResource[P]) mr.MemoryResource[P] {
	p, err := pool.New(upstream, pool.Options{})
	require.NoError(t, err)
	return p
}

// modestManaged never asks for more than the device has free. A driver grants managed memory far beyond that, and
// the bookkeeping alone can exhaust the host.
type modestManaged struct{ mr.MemoryResource[managed.Ptr] }

func newModestManaged(dev *mr.Device) mr.MemoryResource[managed.Ptr] {
	return modestManaged{managed.New(dev)}
}

func (m modestManaged) Upstream() mr.MemoryResource[managed.Ptr] { return m.MemoryResource }

func (m modestManaged) Allocate(l mr.Layout, s *mr.Stream) (managed.Ptr, error) {
	dev := mr.DeviceOf(m.MemoryResource)
	free, err := dev.FreeMemory()
	if err != nil {
		return 0, err
	}
	if l.Check() == nil && l.Size > 0 && l.Size+l.Alignment() > free {
		return 0, dev.Refusal(l.Size, nil)
	}
	return m.MemoryResource.Allocate(l, s)
}
