package pool

// Each stream has a cache. A block freed on a stream may still be in use by work queued there, so the block goes to
// that cache's heap, where that stream alone can take it, at once and with no event. The nil stream's cache is the idle
// cache: no work uses its blocks, and any stream can take them.
//
// Memory that the CPU can touch must not be reused even by its own stream. In such a pool each free on a stream takes a
// fence and joins the pending blocks, and every stream cache shares the idle cache's heap.

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// fastCacheSlots is the size of the fast path's table of caches. Stream IDs count up, so they rarely collide in it.
const fastCacheSlots = 1024

type streamCaches struct {
	idle           *streamCache
	caches         []*streamCache // the idle cache first; where each has a heap, its index is its heap's
	byStream       map[*mr.Stream]*streamCache
	busy           []*streamCache // every cache that has busy blocks, and some that had
	cursor         int            // the index in busy of the last that was visited
	visited        []*streamCache // the busy caches that the last visit left busy
	due            []*streamCache // those that the next misses look at first
	spare          []*streamCache // the emptied caches of closed streams
	recycleAt      int            // how many streams make it time to look for closed ones
	totalAllowance int            // the sum of the caches' allowances
	lastMiss       *streamCache   // the cache that last had no block that fitted
	contention     int            // how many more misses in a row lastMiss needs to count as the only stream
	fastCaches     [fastCacheSlots]*streamCache
}

type streamCache struct {
	stream   *mr.Stream
	heap     *blocks.Heap
	credit   int  // how many bytes the heap may gain before it is worth a look
	unfenced bool // a free on the stream needs no fence

	listed, due bool // the cache is in engine.busy; in engine.due
	claims      int  // how many growths hold blocks that may come back to the heap

	hasOld             bool
	overdue            bool     // the cache is due as soon as its old generation has gone
	oldFence           mr.Fence // covers the heap's old generation, if hasOld
	lastFree           mr.Fence // taken at the last free, unless the cache is unfenced
	lastUncapturedFree mr.Fence // taken at the last free outside a capture

	allocated bool // the stream has allocated since the cache was last aged
	onlyFrees bool // it did not between the last two such times
	allowance
}

func (e *engine) initCaches() {
	e.idle = &streamCache{heap: e.table.Common(), unfenced: true, credit: ampleCredit}
	e.caches, e.byStream = []*streamCache{e.idle}, map[*mr.Stream]*streamCache{nil: e.idle}
}

// cacheOf returns the cache of a stream that the pool accepts, making one if need be, and enters it in the fast path's
// table if the fast path may serve it. The result is valid until the lock is released.
func (e *engine) cacheOf(s *mr.Stream) *streamCache {
	slot := &e.fastCaches[s.ID()%fastCacheSlots]
	if cache := *slot; cache != nil && cache.stream == s {
		return cache
	}
	cache := e.byStream[s]
	if cache == nil {
		cache = e.newCache(s)
	}
	plain := !e.properties.Owned() && e.opts.MaxSplitSize == 0
	if plain && !e.closed && !e.asleep() && (s != nil || len(e.expected) == 0) {
		*slot = cache
	}
	return cache
}

// noteFence records a fence that covers the cache's young blocks.
func (cache *streamCache) noteFence(f mr.Fence) {
	if cache.lastFree = f; !cache.stream.Capturing() {
		cache.lastUncapturedFree = f
	}
}

// leaveFastPath takes a cache out of the fast path's table.
func (e *engine) leaveFastPath(cache *streamCache) {
	if slot := &e.fastCaches[cache.stream.ID()%fastCacheSlots]; *slot == cache {
		*slot = nil
	}
}

func (e *engine) newCache(s *mr.Stream) *streamCache {
	_ = e.collectClosed() // a new stream often follows one that has ended; the next miss meets any failure again
	if len(e.spare) == 0 && len(e.byStream) >= e.recycleAt {
		e.recycleClosedCaches()
	}
	var cache *streamCache
	if last := len(e.spare) - 1; last >= 0 {
		cache, e.spare = e.spare[last], e.spare[:last]
	} else {
		cache = &streamCache{heap: e.idle.heap}
		if e.reusesAtOnce {
			cache.heap = e.table.NewHeap()
		}
		e.caches = append(e.caches, cache)
	}
	cache.stream, cache.unfenced = s, e.reusesAtOnce && !s.Volatile() && e.private == nil
	e.byStream[s] = cache
	return cache
}

// recycleClosedCaches moves the empty caches of closed streams to the spare list.
func (e *engine) recycleClosedCaches() {
	_ = e.collectPending(leastReach) // the next miss meets any failure again
	for _, cache := range e.caches {
		if !cache.stream.Closed() || e.hasBusyBlocks(cache) || cache.hasOld || cache.claims > 0 {
			continue
		}
		delete(e.byStream, cache.stream)
		e.leaveFastPath(cache)
		e.totalAllowance -= cache.allowed
		*cache = streamCache{heap: cache.heap, listed: cache.listed, due: cache.due}
		e.spare = append(e.spare, cache)
	}
	e.recycleAt = 2*len(e.byStream) + 4
}

// noteMiss counts a miss of a cache, to tell whether several streams compete for memory.
func (e *engine) noteMiss(cache *streamCache) {
	const missesAlone = 8
	if e.lastMiss != nil && e.lastMiss != cache {
		e.contention = missesAlone
	}
	e.lastMiss, e.contention = cache, max(e.contention-1, 0)
}

// adoptIdleBlocks gives a cache the idle blocks if no other has missed lately. The blocks then merge with the stream's
// frees, which packs memory markedly better.
func (e *engine) adoptIdleBlocks(cache *streamCache) {
	if e.contention == 0 && e.lastMiss == cache && cache.heap != e.idle.heap && !e.idle.heap.Empty() {
		e.table.MoveAll(e.idle.heap.Young(), cache.heap.Young())
		e.markDue(cache)
	}
}

// hasBusyBlocks reports whether a stream cache has blocks that are not yet idle.
func (e *engine) hasBusyBlocks(cache *streamCache) bool {
	return cache.heap != e.idle.heap && !cache.heap.Empty()
}

// cacheOwning returns the stream cache whose heap holds the blocks of a free owner.
func (e *engine) cacheOwning(o blocks.Owner) *streamCache { return e.caches[o.HeapIndex()] }
