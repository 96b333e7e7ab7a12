package mr

// Resizing a buffer's block where it lies. The resource is user code and may wait, so no lock is held during that call.
// A free that arrives meanwhile, as when another goroutine ends the scope, is left for the resizing to carry out.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
)

// A resizable is what an allocation needs once its size may change.
type resizable struct {
	size     atomic.Int64 // in place of the allocation's
	room     int
	growable bool // it is from MakeGrowable, even if that gave it no room

	// The usage's lock guards the rest.
	graphExtent int // how many of the bytes open graphs may have captured
	underWay    bool
	putOffFree  func() error
}

// ensureResizable is called before the buffer is returned, or by one of the methods that exclude all others.
func (a *allocation) ensureResizable() *resizable {
	u := a.ensureUsage()
	if u.resizable.Load() == nil {
		made := new(resizable)
		made.size.Store(int64(a.size))
		u.resizable.Store(made)
	}
	return u.resizable.Load()
}

// resizable returns nil if the block has the size that it was made with, and no room.
func (a *allocation) resizable() *resizable {
	if a == nil || a.usage.Load() == nil {
		return nil
	}
	return a.usage.Load().resizable.Load()
}

// layout returns the block's layout as it is now.
func (a *allocation) layout() Layout {
	if r := a.resizable(); r != nil {
		return Layout{Size: int(r.size.Load()), Room: r.room}
	}
	return Layout{Size: a.size}
}

var errCutOff = fmt.Errorf("the view is %w: its buffer has shrunk", ErrClosed)

// check refuses a region whose buffer has been freed, or has shrunk and lost some of it.
func (r region) check() error {
	if err := r.owner.check(); err != nil {
		return err
	}
	if z := r.owner.resizable(); z != nil && r.size > 0 && r.extent() > int(z.size.Load()) {
		return errCutOff
	}
	return nil
}

// extent returns how far into its buffer a region reaches.
func (r region) extent() int { return int(r.addr-r.owner.addr) + r.size }

// growInPlace tries to enlarge an ordinary block, and reports whether it has. If not, the move meets any lasting error.
// On another stream than its own the block has to move, since only that makes s its own. The caller has ordered s after
// the block's work.
func (a *allocation) growInPlace(ctx context.Context, size int, s *Stream) bool {
	return a.size > 0 && s == a.home && !s.Capturing() && a.bornIn() == nil && a.grow(ctx, size, s) == nil
}

// resizeGrowable changes the size of a block that has room.
func (a *allocation) resizeGrowable(ctx context.Context, size int, s *Stream) error {
	if size == a.layout().Size {
		return nil
	}
	if err := cmp.Or(a.dev.Accepts(a.source.kind(), s), s.Ready()); err != nil {
		return err
	}
	if a.source.properties().ResizeWaits { // that wait takes no context, so it is made here first
		queued, err := a.queuedWork()
		if err == nil {
			err = cmp.Or(queued.Wait(ctx), s.Synchronize(ctx))
		}
		if err != nil {
			return err
		}
	}
	if size > a.layout().Size {
		return a.grow(ctx, size, s)
	}
	return a.shrink(ctx, size, s)
}

// grow allocates more bytes on s, which is thereby a use of the block.
func (a *allocation) grow(ctx context.Context, size int, s *Stream) error {
	return a.changeSize(ctx, size, s, func() error {
		if err := (region{owner: a, addr: a.addr}).addUse(s, true); err != nil {
			return err
		}
		if s == nil || !a.source.properties().Fills {
			return nil
		}
		filled, err := s.Fence()
		a.access.Lock()
		defer a.access.Unlock()
		block := a.sharedUsage().shared
		var writes Uses
		writes.AddFence(block.lastWrite)
		writes.AddFence(filled)
		block.lastWrite, _ = writes.queued() // it has no streams, whose fences might fail
		return err
	})
}

