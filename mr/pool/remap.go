package pool

// Taking pages away from their addresses, to move them or to give them back. Only pages that lie wholly within a free
// block are ever taken, so nothing that is live, exported or held for a graph moves.
//
// Where a page may have two addresses, it can move while earlier work still uses the old one: the new owner's stream
// waits for that work, and the old address stays mapped until the work is done. Elsewhere only idle pages move.

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// wholePages returns the part of a range that is whole pages.
func (p *pages) wholePages(addr, end int) (from, to int) {
	from = units.RoundUp(addr, p.size)
	return from, max(from, end&^(p.size-1))
}

func (p *pages) releasable(run blocks.Run) int {
	from, to := p.wholePages(run.Addr, run.End)
	return to - from
}

// canMoveBusy excludes a volatile stream, which has no fence to cover what is left over of a moved page.
func (p *pages) canMoveBusy(s *mr.Stream) bool { return p.alias && s != nil && !s.Volatile() }

// movableBlocks returns the free blocks whose pages could move to s, and how many pages that is. Idle blocks come first
// and other streams' last. Within each cache, large blocks come first, which makes the fewest gaps.
func (p *pages) movableBlocks(s *mr.Stream) (donors []blocks.ID, count int) {
	add := func(cache *streamCache) {
		before := len(donors)
		for id := range p.table.From(cache.heap, p.size) {
			b := p.table.At(id)
			if from, to := p.wholePages(b.Addr, b.End()); to > from {
				donors, count = append(donors, id), count+(to-from)/p.size
			}
		}
		slices.Reverse(donors[before:])
	}
	add(p.idle)
	if !p.canMoveBusy(s) {
		return donors, count
	}
	own := p.cacheOf(s)
	add(own)
	for _, cache := range p.caches {
		if cache != own && cache != p.idle && p.canWaitFor(cache.heap.Young(), s) {
			add(cache)
		}
	}
	return donors, count
}

// evict adds pages of the donor blocks to supply until its length is need, and orders s after the work on those pages.
// The donors must have enough pages.
func (p *pages) evict(supply []driver.Page, need int, donors []blocks.ID, s *mr.Stream) ([]driver.Page, error) {
	if len(supply) == need {
		return supply, nil
	}
	p.stats.Retries++
	fences := map[blocks.Owner]mr.Fence{}
	for ; len(supply) < need; donors = donors[1:] {
		owner := p.table.At(donors[0]).Owner
		if _, awaited := fences[owner]; !awaited {
			f, err := p.waitFor(owner, s)
			if err != nil {
				return supply, err
			}
			fences[owner] = f
		}
		taken := p.takePages(donors[0], need-len(supply), fences[owner])
		supply = append(supply, taken...)
		p.stats.Moved += len(taken) * p.size
	}
	if err := p.unmapAndRelease(); err != nil && !p.alias {
		return supply, err
	}
	return supply, nil
}

// takePages makes stale at most limit pages of a free block, next to a gap if it has one, and returns them.
func (p *pages) takePages(id blocks.ID, limit int, f mr.Fence) []driver.Page {
	b := p.table.At(id)
	from, to := p.wholePages(b.Addr, b.End())
	if p.table.At(b.Left).Owner == blocks.Gap {
		to = min(to, from+limit*p.size)
	} else {
		from = max(from, to-limit*p.size)
	}
	return p.makeStale(p.table.Cut(id, from, to, b.Owner), f)
}

// makeStale sets a held block to be unmapped once f is done, and returns its pages.
func (p *pages) makeStale(id blocks.ID, f mr.Fence) []driver.Page {
	b := p.table.At(id)
	b.Tag = tagStale
	p.stale.Add(f, id)
	under := p.pagesUnder(b.Addr, b.Size)
	for _, page := range under {
		p.staleUses[page]++
	}
	return under
}

// releaseLater lists pages for unmapAndRelease to release.
func (p *pages) releaseLater(unwanted []driver.Page) {
	p.unwanted = append(p.unwanted, unwanted...)
	p.stats.Pending += len(unwanted) * p.size
	if f := p.stale.Fence(); len(unwanted) > 0 && f != (mr.Fence{}) { // the pages go only once they are unmapped
		p.pending.Add(f, pendingBlock{})
	}
}

// unmapAndRelease unmaps the stale blocks whose work is done, and releases the unwanted pages that are mapped nowhere.
func (p *pages) unmapAndRelease() (err error) {
	err = p.stale.SweepAll(func(id blocks.ID) { p.unmappable = append(p.unmappable, id) })
	p.unmappable = slices.DeleteFunc(p.unmappable, func(id blocks.ID) bool {
		failure := p.unmap(id)
		err = cmp.Or(err, failure)
		return failure == nil
	})
	p.unwanted = slices.DeleteFunc(p.unwanted, func(page driver.Page) bool {
		if p.staleUses[page] > 0 {
			return false
		}
		if failure := p.pager.ReleasePage(page); failure != nil {
			err = cmp.Or(err, failure)
			return false
		}
		p.stats.Pending -= p.size
		p.stats.Reserved.Remove(p.size)
		p.stats.Segments.Remove(1)
		return true
	})
	return err
}

// unmap turns a stale block into a gap, from the top down. If it fails, the block is what is still mapped.
func (p *pages) unmap(id blocks.ID) error {
	b := *p.table.At(id)
	for i, page := range slices.Backward(p.pagesUnder(b.Addr, b.Size)) {
		addr := b.Addr + i*p.size
		if err := p.pager.Unmap(driver.Addr(addr), p.size); err != nil {
			p.table.Cut(id, b.Addr, addr+p.size, blocks.Gap)
			return err
		}
		if p.staleUses[page]--; p.staleUses[page] == 0 {
			delete(p.staleUses, page)
		}
	}
	p.table.Put(id, blocks.Gap)
	return nil
}

func (p *pages) shrink(keep int) error {
	donors, _ := p.movableBlocks(nil)
	for _, id := range donors {
		excess := p.stats.Reserved.Current - len(p.unwanted)*p.size - keep
		if excess <= 0 {
			break
		}
		p.releaseLater(p.takePages(id, units.RoundUp(excess, p.size)/p.size, mr.Fence{}))
	}
	if err := p.unmapAndRelease(); err != nil || !p.closed || p.stats.Reserved.Current > 0 || p.span == 0 {
		return err
	}
	return p.giveBackRange()
}

// giveBackRange frees the addresses and the device's context of a pool that is closed and has no pages left.
func (p *pages) giveBackRange() (err error) {
	if err := p.pager.Unreserve(driver.Addr(p.base), p.span); err != nil {
		return err
	}
	p.span = 0
	p.table.RemoveSegment(p.segment)
	p.unlocked(func() { err = p.release() })
	return err
}
