package sim

// The blocks of watched allocators, and the checks as they change hands. A freed block stays on record until its bytes
// are handed out again or given back, so that a later use can be traced to the free.

import (
	"iter"
	"slices"

	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

type watchedBlock struct {
	Range
	allocator *allocator
	number    int // GPU.blocksMade once it was made
	allocated site
	lifetime  *lifetime
	freed     *blockFree // nil while it is live

	borrowsLifetime  bool // the lifetime is another block's, and does not end with this one
	sharedWithGraphs bool // its allocator knows that earlier graphs may use the same bytes
	adjoins          bool // it is a chunk of mapped pages, which a sub-allocator may use as one with the next
}

type blockFree struct {
	stream *stream
	after  clock
	site   site

	held     bool // the allocator may be keeping the block for a graph or an export
	exported bool // it is keeping the block for an export, whose holder may go on using it
}

func (a *allocator) newBlock(r Range) *watchedBlock {
	g := a.gpu
	g.blocksMade++
	b := &watchedBlock{Range: r, allocator: a, number: g.blocksMade, allocated: g.site()}
	b.lifetime = g.newLifetime(b.allocated)
	return b
}

// blockAt returns the allocator's block that starts at addr, live or freed, or nil.
func (a *allocator) blockAt(addr driver.Addr) *watchedBlock {
	for b := range a.gpu.blocksIn(Range{addr, 1}) {
		if b.allocator == a && b.Addr == addr {
			return b
		}
	}
	return nil
}

// innermostBlockAt returns the block that was last handed out at an address, or nil.
func (g *GPU) innermostBlockAt(addr int) *watchedBlock {
	if span, _ := g.watched.At(addr); len(span.Value) > 0 {
		return span.Value[len(span.Value)-1]
	}
	return nil
}

func (g *GPU) blocksIn(r Range) iter.Seq[*watchedBlock] {
	return func(yield func(*watchedBlock) bool) {
		for span := range g.watched.Within(r.bounds()) {
			for _, b := range span.Value {
				if !yield(b) {
					return
				}
			}
		}
	}
}

// addBlock makes b the innermost block in a range. What any allocator knows as freed there is out of date: the memory
// has gone upstream, and is handed out again.
func (g *GPU) addBlock(b *watchedBlock, r Range) {
	lo, hi := r.bounds()
	g.watched.Update(lo, hi, func(blocks []*watchedBlock) []*watchedBlock {
		stale := func(old *watchedBlock) bool { return old.allocator == b.allocator || old.freed != nil }
		return append(slices.DeleteFunc(slices.Clone(blocks), stale), b)
	})
	g.mergeSpans(lo, hi)
}

// replaceBlock puts one block in the place of another within a range.
func (g *GPU) replaceBlock(r Range, old, with *watchedBlock) {
	for _, span := range slices.Collect(g.watched.Within(r.bounds())) {
		if i := slices.Index(span.Value, old); i >= 0 {
			g.watched.Put(span.Lo, span.Hi, slices.Replace(slices.Clone(span.Value), i, i+1, with))
		}
	}
}

// mergeSpans joins the neighbours in a range that have the same blocks, or reuse would cut the record ever finer.
func (g *GPU) mergeSpans(lo, hi int) {
	all := slices.Collect(g.watched.Within(lo, hi))
	if len(all) < 2 {
		return
	}
	if first, ok := g.watched.At(lo); ok {
		all[0].Lo = first.Lo
	}
	for i, span := range all[1:] {
		if last := all[i]; last.Hi == span.Lo && slices.Equal(last.Value, span.Value) {
			all[i+1].Lo = last.Lo
			g.watched.Put(last.Lo, span.Hi, span.Value)
		}
	}
}

func (g *GPU) forgetBlocks(r Range, forget func(*watchedBlock) bool) {
	for _, span := range slices.Collect(g.watched.Within(r.bounds())) {
		if kept := slices.DeleteFunc(slices.Clone(span.Value), forget); len(kept) > 0 {
			g.watched.Put(span.Lo, span.Hi, kept)
		} else {
			g.watched.Delete(span.Lo, span.Hi)
		}
	}
}

// forgetFreedBlocks is for addresses that lose their page. Their live blocks stay watched, since a pool that sleeps
// maps other pages there later. An arena's may have ended unseen.
func (g *GPU) forgetFreedBlocks(r Range) {
	g.forgetBlocks(r, func(b *watchedBlock) bool { return b.freed != nil || b.allocator.Arena })
}

// handOut records the bytes that the block at addr gains as it grows from one size to another. A new one grows from 0.
func (a *allocator) handOut(addr driver.Addr, from, to int, o witness.Order) {
	g := a.gpu
	gained := a.newBlock(Range{addr + driver.Addr(from), to - from})
	region := g.regionAt(gained.Addr)
	if region == nil {
		return // plain host memory, or a fault that its first use will show
	}
	s, known := g.streamOf(o)
	if region.memory.host != nil && !a.Scratch {
		s = nil
	}
	a.checkHandOut(gained, s, known)
	if a.Arena {
		a.endBlocksIn(gained.Range)
	}
	b := gained
	if from > 0 {
		if b = a.blockAt(addr); b == nil || b.freed != nil {
			return // its memory has been unmapped since
		}
		b.Size = to
	} else {
		b.adjoins = region.page != nil && g.calledFrom(housekeeping, b.allocated)
		b.sharedWithGraphs = o.Held || a.fromOutside && !known
	}
	g.addBlock(b, gained.Range)
	if known && s != nil && g.config.Races && !s.tick().knownToHost() {
		for p := range g.piecesIn(gained.Range) {
			lo, hi := p.bounds()
			p.memory.history.addAllocation(lo, hi, use{s.tick(), verbAllocate, gained.allocated, b.lifetime})
		}
	}
}

// endBlocksIn ends an arena's blocks whose bytes it hands out again, which is the first sign of their end.
func (a *allocator) endBlocksIn(r Range) {
	for old := range a.gpu.blocksIn(r) {
		if old.allocator == a {
			a.gpu.endLifetime(old.lifetime)
		}
	}
}

// checkHandOut reports a block that overlaps a live one, or that s may use before earlier work on its bytes is done.
func (a *allocator) checkHandOut(b *watchedBlock, s *stream, known bool) {
	g := a.gpu
	for old := range g.blocksIn(b.Range) {
		switch {
		case old.allocator != a:
		case old.freed == nil && !a.Arena:
			g.report("overlap: %v are handed out%v\n\twhile %v are live, allocated%v",
				b.Range, b.allocated, old.Range, old.allocated.orElse(" earlier"))
			return
		case old.freed != nil && known && !old.freed.after.before(s):
			g.report("early reuse: %v are handed to %v%v\n\twhich is not ordered after their free on %v%v",
				b.Range, s, b.allocated, old.freed.stream, old.freed.site)
			return
		}
	}
	if unordered := g.usesIn(b.Range, func(u use) bool { return known && !u.before(s) }); len(unordered) > 0 {
		g.report("early reuse: %v are handed to %v%v\n\twhich is not ordered after the %v",
			b.Range, s, b.allocated, unordered[0])
	}
}

// usesIn returns the wanted uses of the memory behind a range.
func (g *GPU) usesIn(r Range, wanted func(use) bool) (uses []use) {
	for p := range g.piecesIn(r) {
		for span := range p.memory.history.uses.Within(p.bounds()) {
			for _, u := range span.Value {
				if wanted(u) {
					uses = append(uses, u)
				}
			}
		}
	}
	return uses
}

// beginFree ends the bytes that the block at addr loses as it shrinks from one size to another. A free shrinks it to 0.
// Once the allocator has answered, conclude judges the free or takes it back.
func (a *allocator) beginFree(addr driver.Addr, from, to int, o witness.Order) (conclude func(accepted bool)) {
	g := a.gpu
	whole := a.blockAt(addr)
	if whole == nil || from <= to || to >= whole.Size || to < 0 {
		return func(bool) {}
	}
	free := &blockFree{site: g.site(), held: o.Held || a.fromOutside, exported: o.Exported}
	if first := whole.freed; first != nil {
		return func(accepted bool) {
			if accepted && a.fromOutside && !a.Arena { // an owner below may have ended a pool's block first
				g.report("double free: %v are freed%v\n\tand were freed%v",
					whole.Range, free.site, first.site.orElse(" before"))
			}
		}
	}
	b := whole
	if to > 0 {
		b = g.cutOff(whole, to)
	}
	s, known := g.streamOf(o)
	if free.stream = s; known && s != nil {
		free.after = g.now(s)
	}
	b.freed = free
	var unordered []use
	if after := g.workAfter(o); known && !o.Held && !a.TracksUses {
		unordered = g.usesIn(b.Range, func(u use) bool {
			// A resource answers for its own work, as a pool does for the copies of its sleep.
			return !after.covers(u.tick) && !g.precedesFree(u, s, b.lifetime) && !g.calledFrom(housekeeping, u.site)
		})
	}
	// The next owner may get the bytes before conclude is called, and its CPU may write to them at once.
	ends := whole.lifetime != nil && !whole.borrowsLifetime
	if ends {
		whole.lifetime.ended = true
		g.settleIdle(whole.lifetime)
	}
	return func(accepted bool) {
		if !accepted {
			if ends {
				b.lifetime.ended = false
			}
			b.freed, whole.Size = nil, int(b.Addr-addr)+b.Size
			g.replaceBlock(b.Range, b, whole)
			return
		}
		// An allocator declares a block's uses as it frees the block, so only now are they all known.
		if unordered = slices.DeleteFunc(unordered, b.lifetime.declares); len(unordered) > 0 {
			on := " on " + s.String()
			if s == nil && len(o.After) > 0 { // as in a reset, whose streams have become fences
				on = ""
			}
			g.report("free under queued work: %v are freed%s%v\n\twhich is not ordered after the %v",
				b.Range, on, free.site, unordered[0])
		}
		if ends {
			g.endLifetime(b.lifetime)
		}
		if ends && b != whole { // if it grows back, its new bytes follow the old as a new block's do
			whole.lifetime = new(lifetime)
		}
		if !a.fromOutside { // else the bytes may have been handed out again by now
			g.endContents(b)
		}
	}
}

// cutOff ends a block after size bytes, and returns the rest as a block of its own.
func (g *GPU) cutOff(b *watchedBlock, size int) *watchedBlock {
	rest := *b
	rest.Range, b.Size = Range{b.Addr + driver.Addr(size), b.Size - size}, size
	g.replaceBlock(rest.Range, b, &rest)
	return &rest
}

// endContents ends the values in a freed block, and the blocks that were handed out within it, as when an arena is
// reset under an adaptor that is watched.
func (g *GPU) endContents(b *watchedBlock) {
	if !b.freed.held {
		g.noteUnwritten(b.Range)
	}
	for inner := range g.blocksIn(b.Range) {
		if inner.number > b.number && inner.freed == nil && b.holds(inner.Range) {
			inner.freed = b.freed
			g.endLifetime(inner.lifetime)
		}
	}
}
