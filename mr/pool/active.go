package pool

// A block is active from its allocation until it can be reused: while it is live, and then while it is pending. The
// fast path keeps only the peak of what is live. So time is cut into periods in which what is pending stays the same,
// and the peak of what is active is the highest sum of the two in any period.

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

type activity struct {
	blocks, bytes activeSum
	recentPeak    int // of live bytes, in the periods since the idle timer last fired
}

type activeSum struct{ pending, peak int }

// notePending counts blocks that become pending or, with negative figures, cease to be.
func (e *engine) notePending(count, bytes int) {
	e.endPeriod()
	e.active.blocks.pending += count
	e.active.bytes.pending += bytes
	e.stats.Pending += bytes
}

// endPeriod saves the table's peaks, and restarts them.
func (e *engine) endPeriod() {
	end := func(live *blocks.Sum, saved *mr.Gauge, active *activeSum) {
		active.peak, saved.Peak = max(active.peak, live.Peak+active.pending), max(saved.Peak, live.Peak)
		live.Peak = live.Current
	}
	e.active.recentPeak = max(e.active.recentPeak, e.table.Bytes.Peak)
	end(&e.table.Count, &e.stats.Blocks, &e.active.blocks)
	end(&e.table.Bytes, &e.stats.Allocated, &e.active.bytes)
}

// takeRecentPeak returns the most bytes that have been live since its last call.
func (e *engine) takeRecentPeak() (peak int) {
	e.endPeriod()
	peak, e.active.recentPeak = e.active.recentPeak, 0
	return peak
}

// Active returns the number and the rounded sizes of the blocks that are live or pending. It takes time in proportion
// to the number of pending blocks.
func (p *Pool[P]) Active() (count, bytes mr.Gauge) {
	p.mu.Lock()
	defer p.mu.Unlock()
	finished, finishedBytes := p.finishedFrees()
	return p.activeWithout(len(finished), finishedBytes)
}

// ActiveGauges is [Pool.Active] in constant time and with no driver call. It may include frees that have finished.
func (p *Pool[P]) ActiveGauges() (count, bytes mr.Gauge) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.activeWithout(0, 0)
}

func (e *engine) activeWithout(finishedBlocks, finishedBytes int) (count, bytes mr.Gauge) {
	e.endPeriod()
	s := e.liveStats()
	count, bytes = s.Blocks, s.Allocated
	count.Restore(e.active.blocks.pending - finishedBlocks)
	bytes.Restore(e.active.bytes.pending - finishedBytes)
	count.Peak, bytes.Peak = e.active.blocks.peak, e.active.bytes.peak
	return count, bytes
}
