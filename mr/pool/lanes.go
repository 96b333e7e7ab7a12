package pool

// Each stream has a lane. A block freed on a stream may still be in use by work queued there, so it goes to the lane's
// heap, where that stream alone can take it, at once and with no event. The nil stream's heap is the clean one: no
// work uses its blocks, and anyone can take them.
//
// When some other stream misses, it seals the lane: it takes a fence, and the blocks freed so far become the heap's old
// generation. They turn clean when the fence is done. The fence is kept until then, and later frees do not merge
// with the old blocks, so a stream that is never idle still gives up its memory.
//
// A stream that only frees what others allocate is sealed ahead of need, at its frees. A fence taken at the miss is
// seldom done in time, and growing at such misses would never end.
//
// Memory that the CPU can touch must not be reused even by its own stream. There each free takes a fence and joins the
// lane's queue, and every lane allocates from the clean heap.

import (
	"errors"
	"slices"

	"github.com/gpumr/gpumr/internal/blocks"
	"github.com/gpumr/gpumr/mr"
)

const (
	// quickLanes is the size of the fast path's table of lanes. Stream IDs count up, so they rarely collide in it.
	quickLanes = 1024
	// smallLane is what a lane may keep while the pool can grow. Less is not worth an event.
	smallLane = 1 << 20
	// loopBudget is what all lanes together may keep beyond that, to spare loops from passing blocks back and forth.
	loopBudget = 128 << 20
)

type lanes struct {
	clean    *lane
	all      []*lane // the clean one first; with a heap each, a lane's index is its heap's
	byStream map[*mr.Stream]*lane
	spare    []*lane // those of closed streams, emptied
	sweepAt  int     // how many streams make it time to look for closed ones
	kept     int     // the sum of the lanes' allowances
	lastMiss *lane   // the lane that last had to climb
	rivalry  int     // how many more times it must, for it to count as alone
	quick    [quickLanes]*lane
}

type lane struct {
	stream   *mr.Stream
	heap     *blocks.Heap
	unfenced bool // its frees need no fence

	sealed bool
	seal   mr.Fence    // covers the old generation
	latest mr.Fence    // of a volatile stream: taken at its last free
	queue  []heldBlock // frees of memory that the CPU can touch, oldest first

	allowance int  // what it may keep while the pool can grow, if more than smallLane
	lastLoss  int  // the bytes that it held when it was last sealed
	missed    bool // it has needed memory since then

	receives bool // it was sealed with no such need, so it takes the slow path to be sealed ahead of the next miss
	received int  // the bytes freed on it since that last happened
}

// A heldBlock turns clean when its fence is done.
type heldBlock struct {
	id    blocks.ID
	fence mr.Fence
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
	if !e.closed && e.watch.requests == 0 && e.private == nil && e.opts.Round == nil && e.opts.MaxSplitSize == 0 {
		*slot = ln
	}
	return ln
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
	ln.stream, ln.unfenced = s, e.lazy && !s.Volatile()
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
		if slot := &e.quick[ln.stream.ID()%quickLanes]; *slot == ln {
			*slot = nil
		}
		e.kept -= ln.allowance
		*ln = lane{heap: ln.heap, queue: ln.queue}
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
	return len(ln.queue) > 0 || ln.heap != e.clean.heap && !ln.heap.Empty()
}

// laneOwning returns the lane whose heap holds the blocks of a free owner.
func (e *engine) laneOwning(o blocks.Owner) *lane { return e.all[o.HeapIndex()] }

// fenceOf returns a fence that covers the free blocks of an owner.
func (e *engine) fenceOf(o blocks.Owner) (mr.Fence, error) {
	switch ln := e.laneOwning(o); {
	case o == ln.heap.Old():
		return ln.seal, nil
	case ln.stream.Volatile():
		return ln.latest, nil
	default:
		return fenceOn(ln.stream)
	}
}

// fenceOn returns a fence on a stream's work so far. A lost device runs no more work, so its fences count as done,
// here and in finished: memory that it shares with other devices stays of use to them.
func fenceOn(s *mr.Stream) (mr.Fence, error) {
	f, err := s.Fence()
	if errors.Is(err, mr.ErrDeviceLost) {
		return mr.Fence{}, nil
	}
	return f, err
}

func finished(f mr.Fence) (bool, error) {
	done, err := f.Done()
	if errors.Is(err, mr.ErrDeviceLost) {
		return true, nil
	}
	return done, err
}

