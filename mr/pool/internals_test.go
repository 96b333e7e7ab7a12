package pool

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// Check returns an error if the pool's bookkeeping is damaged.
func (e *engine) Check() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p := e.pagedBacking(); p != nil { // the table's sums include the growable blocks, which it knows nothing of
		defer func(counts blocks.Counts) { e.table.Counts = counts }(e.table.Counts)
		surplus := 0
		for span := range p.growables.all.All() {
			g := span.Value
			if surplus += g.mapped - g.allocated(); !g.layout.Empty() {
				e.table.Adjust(-1, -g.allocated(), -g.layout.Size)
			}
		}
		if surplus != e.surplus {
			return fmt.Errorf("the surplus is %d, and counted as %d", surplus, e.surplus)
		}
	}
	return e.table.Check()
}

// OffsetInSegment returns how far an address is from the start of its chunk, or of the paged pool's range.
func (e *engine) OffsetInSegment(addr int) int {
	if p := e.pagedBacking(); p != nil {
		return addr - p.base
	}
	return addr - e.backing.(*chunks).chunkAt(addr).addr
}

// StreamCaches returns how many stream caches the pool has made.
func (p *Pool[P]) StreamCaches() int { return len(p.caches) }

// CheckCaches returns an error if a miss could overlook a stream cache or meet one twice, or a call is still counted.
func (e *engine) CheckCaches() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, cache := range e.caches {
		first := slices.Index(e.visited, cache)
		switch {
		case cache.listed != slices.Contains(e.busy, cache), cache.due != slices.Contains(e.due, cache):
			return errors.New("a cache's flags disagree with the lists")
		case e.hasBusyBlocks(cache) && (!cache.listed || !cache.due && cache.credit > ampleCredit/2):
			return errors.New("a busy cache is out of sight")
		case first >= 0 && slices.Contains(e.visited[first+1:], cache):
			return errors.New("a cache has been visited twice")
		}
	}
	if c := e.calls; c.count|c.trims|c.incoming|c.spare != 0 {
		return fmt.Errorf("calls are still counted: %+v", c)
	}
	return nil
}

// CollectPending makes idle the pending blocks whose work is done.
func (e *engine) CollectPending() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.collectPending(everyCache)
}
