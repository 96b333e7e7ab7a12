package pool

// A piece leaves an address in two steps. Its block first turns stale, with a fence on the work that may still use the
// address. Then unmapAndRelease unmaps it. A piece that gets no new address is unwanted, and is released once it is
// mapped nowhere. Trimming, moving and undoing a failed growth all go this way, so a driver call that fails is simply
// tried again.

import (
	"cmp"
	"context"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// releaseLater has a piece released once it is mapped nowhere.
func (p *pages) releaseLater(unwanted *piece) {
	unwanted.unwanted = true
	p.stats.Pending += unwanted.size
	if unwanted.addresses == 0 {
		p.unwanted = append(p.unwanted, unwanted)
	}
}

// unmapAndRelease unmaps the stale blocks whose work is done, and releases the unwanted pieces that are mapped nowhere,
// until ctx ends. Unless it is thorough, it polls only a few streams.
func (p *pages) unmapAndRelease(ctx context.Context, thorough bool) (err error) {
	sweep := p.stale.Sweep
	if thorough {
		sweep = p.stale.SweepAll
	}
	err = sweep(func(id blocks.ID) { p.unmappable = append(p.unmappable, id) })
	if len(p.unmappable)+len(p.strays)+len(p.unwanted) == 0 {
		return err
	}
	defer p.beginCall(0, 0)()
	err = cmp.Or(err, retryEach(ctx, &p.unmappable, p.unmap), retryEach(ctx, &p.strays, p.unmapAt))
	return cmp.Or(retryEach(ctx, &p.unwanted, p.releasePiece), err)
}

// retryEach takes the items from a list, which others may add to while do runs, and puts back those that are not done.
func retryEach[T any](ctx context.Context, list *[]T, do func(T) error) (first error) {
	items := *list
	*list = nil
	for _, item := range items {
		err := ctx.Err()
		if err == nil {
			err = do(item)
		}
		if first = cmp.Or(first, err); err != nil {
			*list = append(*list, item)
		}
	}
	return first
}

// unmap turns the stale block of one mapping into a gap.
func (p *pages) unmap(id blocks.ID) error {
	err := p.unmapAt(p.table.At(id).Addr)
	if err == nil {
		p.table.Put(id, blocks.Gap)
	}
	return err
}

// unmapAt undoes the mapping at an address.
func (p *pages) unmapAt(addr int) error {
	m, _ := p.mapped.At(addr)
	p.stats.UnmapCalls++
	err := p.changeMappings(func() error { return p.pager.Unmap(driver.Addr(m.Lo), m.Value.size) }, func() {
		p.mapped.Delete(m.Lo, m.Hi)
	})
	if err != nil {
		return err
	}
	p.unmapping.Add(m.Lo, m.Hi)
	p.unlocked(func() { p.segmentChanged(m.Lo, m.Value.size, false) })
	p.unmapping.Delete(m.Lo, m.Hi)
	if m.Value.addresses--; m.Value.addresses == 0 && m.Value.unwanted {
		p.unwanted = append(p.unwanted, m.Value)
	}
	return nil
}

func (p *pages) releasePiece(unwanted *piece) (err error) {
	if p.unlocked(func() { err = p.pager.ReleasePage(unwanted.handle) }); err == nil {
		p.stats.Pending -= unwanted.size
		p.noteReleased(unwanted.size)
	}
	return err
}

func (p *pages) shrinkUnasked(keep, _ int) error { return p.shrink(context.Background(), keep) }

func (p *pages) shrink(ctx context.Context, keep int) error {
	err := p.unmapAndRelease(ctx, true)
	if excess := p.stats.Reserved.Current - keep; excess > 0 || keep == 0 {
		err = cmp.Or(err, p.releaseSpare(ctx, excess, true))
	}
	// The free blocks of a pool that is asleep have no pieces, or will soon have none.
	if excess := p.stats.Reserved.Current - keep; excess > 0 && !p.sleep.isAsleep() {
		err = cmp.Or(err, p.releaseIdlePieces(ctx, excess))
	}
	if err != nil || !p.closed || p.stats.Reserved.Current > 0 || p.calls.count > 0 || p.span == 0 ||
		p.table.Count.Current+p.active.blocks.pending > 0 || !p.growables.all.Empty() || len(p.turn) > 0 {
		return err
	}
	return p.giveBackRange()
}

// releaseIdlePieces gives back at least excess bytes of idle pieces, if there are so many, and as few more as it can.
// It goes piece by piece, so that what is left when ctx ends or the driver fails is still of use.
func (p *pages) releaseIdlePieces(ctx context.Context, excess int) (err error) {
	idle, _ := p.appendDonorsOf(nil, p.idle, 2*excess)
	var chosen []*donor
	var smallestLeft *donor
	for i := range idle {
		if d := &idle[i]; d.size <= excess {
			chosen, excess = append(chosen, d), excess-d.size
		} else if smallestLeft == nil || d.size < smallestLeft.size {
			smallestLeft = d
		}
	}
	if excess > 0 && smallestLeft != nil {
		chosen = append(chosen, smallestLeft)
	}
	if len(chosen) == 0 {
		return nil
	}
	defer p.beginCall(0, 0)()
	p.calls.trims++
	defer func() { p.calls.trims-- }()
	p.hold(chosen)
	for _, d := range chosen {
		if err = cmp.Or(err, ctx.Err()); err != nil {
			p.table.Put(d.block, d.owner)
			continue
		}
		p.table.At(d.block).Tag = tagStale
		p.unmappable = append(p.unmappable, d.block)
		p.releaseLater(d.piece)
		err = p.unmapAndRelease(context.WithoutCancel(ctx), false)
	}
	return err
}

// giveBackRange frees the addresses and the device's context of a pool that is closed and has no pieces left.
func (p *pages) giveBackRange() (err error) {
	defer p.beginCall(0, 0)()
	if err := p.unreserve(p.base, p.span); err != nil {
		return err
	}
	p.span = 0
	sleepStates.Delete(p.residency)
	p.table.RemoveSegment(p.segment)
	p.unlocked(func() { err = p.release() })
	return err
}

// unreserve frees a reservation in which nothing is mapped.
func (p *pages) unreserve(base, span int) (err error) {
	p.residency.Remove(driver.Addr(base), span)
	if p.unlocked(func() { err = p.pager.Unreserve(driver.Addr(base), span) }); err != nil {
		p.residency.Add(driver.Addr(base), span)
	}
	return err
}
