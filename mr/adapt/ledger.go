package adapt

import (
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/mr"
)

func errNotLive[P mr.Pointer](p P) error {
	return fmt.Errorf("%w: %#x is not the start of a live block", mr.ErrInvalidPointer, uintptr(p))
}

func errInNoBlock[P mr.Pointer](p P) error {
	return fmt.Errorf("%w: %#x is in no live block", mr.ErrInvalidPointer, uintptr(p))
}

func errOtherLayout[P mr.Pointer](p P, allocated, freed mr.Layout) error {
	return fmt.Errorf("%w: %#x was allocated as %+v, not %+v", mr.ErrInvalidLayout, uintptr(p), allocated, freed)
}

// A ledger holds the live blocks of an adaptor whose upstream cannot answer for them, each with a note.
type ledger[P mr.Pointer, Note any] struct {
	mu      sync.Mutex // guards the fields below
	entries map[P]ledgerEntry[Note]
	figures mr.Stats // Blocks and Live
}

type ledgerEntry[Note any] struct {
	layout mr.Layout
	note   Note
}

func (g *ledger[P, Note]) enter(p P, l mr.Layout, note Note) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.entries == nil {
		g.entries = map[P]ledgerEntry[Note]{}
	}
	g.entries[p] = ledgerEntry[Note]{l, note}
	g.figures.Blocks.Add(1)
	g.figures.Live.Add(l.Size)
}

// release checks a Deallocate, and has free carry it out. The block leaves the ledger first, as the upstream may hand
// out its address before free returns, and comes back if free fails.
func (g *ledger[P, Note]) release(p P, l mr.Layout, free func(Note) error) error {
	if err := l.Check(); err != nil || p == 0 && l.Size == 0 {
		return err
	}
	entry, err := g.take(p, l)
	if err != nil {
		return err
	}
	if err = free(entry.note); err != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.entries[p] = entry
		undoRemove(&g.figures.Blocks, 1)
		undoRemove(&g.figures.Live, l.Size)
	}
	return err
}

func undoRemove(g *mr.Gauge, n int) {
	g.Current, g.Removed = g.Current+n, max(0, g.Removed-n) // the totals may have been reset meanwhile
	g.Peak = max(g.Peak, g.Current)
}

func (g *ledger[P, Note]) take(p P, l mr.Layout) (ledgerEntry[Note], error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	entry, ok := g.entries[p]
	if !ok {
		return entry, errNotLive(p)
	}
	if !entry.layout.Matches(l) {
		return entry, errOtherLayout(p, entry.layout, l)
	}
	delete(g.entries, p)
	g.figures.Blocks.Remove(1)
	g.figures.Live.Remove(l.Size)
	return entry, nil
}

// holding returns the block that p points into.
func (g *ledger[P, Note]) holding(p P) (block mr.Block[P], note Note, ok bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if entry, ok := g.entries[p]; ok {
		return mr.Block[P]{Ptr: p, Layout: entry.layout}, entry.note, true
	}
	for start, entry := range g.entries {
		if p-start < P(entry.layout.Size) {
			return mr.Block[P]{Ptr: start, Layout: entry.layout}, entry.note, true
		}
	}
	return block, note, false
}

// Lookup implements [mr.Finder].
func (g *ledger[P, Note]) Lookup(p P) (mr.Block[P], bool) {
	block, _, ok := g.holding(p)
	return block, ok
}

// amend puts the blocks as callers see them into the upstream's figures.
func (g *ledger[P, Note]) amend(stats mr.Stats) mr.Stats {
	g.mu.Lock()
	defer g.mu.Unlock()
	stats.Blocks, stats.Live = g.figures.Blocks, g.figures.Live
	return stats
}

func (g *ledger[P, Note]) reset(which mr.Reset) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.figures.Reset(which)
}
