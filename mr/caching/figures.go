package caching

// An allocator's figures are those of its store and of its uncached blocks together, and the peak of a sum is not the
// sum of the peaks. So while there are uncached blocks, the sum is noted after each allocation. The rest of the time the
// store's own peaks are the allocator's, and its warm path knows nothing of this.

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

// sharedPeaks are the highest sums that have been noted.
type sharedPeaks struct {
	mu sync.Mutex
	figures
}

func (c *cacheSwitch[P]) figures() figures {
	stored, _ := mr.StatsOf(c.resource)
	return c.withUncached(stored, c.active)
}

// notePeaks follows each allocation that leaves uncached blocks live.
func (c *cacheSwitch[P]) notePeaks() {
	if c.pool == nil {
		c.figures()
	} else {
		c.withUncached(c.pool.Gauges(), c.pool.ActiveGauges)
	}
}

// withUncached adds the uncached blocks to the store's figures, and notes the sums' peaks.
func (c *cacheSwitch[P]) withUncached(ofStore mr.Stats, active func() (count, bytes mr.Gauge)) figures {
	stored := figures{Stats: ofStore}
	stored.activeBlocks, stored.activeBytes = active()
	direct, _ := mr.StatsOf(c.direct)
	uncached := figures{direct, direct.Blocks, direct.Allocated}

	c.peaks.mu.Lock()
	defer c.peaks.mu.Unlock()
	sum := figures{Stats: stored.Plus(uncached.Stats)}
	for i, g := range sum.gauges() {
		a, b, noted := stored.gauges()[i], uncached.gauges()[i], c.peaks.gauges()[i]
		noted.Peak = max(noted.Peak, a.Current+b.Current)
		*g = mr.Gauge{
			Current: a.Current + b.Current, Added: a.Added + b.Added, Removed: a.Removed + b.Removed,
			Peak: max(noted.Peak, a.Peak, b.Peak),
		}
	}
	return sum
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
	if which&mr.Peaks != 0 {
		c.peaks.mu.Lock()
		c.peaks.figures = figures{}
		c.peaks.mu.Unlock()
		c.notePeaks()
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
