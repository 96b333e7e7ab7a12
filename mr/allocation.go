package mr

// An allocation is the block behind a buffer and its views. It remembers who uses the block, so that its free can be
// ordered after all of them. It lies inside its Buffer, and a buffer that stays on one stream needs nothing more, so
// making one takes a single Go allocation.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr/driver"
)

type allocation struct {
	source blockSource
	dev    *Device
	home   *Stream // the stream that it was made on
	addr   driver.Addr
	size   int // that it was made with; see layout

	// access is read-locked to touch the block or to queue work on it, and locked to free it or to launch a graph that
	// may overwrite it. So an operation either comes wholly before the free and is among the uses, or fails.
	access  sync.RWMutex
	freed   atomic.Bool
	touched atomic.Bool           // set before the first read lock; until then a free need not take the lock
	usage   atomic.Pointer[usage] // nil until there is something to record
}

// A blockSource is a buffer's resource without its pointer type.
type blockSource interface {
	deallocate(a *allocation, s *Stream) error
	resize(ctx context.Context, a *allocation, l Layout, size int, s *Stream) error
	usesOf(a *allocation) (Fence, error)
	properties() Properties
	kind() Kind
}

// usage is what an allocation needs once it leaves its own stream.
type usage struct {
	// These are set before the buffer is returned.
	born      *Graph // the capture that it was made in; the private pool then keeps the block for that graph
	leakWatch runtime.Cleanup
	shared    *sharedBlock // nil unless a graph or an adaptor writes the block behind the user's back

	returned     atomic.Bool                  // the resource has accepted its free, and no graph holds the block
	resizable    atomic.Pointer[resizable]    // nil unless its size may change
	foreignWrite atomic.Pointer[foreignWrite] // nil unless the last copy or fill into the block was on another device

	mu       sync.Mutex // guards the fields below, and those of shared
	uses     Uses       // all but the work on the home stream, and that of the graph it was born in
	branches map[*Stream]branchUse
}

func (a *allocation) ensureUsage() *usage {
	if a.usage.Load() == nil {
		a.usage.CompareAndSwap(nil, &usage{uses: Uses{addr: a.addr}})
	}
	return a.usage.Load()
}

// bornIn returns the capture that the block was made in, or nil.
func (a *allocation) bornIn() *Graph {
	if u := a.usage.Load(); u != nil {
		return u.born
	}
	return nil
}

// begin readies a block that has been allocated in a capture, or that its resource has queued a fill of.
func (a *allocation) begin(filled bool) (err error) {
	u, g := a.ensureUsage(), a.home.capture()
	if filled {
		u.shared = new(sharedBlock)
	}
	if g == nil {
		u.shared.lastWrite, err = a.home.Fence()
		u.shared.lastWrite = u.shared.lastWrite.in(tolerant)
		return err
	}
	u.born, u.branches = g, map[*Stream]branchUse{a.home: g.branchUse(a.home, true)}
	if whole := (region{addr: a.addr, size: a.size, owner: a}); filled { // by each launch, and so not before the first
		addRange(&u.shared.stale, a.addr, a.size)
		whole.noteWritten(a.home)
	}
	g.findOverwriters(a)
	return nil
}

var errFreed = fmt.Errorf("the buffer is %w: it has been freed, moved or ended by its owner", ErrClosed)

func (a *allocation) check() error {
	if a != nil && a.freed.Load() {
		return errFreed
	}
	return nil
}

// addUse records that work on s uses the region's block. The work of a copy or a fill has been queued by now. That of a
// declared use may be queued at any time before the free.
func (r region) addUse(s *Stream, declared bool) error {
	a, capture := r.owner, s.capture()
	if a == nil || s == nil || s == a.home && capture == nil && !s.volatile {
		return nil
	}
	u := a.ensureUsage()
	u.mu.Lock()
	defer u.mu.Unlock()
	if capture != nil && capture == u.born {
		u.branches[s] = capture.branchUse(s, declared || u.branches[s].declared)
		return nil
	}
	if z := u.resizable.Load(); z != nil && capture != nil {
		z.graphExtent = max(z.graphExtent, r.extent())
	}
	return u.uses.Add(s)
}

// A foreignWrite is a write on a stream of another device than the block's, which may be lost while the block is not.
type foreignWrite struct {
	stream *Stream
	before uint64 // the stream's last mark before the write, so that any later mark covers it
}

func (a *allocation) noteWriter(s *Stream) {
	if a == nil {
		return
	}
	if s != nil && s.dev != a.dev && !s.volatile {
		a.ensureUsage().foreignWrite.Store(&foreignWrite{s, s.line.latest().mark})
	} else if u := a.usage.Load(); u != nil {
		u.foreignWrite.Store(nil)
	}
}

// checkLastWriter is for a caller who has waited for the block's work. If the last write has still not been seen to
// complete, its device is lost.
func (a *allocation) checkLastWriter() error {
	if a == nil || a.usage.Load() == nil {
		return nil
	}
	if write := a.usage.Load().foreignWrite.Load(); write != nil && write.stream.line.passed.Load() <= write.before {
		if _, err := write.stream.dev.FreeMemory(); errors.Is(err, ErrDeviceLost) {
			return fmt.Errorf("the buffer may never have been written: %w", err)
		}
	}
	return nil
}

// copyOfUses returns the uses as they are now.
func (a *allocation) copyOfUses() Uses {
	u := a.usage.Load()
	if u == nil {
		return Uses{addr: a.addr}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.uses.clone()
}

// queuedWork returns a fence on all the work that the buffer knows of. A volatile home stream may have been destroyed,
// so only the copies and fills there count.
func (a *allocation) queuedWork() (Fence, error) {
	if a == nil {
		return Fence{}, nil
	}
	uses := a.copyOfUses()
	if born := a.bornIn(); born != nil {
		uses.AddFence(born.fence())
	}
	if a.home != nil && !a.home.volatile {
		uses.streams = append(uses.streams, a.home)
	}
	return uses.queued()
}

// checkMovable returns an error if something that has the block's address would not follow it to a new one.
// Within the capture that made it, a block can move, since the graph then makes the copy at every launch.
func (a *allocation) checkMovable(s *Stream) error {
	uses := a.copyOfUses()
	for _, g := range []*Graph{a.bornIn(), s.capture()} {
		if g != nil && a.bornIn() != s.capture() {
			uses.AddFence(g.fence())
		}
	}
	below, err := a.source.usesOf(a)
	if _, held := joinFences(append(uses.fences, below)).holder(); held != nil {
		return fmt.Errorf("the buffer cannot move: %w", held)
	}
	return err
}

// prepareMove orders s after the work on the block, so that the copy misses none of it. The free of the old block takes
// no context, so the waiting that it would do is done here first.
func (a *allocation) prepareMove(ctx context.Context, s *Stream) error {
	if err := cmp.Or(a.dev.Accepts(a.source.kind(), s), a.checkMovable(s)); err != nil {
		return err
	}
	if s.Capturing() { // so the block was made in this capture
		for branch := range a.usage.Load().branches {
			if err := s.WaitStream(branch); err != nil {
				return err
			}
		}
		return nil
	}

	queued, err := a.queuedWork()
	switch freeWaits := a.source.properties().FreeWaits; {
	case err != nil:
		return err
	case freeWaits == WaitsForNothing && s != nil && a.source.kind() != HostMemory:
		return s.WaitFor(queued)
	case freeWaits == WaitsForDevice && a.dev != nil:
		if err := a.dev.AwaitIdle(ctx); err != nil {
			return err
		}
	}
	return cmp.Or(queued.Wait(ctx), s.Synchronize(ctx))
}
