package pool

// When a stream misses, the pool ages the other stream caches: it takes a fence on each stream, and the blocks freed
// there so far become the old generation of that cache's heap. Those blocks turn idle when the fence is done. The fence
// is kept until then, and later frees do not merge with the old blocks, so a stream that always has work queued still
// gives up its memory.
//
// The cache of a stream that only frees what others allocate is aged ahead of need, at its frees. A fence taken at the
// miss is seldom done in time, and growing at such misses would never end.

import (
	"cmp"
	"errors"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// manyCaches is the number above which visiting every stream cache costs too much to do often.
	manyCaches = 32
	// baseAllowance is what a stream cache may keep while the pool can grow. Less is not worth an event.
	baseAllowance = 1 << 20
	// loopBudget is what all caches together may keep beyond that, to spare loops from passing blocks back and forth.
	loopBudget = 128 << 20
	// With many caches, loopBudget would leave each too little. Each cache whose stream keeps missing may then keep
	// busyAllowance, until the allowances add up to 1/busyShare of the device.
	busyAllowance, busyShare = 8 << 20, 8
)

// fenceOf returns a fence that covers the free blocks of an owner.
func (e *engine) fenceOf(o blocks.Owner) (mr.Fence, error) {
	switch cache := e.cacheOwning(o); {
	case o == cache.heap.Old():
		return cache.oldFence, nil
	case cache.stream.Volatile():
		return cache.lastFree, nil
	default:
		return cache.stream.ReuseFence()
	}
}

// collect makes idle the blocks whose work is done, and ages the stream caches for the next time, except for one.
// Unless it is thorough, it leaves each cache its allowance. A cache that fails does not hold up the others.
func (e *engine) collect(except *streamCache, thorough bool) error {
	err := e.collectPending(thorough)
	for _, cache := range e.caches {
		if e.hasBusyBlocks(cache) && cache != except {
			if failure := e.collectCache(cache, thorough); err == nil {
				err = failure
			}
		}
	}
	return err
}

// collectCache makes a cache's old generation idle if it can, and then ages the cache unless it may keep its blocks.
func (e *engine) collectCache(cache *streamCache, thorough bool) error {
	if cache.stream.Capturing() { // its fence would be the graph's
		return nil
	}
	if err := e.collectOldGeneration(cache); err != nil || cache.hasOld || cache.heap.Empty() {
		return err
	}
	neverMissed := !cache.missed
	if !thorough && !cache.stream.Closed() && e.mayKeep(cache) {
		return nil
	}
	if neverMissed && cache.unfenced {
		cache.onlyFrees = true
		e.leaveFastPath(cache) // which also lets the pool see its next allocation
	}
	f, err := e.fenceOf(cache.heap.Young())
	if err != nil {
		if errors.Is(err, mr.ErrCapturing) { // by someone else: out of reach for now
			return nil
		}
		return err
	}
	cache.heap.Age()
	cache.oldFence, cache.hasOld = f, true
	if !thorough && !cache.stream.Closed() && len(e.caches) > manyCaches {
		e.keepLargestBlock(cache)
	}
	return e.collectOldGeneration(cache)
}

// fenceAheadOfNeed counts a free on a stream that only frees, and collects its cache after each half baseAllowance.
func (e *engine) fenceAheadOfNeed(cache *streamCache, size int) {
	if cache.missed {
		cache.onlyFrees = false
	} else if cache.freedBytes += size; cache.freedBytes >= baseAllowance/2 {
		cache.freedBytes = 0
		_ = e.collectCache(cache, true) // the free has succeeded; the next miss tries again
	}
}

// collectOldGeneration makes a cache's old generation idle if its fence is done.
func (e *engine) collectOldGeneration(cache *streamCache) error {
	if !cache.hasOld {
		return nil
	}
	done, err := cache.oldFence.Done()
	if done {
		e.table.MoveAll(cache.heap.Old(), e.idle.heap.Young())
		cache.oldFence, cache.hasOld, cache.oldFenceQueued = mr.Fence{}, false, false
	}
	return err
}

