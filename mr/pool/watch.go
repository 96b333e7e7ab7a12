package pool

// A pool that has nearly run out, or keeps growing though much of it is idle, trades some speed for room. For a while
// it keeps requests off the fast path, and watches for chances to pack better:
//
//   - Frees on different streams do not merge until they are collected, and holes that look smaller than they are get
//     filled badly. So if several streams compete, it collects often.
//   - Moves leave a paged pool in islands. Later blocks settle a few to an island, each island wasting the rest of its
//     last page, and a pool that lives at its cap would slowly lose room. So when many islands are idle, it joins them.

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	watchedRequests = 1 << 16 // the length of a first watch
	needlessGrowths = 8       // more than a simple loop makes while it settles
	collectEvery    = 64      // in requests; collecting more often gains little
	closeCall       = 5       // a move that leaves no more idle pages than this starts a watch
	fewIslands      = 8       // fewer waste too little to be worth moving
	smallIsland     = 256     // in pages; a larger one wastes too small a share of itself
)

type watch struct {
	requests int // how many more to look at; 0 if there is no watch
	cached   int // the most that has been cached during it
	growths  int // how often the pool has grown beside much idle memory
	relapses int // how many watches that has started
}

func (e *engine) startWatch() {
	e.watch.requests, e.watch.cached = max(e.watch.requests, watchedRequests), 0
}

// noteGrowth starts a watch if competing streams make the pool grow beside much idle memory. A workload that settles
// needs only one. One that does not gets a far longer one each time, so that its growth ends too.
func (e *engine) noteGrowth(r *request) {
	w, idle := &e.watch, e.cached()
	if len(e.all) > manyLanes { // what so many lanes are allowed would always look like much
		idle -= e.kept
	}
	if !e.lazy || e.rivalry == 0 || idle <= max(r.size, e.stats.Reserved.Current/8) {
		return
	}
	if w.growths++; w.growths >= needlessGrowths && w.requests == 0 {
		w.requests, w.relapses = watchedRequests<<min(8*w.relapses, 32), w.relapses+1
	}
}

// look runs before each request during a watch. All that it does is optional, so it reports no failure.
func (e *engine) look(r *request) {
	if e.watch.requests--; e.rivalry > 0 && e.watch.requests%max(collectEvery, len(e.all)) == 0 {
		_ = e.collect(nil, false)
	}
	if e.cached() > e.watch.cached {
		e.watch.cached = e.cached()
		e.backing.compact(r.stream)
	}
}

// compact moves the idle islands that s has at hand into one piece.
func (p *pages) compact(s *mr.Stream) {
	islands, count := p.islands(p.laneOf(s))
	if count > 0 && !p.takesBusy(s) {
		_ = p.collect(nil, true)
		islands, count = p.islands(p.clean)
	}
	if count == 0 {
		return
	}
	if p.rivalry == 0 {
		p.watch.requests = 0
	}
	q := blocks.Search{
		Size: count * p.size, Align: p.size, Page: p.size,
		Usable: func(o blocks.Owner) bool { return o == blocks.Gap },
	}
	site := p.table.Improve(blocks.Site{}, p.table.Gaps(), &q)
	if site.First == 0 {
		return
	}
	pieces := p.table.Claim(nil, site, &q)
	supply, err := p.evict(nil, count, islands, s)
	if id, err := p.complete(pieces, supply, err); err == nil {
		p.table.Put(id, p.laneOf(s).heap.Young())
	}
}

// islands returns the small free blocks between two gaps that a lane has at hand, and their pages, unless they are few.
func (p *pages) islands(ln *lane) (islands []blocks.ID, count int) {
	for gap := range p.table.From(p.table.Gaps(), 0) {
		id := p.table.At(gap).Right
		b := p.table.At(id)
		if p.isAtHand(b.Owner, ln) && p.table.At(b.Right).Owner == blocks.Gap && b.Size <= smallIsland*p.size {
			islands, count = append(islands, id), count+b.Size/p.size
		}
	}
	if len(islands) < fewIslands {
		return nil, 0
	}
	return islands, count
}
