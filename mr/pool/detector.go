package pool

// On a simulator that detects races, a pool says when each block changes hands. It takes the same paths as on a real
// device, so the detector judges the code that users run.

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// tellAllocatedAndUnlock ends the fast path of an allocation, and returns addr. That path saves no value across this
// call, so on a real device the detector costs it one comparison.
func (e *engine) tellAllocatedAndUnlock(addr int, from *streamCache) int {
	defer e.mu.Unlock()
	e.detector.Allocated(driver.Addr(addr), e.table.At(e.table.Find(addr)).Want, from.stream)
	return addr
}

// tellFreedAndUnlock ends the fast path of a free in the same way.
func (e *engine) tellFreedAndUnlock(addr, size int, s *mr.Stream) {
	defer e.mu.Unlock()
	e.detector.Freed(driver.Addr(addr), size, s)
}

// tellFreed tells the race detector of a block that is being freed behind the work on s and before f. The graphs of a
// private pool go on using what is freed in their chunks.
func (e *engine) tellFreed(b *blocks.Block, s *mr.Stream, f mr.Fence) {
	if e.detector == nil {
		return
	}
	after := []mr.Fence{f}
	if e.launchMayOverwrite(b.Addr, nil) {
		after = append(after, e.private.graphs.Graphs()...)
	}
	e.detector.Freed(driver.Addr(b.Addr), b.Want, s, after...)
}
