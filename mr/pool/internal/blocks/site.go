package blocks

// When no one block fits a request, a run of neighbours may: blocks of owners that could not merge, and gaps that
// could be filled with pages. This file finds the best place in such runs, and takes it in a way that can be undone.

import (
	"iter"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/internal/units"
)

// A Search describes the places that would do for a block.
type Search struct {
	Size, Align int
	Page        int              // gaps are filled in multiples of this
	Usable      func(Owner) bool // whether a free block or a gap may be part of the place
	// Reach, unless it is 0, bounds the search to so many blocks of a heap, none of them far smaller than Size.
	Reach int
	// Below, unless it is 0, leaves out the blocks of the heap that start at or above it.
	Below int
	// Movable, if set, returns how much of a free range could serve another place too. That then counts like a gap.
	Movable func(addr, end int) int
}

// A Site is a place for a block.
type Site struct {
	First    ID // the block in which it starts; 0 for no site
	Addr     int
	Unmapped int // the bytes of gaps to fill
	cost     int // the same, plus what Search.Movable says of its free blocks
	slack    int // the bytes that it leaves of its run
}

// better prefers to fill fewer pages, and then to leave larger runs whole.
func (s Site) better(than Site) bool {
	if than.First == 0 || s.cost != than.cost {
		return than.First == 0 || s.cost < than.cost
	}
	return s.slack < than.slack
}

// BestSite searches the runs that include a block of h, and returns the best site there, or best if that is better.
func (t *Table) BestSite(best Site, h *Heap, q *Search) Site {
	least, left := 0, q.Reach
	if q.Reach > 0 {
		least = q.Size / 8
	}
	for id := range t.From(h, least) {
		if q.Below != 0 && t.At(id).Addr >= q.Below {
			continue
		}
		if first, end := t.runAround(id, h, q); first != 0 && end-t.At(first).Addr >= q.Size {
			best = t.bestSiteInRun(best, first, end, q)
		}
		if left--; left == 0 {
			break
		}
	}
	return best
}

// BestSiteAmong is [Table.BestSite] for many heaps, whose blocks may all lie in one run. It searches a run once,
// and of a run with many blocks only enough to be sure of a site.
func (t *Table) BestSiteAmong(heaps iter.Seq[*Heap], q *Search) (best Site) {
	var searched spans.Set
	for h := range heaps {
		for id := range t.From(h, 0) {
			if _, seen := searched.At(t.At(id).Addr); seen || !t.usable(id, q) {
				continue
			}
			first := t.follow(id, q, func(b *Block) ID { return b.Left })
			last := t.follow(id, q, func(b *Block) ID { return b.Right })
			addr, end := t.At(first).Addr, t.At(last).End()
			if first != last {
				searched.Add(addr, end)
			}
			if end-addr >= q.Size {
				best = t.bestSiteInRun(best, first, end, q)
			}
		}
	}
	return best
}

// follow goes one way from a block to the end of its run, or until it has passed many blocks and room for a site.
func (t *Table) follow(id ID, q *Search, next func(*Block) ID) ID {
	const manyBlocks = 64
	for count, size := 0, 0; (count < manyBlocks || size < q.Size+q.Align) && t.usable(next(t.At(id)), q); count++ {
		id = next(t.At(id))
		size += t.At(id).Size
	}
	return id
}

// SiteFrom returns the site that starts at addr, which is in the block id. There is none unless the blocks from there
// on are usable for long enough.
func (t *Table) SiteFrom(id ID, addr int, q *Search) Site {
	site := Site{First: id, Addr: addr}
	for ; t.usable(id, q); id = t.At(id).Right {
		b := t.At(id)
		if b.Owner == Gap {
			from, to := q.extent(b, addr)
			site.Unmapped += to - from
		}
		if b.End() >= addr+q.Size {
			return site
		}
	}
	return Site{}
}

// SiteInLargestGap returns the site that starts in the usable blocks just before the largest gap, or else in that gap.
func (t *Table) SiteInLargestGap(q *Search) Site {
	first := t.Largest(&t.gaps)
	if first == 0 {
		return Site{}
	}
	for left := t.At(first).Left; t.At(left).Owner.Free() && t.usable(left, q); left = t.At(left).Left {
		first = left
	}
	addr := units.RoundUp(t.At(first).Addr, q.Align)
	for first != 0 && t.At(first).End() <= addr {
		first = t.At(first).Right
	}
	return t.SiteFrom(first, addr, q)
}

func (t *Table) usable(id ID, q *Search) bool {
	o := t.At(id).Owner
	return o >= Gap && q.Usable(o)
}

// runAround returns the first block and the end of the run that includes id. So that each run is looked at once,
// a search of the whole heap gets an answer only for the run's first block of h.
func (t *Table) runAround(id ID, h *Heap, q *Search) (first ID, end int) {
	if !t.usable(id, q) {
		return 0, 0
	}
	for first = id; t.usable(t.At(first).Left, q); {
		if first = t.At(first).Left; q.Reach == 0 && t.heapOf(t.At(first).Owner) == h {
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
				if from, to := q.extent(p, addr); p.Owner == Gap {
					site.Unmapped, site.cost = site.Unmapped+to-from, site.cost+to-from
				} else if q.Movable != nil {
					site.cost += q.Movable(p.Addr, p.End()) - q.Movable(p.Addr, from) - q.Movable(to, p.End())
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

// A Part is a held part of a site, and whose it was.
type Part struct {
	ID    ID
	Owner Owner
}

// Claim holds a site, and appends its parts to a slice, by address.
func (t *Table) Claim(parts []Part, site Site, q *Search) []Part {
	for id := site.First; ; id = t.At(id).Right {
		owner := t.At(id).Owner
		from, to := q.extent(t.At(id), site.Addr)
		id = t.Cut(id, from, to, owner)
		if parts = append(parts, Part{id, owner}); to >= site.Addr+q.Size {
			return parts
		}
	}
}

// Unclaim gives parts back to their owners.
func (t *Table) Unclaim(parts []Part) {
	for _, p := range parts {
		t.Put(p.ID, p.Owner)
	}
}

// Fuse joins the parts of a site into one held block.
func (t *Table) Fuse(parts []Part) ID {
	for range parts[1:] {
		t.Join(parts[0].ID)
	}
	return parts[0].ID
}
