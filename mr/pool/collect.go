package pool

// When a stream misses, it seals the other lanes: it takes a fence, and the blocks freed so far become the heap's old
// generation. They turn clean when the fence is done. The fence is kept until then, and later frees do not merge
// with the old blocks, so a stream that is never idle still gives up its memory.
//
// A stream that only frees what others allocate is sealed ahead of need, at its frees. A fence taken at the miss is
// seldom done in time, and growing at such misses would never end.

import (
	"cmp"
	"errors"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// manyLanes is the number above which visiting every lane is too dear to do often.
	manyLanes = 32
	// smallLane is what a lane may keep while the pool can grow. Less is not worth an event.
	smallLane = 1 << 20
	// loopBudget is what all lanes together may keep beyond that, to spare loops from passing blocks back and forth.
	loopBudget = 128 << 20
	// With many lanes that would leave each too little. Each that comes back for more may then keep busyLane, up to
	// a share of the device.
	busyLane, busyShare = 8 << 20, 8
)

// fenceOf returns a fence that covers the free blocks of an owner.
func (e *engine) fenceOf(o blocks.Owner) (mr.Fence, error) {
	switch ln := e.laneOwning(o); {
	case o == ln.heap.Old():
		return ln.seal, nil
	case ln.stream.Volatile():
		return ln.latest, nil
	default:
		return ln.stream.ReuseFence()
	}
}

// collect cleans the blocks whose work is done, except in one lane's heap, and seals lanes for the next time.
// Unless it is thorough, it leaves lanes what they may keep. A lane that fails does not hold up the others.
func (e *engine) collect(except *lane, thorough bool) error {
	err := e.collectPending(thorough)
	for _, ln := range e.all {
		if e.holdsAny(ln) && ln != except {
			if failure := e.collectLane(ln, thorough); err == nil {
				err = failure
			}
		}
	}
	return err
}

func (e *engine) collectLane(ln *lane, thorough bool) error {
	if ln.stream.Capturing() { // its fence would be the graph's
		return nil
	}
	if err := e.unseal(ln); err != nil || ln.sealed || ln.heap.Empty() {
		return err
	}
	onlyFrees := !ln.missed
	if !thorough && !ln.stream.Closed() && e.mayKeep(ln) {
		return nil
	}
	if onlyFrees && ln.unfenced {
		ln.receives = true
		e.leaveFastPath(ln) // which also lets the pool see its next allocation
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
	if !thorough && !ln.stream.Closed() && len(e.all) > manyLanes {
		e.spareLargest(ln)
	}
	return e.unseal(ln)
}

// receive notes a free on a lane that only receives, and seals it now and then.
func (e *engine) receive(ln *lane, size int) {
	if ln.missed {
		ln.receives = false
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
	done, err := ln.seal.Done()
	if done {
		e.table.Pass(ln.heap.Old(), e.clean.heap.Young())
		ln.seal, ln.sealed, ln.awaited = mr.Fence{}, false, false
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
	if ln.missed && size == ln.lastLoss && e.allow(ln, size, loopBudget) {
		return true
	}
	if ln.missed && ln.lastLoss > 0 && size <= busyLane && len(e.all) > manyLanes &&
		e.allow(ln, size, e.dev.Info().Memory/busyShare) {
		return true
	}
	ln.lastLoss, ln.missed = size, false
	return false
}

// spareLargest leaves a lane that has just been sealed the largest block within its allowance. If it lost that too,
// it would collect a new set of ever larger blocks, and soon be sealed again.
func (e *engine) spareLargest(ln *lane) {
	var largest blocks.ID
	for id := range e.table.From(ln.heap, 0) {
		if size := e.table.At(id).Size; size <= ln.allowance && size > e.table.At(largest).Size {
			largest = id
		}
	}
	if largest != 0 {
		e.table.Hold(largest)
		e.table.Put(largest, ln.heap.Young())
	}
}

// allow raises a lane's allowance to size, if all of them then stay within a budget.
func (e *engine) allow(ln *lane, size, budget int) bool {
	kept := e.kept + size - ln.allowance
	if kept <= budget {
		ln.allowance, e.kept = size, kept
	}
	return kept <= budget
}

// A pendingBlock is a held block that turns clean when its fence is done.
// The zero ID stands for a fence that is in the queue only to be waited for, such as a lane's seal.
type pendingBlock struct {
	id       blocks.ID
	stream   mr.StreamID // that it was freed on
	restores int         // the pool's count when it was freed
}

func (e *engine) isCurrent(b pendingBlock) bool { return b.id != 0 && b.restores == e.restores }

// holdUntil makes a held block that was freed on s pending.
func (e *engine) holdUntil(f mr.Fence, id blocks.ID, s *mr.Stream) {
	e.table.At(id).Tag = 0
	e.stats.Pending += e.table.At(id).Size
	e.pending.Add(f, pendingBlock{id, s.ID(), e.restores})
}

// collectPending cleans the pending blocks whose work is done: of every stream if it is thorough, and else of a few.
func (e *engine) collectPending(thorough bool) error {
	done := func(b pendingBlock) {
		if e.isCurrent(b) {
			e.stats.Pending -= e.table.At(b.id).Size
			e.table.Put(b.id, e.clean.heap.Young())
		}
	}
	if thorough {
		return e.pending.SweepAll(done)
	}
	return e.pending.Sweep(done)
}

// queueSeals puts the lanes' seals among the pending fences, so that the queue has all that stands between the pool and
// more clean memory. A seal that cannot be read is left out, since it would end every wait at once.
func (e *engine) queueSeals() (err error) {
	for _, ln := range e.all {
		if !ln.sealed || !e.holdsAny(ln) || ln.stream.Capturing() {
			continue
		}
		done, failure := ln.seal.Done()
		if err = cmp.Or(err, failure); failure == nil && (done || !ln.awaited) {
			ln.awaited = true
			e.pending.Add(ln.seal, pendingBlock{})
		}
	}
	return err
}
