package pool

// Watchers are told when the pool's reserved memory changes, which the warm path never does.

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// WatchSegments implements [mr.SegmentWatcher]: it reports each chunk that is taken or given back, and each piece that
// is mapped or unmapped.
func (e *engine) WatchSegments(watch func(mr.SegmentChange)) (stop func()) {
	if watch == nil {
		return func() {}
	}
	return addTo(e, &e.watchers, &watch)
}

// segmentChanged tells the watchers of a change. The caller does not hold the lock, since watchers are user code.
// It calls after memory has come but before any of it is handed out, and before anyone can reuse the address of memory
// that goes. That keeps the changes in order with each other, and with the records of blocks.
func (e *engine) segmentChanged(addr, size int, added bool) {
	e.mu.Lock()
	watchers, paged := e.watchers, e.backing.pageSize() > 0
	e.mu.Unlock()
	for _, watch := range watchers {
		(*watch)(mr.SegmentChange{Addr: driver.Addr(addr), Size: size, Added: added, Paged: paged})
	}
}
