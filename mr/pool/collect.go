package pool

// When a stream misses, the pool ages other stream caches: it takes a fence on the stream, and the blocks freed there
// so far become the old generation of that cache's heap. Those blocks turn idle when the fence is done. The fence waits
// in the pending queue until then, and later frees do not merge with the old blocks, so a stream that always has work
// queued still gives up its memory.
//
// A miss must not cost more with more streams, so it does not visit every cache. A cache joins the list of due caches
// when enough has been freed into it to be worth an event, and a miss takes a bounded number from that list. It also
// looks at two other caches, in turn, to find the small blocks that closed streams leave behind. Only a request that
// would otherwise fail reaches further.
//
// The cache of a stream that only frees what others allocate is aged ahead of need, at its frees. A fence taken at the
// miss is seldom done in time, and growing at such misses would never end.

import (
	"cmp"
	"errors"
	"math"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// baseAllowance is what a stream cache may keep while the pool can grow. Less is not worth an event.
	baseAllowance = 1 << 20
	// leastReach is how many caches a small request looks at before it takes a costlier step.
	leastReach = 16
	// ampleCredit is the credit of a cache whose frees have nothing to report.
	ampleCredit = math.MaxInt / 2
	// everyCache is the reach of a request that is about to fail, and of a trim.
	everyCache = math.MaxInt
)

// reachFor returns how many caches a request looks at first. A large request is worth more events than a small one.
func reachFor(size int) int { return leastReach + size/baseAllowance }

// noteCreditSpent is called after a free that takes a cache's credit below zero.
func (e *engine) noteCreditSpent(cache *streamCache) {
	switch {
	case cache == e.idle:
		cache.credit = ampleCredit
	case !cache.listed && cache.credit >= -baseAllowance:
		e.listBusy(cache)
		cache.credit += baseAllowance
	case cache.onlyFrees && !cache.allocated:
		// The free has succeeded, and the next miss meets any failure again.
		e.markDue(cache)
		_ = e.collectPending(leastReach)
		_ = e.age(cache)
		cache.credit = baseAllowance / 2
	default:
		e.markDue(cache)
	}
}

// listBusy adds a cache to the list of those that may have busy blocks.
func (e *engine) listBusy(cache *streamCache) {
	if !cache.listed {
		cache.listed, e.busy = true, append(e.busy, cache)
	}
}

// markDue has a later miss look at a cache. Until then, the cache's frees have nothing to report.
func (e *engine) markDue(cache *streamCache) {
	if cache.heap == e.idle.heap {
		return
	}
	e.listBusy(cache)
	if cache.credit = ampleCredit; !cache.due {
		cache.due, e.due = true, append(e.due, cache)
	}
	e.collectBeforeLargeRequest()
}

// putInCache gives a held block to a cache, other than by a free.
func (e *engine) putInCache(id blocks.ID, cache *streamCache) {
	e.table.Put(id, cache.heap.Young())
	e.markDue(cache)
}

// collectDue is the routine collection of a pool that can grow. It leaves each cache its allowance, and one cache
// alone. A cache that fails does not hold up the others.
func (e *engine) collectDue(except *streamCache, reach int) error {
	return cmp.Or(e.collectPending(reach), e.ageDue(except, reach), e.collectClosed())
}

// ageDue ages the caches that were last to become due, unless they may keep their blocks.
func (e *engine) ageDue(except *streamCache, reach int) (err error) {
	left := max(len(e.due)-reach, 0)
	for _, cache := range e.due[left:] {
		if cache == except {
			e.due[left], left = cache, left+1
			continue
		}
		if cache.due, cache.credit = false, 0; cache.listed {
			cache.credit = baseAllowance
		}
		if e.hasBusyBlocks(cache) && !e.mayKeep(cache) {
			err = cmp.Or(err, e.ageAllButLargest(cache))
		}
	}
	e.due = e.due[:left]
	return err
}

// collectClosed ages the next two busy caches if their streams are closed. Two is more than the one cache that a new
// stream adds, so the list shrinks.
func (e *engine) collectClosed() error {
	return e.visitBusy(2, func(cache *streamCache) bool { return cache.stream.Closed() })
}

// collect makes idle the blocks whose work is done, and ages the next few busy caches, except for one.
func (e *engine) collect(except *streamCache, reach int) error {
	return cmp.Or(e.collectPending(reach), e.ageBusy(except, reach))
}

// ageBusy ages the next few busy caches whatever their allowances, except for one. Afterwards engine.visited has those
// that are still busy.
func (e *engine) ageBusy(except *streamCache, reach int) error {
	return e.visitBusy(reach, func(cache *streamCache) bool { return cache != except })
}

