package caching

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool"
)

// A cacheSwitch sends new requests to the pool or straight to the driver, and each free to where its block came from.
type cacheSwitch[P mr.Pointer] struct {
	pool    *pool.Pool[P]
	direct  mr.MemoryResource[P]
	neverOn bool

	off      atomic.Bool
	uncached atomic.Int64 // live blocks of direct
}

func (c *cacheSwitch[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if !c.off.Load() {
		return c.pool.Allocate(l, s)
	}
	p, err := c.direct.Allocate(l, s)
	if p != 0 {
		c.uncached.Add(1)
	}
	return p, err
}

func (c *cacheSwitch[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if c.uncached.Load() == 0 || c.owner(p) != c.direct {
		return c.pool.Deallocate(p, l, s)
	}
	err := c.direct.Deallocate(p, l, s)
	if err == nil {
		c.uncached.Add(-1)
	}
	return err
}

func (c *cacheSwitch[P]) owner(p P) mr.MemoryResource[P] {
	if c.uncached.Load() > 0 {
		if _, found := mr.Lookup(c.direct, p); found {
			return c.direct
		}
	}
	return c.pool
}

func (c *cacheSwitch[P]) Upstream() mr.MemoryResource[P] { return c.pool }

func (c *cacheSwitch[P]) Lookup(p P) (mr.Block[P], bool) { return mr.Lookup(c.owner(p), p) }

func (c *cacheSwitch[P]) Lend(p P) (mr.Loan, error) { return c.owner(p).(mr.Lender[P]).Lend(p) }

func (c *cacheSwitch[P]) Stats() mr.Stats {
	direct, _ := mr.StatsOf(c.direct)
	return c.pool.Stats().Plus(direct)
}

func (c *cacheSwitch[P]) ResetStats(which mr.Reset) { mr.ResetStats(c.direct, which) }

func (c *cacheSwitch[P]) close() error {
	err := c.pool.Close()
	if live := c.uncached.Load(); live > 0 {
		err = errors.Join(err, fmt.Errorf("the allocator was closed with %d live blocks outside the cache", live))
	}
	return err
}