// shrink frees the bytes beyond size, behind the block's uses. An open graph holds only those that it has captured.
func (a *allocation) shrink(ctx context.Context, size int, s *Stream) error {
	u, r := a.usage.Load(), a.resizable()
	u.mu.Lock()
	if !joinFences(u.uses.fences).Held() {
		r.graphExtent = 0
	}
	captured := min(r.graphExtent, a.layout().Size)
	u.mu.Unlock()

	if unheld := max(size, captured); unheld < a.layout().Size {
		if err := a.cutOff(ctx, unheld, s); err != nil || unheld == size {
			return err
		}
		// The elements beyond have gone, so the call has to succeed. If the rest stays, the next resizing frees it.
		_ = a.cutOff(ctx, size, s)
		return nil
	}
	return a.cutOff(ctx, size, s)
}

// cutOff frees the bytes beyond size, behind the work that has been queued. If an open graph has captured any of them,
// it frees them behind the open graphs too.
func (a *allocation) cutOff(ctx context.Context, size int, s *Stream) error {
	return a.whileResizing(func(r *resizable) (err error) {
		// From here on a copy through a view of those bytes fails, and those that have begun are among the uses.
		l := a.layout()
		r.size.Store(int64(size))
		defer func() {
			if err != nil {
				r.size.Store(int64(l.Size))
			}
		}()
		if a.awaitOperations(); a.retained() {
			return fmt.Errorf("the buffer cannot shrink: %w", errRetained)
		}

		// Only now can no capture reach those bytes any more, so the caller's view of the graphs may be out of date.
		u := a.usage.Load()
		u.mu.Lock()
		uses, captured := u.uses.clone(), r.graphExtent > size
		u.mu.Unlock()
		if a.home != s {
			if err := uses.addHome(a.home); err != nil {
				return err
			}
		}
		beyond, err := uses.Beyond(s)
		if err != nil {
			return err
		}
		if !captured {
			beyond = beyond.Queued()
		}
		if beyond != (Fence{}) {
			if s, err = uses.standIn(a.dev, s, beyond); err != nil {
				return err
			}
		}
		return a.source.resize(ctx, a, l, size, s)
	})
}

// changeSize has the resource enlarge the block, and then calls record unless that is nil. If record fails, the block
// shrinks again.
func (a *allocation) changeSize(ctx context.Context, size int, s *Stream, record func() error) error {
	return a.whileResizing(func(r *resizable) error {
		before := a.layout()
		if err := a.source.resize(ctx, a, before, size, s); err != nil {
			return err
		}
		if r.size.Store(int64(size)); record == nil {
			return nil
		}
		err := record()
		if err != nil && a.source.resize(context.WithoutCancel(ctx), a, a.layout(), before.Size, s) == nil {
			r.size.Store(int64(before.Size))
		}
		return err
	})
}

// whileResizing calls resize unless the block has been freed, and then carries out a free that has come meanwhile.
func (a *allocation) whileResizing(resize func(*resizable) error) (err error) {
	r, u := a.ensureResizable(), a.usage.Load()
	a.touched.Store(true) // so that a free which this call has not seen looks for it
	u.mu.Lock()
	err = a.check()
	r.underWay = err == nil
	u.mu.Unlock()
	if err != nil {
		return err
	}
	defer func() {
		u.mu.Lock()
		free := r.putOffFree
		r.underWay, r.putOffFree = false, nil
		u.mu.Unlock()
		if free != nil {
			err = errors.Join(errFreed, a.dev.Undo(free))
		}
	}()
	return resize(r)
}

// mendsLayout reports whether a call that has failed is worth another try. A layer that could not take back a failed
// growth has left that to the device, and until then the layers below it know the block by another size.
func (a *allocation) mendsLayout(err error) bool {
	if a.dev == nil || a.resizable() == nil || !errors.Is(err, ErrInvalidLayout) {
		return false
	}
	_ = a.dev.retryUndos() // the second try tells whether the one that matters has succeeded
	return true
}

// leaveFreeToResizing reports whether the block is being resized, and if so has that call free it.
func (a *allocation) leaveFreeToResizing(s, also *Stream) bool {
	r := a.resizable()
	if r == nil {
		return false
	}
	u := a.usage.Load()
	u.mu.Lock()
	defer u.mu.Unlock()
	if r.underWay {
		r.putOffFree = func() error { return a.freeAfterUses(s, also) }
	}
	return r.underWay
}
