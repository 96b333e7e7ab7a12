package adapt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/scoped"
	"github.com/gpumr/gpumr/mr"
)

const (
	// scopeInline is how many blocks a scope holds without a further Go allocation.
	scopeInline = 4
	// scopeScan is how many blocks a scope searches one by one, before it makes an index.
	scopeScan = 32
)

// A Scope is a resource that remembers its live blocks and buffers, so that [Scope.End] can free them all. Deferring
// that call covers errors, cancellation and panics.
//
// Put it at the top of a stack. Layers above it do not see End free a bare block, and a [Cast] or a resource with
// several upstreams hides it from buffers.
type Scope[P mr.Pointer] struct {
	scopeBuffers
	upstream mr.MemoryResource[P]
	stream   *mr.Stream

	mu     sync.Mutex  // guards the fields below
	ended  atomic.Bool // written under mu
	blocks []scopedBlock[P]
	index  map[P]int // into blocks; nil while they are few
	inline [scopeInline]scopedBlock[P]
}

// scopeBuffers is found by package mr. The alias leaves the field unexported.
type scopeBuffers = scoped.Set[*mr.Stream]

type scopedBlock[P mr.Pointer] struct {
	mr.Block[P]
	stream *mr.Stream
}

// NewScope returns a scope for work on s. With a nil stream, End frees each block on the stream that it came from.
func NewScope[P mr.Pointer](r mr.MemoryResource[P], s *mr.Stream) *Scope[P] {
	scope := &Scope[P]{upstream: r, stream: s}
	scope.blocks = scope.inline[:0]
	return scope
}

var errScopeEnded = fmt.Errorf("the scope is %w: it has ended, and freed its blocks", mr.ErrClosed)

// Upstream returns the resource below.
func (sc *Scope[P]) Upstream() mr.MemoryResource[P] {
	if sc == nil {
		return nil
	}
	return sc.upstream
}

