package pool

// A private pool is the same engine over chunks, with three differences. It serves capturing streams, whose lanes work
// as usual since a graph keeps the order of a stream. It remembers the fence of each graph that has used it, and gives
// nothing back until all are done. And while they last, it keeps the chunks that they have touched from work outside
// a capture, which a launch would overwrite.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// A Private is a pool for graphs: it may allocate on a stream in [mr.Stream.Capture], and its addresses stay valid for
// as long as any graph that has used it.
//
// What one capture frees, the next may reuse. So graphs that share a pool must not run at the same time, and each may
// overwrite what the others have freed. Blocks allocated outside a capture are safe from that.
type Private[P mr.Pointer] struct{ inner Pool[P] }

// PrivateOptions configure a [Private] pool.
type PrivateOptions struct {
	// MaxSize caps the bytes reserved; 0 means no cap.
	MaxSize int
	// NoSplit gives every block a chunk of its own, which is later reused whole.
	NoSplit bool
	// Yield lets a [Pool] upstream take this pool's idle chunks when it runs out of memory, unless a graph uses them.
	Yield bool
}

type privacy struct {
	number         int
	noSplit, yield bool
	parent         *engine    // the pool upstream, until this one is closed and empty
	graphs         []mr.Fence // of the graphs that may still run
}

var lastPrivate atomic.Int64

// NewPrivate makes a private pool that takes chunks from upstream, which is usually the program's ordinary pool.
func NewPrivate[P mr.Pointer](upstream mr.MemoryResource[P], opts PrivateOptions) (*Private[P], error) {
	private := new(Private[P])
	p := private.pool()
	if err := p.overChunks(upstream, Options{MaxSize: opts.MaxSize}); err != nil {
		return nil, err
	}
	p.e.private = &privacy{number: int(lastPrivate.Add(1)), noSplit: opts.NoSplit, yield: opts.Yield}
	if parent, ok := mr.As[*Pool[P]](upstream); ok && parent.engine().backing != nil {
		e := parent.engine()
		p.e.private.parent = e
		e.mu.Lock()
		defer e.mu.Unlock()
		e.children = append(slices.Clip(e.children), &p.e)
	}
	return private, nil
}

func (p *Private[P]) pool() *Pool[P] {
	if p == nil {
		return nil
	}
	return &p.inner
}

