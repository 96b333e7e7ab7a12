package pool

// What a growable block has mapped beyond its size is cached, like any freed memory. The block grows back into it, and
// after a free the next growable block takes it over, both with no driver call. No other block can use it, so the pool
// gives it back once the work on it is done: at a trim, when it is full, and before it grows beside too much of it.

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A pool with room to grow keeps 1/spareShare of its size for growable blocks to grow back into, or ampleSpare.
const spareShare, ampleSpare = 8, 64 << 20

// fenceOn returns the fence of uses that have no streams, and so cannot fail.
func fenceOn(uses *mr.Uses) mr.Fence {
	f, _ := uses.Fence(nil)
	return f
}

// needs returns how many bytes from its start a reservation must keep. It forgets the holds that have ended.
func (g *growable) needs() int {
	if g.heldTo > 0 && !fenceOn(&g.holds).Held() {
		g.addWork(fenceOn(&g.holds))
		g.holds.Clear()
		g.heldTo = 0
	}
	return max(g.allocated(), g.growingTo, g.heldTo)
}

// idle reports whether no work uses the bytes beyond the block's size, bar that of the graphs that hold some.
func (g *growable) idle() (bool, error) {
	done, err := fenceOn(&g.work).Done()
	if done {
		g.work.Clear()
	}
	return done, err
}

// wholeBeyond returns the bytes of a reservation's pieces that lie wholly beyond a size.
func (p *pages) wholeBeyond(g *growable, size int) int {
	if size >= g.mapped {
		return 0
	}
	return p.wholePieces(g.base+size, g.base+g.mapped)
}

func (p *pages) listRoomy(g *growable) {
	if !g.listed {
		g.listed, p.growables.roomy = true, append(p.growables.roomy, g)
	}
}

// payWithSpare gives back about size bytes of spare pieces before a growth, if there are too many.
func (p *pages) payWithSpare(size int) (paid int) {
	before := p.surplus
	if len(p.growables.roomy) > 0 && before > max(ampleSpare, p.stats.Reserved.Current/spareShare) {
		_ = p.releaseSpare(context.Background(), size, false) // Trim reports a failure
	}
	return max(before-p.surplus, 0)
}

// payForGrowable gives back idle memory for the size bytes that a growable block is about to map, so that the pool does
// not grow beside it.
func (p *pages) payForGrowable(size int) {
	all := &p.growables
	if size -= p.payWithSpare(size); size <= 0 {
		return
	}
	if all.paidAhead < size && !all.heapNeedsIdle && p.cached() > leastWaste {
		before := p.stats.Reserved.Removed
		if _ = p.collect(nil, reachFor(size)); p.ready() == nil { // a failure only leaves the pool larger
			_ = p.releaseIdlePieces(context.Background(), size-all.paidAhead)
		}
		released := max(p.stats.Reserved.Removed-before, 0)
		all.paidAhead, all.tookIdle = all.paidAhead+released, all.tookIdle || released > 0
	}
	all.paidAhead = max(all.paidAhead-size, 0)
}

// releaseSpare gives back at least excess bytes of spare pieces, if so many are idle, and the addresses of the freed
// blocks that have none left. Unless it is thorough, it looks at only a few blocks, and spares what they have
// inherited while the pool is within half as much again as was ever live.
func (p *pages) releaseSpare(ctx context.Context, excess int, thorough bool) (err error) {
	if p.sleep.isAsleep() && (!p.noPieces || len(p.turn) > 0) { // a sleep or a wake counts on them as they are
		return nil
	}
	all := &p.growables
	visits := len(all.roomy)
	peak := max(p.stats.Allocated.Peak, p.table.Bytes.Peak)
	oversized := p.stats.Reserved.Current+excess > peak+peak/2
	if !thorough {
		visits = min(visits, leastReach)
	}
	for ; visits > 0 && excess > 0; visits-- {
		g := all.roomy[0]
		all.roomy, g.listed = all.roomy[1:], false
		if needs := g.needs(); p.wholeBeyond(g, needs) > 0 && (thorough || !g.inherited || oversized) {
			idle, failure := g.idle()
			if !idle && thorough && !g.awaited { // so that a trim or a refused request can wait for it
				p.pending.Add(fenceOn(&g.work), pendingBlock{})
				g.awaited = true
			}
			for err = cmp.Or(err, failure); idle && excess > 0 && p.wholeBeyond(g, needs) > 0; {
				last, _ := p.mapped.At(g.base + g.mapped - 1)
				p.setMapped(g, last.Lo-g.base)
				p.discard(last.Lo, last.Hi)
				excess -= last.Hi - last.Lo
			}
		}
		if p.wholeBeyond(g, g.allocated()) > 0 {
			p.listRoomy(g)
		}
	}
	return cmp.Or(err, p.unmapAndRelease(ctx, false), p.unreserveFreed())
}

// unreserveFreed gives back the addresses of the freed blocks that have no pieces, and that nothing holds.
func (p *pages) unreserveFreed() error {
	var empty []*growable
	p.growables.freed = slices.DeleteFunc(p.growables.freed, func(g *growable) bool {
		unused := g.mapped == 0 && g.needs() == 0 && !p.anyMapped(g.base, g.base+g.span)
		if unused {
			empty = append(empty, g)
		}
		return unused
	})
	if len(empty) == 0 {
		return nil
	}
	defer p.beginCall(0, 0)()
	err := retryEach(context.Background(), &empty, func(g *growable) error {
		p.growables.all.Delete(g.base, g.base+g.span) // first, since the driver may hand out the addresses again
		err := p.unreserve(g.base, g.span)
		if err != nil {
			p.growables.all.Put(g.base, g.base+g.span, g)
		}
		return err
	})
	p.growables.freed = append(p.growables.freed, empty...)
	return err
}

// countSurplus adds to the figures what growable blocks have mapped beyond their sizes.
func (p *pages) countSurplus(s *mr.Stats) {
	for span := range p.growables.all.All() {
		g := span.Value
		g.needs()
		held := min(max(g.allocated(), g.heldTo), g.mapped)
		s.Pending += held - g.allocated()
		s.Cached += g.mapped - held
		s.Fragmented += g.mapped - held - p.wholeBeyond(g, held)
	}
}

// withGrowableSegments adds a segment for each growable block to a list, which stays in address order.
func (p *pages) withGrowableSegments(list []mr.Segment, empty mr.Segment) []mr.Segment {
	for span := range p.growables.all.All() {
		g, segment := span.Value, empty
		g.needs()
		segment.Addr = driver.Addr(g.base)
		add := func(end int, span mr.Span) {
			if end = min(end, g.mapped); end > segment.Size {
				span.Addr, span.Size = segment.Addr+driver.Addr(segment.Size), end-segment.Size
				segment.Spans, segment.Size = append(segment.Spans, span), end
			}
		}
		add(g.allocated(), mr.Span{State: mr.SpanLive, Requested: g.layout.Size})
		add(g.heldTo, mr.Span{State: mr.SpanPending})
		add(g.mapped, mr.Span{State: mr.SpanCached})
		list = append(list, segment)
	}
	slices.SortStableFunc(list, func(a, b mr.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return list
}