// Allocate returns a block that lasts until it is freed or the scope ends.
func (sc *Scope[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if sc == nil || sc.upstream == nil {
		return 0, errNoUpstream
	}
	if sc.ended.Load() {
		return 0, errScopeEnded
	}
	p, err := sc.upstream.Allocate(l, s)
	if err != nil || l.Size == 0 {
		return p, err
	}
	block := scopedBlock[P]{mr.Block[P]{Ptr: p, Layout: l}, s}
	sc.mu.Lock()
	if sc.ended.Load() { // meanwhile
		sc.mu.Unlock()
		return 0, errors.Join(errScopeEnded, sc.free(block, s))
	}
	sc.remember(block)
	sc.mu.Unlock()
	return p, nil
}

// Deallocate frees a block early. Once End has freed it, the error matches [mr.ErrClosed] and no harm is done.
func (sc *Scope[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if sc == nil || sc.upstream == nil {
		return errNoUpstream
	}
	if err := l.Check(); err != nil || p == 0 && l.Size == 0 {
		return err
	}
	block, err := sc.forget(p, l)
	if err != nil {
		return err
	}
	return sc.free(block, s)
}

// free frees a block that the scope has forgotten, and remembers it again if that fails.
func (sc *Scope[P]) free(block scopedBlock[P], s *mr.Stream) error {
	err := sc.upstream.Deallocate(block.Ptr, block.Layout, s)
	if err != nil {
		sc.keep(block)
	}
	return err
}

func (sc *Scope[P]) keep(block scopedBlock[P]) {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	sc.remember(block)
}

// remember needs mu.
func (sc *Scope[P]) remember(block scopedBlock[P]) {
	sc.blocks = append(sc.blocks, block)
	if sc.index != nil {
		sc.index[block.Ptr] = len(sc.blocks) - 1
	}
}

func (sc *Scope[P]) forget(p P, l mr.Layout) (none scopedBlock[P], err error) {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	i := sc.find(p)
	switch {
	case i < 0 && sc.ended.Load():
		return none, errScopeEnded
	case i < 0:
		return none, errNotLive(p)
	case !sc.blocks[i].Layout.Matches(l):
		return none, errOtherLayout(p, sc.blocks[i].Layout, l)
	}
	block, last := sc.blocks[i], len(sc.blocks)-1
	sc.blocks[i] = sc.blocks[last]
	if sc.index != nil {
		sc.index[sc.blocks[i].Ptr] = i
		delete(sc.index, p)
	}
	sc.blocks = sc.blocks[:last]
	return block, nil
}

// find needs mu.
func (sc *Scope[P]) find(p P) int {
	if sc.index == nil {
		if len(sc.blocks) <= scopeScan {
			return slices.IndexFunc(sc.blocks, func(b scopedBlock[P]) bool { return b.Ptr == p })
		}
		sc.index = make(map[P]int, len(sc.blocks))
		for i, block := range sc.blocks {
			sc.index[block.Ptr] = i
		}
	}
	if i, ok := sc.index[p]; ok {
		return i
	}
	return -1
}

// Leftovers counts the blocks that were still live when a scope ended.
type Leftovers struct{ Blocks, Bytes int }

// End frees every live block behind the work queued on the scope's stream and on the stream that it came from, and
// returns what it freed. Later allocations fail. A block whose free fails stays, for another call.
//
// A buffer goes as by [mr.Buffer.Free]: also behind the other streams that used it, or when a graph that uses it is
// closed. Its operations then fail. For a bare block, the caller orders the scope's stream after any other use.
//
// It does not wait if the upstream's free does not, as with a pool or [StreamOrdered], unless a bare block has two
// streams and both are closed.
func (sc *Scope[P]) End() (left Leftovers, err error) {
	if sc == nil {
		return left, nil
	}
	sc.mu.Lock()
	sc.ended.Store(true)
	for _, block := range sc.blocks {
		left.add(1, block.Layout)
	}
	sc.mu.Unlock()
	kept, err := scoped.End(&sc.scopeBuffers, sc.stream)
	for _, block := range slices.Backward(sc.takeAllBut(kept, &left)) {
		s, failure := after(sc.stream, block.stream)
		if failure == nil {
			failure = sc.upstream.Deallocate(block.Ptr, block.Layout, s)
		}
		if failure != nil {
			sc.keep(block)
			left.add(-1, block.Layout)
			err = errors.Join(err, failure)
		}
	}
	return left, err
}

func (left *Leftovers) add(blocks int, l mr.Layout) {
	left.Blocks, left.Bytes = left.Blocks+blocks, left.Bytes+blocks*l.Size
}

// takeAllBut forgets and returns the blocks, except those that hold one of the sorted addresses.
func (sc *Scope[P]) takeAllBut(kept []uintptr, left *Leftovers) []scopedBlock[P] {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	blocks := sc.blocks
	sc.blocks, sc.index = nil, nil
	if len(kept) == 0 {
		return blocks
	}
	return slices.DeleteFunc(blocks, func(block scopedBlock[P]) bool {
		i, _ := slices.BinarySearch(kept, uintptr(block.Ptr))
		stays := i < len(kept) && P(kept[i])-block.Ptr < P(block.Layout.Size)
		if stays {
			sc.remember(block)
			left.add(-1, block.Layout)
		}
		return stays
	})
}

// after returns one of two streams, the first if it can, having ordered it after the other's work.
func after(first, second *mr.Stream) (*mr.Stream, error) {
	switch {
	case first == second || second == nil:
		return first, nil
	case first == nil:
		return second, nil
	case first.Closed() || !first.Device().Same(second.Device()):
		first, second = second, first
	}
	f, err := second.Fence()
	switch {
	case err != nil:
		return nil, err
	case first.Closed():
		return first, f.Wait(context.Background())
	}
	return first, first.WaitFor(f)
}
