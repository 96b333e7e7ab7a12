package pool

// A pool that has nearly run out, or keeps growing though much of it is free, trades some speed for room. For a period
// of tight packing it sends every request to the slow path, which looks for two chances to pack better:
//
//   - Frees on different streams do not merge until they are collected, and holes that look smaller than they are get
//     filled badly. So if several streams contend, the pool collects often.
//   - Moves leave a paged pool in islands: runs of mapped pages between two gaps. The blocks that later fill an island
//     waste the rest of its last page, so a pool that lives at its cap would slowly lose room. When many islands are
//     free, the pool joins them.

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	tightRequests   = 1 << 16 // the length of a first period of tight packing
	needlessGrowths = 8       // more than a simple loop makes while it settles
	collectEvery    = 64      // in requests; collecting more often gains little
	fewSparePages   = 5       // a move that leaves no more free pages than this starts a period
	fewIslands      = 8       // fewer waste too little to be worth moving
	smallIsland     = 256     // in pages; a larger one wastes too small a share of itself
)

type tightPacking struct {
	requests int // how many requests are left in this period; 0 outside one
	cached   int // the most bytes that have been cached during the period
	growths  int // how often the pool has grown beside much free memory
	periods  int // how many periods such growth has started
}

func (e *engine) startTightPacking() {
	e.packing.requests, e.packing.cached = max(e.packing.requests, tightRequests), 0
}

// noteGrowth starts tight packing if contending streams make the pool grow beside much free memory. A workload that
// settles needs only one period. One that does not gets a far longer period each time, so that its growth ends too.
func (e *engine) noteGrowth(r *request) {
	w, free := &e.packing, e.cached()
	if len(e.caches) > manyCaches { // the allowances of so many caches would always look like much
		free -= e.totalAllowance
	}
	if !e.reusesAtOnce || e.contention == 0 || free <= max(r.size, e.stats.Reserved.Current/8) {
		return
	}
	if w.growths++; w.growths >= needlessGrowths && w.requests == 0 {
		w.requests, w.periods = tightRequests<<min(8*w.periods, 32), w.periods+1
	}
}

// packBeforeRequest collects and compacts now and then during tight packing. Both are optional, so it reports no
// failure.
func (e *engine) packBeforeRequest(r *request) {
	if e.packing.requests--; e.contention > 0 && e.packing.requests%max(collectEvery, len(e.caches)) == 0 {
		_ = e.collect(nil, false)
	}
	if e.cached() > e.packing.cached {
		e.packing.cached = e.cached()
		e.backing.compact(r.stream)
	}
}

// compact moves the free islands that s can use without a wait into one run of pages.
func (p *pages) compact(s *mr.Stream) {
	islands, count := p.islands(p.cacheOf(s))
	if count > 0 && !p.canMoveBusy(s) {
		_ = p.collect(nil, true)
		islands, count = p.islands(p.idle)
	}
	if count == 0 {
		return
	}
	if p.contention == 0 {
		p.packing.requests = 0
	}
	q := blocks.Search{
		Size: count * p.size, Align: p.size, Page: p.size,
		Usable: func(o blocks.Owner) bool { return o == blocks.Gap },
	}
	site := p.table.BestSite(blocks.Site{}, p.table.Gaps(), &q)
	if site.First == 0 {
		return
	}
	pieces := p.table.Claim(nil, site, &q)
	supply, err := p.evict(nil, count, islands, s)
	if id, err := p.mapOrUndo(pieces, supply, err); err == nil {
		p.table.Put(id, p.cacheOf(s).heap.Young())
	}
}

// islands returns the small free blocks between two gaps that a cache's stream can use without a wait, and the number
// of their pages. If there are fewer than fewIslands, it returns none.
func (p *pages) islands(cache *streamCache) (islands []blocks.ID, count int) {
	for gap := range p.table.From(p.table.Gaps(), 0) {
		id := p.table.At(gap).Right
		b := p.table.At(id)
		if p.usableWithoutWait(b.Owner, cache) && p.table.At(b.Right).Owner == blocks.Gap &&
			b.Size <= smallIsland*p.size {
			islands, count = append(islands, id), count+b.Size/p.size
		}
	}
	if len(islands) < fewIslands {
		return nil, 0
	}
	return islands, count
}
