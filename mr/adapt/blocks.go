package adapt

import "github.com/gpumr/gpumr/mr"

// ticketIf is [mr.TicketFor] for a layer that knows whether its upstream is owned, and so need not walk the stack to
// ask at each allocation.
func ticketIf[P mr.Pointer](owned bool, upstream mr.MemoryResource[P]) mr.Ticket[P] {
	if !owned {
		return mr.Ticket[P]{}
	}
	return mr.TicketFor(upstream)
}

// fenceBehind returns a fence on the work queued on s and on a block's other uses.
func fenceBehind(s *mr.Stream, others ...mr.Fence) (mr.Fence, error) {
	var uses mr.Uses
	for _, f := range others {
		uses.AddFence(f)
	}
	return uses.Fence(s)
}

// liveBlocks are the blocks of an adaptor whose upstream cannot answer for them, each with a note.
type liveBlocks[P mr.Pointer, Note any] struct{ table mr.BlockTable[P, Note] }

// add records a block that layer has just allocated, and claims it, so that an owner below ends it through layer.
func (b *liveBlocks[P, Note]) add(
	layer mr.MemoryResource[P], ticket mr.Ticket[P], p P, l mr.Layout, s *mr.Stream, note Note,
) (P, error) {
	b.table.Add(p, l, note)
	if err := ticket.Claim(layer, p, l, s); err != nil {
		_ = b.table.Free(p, l, nil)
		return 0, err
	}
	return p, nil
}

// resize has pass carry out a resizing of one of the blocks, whose note stays as it is.
func (b *liveBlocks[P, Note]) resize(c mr.Resizing[P], pass func() error) error {
	return b.table.Resize(c, func(note Note, _ mr.Uses) (Note, error) { return note, pass() })
}

// Lookup implements [mr.Finder].
func (b *liveBlocks[P, Note]) Lookup(p P) (mr.Block[P], bool) {
	block, _, found := b.table.Lookup(p)
	return block, found
}

// amend puts the blocks as callers see them into the upstream's figures.
func (b *liveBlocks[P, Note]) amend(stats mr.Stats) mr.Stats {
	own := b.table.Stats()
	stats.Blocks, stats.Live = own.Blocks, own.Live
	return stats
}
