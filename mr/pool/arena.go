package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// An Arena is scratch memory: it hands out one chunk from front to back, and takes all of it back at [Arena.Reset].
// A free gives no room back. It is an [mr.Owner], and can stand anywhere in a stack.
type Arena[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	dev      *mr.Device
	sleep    *sleepState      // nil unless it is built on a paged pool
	detector *mr.BlockWatcher // nil unless the device is a simulator that detects races
	layout   mr.Layout        // of the chunk
	base     P
	blocks   mr.BlockTable[P, *mr.Stream] // each with the stream that it was allocated on

	mu       sync.Mutex // guards the fields below; taken before the table's lock
	open     bool
	hasChunk bool
	used     int                        // bytes from the front
	uses     mr.Uses                    // the uses of the chunk since the last reset
	before   mr.Uses                    // unfinished work on the chunk from before the last reset
	ordered  map[*mr.Stream]bool        // the streams that follow that work
	held     mr.FenceQueue[mr.Block[P]] // freed blocks that a graph or an export still uses
	skipped  []mr.Block[P]              // the blocks ahead of used that outlasted the last reset, in address order
	stats    mr.Stats                   // what the table does not count
}

// NewArena makes an arena of size bytes from upstream. Close it when it is no longer needed.
// If an owner below ends its chunk, the arena is reset and closed.
func NewArena[P mr.Pointer](upstream mr.MemoryResource[P], size int) (*Arena[P], error) {
	if size <= 0 {
		return nil, fmt.Errorf("%w: an arena of %d bytes", mr.ErrInvalidLayout, size)
	}
	a := &Arena[P]{upstream: upstream, dev: mr.DeviceOf(upstream), layout: mr.Layout{Size: size}}
	ticket := mr.TicketFor(upstream)
	err := a.dev.Housekeep(func() (err error) {
		a.base, err = mr.AllocateContext(context.Background(), upstream, a.layout, nil)
		return err
	})
	if err != nil {
		return nil, err
	}
	a.open, a.hasChunk, a.ordered = true, true, map[*mr.Stream]bool{}
	a.sleep = sleepStateAt(a.dev, int(a.base))
	a.detector = a.dev.NewBlockWatcher(mr.Properties{ReusesInStreamOrder: !P(0).Kind().HostVisible()})
	a.stats.Reserved.Add(size)
	a.stats.Segments.Add(1)
	if err := ticket.ClaimWith(a.base, a.endChunk); err != nil {
		return nil, err
	}
	return a, nil
}

