package caching

import (
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
)

// A shortcut goes straight to the pool while the layers in between would only pass the call on.
type shortcut[P mr.Pointer] struct {
	streams *adapt.Ordered[P]
	marked  *atomic.Int64 // the blocks that streams tracks
	cache   cacheSwitch[P]
}

func (c *shortcut[P]) mayAllocate() bool { return c.marked.Load() == 0 && !c.cache.off.Load() }

func (c *shortcut[P]) mayFree() bool { return c.marked.Load()|c.cache.uncached.Load() == 0 }

func (c *shortcut[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if !c.mayAllocate() {
		return c.streams.Allocate(l, s)
	}
	p, err := c.cache.pool.Allocate(l, s)
	if err != nil {
		return 0, c.cache.explain(err)
	}
	return p, nil
}

func (c *shortcut[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if !c.mayFree() {
		return c.streams.Deallocate(p, l, s)
	}
	return c.cache.pool.Deallocate(p, l, s)
}

func (c *shortcut[P]) Upstream() mr.MemoryResource[P] { return c.streams }
