package adapt

import "github.com/gpumr/gpumr/mr"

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
