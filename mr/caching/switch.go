package caching

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool"
)

// A cacheSwitch sends new requests to the store or straight to the driver, and each free to where its block came from.
// It is an [mr.Junction] of the two.
type cacheSwitch[P mr.Pointer] struct {
	store[P]
	opts    pool.Options // as the user gave them
	direct  mr.MemoryResource[P]
	links   [2]mr.Link // to the store and to direct
	neverOn bool

	off, closed atomic.Bool
	uncached    atomic.Int64 // live blocks of direct
	rejections  atomic.Int64 // refusals by the memory fraction
}

func (c *cacheSwitch[P]) Allocate(l mr.Layout, s *mr.Stream) (p P, err error) {
	if !c.off.Load() {
		p, err = c.resource.Allocate(l, s)
	} else if p, err = c.direct.Allocate(l, s); p != 0 {
		c.uncached.Add(1)
	}
	if err != nil {
		return 0, c.explain(err)
	}
	return p, nil
}

// explain adds to a refusal what the layer that made it cannot know.
func (c *cacheSwitch[P]) explain(err error) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok {
		return err
	}
	amended, dev := *refusal, mr.DeviceOf(c.direct)
	if refusal.Layer == "device" {
		if free, err := dev.FreeMemory(); err == nil {
			amended.Free = free // a paged pool tells what was left before it gave back the pages that it did get
		}
	} else if c.byFraction(refusal) {
		amended.Layer = "memory fraction"
		c.rejections.Add(1)
	}
	if c.off.Load() {
		now := c.stats()
		amended.Live, amended.Pending = now.Live.Current, now.Pending
		amended.Cached, amended.LargestFree = now.Cached, now.LargestFree
		idle := now.Cached + now.Pending - now.Fragmented
		amended.TrimmingHelps = idle > 0 && (amended.Limit == 0 || amended.Free+idle >= amended.Requested)
	}
	return &amended
}

// byFraction tells a refusal by the memory fraction from one by the pool's MaxSize or Headroom.
func (c *cacheSwitch[P]) byFraction(refusal *mr.OutOfMemoryError) bool {
	if refusal.Limit == 0 || refusal.Limit == c.opts.MaxSize {
		return false
	}
	return c.opts.Headroom == 0 || c.stats().Reserved.Current+refusal.Requested > refusal.Limit
}

func (c *cacheSwitch[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if c.uncached.Load() == 0 || !c.isUncached(p) {
		return c.resource.Deallocate(p, l, s)
	}
	err := c.direct.Deallocate(p, l, s)
	if err == nil {
		c.uncached.Add(-1)
	}
	return err
}

func (c *cacheSwitch[P]) isUncached(p P) bool {
	_, found := mr.Lookup(c.direct, p)
	return found
}

// Upstream names the store, so that mr.As finds the pool.
func (c *cacheSwitch[P]) Upstream() mr.MemoryResource[P] { return c.resource }

func (c *cacheSwitch[P]) Upstreams() []mr.Link { return c.links[:] }

func (c *cacheSwitch[P]) Source(addr driver.Addr) mr.Link {
	if c.isUncached(P(addr)) {
		return c.links[1]
	}
	return c.links[0]
}

// Properties are the store's. That a free waits while the cache is off is the point of switching it off.
func (c *cacheSwitch[P]) Properties() mr.Properties { return mr.PropertiesOf(c.resource) }

func (c *cacheSwitch[P]) stats() mr.Stats {
	stats, _ := mr.StatsOf[P](c)
	return stats
}

func (c *cacheSwitch[P]) ResetStats(which mr.Reset) {
	if which&mr.Totals != 0 {
		c.rejections.Store(0)
	}
}

func (c *cacheSwitch[P]) close() error {
	err := c.release()
	uncached, _ := mr.StatsOf(c.direct)
	if live := uncached.CheckClose("allocator"); !c.closed.Swap(true) && live != nil {
		err = errors.Join(err, fmt.Errorf("%w, outside the cache", live))
	}
	return err
}
