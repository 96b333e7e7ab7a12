package pool

// Mapping pieces, with the lock released in each driver call. Meanwhile the blocks at the addresses are held,
// so no one else uses or changes them.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// populate carries out a growth, and returns a held block for its request. If that fails, the site's parts go back to
// their owners, and the pieces that it has taken are released.
func (p *pages) populate(g *growth) (blocks.ID, error) {
	r := g.request
	fences, err := p.waitForDonors(g)
	if err != nil {
		p.table.Unclaim(g.parts)
		return 0, err
	}
	busy := false // work may still use some of the pieces
	for owner := range fences {
		busy = busy || owner != p.idle.heap.Young()
	}
	spare := p.table.At(g.parts[len(g.parts)-1].ID).End() - g.addr - r.size
	if busy {
		spare = 0
	}
	defer p.beginCall(0, shareable(spare, r))()
	cache := p.cacheOf(r.stream)
	cache.claims++
	defer func() { cache.claims-- }()
	for _, part := range g.parts {
		if b := p.table.At(part.ID); part.Owner == blocks.Gap {
			b.Tag = tagStale
		} else {
			b.Tag = 0
		}
	}

	p.hold(g.donors())
	pieces, err := p.obtainPieces(g, fences)
	if err == nil {
		err = p.mapPieces(g, pieces)
	}
	if err != nil {
		released := p.stats.Reserved.Removed
		p.abandon(g, pieces, cache)
		p.countAsFree(err, released)
		return 0, err
	}
	id := p.table.Fuse(g.parts)
	p.table.At(id).Tag = 0
	if len(fences) > 0 {
		p.stats.Retries++
		_ = p.unmapAndRelease(context.Background(), false) // what it cannot undo now, it tries again next time
	}
	// The site may end in the stream's own free blocks, so the block must lie just there for the rest to be new memory.
	return p.table.Cut(id, g.addr, g.addr+r.size, p.ownerOfRest(r, busy)), nil
}

// countAsFree adds to the driver's refusal of a growth the pieces that have gone back since so many bytes had.
func (p *pages) countAsFree(err error, released int) {
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && refusal.Limit > 0 {
		refusal.Free += max(p.stats.Reserved.Removed-released, 0)
	}
}

// waitForDonors orders the request's stream after the work on a growth's donors, and returns the fences on that work.
func (p *pages) waitForDonors(g *growth) (fences map[blocks.Owner]mr.Fence, err error) {
	fences = map[blocks.Owner]mr.Fence{}
	for _, d := range g.donors() {
		if _, awaited := fences[d.owner]; !awaited {
			if fences[d.owner], err = p.waitFor(d.owner, g.request.stream); err != nil {
				return nil, err
			}
		}
	}
	return fences, nil
}

// hold gives each donor a held block of its own.
func (p *pages) hold(donors []*donor) {
	// From the top down, what is left of a free block keeps its ID, as the front of a split does.
	topDown := func(a, b *donor) int { return cmp.Compare(b.addr, a.addr) }
	for _, d := range slices.SortedFunc(slices.Values(donors), topDown) {
		d.block = p.table.Cut(d.block, d.addr, d.addr+d.size, d.owner)
		p.table.At(d.block).Tag = 0
	}
}

// obtainPieces makes the new pieces of a growth, and then takes the donors from their addresses. It returns the pieces
// in the order of the slots, or after an error those that it has.
func (p *pages) obtainPieces(g *growth, fences map[blocks.Owner]mr.Fence) (pieces []*piece, err error) {
	pieces, err = p.createPieces(g)
	for _, s := range g.slots {
		switch d := s.donor; {
		case d == nil:
		case err != nil:
			p.holdUntil(fences[d.owner], d.block, nil)
			pieces = slices.DeleteFunc(pieces, func(other *piece) bool { return other == d.piece })
		default:
			p.stats.Moved += d.size
			p.table.At(d.block).Tag = tagStale
			if p.alias {
				p.stale.Add(fences[d.owner], d.block)
			} else if err = p.unmap(d.block); err != nil {
				p.stale.Add(mr.Fence{}, d.block)
			}
		}
	}
	return pieces, err
}

