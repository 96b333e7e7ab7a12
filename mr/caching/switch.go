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

	unobservedRefusals atomic.Int64 // final refusals of requests that went straight to the pool

	peaks    sharedPeaks
	watchers roster[func(mr.SegmentChange)]
}

func (c *cacheSwitch[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if c.off.Load() {
		return c.allocateUncached(l, s)
	}
	p, err := c.resource.Allocate(l, s)
	if err != nil {
		return 0, c.explain(err, c.pool == nil || c.uncached.Load() > 0)
	}
	if c.uncached.Load() > 0 {
		c.notePeaks()
	}
	return p, nil
}

func (c *cacheSwitch[P]) allocateUncached(l mr.Layout, s *mr.Stream) (P, error) {
	if c.pool != nil && c.pool.Asleep() && !l.Empty() {
		return 0, mr.ErrAsleep
	}
	p, err := c.direct.Allocate(l, s)
	if err != nil {
		return 0, c.explain(err, true)
	}
	if p != 0 {
		c.uncached.Add(1)
		c.notePeaks()
		c.segmentChanged(p, l, true)
	}
	return p, nil
}

// passesThrough reports whether the switch has nothing to add to a call of its pool just now, bar explaining a refusal.
func (c *cacheSwitch[P]) passesThrough() bool {
	return c.pool != nil && !c.off.Load() && c.uncached.Load() == 0
}

// explain adds to a refusal what the layer that made it cannot know. Unless that layer is a pool of ours that has
// all the blocks, the figures are filled in too.
func (c *cacheSwitch[P]) explain(err error, fill bool) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok {
		return err
	}
	amended := *refusal
	if refusal.Layer != "device" && c.byFraction(refusal) {
		amended.Layer = "memory fraction"
		c.rejections.Add(1)
	}
	if refusal.Layer == "device" {
		if now := mr.DeviceOf(c.direct).Refusal(0, nil); now.Limit > 0 {
			amended.Free = now.Free // the layers below may have given memory back since the driver refused
		}
	}
	if !fill {
		amended.NoteReserved(c.pool.Gauges().Reserved.Current)
		return &amended
	}
	now := c.Stats()
	amended.NoteReserved(now.Reserved.Current)
	amended.Live, amended.Pending = now.Live.Current, now.Pending
	amended.Cached, amended.LargestFree, amended.PrivatePools = now.Cached, now.LargestFree, c.privatePools()
	if c.off.Load() {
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
	return c.opts.Headroom == 0 || c.pool == nil || c.pool.Gauges().Reserved.Current+refusal.Requested > refusal.Limit
}

func (c *cacheSwitch[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if c.uncached.Load() == 0 || !c.isUncached(p) {
		return c.resource.Deallocate(p, l, s)
	}
	return c.deallocateUncached(p, l, s)
}

func (c *cacheSwitch[P]) Resize(r mr.Resizing[P]) error {
	switch {
	case c.uncached.Load() > 0 && c.isUncached(r.Ptr):
		return r.PassTo(c.direct)
	case c.off.Load() && r.Layout.Room == 0 && r.Change() > 0:
		return errCacheOff
	}
	if err := r.PassTo(c.resource); err != nil {
		return c.explain(err, c.pool == nil || c.uncached.Load() > 0)
	}
	if c.uncached.Load() > 0 {
		c.notePeaks()
	}
	return nil
}

var errCacheOff = fmt.Errorf("%w: while the cache is off, a block moves to grow", mr.ErrUnsupported)

func (c *cacheSwitch[P]) deallocateUncached(p P, l mr.Layout, s *mr.Stream) error {
	block, _ := mr.Lookup(c.direct, p)
	if err := errors.Join(l.Check(), block.CheckFree(p, l)); err != nil {
		return err
	}
	c.segmentChanged(p, l, false) // first, since the driver may hand out the address again before it returns
	if err := c.direct.Deallocate(p, l, s); err != nil {
		c.segmentChanged(p, l, true)
		return err
	}
	c.uncached.Add(-1)
	return nil
}

// WatchSegments reports the store's segments, and each uncached block as a segment of its own.
func (c *cacheSwitch[P]) WatchSegments(watch func(mr.SegmentChange)) (stop func()) {
	if watch == nil {
		return func() {}
	}
	stopStored, stopUncached := mr.WatchSegments(c.resource, watch), c.watchers.add(watch)
	return func() {
		stopStored()
		stopUncached()
	}
}

func (c *cacheSwitch[P]) segmentChanged(p P, l mr.Layout, added bool) {
	for _, watch := range c.watchers.all() {
		watch(mr.SegmentChange{Addr: driver.Addr(p), Size: l.Size, Added: added})
	}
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

func (c *cacheSwitch[P]) close() error {
	err := c.release()
	uncached, _ := mr.StatsOf(c.direct)
	if live := uncached.CheckClose("allocator"); !c.closed.Swap(true) && live != nil {
		err = errors.Join(err, fmt.Errorf("%w, outside the cache", live))
	}
	return err
}