// mayKeep decides whether the pool should grow rather than age a cache. A stream that loses the same amount twice, and
// needs memory in between, is in a loop: letting its cache keep that amount ends the driver calls.
func (e *engine) mayKeep(cache *streamCache) bool {
	size := e.table.Size(cache.heap)
	if size <= max(baseAllowance, cache.allowance) {
		return true
	}
	if cache.missed && size == cache.lastAgedSize && e.raiseAllowance(cache, size, loopBudget) {
		return true
	}
	if cache.missed && cache.lastAgedSize > 0 && size <= busyAllowance && len(e.caches) > manyCaches &&
		e.raiseAllowance(cache, size, e.dev.Info().Memory/busyShare) {
		return true
	}
	cache.lastAgedSize, cache.missed = size, false
	return false
}

// keepLargestBlock lets a cache that has just been aged keep the largest block within its allowance. If the cache lost
// that too, it would gather a new set of ever larger blocks, and soon be aged again.
func (e *engine) keepLargestBlock(cache *streamCache) {
	var largest blocks.ID
	for id := range e.table.From(cache.heap, 0) {
		if size := e.table.At(id).Size; size <= cache.allowance && size > e.table.At(largest).Size {
			largest = id
		}
	}
	if largest != 0 {
		e.table.Hold(largest)
		e.table.Put(largest, cache.heap.Young())
	}
}

// raiseAllowance sets a cache's allowance to size and reports true, if the total then stays within budget.
func (e *engine) raiseAllowance(cache *streamCache, size, budget int) bool {
	total := e.totalAllowance + size - cache.allowance
	if total <= budget {
		cache.allowance, e.totalAllowance = size, total
	}
	return total <= budget
}

// A pendingBlock is a held block that turns idle when its fence is done. The zero ID stands for a fence that is in the
// queue only to be waited for, such as a stream cache's oldFence.
type pendingBlock struct {
	id     blocks.ID
	stream mr.StreamID // that it was freed on
}

// holdUntil puts a held block that was freed on s in the pending queue, until f is done.
func (e *engine) holdUntil(f mr.Fence, id blocks.ID, s *mr.Stream) {
	e.table.At(id).Tag = 0
	e.notePending(1, e.table.At(id).Size)
	e.pending.Add(f, pendingBlock{id, s.ID()})
}

// collectPending makes idle the pending blocks whose work is done. Unless thorough, it polls only a few streams.
func (e *engine) collectPending(thorough bool) error {
	done := func(b pendingBlock) {
		if b.id != 0 {
			e.notePending(-1, -e.table.At(b.id).Size)
			e.table.Put(b.id, e.idle.heap.Young())
		}
	}
	if thorough {
		return e.pending.SweepAll(done)
	}
	return e.pending.Sweep(done)
}

// takePending takes the pending blocks for which take reports true out of the queue, and leaves them held.
func (e *engine) takePending(take func(*blocks.Block) bool) {
	e.pending.Remove(func(b pendingBlock) bool {
		taken := b.id != 0 && take(e.table.At(b.id))
		if taken {
			e.notePending(-1, -e.table.At(b.id).Size)
		}
		return taken
	})
}

// queueOldFences adds each cache's oldFence to the pending queue, so that a wait on the queue covers all the work that
// keeps free memory from being idle. A fence that cannot be read is left out, since it would end every wait at once.
func (e *engine) queueOldFences() (err error) {
	for _, cache := range e.caches {
		if !cache.hasOld || !e.hasBusyBlocks(cache) || cache.stream.Capturing() {
			continue
		}
		done, failure := cache.oldFence.Done()
		if err = cmp.Or(err, failure); failure == nil && (done || !cache.oldFenceQueued) {
			cache.oldFenceQueued = true
			e.pending.Add(cache.oldFence, pendingBlock{})
		}
	}
	return err
}
