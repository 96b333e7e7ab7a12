package adapt

import (
	"cmp"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/managed"
)

// Prefetch returns r with a move of each new block queued on its stream, which spares the first kernel its page faults.
// Blocks allocated on the nil stream or during a capture stay where they are. If the driver refuses, so does Allocate.
func Prefetch(r mr.MemoryResource[managed.Ptr], to managed.Location) mr.MemoryResource[managed.Ptr] {
	return &steerer{passThrough[managed.Ptr]{orMissing(r)}, func(p managed.Ptr, size int, s *mr.Stream) error {
		if s == nil || s.Capturing() {
			return nil
		}
		return managed.Prefetch(p, size, to, s)
	}}
}

// Advise returns r with advice given about each new block. The device meant is the stream's, or else r's.
// If the driver refuses, so does Allocate. Advice outlasts a free, so this layer is best put under a pool.
func Advise(
	r mr.MemoryResource[managed.Ptr], advice managed.Advice, where managed.Location,
) mr.MemoryResource[managed.Ptr] {
	home := mr.DeviceOf(r)
	return &steerer{passThrough[managed.Ptr]{orMissing(r)}, func(p managed.Ptr, size int, s *mr.Stream) error {
		return managed.Advise(cmp.Or(s.Device(), home), p, size, advice, where)
	}}
}

// A steerer tells the driver where each new block of managed memory belongs.
type steerer struct {
	passThrough[managed.Ptr]
	steer func(p managed.Ptr, size int, s *mr.Stream) error
}

func (r *steerer) Allocate(l mr.Layout, s *mr.Stream) (managed.Ptr, error) {
	p, err := r.MemoryResource.Allocate(l, s)
	if err != nil || l.Size == 0 {
		return p, err
	}
	if err := r.steer(p, l.Size, s); err != nil {
		return 0, rollBack(err, r.MemoryResource, p, l, s)
	}
	return p, nil
}

func (r *steerer) Resize(c mr.Resizing[managed.Ptr]) error {
	if err := c.PassTo(r.MemoryResource); err != nil || c.Change() <= 0 {
		return err
	}
	if err := r.steer(c.Ptr+managed.Ptr(c.Layout.Size), c.Change(), c.Stream); err != nil {
		return rollBackGrowth(err, r.MemoryResource, c)
	}
	return nil
}
