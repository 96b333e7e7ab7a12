package pool

// A private pool's memory counts as live in the pool that it is built on. So the parent keeps a list of its children:
// to get their idle memory back, and to say in refusals, figures and snapshots what that memory really is.

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// A Parent is a resource that private pools can be built on so that it gets their idle memory back. A [Pool] is one.
type Parent interface {
	// AddChild has the parent call on the child, with no lock held, until remove is called.
	AddChild(child Child) (remove func())
}

// A Child is a cache that is built on a [Parent].
type Child struct {
	// Trim is called when the parent is trimmed or closed.
	Trim func(context.Context) error
	// Yield is called when the parent is about to refuse a request, and reports whether it gave anything back.
	Yield func() bool
	// Describe, if set, returns the child's figures, for the parent's refusals and statistics.
	Describe func() mr.PrivatePool
	// Segments, if set, returns the child's segments, for snapshots.
	Segments func() []mr.Segment
	// ResetStats, if set, starts the child's figures afresh, for a parent that reports them among its own.
	ResetStats func(mr.Reset)
}

// AddChild implements [Parent].
func (p *Pool[P]) AddChild(child Child) (remove func()) { return addTo(&p.engine, &p.children, &child) }

// Children returns the caches that are built on the pool, oldest first.
func (p *Pool[P]) Children() []Child {
	p.mu.Lock()
	defer p.mu.Unlock()
	children := make([]Child, len(p.children))
	for i, child := range p.children {
		children[i] = *child
	}
	return children
}

// asChild returns what the pool's parent may call.
func (p *Private[P]) asChild() Child {
	return Child{
		Trim: func(ctx context.Context) error { return p.Trim(ctx, 0) }, Yield: p.yield,
		Describe: p.describe, Segments: p.Segments, ResetStats: p.ResetStats,
	}
}

func (p *Private[P]) describe() mr.PrivatePool {
	return mr.PrivatePool{Number: p.Number(), Graphs: p.Graphs(), Stats: p.Stats()}
}

// nameHolders adds to r's refusal who holds the memory that is neither the caller's nor free for r. The cause is the
// error that the refusal was made from. It releases the lock to ask the children, so it comes last.
func (e *engine) nameHolders(refusal *mr.OutOfMemoryError, r *request, cause error) {
	for b, f := range e.pending.All() {
		refusal.NotePending(f, e.table.At(b.id).Size)
	}
	for _, cache := range e.caches {
		if cache.stream != r.stream && e.hasBusyBlocks(cache) {
			refusal.ForOtherStreams += e.table.Size(cache.heap)
		}
	}
	// A pool further down has the better figure, since all of this pool's memory is part of its own.
	if below, ok := errors.AsType[*mr.OutOfMemoryError](cause); !ok || below.Live+below.Cached+below.Pending == 0 {
		refusal.NoteReserved(e.stats.Reserved.Current)
	}

	children := e.children
	if len(children) == 0 {
		return
	}
	refusal.PrivatePools = slices.Clip(refusal.PrivatePools) // it may be shared with the upstream's error
	e.unlocked(func() {
		for _, child := range children {
			if child.Describe != nil {
				refusal.PrivatePools = append(refusal.PrivatePools, child.Describe())
			}
		}
	})
	idle := 0
	for _, private := range refusal.PrivatePools {
		if private.Graphs == 0 {
			idle += private.Stats.Cached - private.Stats.Fragmented
		}
	}
	if idle > 0 && refusal.Free+refusal.Cached+idle >= r.size {
		refusal.TrimmingHelps = true
	}
}
