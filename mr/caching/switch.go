package caching

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/fanout"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool"
)

// A cacheSwitch sends new requests to the store or straight to the driver, and each free to where its block came from.
type cacheSwitch[P mr.Pointer] struct {
	store[P]
	opts    pool.Options // as the user gave them
	direct  mr.MemoryResource[P]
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
		now := c.Stats()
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
	return c.opts.Headroom == 0 || c.Stats().Reserved.Current+refusal.Requested > refusal.Limit
}

func (c *cacheSwitch[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	owner := c.owner(p)
	err := owner.Deallocate(p, l, s)
	if err == nil && owner == c.direct {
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
	return c.resource
}

func (c *cacheSwitch[P]) Upstream() mr.MemoryResource[P] { return c.resource }

func (c *cacheSwitch[P]) Lookup(p P) (mr.Block[P], bool) { return mr.Lookup(c.owner(p), p) }

func (c *cacheSwitch[P]) Lend(p P) (mr.Loan, error) { return fanout.Lend(c.owner(p), p) }

func (c *cacheSwitch[P]) Stats() mr.Stats { return fanout.Set[P]{c.resource, c.direct}.Stats() }

func (c *cacheSwitch[P]) ResetStats(which mr.Reset) {
	mr.ResetStats(c.direct, which)
	if which&mr.Totals != 0 {
		c.rejections.Store(0)
	}
}

func (c *cacheSwitch[P]) close() error {
	err := c.release()
	if live := c.uncached.Load(); !c.closed.Swap(true) && live > 0 {
		err = errors.Join(err, fmt.Errorf("the allocator was closed with %d live block(s) outside the cache", live))
	}
	return err
}