// visitBusy ages those of the next count busy caches that it is told to, and drops the empty ones from the list.
func (e *engine) visitBusy(count int, shouldAge func(*streamCache) bool) (err error) {
	// The cursor runs downwards, so the cache that takes the place of a dropped one has had its turn. It never wraps
	// round within one visit, where it could meet that cache again: a cache must not be in engine.visited twice.
	if e.cursor == 0 {
		e.cursor = len(e.busy)
	}
	count = min(count, len(e.busy))
	e.visited, e.cursor = e.visited[:0], max(e.cursor, count)
	for range count {
		e.cursor--
		cache := e.busy[e.cursor]
		if e.hasBusyBlocks(cache) && shouldAge(cache) {
			err = cmp.Or(err, e.age(cache))
		}
		if e.hasBusyBlocks(cache) {
			e.visited = append(e.visited, cache)
			continue
		}
		cache.listed, cache.credit = false, 0 // so that its next free lists it again
		last := len(e.busy) - 1
		e.busy[e.cursor], e.busy = e.busy[last], e.busy[:last]
	}
	return err
}

// age makes a cache's young blocks idle if their work is done, and otherwise its old generation. If the cache still has
// an old generation, the young blocks must wait their turn.
func (e *engine) age(cache *streamCache) error {
	if cache.hasOld {
		cache.overdue = true
		return nil
	}
	f, err := e.fenceOf(cache.heap.Young())
	if errors.Is(err, mr.ErrCapturing) || f.Held() { // out of reach until the capture ends
		return nil
	}
	if err != nil {
		return err
	}
	cache.onlyFrees, cache.allocated = !cache.allocated, false
	cache.heap.Age()
	done, err := f.Done()
	if done {
		e.table.MoveAll(cache.heap.Old(), e.idle.heap.Young())
		return nil
	}
	cache.oldFence, cache.hasOld = f, true
	e.pending.Add(f, pendingBlock{aged: cache})
	return err
}

// retireOldGeneration makes idle a cache's old generation, whose fence is done.
func (e *engine) retireOldGeneration(cache *streamCache) {
	e.table.MoveAll(cache.heap.Old(), e.idle.heap.Young())
	cache.oldFence, cache.hasOld = mr.Fence{}, false
	if cache.overdue {
		cache.overdue = false
		e.markDue(cache)
	}
}

// fenceOf returns a fence that covers the free blocks of an owner.
func (e *engine) fenceOf(o blocks.Owner) (mr.Fence, error) {
	cache := e.cacheOwning(o)
	if o == cache.heap.Old() {
		return cache.oldFence, nil
	}
	if cache.stream.Volatile() {
		return cache.lastFree, nil
	}
	f, err := cache.stream.ReuseFence()
	if e.private == nil && f.Held() { // only a private pool caches what a capture frees
		var queued mr.Uses // through which a poll does not count as the program's wait
		queued.AddFence(f.Queued())
		f = fenceOn(&queued)
	}
	return f, err
}

// A pendingBlock is a held block that turns idle when its fence is done. With the zero ID, it stands for a cache's old
// generation, or else for a fence that is in the queue only to be waited for.
type pendingBlock struct {
	id     blocks.ID
	stream mr.StreamID // that it was freed on
	aged   *streamCache
}

// holdUntil puts a held block that was freed on s in the pending queue, until f is done.
func (e *engine) holdUntil(f mr.Fence, id blocks.ID, s *mr.Stream) {
	e.table.At(id).Tag = 0
	e.notePending(1, e.table.At(id).Size)
	e.pending.Add(f, pendingBlock{id: id, stream: s.ID()})
}

// collectPending makes idle the pending blocks and old generations whose work is done. It polls about reach streams.
func (e *engine) collectPending(reach int) (err error) {
	done := func(b pendingBlock) {
		if b.aged != nil {
			e.retireOldGeneration(b.aged)
		} else if b.id != 0 {
			e.notePending(-1, -e.table.At(b.id).Size)
			e.table.Put(b.id, e.idle.heap.Young())
		}
	}
	if e.pending.Len() <= reach {
		return e.pending.SweepAll(done)
	}
	for range reach / leastReach {
		err = cmp.Or(e.pending.Sweep(done), err)
	}
	return err
}

// collectWhileFruitful follows a collection that may have polled only some streams. It polls more for as long as that
// finds finished work, so finished frees pay for all but its last few polls.
func (e *engine) collectWhileFruitful() (err error) {
	for left := e.pending.Len(); left > leastReach; left = e.pending.Len() {
		if err = e.collectPending(leastReach); e.pending.Len() == left {
			break
		}
	}
	return err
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
