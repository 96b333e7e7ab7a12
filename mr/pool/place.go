package pool

// Choosing where in the cached memory a block goes: one free block, a run of blocks that need no wait, or a run behind
// a wait for other streams. Each function returns a held block, or 0.

import (
	"cmp"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// shape cuts r's block from new memory, if there is any, and leaves the rest to r's lane.
func (e *engine) shape(id blocks.ID, r *request) blocks.ID {
	if id == 0 {
		return 0
	}
	return e.cut(id, r, e.laneOf(r.stream).heap.Young())
}

func (e *engine) cut(id blocks.ID, r *request, rest blocks.Owner) blocks.ID {
	b := e.table.At(id)
	from := units.RoundUp(b.Addr, r.align)
	if e.keepsWhole(r) {
		return e.table.Cut(id, from, b.End(), rest)
	}
	return e.table.Cut(id, from, from+r.size, rest)
}

// fit holds the smaller of the first fits in r's own heap and in the clean one.
func (e *engine) fit(r *request) blocks.ID {
	id := e.firstFit(e.laneOf(r.stream).heap, r)
	if clean := e.firstFit(e.clean.heap, r); id == 0 || clean != 0 && e.table.At(clean).Size < e.table.At(id).Size {
		id = clean
	}
	if id == 0 {
		return 0
	}
	return e.cut(id, r, e.table.At(id).Owner)
}

func (e *engine) firstFit(h *blocks.Heap, r *request) blocks.ID {
	// Few blocks that are barely large enough are aligned too. After some tries, skip to those that must do.
	const tries = 16
	misaligned := 0
	for _, least := range [...]int{r.size, r.size + r.align - blocks.Unit} {
		for id := range e.table.From(h, least) {
			b := e.table.At(id)
			if units.RoundUp(b.Addr, r.align)+r.size > b.End() {
				if misaligned++; misaligned == tries {
					break
				}
			} else if e.suits(b, r) {
				return id
			}
		}
		if misaligned < tries {
			break
		}
	}
	return 0
}

// keepsWhole reports whether r takes all of whatever block it gets.
func (e *engine) keepsWhole(r *request) bool {
	return e.private != nil && e.private.noSplit ||
		e.opts.MaxSplitSize > 0 && r.size >= e.opts.MaxSplitSize && !r.desperate
}

// suits reports whether the options let r have a block that is large enough.
func (e *engine) suits(b *blocks.Block, r *request) bool {
	const defaultWaste = 20 << 20
	switch limit := e.opts.MaxSplitSize; {
	case e.graphsForbid(b.Addr, r.stream):
		return false
	case limit == 0 || r.desperate || b.Size < limit:
		return true
	default:
		return r.size >= limit && b.Size-r.size < cmp.Or(e.opts.MaxUnsplitWaste, defaultWaste)
	}
}

// gatherFromSome spares a pool with many lanes from visiting them all at each miss: it goes round until r fits.
func (e *engine) gatherFromSome(r *request) blocks.ID {
	if len(e.all) <= manyLanes {
		return 0
	}
	for range e.all {
		e.cursor = (e.cursor + 1) % len(e.all)
		if ln := e.all[e.cursor]; e.holdsAny(ln) && e.collectLane(ln, false) == nil && !e.clean.heap.Empty() {
			if id := e.fit(r); id != 0 {
				return id
			}
		}
	}
	return 0
}

// gather collects finished frees, and holds a place for r that needs no wait.
func (e *engine) gather(r *request, thorough bool) blocks.ID {
	ln := e.laneOf(r.stream)
	// Its blocks are r's already. They need be clean only to merge with others', or for the backing to take them.
	spared := ln
	if e.rivalry > 0 || thorough && !e.backing.takesBusy(r.stream) {
		spared = nil
	}
	r.trouble = e.collect(spared, thorough)
	if thorough && spared != nil && !ln.stream.Capturing() { // a finished seal that stayed would pass for a remedy
		r.trouble = cmp.Or(r.trouble, e.unseal(ln))
	}
	if id := e.fit(r); id != 0 {
		return id
	}
	if ln.heap == e.clean.heap || !ln.sealed && e.clean.heap.Empty() {
		return 0 // with one owner there are no runs
	}
	q := r.search(func(o blocks.Owner) bool { return e.isAtHand(o, ln) })
	site := e.table.Improve(blocks.Site{}, ln.heap, &q)
	if site.First == 0 || e.graphsForbid(site.Addr, r.stream) || e.opts.MaxSplitSize > 0 && !r.desperate {
		return 0
	}
	var buffer [8]blocks.Piece
	return e.table.Fuse(e.table.Claim(buffer[:0], site, &q))
}

func (r *request) search(usable func(blocks.Owner) bool) blocks.Search {
	return blocks.Search{Size: r.size, Align: r.align, Usable: usable}
}

// isAtHand reports whether a lane can use an owner's blocks without waiting.
func (e *engine) isAtHand(o blocks.Owner, ln *lane) bool {
	return o == e.clean.heap.Young() || o == ln.heap.Young() || o == ln.heap.Old()
}

// canWaitFor reports whether s could be made to wait for the work on an owner's blocks.
func (e *engine) canWaitFor(o blocks.Owner, s *mr.Stream) bool {
	if s == nil || s.Capturing() || !o.Free() {
		return false
	}
	ln := e.laneOwning(o) // after a thorough collection, a lane that is not sealed has refused to give a fence
	return ln == e.clean || ln.stream == s || ln.sealed && !ln.stream.Capturing() && !ln.seal.Held()
}

// takeBehindWait holds a place for r among the blocks of any lanes, and makes r's stream wait for their work.
// Whoever gets the memory next comes after that stream, and so after that work too.
func (e *engine) takeBehindWait(r *request) (blocks.ID, error) {
	q := r.search(func(o blocks.Owner) bool { return e.canWaitFor(o, r.stream) })
	var site blocks.Site
	for _, ln := range e.all {
		if ln.sealed {
			site = e.table.Improve(site, ln.heap, &q)
		}
	}
	if site.First == 0 || e.graphsForbid(site.Addr, r.stream) {
		return 0, nil
	}
	pieces := e.table.Claim(nil, site, &q)
	awaited := map[blocks.Owner]bool{}
	for _, piece := range pieces {
		if awaited[piece.Owner] {
			continue
		}
		awaited[piece.Owner] = true
		if _, err := e.waitFor(piece.Owner, r.stream); err != nil {
			e.table.Unclaim(pieces)
			return 0, err
		}
	}
	return e.table.Fuse(pieces), nil
}

// waitFor orders s after the work on an owner's blocks, and returns the fence on that work.
func (e *engine) waitFor(o blocks.Owner, s *mr.Stream) (mr.Fence, error) {
	f, err := e.fenceOf(o)
	if err != nil || e.isAtHand(o, e.laneOf(s)) {
		return f, err
	}
	if f.Held() {
		return f, errOvertaken
	}
	if err := s.WaitFor(f); err != nil {
		return f, err
	}
	e.stats.StreamWaits++
	return f, nil
}
