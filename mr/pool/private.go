package pool

// A private pool is the same engine over chunks, with three differences. It serves capturing streams, whose caches work
// as usual since a graph keeps the order of a stream. It keeps the graphs that have used it in an mr.GraphGroup, and
// gives nothing back until all are done. And until then, it allocates nothing outside a capture from a chunk that a
// capture has allocated from, since a launch could overwrite such a block.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// A Private is a pool for graphs: it may allocate on a stream in [mr.Stream.Capture], and its addresses stay valid for
// as long as any graph that has used it.
//
// What one capture frees, the next may reuse. So the launches of graphs that share a pool are ordered one after
// another, and a buffer that lies in another graph's scratch gives [mr.ErrOverwritten] between that graph's launch and
// its own next write. Blocks allocated outside a capture are never overwritten. Export refuses a block that another
// graph may overwrite.
//
// Trim gives nothing back while a graph that has used the pool is open. Over a [Pool], Close may come before the graphs
// are closed: that pool takes the memory back afterwards, when it is trimmed, closed or out of memory.
type Private[P mr.Pointer] struct{ typedEngine[P] }

// PrivateOptions configure a [Private] pool.
type PrivateOptions struct {
	// MaxSize caps the bytes reserved; 0 means no cap.
	MaxSize int
	// NoSplit gives every block a chunk of its own, which is later reused whole.
	NoSplit bool
	// Yield lets a [Pool] upstream take this pool's idle chunks when it runs out of memory, unless a graph uses them.
	Yield bool
}

// privateState is what the engine of a Private pool has beyond that of a Pool.
type privateState struct {
	number         int
	chunks         *chunks
	noSplit, yield bool
	leaveParent    func() // nil if there is no parent, or once this pool is closed and empty
	graphs         mr.GraphGroup
	anyCaptured    bool // some chunk is marked as captured
	checkpointed   bool // a checkpoint may need any chunk, so none is of no more use
}

var lastPrivate atomic.Int64

// NewPrivate makes a private pool that takes chunks from upstream, which is usually the program's ordinary pool.
func NewPrivate[P mr.Pointer](upstream mr.MemoryResource[P], opts PrivateOptions) (*Private[P], error) {
	p := new(Private[P])
	c, err := p.initChunks(upstream, Options{MaxSize: opts.MaxSize})
	if err != nil {
		return nil, err
	}
	p.private = &privateState{number: int(lastPrivate.Add(1)), chunks: c, noSplit: opts.NoSplit, yield: opts.Yield}
	p.properties.Ending, p.properties.ServesGraphs = max(p.properties.Ending, mr.EndsOnRequest), true
	p.properties.Fills = false // it takes its chunks in host order
	if below, ok := mr.As[interface{ pagedBacking() *pages }](upstream); ok && !mr.PropertiesOf(upstream).Owned() {
		c.parent = below.pagedBacking() // an owner in between would end each allocation by itself
	}
	if parent, ok := mr.As[Parent](upstream); ok {
		p.mu.Lock() // the parent may call at once
		defer p.mu.Unlock()
		p.private.leaveParent = parent.AddChild(p.asChild())
	}
	return p, nil
}

// SetYield switches the option Yield on or off.
func (p *Private[P]) SetYield(on bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.private.yield = on
}

// SetNoSplit switches the option NoSplit on, for good. Chunks that are split already stay so, but no block is split
// again.
func (p *Private[P]) SetNoSplit() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.private.noSplit = true
}

// Number tells the pool from the process's other private pools, as in [mr.Segment]. The first is 1.
func (p *Private[P]) Number() int { return p.private.number }

// Graphs returns how many graphs use the pool: those that have allocated or freed in it, and are open or still running.
func (p *Private[P]) Graphs() int { return len(p.private.graphs.Graphs()) }

