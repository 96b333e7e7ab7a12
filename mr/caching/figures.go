package caching

// An allocator's figures are those of its store and of its uncached blocks together, and the peak of a sum is not the
// sum of the peaks. So time is cut into periods in which the uncached blocks stay the same. In each, the peak is the
// store's peak plus those blocks. The store's warm path knows nothing of this.

import (
	"sync"

	"github.com/gpumr/gpumr/mr"
)

// figures are statistics, with the blocks that are live or pending.
type figures struct {
	mr.Stats
	activeBlocks, activeBytes mr.Gauge
}

func (f *figures) gauges() [7]*mr.Gauge {
	return [...]*mr.Gauge{&f.Blocks, &f.Live, &f.Allocated, &f.Reserved, &f.Segments, &f.activeBlocks, &f.activeBytes}
}

// periods hold what is needed of the past to work out the peaks.
type periods struct {
	mu       sync.Mutex // guards the fields below
	earlier  figures    // has the peaks of the periods that have ended
	uncached mr.Stats   // as in this period
}

func (c *cacheSwitch[P]) figures() figures {
	c.periods.mu.Lock()
	defer c.periods.mu.Unlock()
	return c.sum()
}

// sum needs periods.mu.
func (c *cacheSwitch[P]) sum() figures {
	var stored figures
	stored.Stats, _ = mr.StatsOf(c.resource)
	stored.activeBlocks, stored.activeBytes = c.active()
	uncached := figures{c.periods.uncached, c.periods.uncached.Blocks, c.periods.uncached.Allocated}

	sum := figures{Stats: stored.Plus(uncached.Stats)}
	for i, g := range sum.gauges() {
		a, b := stored.gauges()[i], uncached.gauges()[i]
		*g = mr.Gauge{
			Current: a.Current + b.Current, Added: a.Added + b.Added, Removed: a.Removed + b.Removed,
			Peak: max(c.periods.earlier.gauges()[i].Peak, a.Peak+b.Current),
		}
	}
	return sum
}

// endPeriod follows each call to the driver for an uncached block.
func (c *cacheSwitch[P]) endPeriod() {
	c.periods.mu.Lock()
	defer c.periods.mu.Unlock()
	c.periods.earlier = c.sum()
	mr.ResetStats(c.resource, mr.Peaks)
	c.periods.uncached, _ = mr.StatsOf(c.direct)
}

// driverCalls returns how often memory was taken from the driver or mapped, and how often given back or unmapped.
func (c *cacheSwitch[P]) driverCalls(s mr.Stats) (taken, given int) {
	segments := s.Segments
	if c.name == "pages" { // its own segments are the pieces, which the mappings stand for
		uncached, _ := mr.StatsOf(c.direct)
		segments = uncached.Segments
	}
	return s.MapCalls + segments.Added, s.UnmapCalls + segments.Removed
}

func (c *cacheSwitch[P]) Stats() mr.Stats { return c.figures().Stats }

// ResetStats leaves the store and the uncached blocks to [mr.ResetStats], which goes on to them.
func (c *cacheSwitch[P]) ResetStats(which mr.Reset) {
	for _, child := range c.children() { // TorchStats has their figures
		if child.ResetStats != nil {
			child.ResetStats(which)
		}
	}
	c.periods.mu.Lock()
	defer c.periods.mu.Unlock()
	c.periods.uncached.Reset(which)
	if which&mr.Peaks != 0 {
		c.periods.earlier = figures{}
	}
	if which&mr.Totals != 0 {
		c.rejections.Store(0)
		c.unobservedRefusals.Store(0)
	}
}

// privatePools describes the private pools that are built on the allocator.
func (c *cacheSwitch[P]) privatePools() (pools []mr.PrivatePool) {
	for _, child := range c.children() {
		if child.Describe != nil {
			pools = append(pools, child.Describe())
		}
	}
	return pools
}