// Allocate returns a block for work queued, or captured, on s from now on.
func (p *Private[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) { return p.pool().Allocate(l, s) }

// Deallocate frees a block behind the work queued, or captured, on s.
func (p *Private[P]) Deallocate(ptr P, l mr.Layout, s *mr.Stream) error {
	return p.pool().Deallocate(ptr, l, s)
}

// Trim is as [Pool.Trim], but gives nothing back while a graph that has used the pool is open.
func (p *Private[P]) Trim(ctx context.Context, keep int) error { return p.pool().Trim(ctx, keep) }

// Close is as [Pool.Close]. Over a [Pool], it may come before the graphs are closed: that pool takes the memory back
// afterwards, when it is trimmed, closed or out of memory.
func (p *Private[P]) Close() error { return p.pool().Close() }

// Stats returns the pool's figures.
func (p *Private[P]) Stats() mr.Stats { return p.pool().Stats() }

// ResetStats starts some figures afresh.
func (p *Private[P]) ResetStats(which mr.Reset) { p.pool().ResetStats(which) }

// Lookup returns the live block that holds ptr.
func (p *Private[P]) Lookup(ptr P) (mr.Block[P], bool) { return p.pool().Lookup(ptr) }

// Segments returns the pool's chunks in address order, marked with its number.
func (p *Private[P]) Segments() []mr.Segment { return p.pool().Segments() }

// Lend is as [Pool.Lend].
func (p *Private[P]) Lend(ptr P) (mr.Loan, error) { return p.pool().Lend(ptr) }

// Upstream returns the resource that chunks come from.
func (p *Private[P]) Upstream() mr.MemoryResource[P] { return p.pool().Upstream() }

// Number tells the pool from the process's other private pools, as in [mr.Segment]. The first is 1.
func (p *Private[P]) Number() int {
	if private := p.pool().engine().private; private != nil {
		return private.number
	}
	return 0
}

// Graphs returns how many graphs use the pool: those that have allocated or freed in it, and are open or still running.
func (p *Private[P]) Graphs() int {
	e := p.pool().engine()
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.inGraphs() {
		return 0
	}
	return len(e.private.graphs)
}

// inGraphs forgets the graphs that are done, and reports whether any is left.
func (e *engine) inGraphs() bool {
	if e.private == nil || len(e.private.graphs) == 0 {
		return false
	}
	e.private.graphs = slices.DeleteFunc(e.private.graphs, func(f mr.Fence) bool {
		done, _ := finished(f) // one that cannot be read may still run
		return done
	})
	if len(e.private.graphs) == 0 {
		for _, ch := range e.chunks().list {
			ch.captured = false
		}
	}
	return len(e.private.graphs) > 0
}

// chunks returns a private pool's backing.
func (e *engine) chunks() *chunks { return e.backing.(*chunks) }

// noteGraphs brings the list of graphs up to date before a call on s.
func (e *engine) noteGraphs(s *mr.Stream) error {
	if e.private == nil {
		return nil
	}
	e.inGraphs()
	if !s.Capturing() {
		return nil
	}
	e.holdOutsideFrees(e.laneOf(s))
	f, err := s.Fence()
	if err == nil && !slices.Contains(e.private.graphs, f) {
		e.private.graphs = append(e.private.graphs, f)
	}
	return err
}

// holdOutsideFrees keeps a capturing lane's blocks from the capture if work from before it may still use them.
// The graph may be launched on another stream, which does not follow that work.
func (e *engine) holdOutsideFrees(ln *lane) {
	f := ln.outside
	ln.outside = mr.Fence{}
	if done, _ := finished(f); done { // one that cannot be read may still run
		return
	}
	for id := range e.table.From(ln.heap, 0) {
		e.table.Hold(id)
		e.held = append(e.held, heldBlock{id, f})
		e.stats.Pending += e.table.At(id).Size
	}
}

// noteCaptured marks the chunk of a block that is allocated or freed on s, if that is in a capture.
func (e *engine) noteCaptured(id blocks.ID, s *mr.Stream) {
	if e.private != nil && s.Capturing() {
		e.chunks().chunkAt(e.table.At(id).Addr).captured = true
	}
}

// graphsForbid reports whether a launch might overwrite a block at addr that is allocated on s.
func (e *engine) graphsForbid(addr int, s *mr.Stream) bool {
	return e.private != nil && !s.Capturing() && e.chunks().chunkAt(addr).captured
}

// awaitGraphs waits for the last launches, if every graph is closed.
func (e *engine) awaitGraphs(ctx context.Context) error {
	if !e.inGraphs() || slices.ContainsFunc(e.private.graphs, mr.Fence.HeldByGraph) {
		return nil
	}
	return e.waitAll(ctx, slices.Clone(e.private.graphs))
}

// outlivesClose reports whether a pool upstream will finish closing this one.
func (e *engine) outlivesClose() bool { return e.private != nil && e.private.parent != nil }

func (e *engine) trimChildren(ctx context.Context) (err error) {
	for _, child := range e.children {
		e.unlocked(func() {
			child.mu.Lock()
			defer child.mu.Unlock()
			err = errors.Join(err, child.trim(ctx, 0))
		})
	}
	return err
}

// yield gives a private pool's idle chunks to its parent, if it may, and reports whether there were any.
// It takes the lock.
func (e *engine) yield() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed && !e.private.yield || e.inGraphs() {
		return false
	}
	before := e.stats.Reserved.Current
	_ = e.collect(nil, true) // a failure only means that the parent stays out of memory
	_ = e.backing.shrink(0)
	return e.stats.Reserved.Current < before
}

// leaveParent lets the parent forget a private pool that is closed and empty.
func (e *engine) leaveParent() {
	if !e.outlivesClose() || !e.closed || e.stats.Reserved.Current > 0 {
		return
	}
	parent := e.private.parent
	e.private.parent = nil
	e.unlocked(func() {
		parent.mu.Lock()
		defer parent.mu.Unlock()
		parent.children = without(parent.children, e)
	})
}