// mapPieces maps pieces side by side into the gaps of a growth, and grants access to each gap with one call.
func (p *pages) mapPieces(g *growth, pieces []*piece) (err error) {
	for _, part := range g.parts {
		if part.Owner != blocks.Gap {
			continue
		}
		gap := *p.table.At(part.ID)
		if pieces, err = p.mapRun(gap.Addr, gap.End(), pieces); err != nil {
			return err
		}
	}
	return nil
}

// mapRun fills a range of addresses with the first of the pieces, grants access to it, and returns the other pieces.
func (p *pages) mapRun(start, end int, pieces []*piece) ([]*piece, error) {
	for addr := start; addr < end; pieces = pieces[1:] {
		next := pieces[0]
		p.stats.MapCalls++
		mapNext := func() error { return p.pager.Map(driver.Addr(addr), next.size, next.handle) }
		err := p.changeMappings(mapNext, func() {
			p.mapped.Put(addr, addr+next.size, next)
			next.addresses++
		})
		if err != nil {
			return nil, err
		}
		p.unlocked(func() { p.segmentChanged(addr, next.size, true) })
		addr += next.size
	}
	grant := func() error { return p.pager.Grant(driver.Addr(start), end-start, p.users...) }
	return pieces, p.changeMappings(grant, func() {})
}

// changeMappings makes a driver call with the lock released, and if that succeeds, calls record with the lock held.
// No peer is granted access in between.
func (p *pages) changeMappings(call func() error, record func()) (err error) {
	defer p.access.RUnlock()
	p.unlocked(func() {
		p.access.RLock()
		err = p.dev.Housekeep(call)
	})
	if err == nil {
		record()
	}
	return err
}

// abandon undoes a growth that has failed. The cache is that of its request's stream.
func (p *pages) abandon(g *growth, pieces []*piece, cache *streamCache) {
	for _, part := range g.parts {
		switch part.Owner {
		case blocks.Gap:
			p.abandonGap(part.ID)
		case p.idle.heap.Young():
			p.table.Put(part.ID, part.Owner)
		default: // the generations may have changed meanwhile
			p.putInCache(part.ID, cache)
		}
	}
	for _, unwanted := range pieces {
		p.releaseLater(unwanted)
	}
	if f := p.stale.Fence(); len(pieces) > 0 && f != (mr.Fence{}) { // the pieces go only once they are unmapped
		p.pending.Add(f, pendingBlock{})
	}
	_ = p.unmapAndRelease(context.Background(), true) // what it cannot undo now, it tries again next time
}

// abandonGap makes stale what has been mapped at the front of a held gap, and gives up the rest.
func (p *pages) abandonGap(id blocks.ID) {
	gap := *p.table.At(id)
	for m := range p.mapped.Within(gap.Addr, gap.End()) {
		p.stale.Add(mr.Fence{}, id)
		if m.Hi == gap.End() {
			return
		}
		id = p.table.Split(id, m.Hi)
		p.table.At(id).Tag = tagStale
	}
	p.table.Put(id, blocks.Gap)
}

func (p *pages) grantPeer(peer *mr.Device) (err error) {
	if peer == nil || peer.Backend() != p.dev.Backend() {
		return fmt.Errorf("%w: %v cannot reach memory of %v", mr.ErrWrongDevice, peer, p.dev)
	}
	p.unlocked(p.access.Lock)
	defer p.access.Unlock()
	if slices.Contains(p.users, peer.Info().Ordinal) {
		return nil
	}
	users := append(slices.Clip(p.users), peer.Info().Ordinal)
	// A grant may not span two reservations, which can lie side by side.
	var runs []spans.Span[*piece]
	for m := range p.mapped.All() {
		g, _ := p.growables.all.At(m.Lo)
		if last := len(runs) - 1; last >= 0 && runs[last].Hi == m.Lo && m.Lo != g.Lo && m.Lo != p.base {
			runs[last].Hi = m.Hi
		} else {
			runs = append(runs, m)
		}
	}
	p.unlocked(func() {
		for _, run := range runs {
			if err = p.pager.Grant(driver.Addr(run.Lo), run.Hi-run.Lo, users...); err != nil {
				return
			}
		}
		p.users = users
	})
	return err
}