// Allocate returns the next bytes of the arena, for work queued on s from now on.
func (a *Arena[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.CheckFixed(); err != nil || l.Size == 0 {
		return 0, err
	}
	if err := cmp.Or(a.dev.Accepts(P(0).Kind(), s), s.Ready()); err != nil {
		return 0, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.open {
		return 0, fmt.Errorf("the arena is %w", mr.ErrClosed)
	}
	if a.sleep.isAsleep() {
		return 0, mr.ErrAsleep
	}
	from, skipped := a.base+P(a.used), a.skipped
	for len(skipped) > 0 && units.RoundUp(from, l.Alignment())+P(l.Size) > skipped[0].Ptr {
		from, skipped = skipped[0].Ptr+P(skipped[0].Layout.Size), skipped[1:]
	}
	p := units.RoundUp(from, l.Alignment())
	end := int(p-a.base) + l.Size
	if end > a.layout.Size {
		return 0, a.refusal(l, nil)
	}
	if err := a.orderAfterReset(l, s); err != nil {
		return 0, err
	}
	if !s.Volatile() { // such a stream is fenced when the block is freed or ended
		if err := a.uses.Add(s); err != nil {
			return 0, err
		}
	}
	a.blocks.Add(p, l, s)
	a.detector.Allocated(driver.Addr(p), l.Size, s)
	a.stats.Allocated.Add(int(p-from) + l.Size)
	a.used, a.skipped = end, skipped
	return p, nil
}

// orderAfterReset makes s follow the work from before the last reset, or refuses if only the host could wait for that.
func (a *Arena[P]) orderAfterReset(l mr.Layout, s *mr.Stream) error {
	if P(0).Kind().HostVisible() {
		s = nil
	}
	if a.before.Empty() || a.ordered[s] {
		return nil
	}
	a.before.Condense()
	f, err := a.before.Beyond(s)
	switch {
	case err != nil:
		return err
	case f == mr.Fence{}:
	case f.Held():
		return a.refusal(l, nil)
	case s == nil:
		return a.refusal(l, f.Wait)
	default:
		if err := s.WaitFor(f); errors.Is(err, mr.ErrWrongDevice) { // the work is another back end's
			return a.refusal(l, f.Wait)
		} else if err != nil {
			return err
		}
		a.stats.StreamWaits++
	}
	a.ordered[s] = true
	return nil
}

func (a *Arena[P]) refusal(l mr.Layout, wait func(context.Context) error) error {
	a.stats.Failures++
	return &mr.OutOfMemoryError{
		Layer: "arena", Requested: l.Size, Limit: a.layout.Size, Free: a.layout.Size - a.stats.Allocated.Current,
		Live: a.blocks.Stats().Live.Current, Wait: wait,
	}
}

// Deallocate only notes that the next reset must follow the work queued on s. It refuses a block that a reset has
// ended, until the same address and layout have been handed out again.
func (a *Arena[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	a.mu.Lock()
	err := a.blocks.Free(p, l, func(_ *mr.Stream, exports mr.Uses) error {
		if err := a.dev.Accepts(p.Kind(), s); err != nil {
			return err
		}
		f, err := a.noteFree(mr.Block[P]{Ptr: p, Layout: l}, &exports, s)
		if err == nil {
			a.detector.Freed(driver.Addr(p), l.Size, s, f)
		}
		return err
	})
	closed := !a.open
	a.mu.Unlock()
	if err == nil && closed {
		_ = a.giveBackChunk() // the free is done; if this fails, so will the next Close
	}
	return err
}

// noteFree adds the uses of a freed block to the arena's. If a graph or an export holds it, only that block is kept.
// It returns a fence on the uses beside the work on s.
func (a *Arena[P]) noteFree(b mr.Block[P], exports *mr.Uses, s *mr.Stream) (mr.Fence, error) {
	f, err := exports.Beyond(nil)
	if err == nil && (f != mr.Fence{} || s.Capturing() || s.Closed()) {
		f, err = exports.Fence(s)
	}
	switch {
	case err != nil:
		return f, err
	case f.Held():
		a.held.Add(f, b)
		return f, nil
	}
	a.uses.AddFence(f)
	return f, a.uses.Add(s)
}

// Reset frees every block at once, behind the work queued on s and on each stream that has allocated or freed since the
// last reset. It does not wait, unless a layer above does in its free.
//
// A buffer goes as by [mr.Buffer.Free], through the layers above the arena, and its operations then fail. A block that
// an open graph or an export still uses keeps its place until a reset after that has ended.
func (a *Arena[P]) Reset(s *mr.Stream) error {
	if err := a.dev.Accepts(P(0).Kind(), s); err != nil {
		return err
	}
	return a.reset(s)
}

// reset is Reset without the check of s, which may be an owner's stream of another device. It takes the lock.
func (a *Arena[P]) reset(s *mr.Stream) error {
	err := a.blocks.EndAll(s, nil) // a claimed block whose free fails is skipped like any other that is still live
	a.mu.Lock()
	defer a.mu.Unlock()
	failure := a.uses.Add(s)
	if failure == nil {
		failure = a.fenceUses()
	}
	if failure != nil {
		return errors.Join(err, failure)
	}
	a.blocks.EndUnclaimed(func(b mr.Block[P], allocatedOn *mr.Stream, exports mr.Uses) bool {
		failure := a.endBareBlock(b, allocatedOn, &exports)
		err = errors.Join(err, failure)
		return failure == nil
	})
	_ = a.fenceUses() // the blocks have added only fences, so none has to be taken
	a.used, a.skipped = 0, a.blocks.Blocks()
	_ = a.held.SweepAll(func(mr.Block[P]) {}) // a block whose fence cannot be read stays
	for b := range a.held.All() {
		a.skipped = append(a.skipped, b)
	}
	slices.SortFunc(a.skipped, func(x, y mr.Block[P]) int { return cmp.Compare(x.Ptr, y.Ptr) })
	a.stats.Allocated.Remove(a.stats.Allocated.Current)
	for _, b := range a.skipped {
		a.stats.Allocated.Add(b.Layout.Size)
	}
	return err
}

// endBareBlock ends, in a reset, a block that no buffer has claimed.
func (a *Arena[P]) endBareBlock(b mr.Block[P], allocatedOn *mr.Stream, exports *mr.Uses) (err error) {
	if !allocatedOn.Volatile() || allocatedOn.Closed() { // its work is among the arena's uses, or out of reach
		allocatedOn = nil
	}
	var f mr.Fence
	if !exports.Empty() || allocatedOn != nil {
		f, err = a.noteFree(b, exports, allocatedOn)
	}
	if err != nil || a.detector == nil {
		return err
	}
	earlier, _ := a.before.Fence(nil)     // it has no streams, whose fences might fail
	return a.dev.Housekeep(func() error { // the arena has let go of the fences that it saw complete
		a.detector.Freed(driver.Addr(b.Ptr), b.Layout.Size, allocatedOn, f, earlier)
		return nil
	})
}

// fenceUses fences the uses since the last reset, and moves them to a.before, which later blocks must follow.
func (a *Arena[P]) fenceUses() error {
	f, err := a.uses.Fence(nil)
	if err == nil {
		a.before.AddFence(f)
		a.uses.Clear()
		clear(a.ordered)
	}
	return err
}

// endChunk resets and closes the arena, when an owner below ends its chunk. It takes the lock.
func (a *Arena[P]) endChunk(ownerStream *mr.Stream) error {
	a.mu.Lock()
	a.open = false
	err := a.uses.Add(ownerStream) // now, since the free of the last buffer gives the chunk back
	a.mu.Unlock()
	return errors.Join(err, a.reset(ownerStream), a.giveBackChunk())
}

// Close frees the chunk behind the work on it, which may wait. It is repeatable. If blocks are live it reports them,
// and the chunk goes back when the last is freed, or at a Close after a Reset. If a graph or an export holds a block,
// the chunk goes back when that ends.
func (a *Arena[P]) Close() error {
	a.mu.Lock()
	a.open = false
	a.mu.Unlock()
	return cmp.Or(a.giveBackChunk(), a.blocks.Stats().CheckClose("arena"))
}

// giveBackChunk finishes closing the arena, unless blocks are live. It takes the lock.
func (a *Arena[P]) giveBackChunk() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.hasChunk || a.blocks.Stats().Blocks.Current > 0 {
		return nil
	}
	if err := a.fenceUses(); err != nil {
		return err
	}
	for _, f := range a.held.All() {
		a.before.AddFence(f)
	}
	on, err := a.before.FreeStream(a.dev, nil)
	if f, _ := on.ReuseFence(); err != nil || f.OnRelease(a.giveBackChunk) {
		return err
	}
	a.hasChunk = false
	a.detector.Forget(driver.Addr(a.base), a.layout.Size)
	a.mu.Unlock()
	defer func() {
		if a.mu.Lock(); err == nil {
			a.stats.Allocated.Remove(a.stats.Allocated.Current)
			a.stats.Reserved.Remove(a.layout.Size)
			a.stats.Segments.Remove(1)
		}
		a.hasChunk = err != nil
	}()
	err = a.upstream.Deallocate(a.base, a.layout, on)
	return err
}
