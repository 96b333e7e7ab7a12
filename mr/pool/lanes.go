package pool

// Each stream has a lane. A block freed on a stream may still be in use by work queued there, so it goes to the lane's
// heap, where that stream alone can take it, at once and with no event. The nil stream's heap is the clean one: no
// work uses its blocks, and anyone can take them.
//
// Memory that the CPU can touch must not be reused even by its own stream. There each free takes a fence and joins the
// pending blocks, and every lane allocates from the clean heap.

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// quickLanes is the size of the fast path's table of lanes. Stream IDs count up, so they rarely collide in it.
const quickLanes = 1024

type lanes struct {
	clean    *lane
	all      []*lane // the clean one first; with a heap each, a lane's index is its heap's
	byStream map[*mr.Stream]*lane
	spare    []*lane // those of closed streams, emptied
	sweepAt  int     // how many streams make it time to look for closed ones
	kept     int     // the sum of the lanes' allowances
	lastMiss *lane   // the lane that last had to climb
	rivalry  int     // how many more times it must, for it to count as alone
	cursor   int     // the lane at which gatherFromSome stopped
	quick    [quickLanes]*lane
}

type lane struct {
	stream   *mr.Stream
	heap     *blocks.Heap
	unfenced bool // its frees need no fence

	sealed  bool
	seal    mr.Fence // covers the old generation
	latest  mr.Fence // unless it is unfenced: taken at its last free
	outside mr.Fence // the same, but never in a capture
	awaited bool     // a refusal has put the seal among the pending fences

	allowance int  // what it may keep while the pool can grow, if more than smallLane
	lastLoss  int  // the bytes that it held when it was last sealed
	missed    bool // it has needed memory since then

	receives bool // it was sealed with no such need, so it takes the slow path to be sealed ahead of the next miss
	received int  // the bytes freed on it since that last happened
}

func (e *engine) initLanes() {
	e.clean = &lane{heap: e.table.Common(), unfenced: true}
	e.all, e.byStream = []*lane{e.clean}, map[*mr.Stream]*lane{nil: e.clean}
}

// laneOf returns the lane of a stream that the pool accepts. It is good until the lock is released.
func (e *engine) laneOf(s *mr.Stream) *lane {
	slot := &e.quick[s.ID()%quickLanes]
	if ln := *slot; ln != nil && ln.stream == s {
		return ln
	}
	ln := e.byStream[s]
	if ln == nil {
		ln = e.newLane(s)
	}
	plain := !e.properties.Owned() && e.opts.Round == nil && e.opts.MaxSplitSize == 0
	if plain && !e.closed && !ln.receives {
		*slot = ln
	}
	return ln
}

// noteFence keeps a fence that covers the lane's young blocks.
func (ln *lane) noteFence(f mr.Fence) {
	if ln.latest = f; !ln.stream.Capturing() {
		ln.outside = f
	}
}

// leaveFastPath takes a lane out of the quick table.
func (e *engine) leaveFastPath(ln *lane) {
	if slot := &e.quick[ln.stream.ID()%quickLanes]; *slot == ln {
		*slot = nil
	}
}

func (e *engine) newLane(s *mr.Stream) *lane {
	if len(e.spare) == 0 && len(e.byStream) >= e.sweepAt {
		e.sweepLanes()
	}
	var ln *lane
	if last := len(e.spare) - 1; last >= 0 {
		ln, e.spare = e.spare[last], e.spare[:last]
	} else {
		ln = &lane{heap: e.clean.heap}
		if e.lazy {
			ln.heap = e.table.NewHeap()
		}
		e.all = append(e.all, ln)
	}
	ln.stream, ln.unfenced = s, e.lazy && !s.Volatile() && e.private == nil
	e.byStream[s] = ln
	return ln
}

// sweepLanes frees for reuse the lanes of closed streams whose work is done.
func (e *engine) sweepLanes() {
	for _, ln := range e.all {
		if !ln.stream.Closed() || e.collectLane(ln, true) != nil || e.holdsAny(ln) {
			continue
		}
		delete(e.byStream, ln.stream)
		e.leaveFastPath(ln)
		e.kept -= ln.allowance
		*ln = lane{heap: ln.heap}
		e.spare = append(e.spare, ln)
	}
	e.sweepAt = 2*len(e.byStream) + 4
}

// adoptClean gives the clean blocks to a lane that has just climbed, if no other has lately. They then merge with its
// frees, which packs blocks markedly better.
func (e *engine) adoptClean(ln *lane) {
	const climbsAlone = 8
	if e.lastMiss != nil && e.lastMiss != ln {
		e.rivalry = climbsAlone
	}
	e.lastMiss, e.rivalry = ln, max(e.rivalry-1, 0)
	if e.rivalry == 0 && ln.heap != e.clean.heap {
		e.table.Pass(e.clean.heap.Young(), ln.heap.Young())
	}
}

// holdsAny reports whether a stream's lane has blocks that are not yet clean.
func (e *engine) holdsAny(ln *lane) bool {
	return ln.heap != e.clean.heap && !ln.heap.Empty()
}

// laneOwning returns the lane whose heap holds the blocks of a free owner.
func (e *engine) laneOwning(o blocks.Owner) *lane { return e.all[o.HeapIndex()] }
