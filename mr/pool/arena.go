package pool

import (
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
// A free gives no room back.
type Arena[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	dev      *mr.Device
	layout   mr.Layout // of the chunk
	base     P

	mu      sync.Mutex // guards the fields below
	open    bool
	owned   bool         // the chunk has not gone back
	used    int          // bytes from the front
	streams []*mr.Stream // named since the last reset; their fences are taken at the next
	uses    []lastUse    // fences taken since the last reset
	before  []lastUse    // unfinished work on the memory from before it
	stats   mr.Stats
}

// A lastUse is a fence, and the stream that is ordered after it anyway.
type lastUse struct {
	fence  mr.Fence
	stream *mr.Stream
}

// NewArena makes an arena of size bytes from upstream. Close it when it is no longer needed.
func NewArena[P mr.Pointer](upstream mr.MemoryResource[P], size int) (*Arena[P], error) {
	if size <= 0 {
		return nil, fmt.Errorf("%w: an arena of %d bytes", mr.ErrInvalidLayout, size)
	}
	a := &Arena[P]{upstream: upstream, dev: mr.DeviceOf(upstream), layout: mr.Layout{Size: size}, open: true, owned: true}
	var err error
	if a.base, err = mr.AllocateContext(context.Background(), upstream, a.layout, nil); err != nil {
		return nil, err
	}
	a.stats.Reserved.Add(size)
	a.stats.Segments.Add(1)
	return a, nil
}

// orZero lets a nil Arena behave as a zero one, which is closed.
func (a *Arena[P]) orZero() *Arena[P] {
	if a == nil {
		return new(Arena[P])
	}
	return a
}

// Allocate returns the next bytes of the arena, for work queued on s from now on.
func (a *Arena[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	a = a.orZero()
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	if err := errors.Join(a.dev.Accepts(P(0).Kind(), s), s.Ready()); err != nil {
		return 0, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.open {
		return 0, fmt.Errorf("the arena is %w", mr.ErrClosed)
	}
	p := units.RoundUp(a.base+P(a.used), l.Alignment())
	end := int(p-a.base) + l.Size
	if end > a.layout.Size {
		return 0, a.refusal(l, nil)
	}
	if err := a.orderAfterReset(l, s); err != nil {
		return 0, err
	}
	if !s.Volatile() {
		a.remember(s)
	}
	a.stats.Blocks.Add(1)
	a.stats.Live.Add(l.Size)
	a.stats.Allocated.Add(end - a.used)
	a.used = end
	return p, nil
}

// orderAfterReset makes s follow the work from before the last reset, or refuses if only the host could wait for that.
func (a *Arena[P]) orderAfterReset(l mr.Layout, s *mr.Stream) error {
	queues := s != nil && !P(0).Kind().HostVisible()
	if queues && slices.Contains(a.streams, s) {
		return nil // at its first allocation
	}
	for i := len(a.before) - 1; i >= 0; i-- {
		use := a.before[i]
		if queues && use.stream == s && !use.fence.HeldByGraph() {
			continue
		}
		done, err := finished(use.fence)
		switch {
		case done:
			a.before = slices.Delete(a.before, i, i+1)
		case err != nil:
		case use.fence.HeldByGraph():
			err = a.refusal(l, nil)
		case queues:
			a.stats.StreamWaits++
			err = s.WaitFor(use.fence)
		default:
			err = a.refusal(l, use.fence.Wait)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (a *Arena[P]) refusal(l mr.Layout, wait func(context.Context) error) error {
	a.stats.Failures++
	return &mr.OutOfMemoryError{
		Layer: "arena", Requested: l.Size, Limit: a.layout.Size, Free: a.layout.Size - a.used,
		Live: a.stats.Live.Current, Wait: wait,
	}
}

func (a *Arena[P]) remember(s *mr.Stream) {
	if s != nil && !slices.Contains(a.streams, s) {
		a.streams = append(a.streams, s)
	}
}

// Deallocate only notes that the next reset must follow the work queued on s.
func (a *Arena[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	a = a.orZero()
	if err := l.Check(); err != nil || p == 0 && l.Size == 0 {
		return err
	}
	if err := a.dev.Accepts(p.Kind(), s); err != nil {
		return err
	}
	a.mu.Lock()
	if !a.owned || p-a.base >= P(a.layout.Size) {
		a.mu.Unlock()
		return fmt.Errorf("%w: %#x is not in the arena", mr.ErrInvalidPointer, uintptr(p))
	}
	err := a.fence(s)
	if err == nil && p-a.base < P(a.used) && a.stats.Blocks.Current > 0 { // a reset may have taken the block already
		a.stats.Blocks.Remove(1)
		a.stats.Live.Remove(min(l.Size, a.stats.Live.Current))
	}
	last := err == nil && !a.open && a.stats.Blocks.Current == 0
	a.mu.Unlock()
	if last {
		_ = a.Close() // the free is done; if this fails, so will the next Close
	}
	return err
}

// fence notes the work on s so far. A stream that allocates is fenced at the reset, unless it may be out of reach then.
func (a *Arena[P]) fence(s *mr.Stream) error {
	if s == nil || !s.Capturing() && slices.Contains(a.streams, s) {
		return nil
	}
	return a.fenceNow(s)
}

func (a *Arena[P]) fenceNow(s *mr.Stream) error {
	f, err := fenceOn(s)
	if err != nil {
		return err
	}
	use := lastUse{fence: f}
	if !s.Capturing() {
		use.stream = s
		a.uses = slices.DeleteFunc(a.uses, func(old lastUse) bool { return old.stream == s })
	}
	a.uses = append(a.uses, use)
	return nil
}

// Reset frees every block at once, behind the work queued on s and on each stream that has allocated or freed since the
// last reset. It does not wait. Blocks from before it must not be freed afterwards.
//
// A volatile stream is out of reach here unless it is s, so free its blocks on it first.
func (a *Arena[P]) Reset(s *mr.Stream) error {
	a = a.orZero()
	if err := a.dev.Accepts(P(0).Kind(), s); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.reset(s)
}

func (a *Arena[P]) reset(s *mr.Stream) error {
	err := a.fence(s)
	for _, user := range a.streams {
		err = errors.Join(err, a.fenceNow(user))
	}
	if err != nil {
		return err
	}
	// A stream's new fence covers its old one. The rest stay: memory that this round left alone still follows them.
	a.before = append(slices.DeleteFunc(a.before, func(old lastUse) bool {
		if old.stream != nil && slices.ContainsFunc(a.uses, func(use lastUse) bool { return use.stream == old.stream }) {
			return true
		}
		done, _ := finished(old.fence)
		return done
	}), a.uses...)
	a.used, a.streams, a.uses = 0, a.streams[:0], a.uses[:0]
	for _, g := range []*mr.Gauge{&a.stats.Blocks, &a.stats.Live, &a.stats.Allocated} {
		g.Remove(g.Current)
	}
	return nil
}

// Close waits for queued work and gives the chunk back. It is repeatable. If blocks are live it reports them, and the
// chunk goes back when the last is freed, or at a Close after a Reset.
func (a *Arena[P]) Close() error {
	a = a.orZero()
	a.mu.Lock()
	a.open = false
	if live, size := a.stats.Blocks.Current, a.stats.Live.Current; live > 0 || !a.owned {
		a.mu.Unlock()
		return closedWith("arena", live, size)
	}
	err := a.reset(nil)
	before := slices.Clone(a.before)
	a.owned = false
	a.mu.Unlock()

	for _, use := range before {
		err = errors.Join(err, await(context.Background(), use.fence))
	}
	if err == nil {
		err = a.upstream.Deallocate(a.base, a.layout, nil)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.owned = err != nil; !a.owned {
		a.stats.Reserved.Remove(a.layout.Size)
		a.stats.Segments.Remove(1)
	}
	return err
}

// Upstream returns the resource that the chunk came from.
func (a *Arena[P]) Upstream() mr.MemoryResource[P] { return a.orZero().upstream }

// Lookup finds nothing: an arena keeps no record of its blocks, and the upstream would answer with the whole chunk.
func (a *Arena[P]) Lookup(P) (mr.Block[P], bool) { return mr.Block[P]{}, false }

// Segments returns the arena's chunk. All that has been handed out since the last reset is one live span.
func (a *Arena[P]) Segments() []mr.Segment {
	a = a.orZero()
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.owned {
		return nil
	}
	chunk := emptySegment(a.dev, a.base.Kind())
	chunk.Addr, chunk.Size = driver.Addr(a.base), a.layout.Size
	chunk.Spans = slices.DeleteFunc([]mr.Span{
		{Addr: chunk.Addr, Size: a.used, Requested: a.stats.Live.Current, State: mr.SpanLive},
		{Addr: chunk.Addr + driver.Addr(a.used), Size: chunk.Size - a.used, State: mr.SpanCached},
	}, func(span mr.Span) bool { return span.Size == 0 })
	return []mr.Segment{chunk}
}

// Stats returns the arena's figures. Allocated counts all that has been handed out since the last reset.
func (a *Arena[P]) Stats() mr.Stats {
	a = a.orZero()
	a.mu.Lock()
	defer a.mu.Unlock()
	stats := a.stats
	stats.Cached = stats.Reserved.Current - stats.Allocated.Current
	stats.LargestFree, stats.Fragmented = stats.Cached, stats.Cached
	return stats
}

// ResetStats starts some figures afresh.
func (a *Arena[P]) ResetStats(which mr.Reset) {
	a = a.orZero()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stats.Reset(which)
}
