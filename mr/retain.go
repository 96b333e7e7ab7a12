package mr

// Another library that keeps a pointer into a buffer is one more use of the block: a fence that is held until that
// library has let go, and that then follows the library's stream.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

var errRetained = fmt.Errorf("%w: the block is still exported to another library", ErrInvalidPointer)

// Retain is for another library that keeps the view's pointer, and works on s. It orders s after all the work that the
// buffer knows of. With a nil stream, or plain host memory, it waits for that work instead.
//
// Until release is called the memory stays in place, as for an export: the buffer's free is put off, even if its owner
// ends it, its block can neither move nor shrink, and its pool cannot sleep. A graph whose scratch it lies in cannot
// be launched, unless that made the buffer. Nothing puts off the free of memory that did not come from [Make].
//
// The free then follows the work that s had queued at the release, and the last release carries it out. If s is a
// wrapper, it may be closed by then, but its owner must not have destroyed the stream. Release is repeatable. If it
// cannot take the fence of s, the memory stays retained; the device tries again unless s is a wrapper.
func (v View[T, P]) Retain(ctx context.Context, s *Stream) (release func() error, err error) {
	r := &retention{hold: join{hold: errRetained}, region: v.region(), stream: s}
	if err = r.begin(); err == nil {
		err = v.orderAfterUses(ctx, s)
	}
	if err != nil {
		return nil, errors.Join(err, r.hold.release())
	}
	return r.release, nil
}

type retention struct {
	hold      join
	region    region
	stream    *Stream
	residency *Residency

	mu       sync.Mutex // guards followed, and is held while the fence is taken
	followed bool       // the hold has the stream's last fence
}

// begin takes all that the retention holds. Releasing the hold gives it back, even after an error.
func (r *retention) begin() error {
	s := r.stream
	if err := cmp.Or(s.Ready(), r.region.addHold(&r.hold)); err != nil {
		return err
	}
	r.residency = access{src: r.region}.residencies(s)[1]
	if err := r.residency.Retain(); err != nil {
		return err
	}
	r.hold.whenReleased(func() error {
		r.residency.Release()
		return nil
	})
	if s != nil && s.foreign { // the release needs the context, even if the device has been closed
		if err := s.dev.retain(); err != nil {
			return err
		}
		r.hold.whenReleased(s.dev.release)
	}
	return nil
}

func (r *retention) release() error {
	if r.stream != nil && r.stream.foreign {
		_ = r.follow() // a passing fault needs its second try now, since the stream may be destroyed afterwards
		return r.tryRelease()
	}
	return r.stream.Device().Undo(r.tryRelease)
}

func (r *retention) tryRelease() error {
	if err := r.follow(); err != nil {
		return err
	}
	return r.hold.release()
}

// follow makes the hold wait for the work that the stream has queued by now, unless it does already.
func (r *retention) follow() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.stream
	if r.followed || s == nil {
		return nil
	}
	if s.foreign && s.Closed() { // its fences end where it was closed, and the library may have gone on
		s = &Stream{dev: s.dev, handle: s.handle, id: s.id, foreign: true, volatile: true}
		s.line.dev = s.dev
		s.open.Store(true)
		defer s.close(true)
	}
	last, err := s.ReuseFence()
	if err != nil {
		return err
	}
	if last.join != nil { // a capture, whose graph may use the view, and whose fence leaves out the work from before it
		r.hold.add(s.line.latest().reuse())
		r.residency.NoteCapture(s)
		// In a capture neither of these can fail. The second notes the read, for each launch to check.
		_, _ = r.region.addUse(s, true), r.region.checkReadable(s)
	}
	if r.followed = true; last != (Fence{}) {
		r.hold.add(last)
	}
	return nil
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
	u.uses.AddFence(Fence{join: hold})
	return nil
}

// retained reports whether a library has yet to release the block.
func (a *allocation) retained() bool {
	u := a.usage.Load()
	if u == nil {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.ContainsFunc(u.uses.fences, func(f Fence) bool {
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
