package blocks

// When no one block fits a request, a run of neighbours may: blocks of owners that could not merge, and gaps that
// could be filled with pages. This file finds the best place in such runs, and takes it in a way that can be undone.

import "github.com/gpumr/gpumr/internal/units"

// A Search describes the places that would do for a block.
type Search struct {
	Size, Align int
	Page        int              // gaps are filled in multiples of this
	Usable      func(Owner) bool // whether a free block or a gap may be part of the place
}

// A Site is a place for a block.
type Site struct {
	First    ID // the block in which it starts; 0 for no site
	Addr     int
	Unmapped int // the bytes of gaps to fill
	slack    int // the bytes that it leaves of its run
}

// better prefers to fill fewer pages, and then to leave larger runs whole.
func (s Site) better(than Site) bool {
	if than.First == 0 || s.Unmapped != than.Unmapped {
		return than.First == 0 || s.Unmapped < than.Unmapped
	}
	return s.slack < than.slack
}

// BestSite searches the runs that include a block of h, and returns the best site there, or best if that is better.
func (t *Table) BestSite(best Site, h *Heap, q *Search) Site {
	for id := range t.From(h, 0) {
		if first, end := t.runAround(id, h, q); first != 0 && end-t.At(first).Addr >= q.Size {
			best = t.bestSiteInRun(best, first, end, q)
		}
	}
	return best
}

func (t *Table) usable(id ID, q *Search) bool {
	o := t.At(id).Owner
	return o >= Gap && q.Usable(o)
}

// runAround returns the first block and the end of the run that includes id. So that each run is looked at once,
// it answers only for the run's first block of h.
func (t *Table) runAround(id ID, h *Heap, q *Search) (first ID, end int) {
	if !t.usable(id, q) {
		return 0, 0
	}
	for first = id; t.usable(t.At(first).Left, q); {
		if first = t.At(first).Left; t.heapOf(t.At(first).Owner) == h {
			return 0, 0
		}
	}
	for t.usable(t.At(id).Right, q) {
		id = t.At(id).Right
	}
	return first, t.At(id).End()
}

// bestSiteInRun is BestSite for one run. It tries the start of each block of the run, and the run's end.
func (t *Table) bestSiteInRun(best Site, first ID, end int, q *Search) Site {
	slack := end - t.At(first).Addr - q.Size
	last := (end - q.Size) &^ (q.Align - 1)
	for id := first; id != 0 && t.At(id).Addr <= last; id = t.At(id).Right {
		b := t.At(id)
		for _, addr := range [...]int{units.RoundUp(b.Addr, q.Align), last} {
			if addr >= b.End() {
				continue
			}
			site := Site{First: id, Addr: addr, slack: slack}
			for p := b; p.Size != 0 && p.Addr < addr+q.Size && site.better(best); p = t.At(p.Right) {
				if p.Owner == Gap {
					from, to := q.extent(p, addr)
					site.Unmapped += to - from
				}
			}
			if site.better(best) {
				best = site
			}
		}
	}
	return best
}

// extent returns the part of b that a block at addr needs: of a gap, whole pages.
func (q *Search) extent(b *Block, addr int) (from, to int) {
	from, to = max(addr, b.Addr), min(addr+q.Size, b.End())
	if b.Owner == Gap {
		return from &^ (q.Page - 1), units.RoundUp(to, q.Page)
	}
	return from, to
}

// A Piece is a held part of a site, and whose it was.
type Piece struct {
	ID    ID
	Owner Owner
}

// Claim holds a site, and appends its pieces to a slice, by address.
func (t *Table) Claim(pieces []Piece, site Site, q *Search) []Piece {
	for id := site.First; ; id = t.At(id).Right {
		owner := t.At(id).Owner
		from, to := q.extent(t.At(id), site.Addr)
		id = t.Cut(id, from, to, owner)
		if pieces = append(pieces, Piece{id, owner}); to >= site.Addr+q.Size {
			return pieces
		}
	}
}

// Unclaim gives pieces back to their owners.
func (t *Table) Unclaim(pieces []Piece) {
	for _, p := range pieces {
		t.Put(p.ID, p.Owner)
	}
}

// Fuse joins the pieces of a site into one held block.
func (t *Table) Fuse(pieces []Piece) ID {
	for range pieces[1:] {
		t.Join(pieces[0].ID)
	}
	return pieces[0].ID
}
