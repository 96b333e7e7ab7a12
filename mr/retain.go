package mr

// Another library that keeps a pointer into a buffer is one more use of the block: a fence that is held until that
// library has let go, and that then follows the library's stream.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

var errRetained = fmt.Errorf("%w: the block is still exported to another library", ErrInvalidPointer)

// Retain is for another library that keeps the view's pointer, and works on s. It orders s after all the work that the
// buffer knows of. With a nil stream, or plain host memory, it waits for that work instead.
//
// Until release is called the memory stays in place, as for an export: the buffer's free is put off, even if its owner
// ends it, the buffer cannot move, its pool cannot sleep, and a graph whose scratch it lies in cannot be launched. The
// free then follows the work that s had queued at the release, and the last release carries it out.
// Release is repeatable. If it cannot take the fence of s, the memory stays retained.
//
// Nothing puts off the free of memory that did not come from [Make].
func (v View[T, P]) Retain(ctx context.Context, s *Stream) (release func() error, err error) {
	hold, residency := &join{hold: errRetained}, access{src: v.region()}.residencies(s)[1]
	residency.addRetained(1)
	hold.whenReleased(func() error {
		residency.addRetained(-1)
		return nil
	})
	if err := cmp.Or(s.Ready(), v.region().addHold(hold)); err != nil {
		return nil, errors.Join(err, hold.release())
	}
	if err := v.orderAfterUses(ctx, s); err != nil {
		return nil, errors.Join(err, hold.release())
	}
	return func() error {
		if _, held := hold.state(); held == nil {
			return nil
		}
		last, err := s.ReuseFence()
		if err != nil {
			return err
		}
		if last != (Fence{}) {
			hold.add(last)
		}
		return hold.release()
	}, nil
}

// addHold makes a held join a use of the region's block, unless that has been freed.
func (r region) addHold(hold *join) error {
	x := access{src: r}
	x.lock()
	defer x.unlock()
	if err := x.check(); err != nil || r.owner == nil {
		return err
	}
	u := r.owner.ensureUsage()
	u.mu.Lock()
	defer u.mu.Unlock()
	if z := u.resizable.Load(); z != nil {
		z.heldExtent = max(z.heldExtent, r.extent())
	}
	u.uses.AddFence(Fence{join: hold})
	return nil
}

// retained reports whether a library has yet to release the block.
func (a *allocation) retained() bool {
	return slices.ContainsFunc(a.copyOfUses().fences, func(f Fence) bool {
		_, why := f.holder()
		return errors.Is(why, errRetained)
	})
}

// orderAfterUses readies the view to be read by work on s, or by the host.
func (v View[T, P]) orderAfterUses(ctx context.Context, s *Stream) error {
	r := v.region()
	if s == nil || r.kind == HostMemory {
		return access{src: r}.onHost(ctx, r, nil, func() {}, func(driver.Device) error { return nil })
	}
	queued, err := r.owner.queuedWork()
	if err != nil {
		return err
	}
	return cmp.Or(s.WaitFor(queued), v.UseOn(s))
}
