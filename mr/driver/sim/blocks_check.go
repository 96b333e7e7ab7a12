package sim

// The checks of work against the blocks that it touches.

import (
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// checkBlocks reports work that touches a watched block without lying within a live one, or that strays into padding.
// It returns whether the work does.
func (g *GPU) checkBlocks(w work) bool {
	for i, o := range w.operands {
		if o.Size == 0 {
			continue
		}
		stray, strayed := g.strayedBlock(o.Range, w.views[i][0].region)
		if !strayed {
			continue
		}
		used := w.site
		if used == nil {
			used = callers()
		}
		switch b := stray; {
		case g.calledFrom(watching|housekeeping, used): // an allocator may clear, poison or guard its own memory
		case b.Addr > o.Addr && b.freed != nil:
			g.report("out of bounds: %v, used%v\n\trun into a block freed%v", o.Range, used, b.freed.site)
		case b.freed != nil:
			g.report("use after free: %v are used%v\n\tand were freed%v", o.Range, used, b.freed.site.orElse(" before"))
		default:
			g.report("out of bounds: %v, used%v\n\tare not within the block of %v allocated%v",
				o.Range, used, b.Range, b.allocated.orElse(" earlier"))
		}
		return true
	}
	return false
}

// strayedBlock returns a block that a range of a region has no right to touch, or that it overruns.
func (g *GPU) strayedBlock(r Range, in *region) (watchedBlock, bool) {
	if b := g.blockPaddedOver(r.Addr); b != nil {
		return *b, true
	}
	for b := range g.blocksIn(r) {
		if !b.usable() || !b.holds(r) && (!b.adjoins || !g.inAdjoinedChunks(r, b.allocator)) {
			return *b, true
		}
	}
	asked := Range{driver.Addr(in.base), in.size - in.padding}
	return watchedBlock{Range: asked, allocated: in.site}, g.config.Races && in.padding > 0 && !asked.holds(r)
}

// usable reports whether new work may use the block.
func (b *watchedBlock) usable() bool { return b.freed == nil || b.freed.exported }

// blockPaddedOver returns the live block whose padding, up to the alignment, holds addr, or nil.
func (g *GPU) blockPaddedOver(addr driver.Addr) *watchedBlock {
	for b := range g.blocksIn(Range{addr &^ (alignment - 1), 1}) {
		if b.freed != nil || b.allocator.fromOutside || b.end() > addr {
			continue
		}
		// An arena packs small blocks closer than that.
		if next := g.innermostBlockAt(int(addr)); next == nil || !next.usable() || next.holds(b.Range) {
			return b
		}
	}
	return nil
}

// inAdjoinedChunks reports whether live chunks of one allocator cover a range.
func (g *GPU) inAdjoinedChunks(r Range, a *allocator) bool {
	isLiveChunk := func(b *watchedBlock) bool { return b.allocator == a && b.adjoins && b.freed == nil }
	covered := 0
	for span := range g.watched.Within(r.bounds()) {
		if slices.ContainsFunc(span.Value, isLiveChunk) {
			covered += span.Hi - span.Lo
		}
	}
	return covered == r.Size
}

// checkGraphBlocks reports the launch of captured work on a block that has been freed since, and not kept for it.
// It returns whether there is any.
func (g *GPU) checkGraphBlocks(captured []work) bool {
	for _, w := range captured {
		for _, o := range w.operands {
			for b := range g.blocksIn(o.Range) {
				switch {
				case b.freed != nil && !b.freed.held:
					g.report("use after free: a graph that is launched%v\n\tuses %v, captured%v\n\twhich were freed%v",
						callers(), o.Range, w.site.orElse(" earlier"), b.freed.site.orElse(" before"))
				case b.freed == nil && b.number > w.blocks && !b.sharedWithGraphs:
					g.report("use after free: a graph that is launched%v\n\tuses %v, captured%v\n"+
						"\twhich have since been handed out again%v", callers(), o.Range, w.site.orElse(" earlier"), b.allocated)
				default:
					continue
				}
				return true
			}
		}
	}
	return false
}
