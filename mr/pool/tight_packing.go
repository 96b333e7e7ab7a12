package pool

// A pool that has nearly run out, or keeps growing though much of it is free, trades some speed for room. For a period
// of tight packing it sends some requests to the slow path, which looks for two chances to pack better:
//
//   - Frees on different streams do not merge until they are collected, and holes that look smaller than they are get
//     filled badly. So if several streams contend, the pool collects before each large request.
//   - Moves leave a paged pool in islands: runs of mapped pages between two gaps. The blocks that later fill an island
//     waste the rest of its last page, so a pool that lives at its cap would slowly lose room. When many islands are
//     free, the pool joins them.

import (
	"math"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	tightRequests   = 1 << 16  // the length of a first period of tight packing, in requests on the slow path
	needlessGrowths = 3        // more than a simple loop makes while it settles
	leastWaste      = 32 << 20 // less free memory than this does not make a growth needless
	fewSparePages   = 5        // a move that leaves no more free pages than this starts a period
	fewIslands      = 8        // fewer waste too little to be worth moving
	smallIsland     = 256      // in pages; a larger one wastes too small a share of itself
)

type tightPacking struct {
	requests int  // how many requests are left in this period; 0 outside one
	slowFrom int  // the size from which the next request takes the slow path
	full     bool // the pool has nearly run out, so every request does

	cached     int // the most bytes that have been cached during the period
	sinceSweep int // how many collections have gone by without a look at the pending queue
	growths    int // how often the pool has grown beside much free memory
	periods    int // how many periods such growth has started
}

// startTightPacking begins a period for a pool that has nearly run out.
func (e *engine) startTightPacking() {
	w := &e.packing
	w.requests, w.slowFrom, w.full, w.cached = max(w.requests, tightRequests), 0, true, 0
}

func (e *engine) endTightPacking() {
	w := &e.packing
	w.requests, w.slowFrom, w.full = 0, math.MaxInt, false
}

// growthIsNeedless reports whether contending streams would make the pool grow for r beside much free memory.
func (e *engine) growthIsNeedless(r *request) bool {
	free := e.cached() - min(e.totalAllowance, loopBudget)
	if r.size <= busyAllowance { // the pool grows for such requests on purpose, to fill the allowances
		free = e.cached() - e.totalAllowance
	}
	return e.reusesAtOnce && e.contention > 0 && free > max(r.size, e.stats.Reserved.Current/8, leastWaste)
}

// noteNeedlessGrowth starts tight packing after a few such growths. A workload that settles needs only one period. One
// that does not gets a far longer period each time, so that its growth ends too.
func (e *engine) noteNeedlessGrowth() {
	w := &e.packing
	if w.growths++; w.growths >= needlessGrowths && w.requests == 0 {
		w.requests, w.periods = tightRequests<<min(8*w.periods, 32), w.periods+1
		e.collectBeforeLargeRequest()
	}
}

// collectBeforeLargeRequest sends the next large request to the slow path, during tight packing.
func (e *engine) collectBeforeLargeRequest() {
	if e.packing.requests > 0 {
		e.packing.slowFrom = min(e.packing.slowFrom, baseAllowance)
	}
}

// packBeforeRequest collects and compacts during tight packing. Both are optional, so it reports no failure.
func (e *engine) packBeforeRequest(r *request) {
	w := &e.packing
	if e.contention > 0 && r.size >= baseAllowance {
		// Streams that run behind would be asked again and again. This way a request costs four queries on average.
		if w.sinceSweep++; 4*w.sinceSweep >= min(e.pending.Len(), leastReach) {
			w.sinceSweep, _ = 0, e.collectPending(leastReach)
		}
		_ = e.ageDue(nil, leastReach)
	}
	switch w.requests--; {
	case w.requests == 0:
		e.endTightPacking()
	case !w.full:
		w.slowFrom = math.MaxInt
	case e.cached() > w.cached:
		w.cached = e.cached()
		e.backing.compact(r.stream)
	}
}

// compact moves the free islands that s can use without a wait into one run of pieces.
func (p *pages) compact(s *mr.Stream) {
	islands := p.islands(p.cacheOf(s))
	if islands != nil && !p.canMoveBusy(s) {
		_ = p.collect(nil, leastReach)
		islands = p.islands(p.idle)
	}
	if islands == nil {
		return
	}
	if p.contention == 0 {
		p.endTightPacking()
	}
	var donors []donor
	for _, id := range islands {
		donors = p.appendDonors(donors, id)
	}
	r := request{size: totalSize(donors), align: p.size, stream: s}
	q := r.search(func(o blocks.Owner) bool { return o == blocks.Gap })
	q.Page = p.size
	g := p.claim(&r, p.table.BestSite(blocks.Site{}, p.table.Gaps(), &q), &q)
	if g == nil {
		return
	}
	p.supply(g, donors, r.size)
	if id, err := p.populate(g); err == nil {
		p.putInCache(id, p.cacheOf(s))
	}
}

// islands returns the small free blocks between two gaps that a cache's stream can use without a wait. If there are
// fewer than fewIslands, it returns none.
func (p *pages) islands(cache *streamCache) (islands []blocks.ID) {
	for gap := range p.table.From(p.table.Gaps(), 0) {
		id := p.table.At(gap).Right
		b := p.table.At(id)
		if p.usableWithoutWait(b.Owner, cache) && p.table.At(b.Right).Owner == blocks.Gap &&
			b.Size <= smallIsland*p.size {
			islands = append(islands, id)
		}
	}
	if len(islands) < fewIslands {
		return nil
	}
	return islands
}
