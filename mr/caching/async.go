package caching

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pool"
)

// An asyncCache gives the driver's pool what a [pool.Pool] has built in: a cap, and a list of the private pools that
// are built on it. The cap is on the bytes in use, since what the driver reserves is out of reach.
type asyncCache struct {
	mr.MemoryResource[device.Ptr] // async, under the cap
	async                         *device.Async
	children                      roster[pool.Child]
	refusals                      atomic.Int64 // by the cap, which async never hears of
}

func (c *config) asyncStore(dev *mr.Device, opts pool.Options) (none store[device.Ptr], _ error) {
	if sizesChunks(opts) || opts.Round != nil {
		c.notice("rounding, and the sizes of chunks", "the driver's own pool is in use")
	}
	limitOf := func(size int) int { return cmp.Or(size, math.MaxInt) }
	budget, err := adapt.NewBudget(limitOf(opts.MaxSize), adapt.BudgetOptions{})
	if err != nil {
		return none, err
	}
	async, err := device.NewAsync(dev, device.AsyncOptions{
		InitialSize: opts.InitialSize, SoftLimit: opts.SoftLimit, Headroom: opts.Headroom,
		IdleTimeout: opts.IdleTimeout, Logger: c.Logger,
	})
	if err != nil {
		return none, err
	}
	cache := &asyncCache{MemoryResource: adapt.Charge(async, budget), async: async}
	return store[device.Ptr]{
		name: "async", resource: cache, children: cache.children.all, active: async.Active,
		setCap:       func(size int) error { return budget.SetLimit(limitOf(size)) },
		setSoftLimit: async.SetSoftLimit,
		release:      func() error { return errors.Join(cache.Trim(context.Background(), 0), async.Close()) },
	}, nil
}

func (c *asyncCache) Upstream() mr.MemoryResource[device.Ptr] { return c.MemoryResource }

func (c *asyncCache) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	p, err := c.MemoryResource.Allocate(l, s)
	if err != nil {
		if _, capped := errors.AsType[*adapt.BudgetError](err); capped {
			c.refusals.Add(1)
		}
	}
	return p, err
}

// AddChild implements [pool.Parent]. No child is asked to yield: its chunks are plain allocations, whose free waits.
func (c *asyncCache) AddChild(child pool.Child) (remove func()) { return c.children.add(child) }

// Trim takes back the children's idle memory. [mr.Trim] then goes on to the driver's pool.
func (c *asyncCache) Trim(ctx context.Context, keep int) (err error) {
	if c.async.Stats().Reserved.Current > keep {
		for _, child := range c.children.all() {
			err = errors.Join(err, child.Trim(ctx))
		}
	}
	return err
}

func (c *asyncCache) Stats() mr.Stats {
	stats := c.async.Stats()
	stats.Failures += int(c.refusals.Load())
	return stats
}

func (c *asyncCache) ResetStats(which mr.Reset) {
	if which&mr.Totals != 0 {
		c.refusals.Store(0)
	}
}