// collect cleans the blocks whose work is done, except in one lane's heap, and seals lanes for the next time.
// Unless it is thorough, it leaves lanes what they may keep. A lane that fails does not hold up the others.
func (e *engine) collect(except *lane, thorough bool) error {
	err := e.collectHeld()
	for _, ln := range e.all {
		if e.holdsAny(ln) && (ln != except || !e.lazy) {
			if failure := e.collectLane(ln, thorough); err == nil {
				err = failure
			}
		}
	}
	return err
}

func (e *engine) collectLane(ln *lane, thorough bool) error {
	switch {
	case ln.stream.Capturing(): // HIP refuses even to look at its earlier events
		return nil
	case !e.lazy:
		return e.collectQueue(ln)
	}
	if err := e.unseal(ln); err != nil || ln.sealed || ln.heap.Empty() {
		return err
	}
	onlyFrees := !ln.missed
	if !thorough && !ln.stream.Closed() && e.mayKeep(ln) {
		return nil
	}
	if onlyFrees && ln.unfenced && e.private == nil {
		ln.receives, ln.unfenced = true, false
	}
	f, err := e.fenceOf(ln.heap.Young())
	if err != nil {
		if errors.Is(err, mr.ErrCapturing) { // by someone else: out of reach for now
			return nil
		}
		return err
	}
	ln.heap.Age()
	ln.seal, ln.sealed = f, true
	return e.unseal(ln)
}

// receive notes a free on a lane that only receives, and seals it now and then.
func (e *engine) receive(ln *lane, size int) {
	if ln.missed {
		ln.receives, ln.unfenced = false, true
	} else if ln.received += size; ln.received >= smallLane/2 {
		ln.received = 0
		_ = e.collectLane(ln, true) // the free has succeeded; the next miss tries again
	}
}

// unseal cleans a lane's old generation if its fence is done.
func (e *engine) unseal(ln *lane) error {
	if !ln.sealed {
		return nil
	}
	done, err := finished(ln.seal)
	if done {
		e.table.Pass(ln.heap.Old(), e.clean.heap.Young())
		ln.seal, ln.sealed = mr.Fence{}, false
	}
	return err
}

// mayKeep decides whether the pool should grow rather than seal a lane. A lane that loses the same amount twice, and
// needs memory in between, is in a loop: letting it keep that amount ends the driver calls.
func (e *engine) mayKeep(ln *lane) bool {
	size := e.table.Size(ln.heap)
	if size <= max(smallLane, ln.allowance) {
		return true
	}
	if more := size - ln.allowance; ln.missed && size == ln.lastLoss && e.kept+more <= loopBudget {
		ln.allowance, e.kept = size, e.kept+more
		return true
	}
	ln.lastLoss, ln.missed = size, false
	return false
}

func (e *engine) collectQueue(ln *lane) (err error) {
	if len(ln.queue) > 2 { // if the newest is done, that one query answers for all
		_, _ = ln.queue[len(ln.queue)-1].fence.Done()
	}
	count := 0
	for _, h := range ln.queue {
		var done bool
		if done, err = finished(h.fence); !done {
			break
		}
		e.cleanHeld(h.id)
		count++
	}
	ln.queue = slices.Delete(ln.queue, 0, count)
	return err
}

func (e *engine) collectHeld() (err error) {
	e.held = slices.DeleteFunc(e.held, func(h heldBlock) bool {
		done, failure := finished(h.fence)
		if done {
			e.cleanHeld(h.id)
		} else if err == nil {
			err = failure
		}
		return done
	})
	return err
}

func (e *engine) cleanHeld(id blocks.ID) {
	e.stats.Pending -= e.table.At(id).Size
	e.table.Put(id, e.clean.heap.Young())
}

// awaited returns the fences that stand between the pool and more clean memory, bar those that nothing can wait for.
// Of each queue it takes the newest, or else the oldest.
func (e *engine) awaited(newest bool) []mr.Fence {
	var fences []mr.Fence
	add := func(f mr.Fence) {
		if !f.HeldByGraph() && !slices.Contains(fences, f) {
			fences = append(fences, f)
		}
	}
	for _, ln := range e.all {
		switch {
		case !e.holdsAny(ln) || ln.stream.Capturing():
		case ln.sealed:
			add(ln.seal)
		case len(ln.queue) > 0 && newest:
			add(ln.queue[len(ln.queue)-1].fence)
		case len(ln.queue) > 0:
			add(ln.queue[0].fence)
		}
	}
	for _, h := range e.held {
		add(h.fence)
	}
	if p, paged := e.backing.(*pages); paged && len(p.loose) > 0 {
		for _, h := range p.stale {
			add(h.fence)
		}
	}
	return fences
}