// usedByGraphs reports whether any graph that has used the pool may still run. If none may, it clears the chunks'
// captured flags, so that they serve any request again.
func (e *engine) usedByGraphs() bool {
	if e.private == nil {
		return false
	}
	if e.private.graphs.Active() {
		return true
	}
	if e.private.anyCaptured {
		e.private.anyCaptured = false
		for _, ch := range e.private.chunks.list {
			ch.captured = false
		}
	}
	return false
}

// noteGraphs brings a private pool's graphs up to date before a call on s, and returns the fence of s's graph, if any.
func (e *engine) noteGraphs(s *mr.Stream) (mr.Fence, error) {
	if e.usedByGraphs(); e.private == nil || !s.Capturing() {
		return mr.Fence{}, nil
	}
	e.holdFreesBeforeCapture(e.cacheOf(s))
	e.private.graphs.Join(s, 0, 0)
	return s.ReuseFence()
}

// holdFreesBeforeCapture makes the blocks in a capturing stream's cache pending, if work from before the capture may
// still use them. The graph may be launched on another stream, which does not follow that work.
func (e *engine) holdFreesBeforeCapture(cache *streamCache) {
	f := cache.lastUncapturedFree
	cache.lastUncapturedFree = mr.Fence{}
	if done, _ := f.Done(); done { // one that cannot be read may still run
		return
	}
	for id := range e.table.From(cache.heap, 0) {
		e.table.Hold(id)
		e.holdUntil(f, id, cache.stream)
	}
}

// noteCaptured adds a block that has been allocated on s to the memory of s's graph, if it has one.
func (e *engine) noteCaptured(id blocks.ID, s *mr.Stream) {
	if b := e.table.At(id); e.private != nil && s.Capturing() {
		e.private.chunks.chunkAt(b.Addr).captured, e.private.anyCaptured = true, true
		e.private.graphs.Join(s, driver.Addr(b.Addr), b.Want)
	}
}

// noteFreed makes later launches follow the work on a block that is being freed behind f, if they may write to it.
func (e *engine) noteFreed(id blocks.ID, s *mr.Stream, f mr.Fence) {
	if e.launchMayOverwrite(e.table.At(id).Addr, s) {
		e.private.graphs.Follow(f)
	}
}

// launchMayOverwrite reports whether a graph's launch might overwrite a block at addr that is allocated on s.
func (e *engine) launchMayOverwrite(addr int, s *mr.Stream) bool {
	return e.private != nil && !s.Capturing() && e.private.chunks.chunkAt(addr).captured
}

// awaitGraphs waits for the last launches, if every graph is closed.
func (e *engine) awaitGraphs(ctx context.Context) error {
	if e.private == nil {
		return nil
	}
	graphs := e.private.graphs.Graphs()
	if len(graphs) == 0 || slices.ContainsFunc(graphs, mr.Fence.Held) {
		return nil
	}
	return e.waitOnHost(ctx, graphs...)
}

// hasParent reports whether the pool is private and still registered with a Parent, which will finish closing it.
func (e *engine) hasParent() bool { return e.private != nil && e.private.leaveParent != nil }

func (e *engine) trimChildren(ctx context.Context) (err error) {
	for _, child := range e.children {
		e.unlocked(func() { err = errors.Join(err, child.Trim(ctx)) })
	}
	return err
}

// yield gives a private pool's idle chunks to its parent, if it may, and reports whether there were any.
// It takes the lock.
func (e *engine) yield() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed && !e.private.yield || e.usedByGraphs() {
		return false
	}
	before := e.stats.Reserved.Current
	_ = e.collect(nil, everyCache) // a failure only means that the parent stays out of memory
	_ = e.backing.shrink(context.Background(), 0)
	return e.stats.Reserved.Current < before
}

// leaveParent lets the parent forget a private pool that is closed and empty.
func (e *engine) leaveParent() {
	if !e.hasParent() || !e.closed || e.stats.Reserved.Current > 0 {
		return
	}
	leave := e.private.leaveParent
	e.private.leaveParent = nil
	e.unlocked(leave)
}
