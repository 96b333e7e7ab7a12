package pool

// What a stream cache may keep while the pool can grow. Taking a cache's blocks costs an event and a query, and streams
// that pass the same blocks back and forth would pay that for ever. So a stream that keeps coming back for memory is
// allowed to keep some, and the pool grows instead.

const (
	// loopBudget is what the caches of streams that repeat a loop may keep between them.
	loopBudget = 128 << 20
	// With many streams, loopBudget would leave each too little. A stream that keeps coming back for no more than
	// busyAllowance may keep that much, until the allowances add up to 1/busyShare of the device.
	busyAllowance, busyShare = 6 << 20, 8
)

// An allowance is the part of a stream cache that records what the stream is like.
type allowance struct {
	allowed      int // the bytes that the cache may keep, if over baseAllowance
	lastAgedSize int // the bytes that the cache held when mayKeep last refused
}

// mayKeep decides whether the pool should grow rather than age a cache.
func (e *engine) mayKeep(cache *streamCache) bool {
	size := e.table.SizeUpTo(cache.heap, loopBudget)
	switch cameBack := cache.allocated && cache.lastAgedSize > 0; {
	case cache.stream.Closed():
		return false
	case size <= max(baseAllowance, cache.allowed),
		cameBack && size <= busyAllowance && e.allow(cache, busyAllowance, e.dev.Info().Memory/busyShare),
		cameBack && size == cache.lastAgedSize && e.allow(cache, size, loopBudget):
		cache.credit = max(baseAllowance, cache.allowed) - size
		return true
	}
	cache.lastAgedSize = size
	return false
}

// allow sets a cache's allowance to size and reports true, if the total then stays within budget.
func (e *engine) allow(cache *streamCache, size, budget int) bool {
	total := e.totalAllowance + size - cache.allowed
	if total <= budget {
		cache.allowed, e.totalAllowance = size, total
	}
	return total <= budget
}

// ageAllButLargest ages a cache that has just outgrown its allowance, but for its largest block within that. If the
// cache lost that too, it would gather a new set of ever larger blocks, and soon be aged again.
func (e *engine) ageAllButLargest(cache *streamCache) error {
	largest := e.table.Largest(cache.heap)
	if cache.hasOld || cache.stream.Closed() || e.packing.requests > 0 || e.table.At(largest).Size > cache.allowed {
		return e.age(cache)
	}
	e.table.Hold(largest)
	err := e.age(cache)
	e.table.Put(largest, cache.heap.Young())
	return err
}
