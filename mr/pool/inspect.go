package pool

// Statistics and segments. The fast path keeps only running sums; the rest is worked out here, on request.
// Nothing here changes the blocks or the pending queue, so a pool that is watched behaves as one that is not.

import (
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// Stats returns the pool's figures. It takes time in proportion to the number of free and pending blocks.
func (e *engine) Stats() mr.Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.snapshot(e.finishedFrees())
}

// finishedFrees returns the pending blocks whose work is done, and their bytes. They count as cached, though the pool
// has yet to collect them. A block whose fence fails is still pending.
func (e *engine) finishedFrees() (ids map[blocks.ID]bool, bytes int) {
	if e.active.blocks.pending == 0 {
		return nil, 0
	}
	ids = map[blocks.ID]bool{}
	for b := range e.pending.Finished() {
		if b.id != 0 {
			ids[b.id], bytes = true, bytes+e.table.At(b.id).Size
		}
	}
	return ids, bytes
}

// Gauges is [Pool.Stats] in constant time and with no driver call. It leaves out Cached, Fragmented and LargestFree,
// and Pending may include frees that have finished.
func (p *Pool[P]) Gauges() mr.Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.liveStats()
}

// liveSums pairs the table's sums with the gauges that report them. In e.stats, such a gauge holds only what the sum
// lacks: an earlier peak, and in Removed what was live when the totals were reset.
func (e *engine) liveSums(s *mr.Stats, visit func(*blocks.Sum, *mr.Gauge)) {
	visit(&e.table.Count, &s.Blocks)
	visit(&e.table.Wanted, &s.Live)
	visit(&e.table.Bytes, &s.Allocated)
}

// liveStats returns the figures that take no walk along the blocks.
func (e *engine) liveStats() mr.Stats {
	s := e.stats
	e.liveSums(&s, func(sum *blocks.Sum, g *mr.Gauge) {
		g.Current, g.Peak, g.Added = sum.Current, max(g.Peak, sum.Peak), sum.Added
		g.Removed += sum.Added - sum.Current
	})
	if e.unbacked() {
		s.Asleep = max(s.Allocated.Current+s.Pending-s.Reserved.Current, 0)
	}
	return s
}

// snapshot returns all the figures, with some pending blocks of so many bytes counted as free.
func (e *engine) snapshot(finished map[blocks.ID]bool, finishedBytes int) mr.Stats {
	s := e.liveStats()
	if s.Pending -= finishedBytes; e.unbacked() {
		s.Asleep = max(s.Asleep-finishedBytes, 0)
		return s
	}
	s.Cached = e.cached() + finishedBytes
	s.Fragmented = s.Cached
	for run := range e.table.RunsWith(finished) {
		s.Fragmented -= e.backing.releasable(run)
		s.LargestFree = max(s.LargestFree, run.End-run.Addr)
	}
	if p := e.pagedBacking(); p != nil {
		p.countSurplus(&s)
	}
	return s
}

// ResetStats starts some figures afresh.
func (e *engine) ResetStats(which mr.Reset) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.endPeriod()
	if which&mr.Peaks != 0 {
		e.active.blocks.peak, e.active.bytes.peak = 0, 0
	}
	e.stats.Reset(which)
	e.liveSums(&e.stats, func(sum *blocks.Sum, g *mr.Gauge) {
		if which&mr.Peaks != 0 {
			sum.Peak = sum.Current
		}
		if which&mr.Totals != 0 {
			sum.Added, g.Removed = 0, sum.Current
		}
	})
}

// Segments returns the pool's chunks, or its runs of mapped pages, in address order. Those of a [Private] pool are
// marked with its number. A live span's stream is not known. A paged pool that is asleep has none.
func (e *engine) Segments() []mr.Segment {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.describeSegments()
}

func emptySegment(dev *mr.Device, kind mr.Kind) mr.Segment {
	if dev == nil {
		return mr.Segment{Kind: kind, Device: -1}
	}
	return mr.Segment{Kind: kind, Device: dev.Info().Ordinal}
}

func (e *engine) describeSegments() []mr.Segment {
	if e.unbacked() {
		return nil
	}
	empty := emptySegment(e.dev, e.kind)
	empty.Paged = e.backing.pageSize() > 0
	if e.private != nil {
		empty.Pool = e.private.number
	}
	finished, _ := e.finishedFrees()
	freedOn := map[blocks.ID]mr.StreamID{}
	for b := range e.pending.All() {
		freedOn[b.id] = b.stream
	}

	var list []mr.Segment
	for _, segment := range e.backing.segments() {
		list = append(list, empty)
		for id := range e.table.Blocks(segment) {
			b, last := e.table.At(id), &list[len(list)-1]
			if b.Owner == blocks.Gap || b.Owner == blocks.Held && b.Tag == tagStale {
				list = append(list, empty)
				continue
			}
			span := mr.Span{Addr: driver.Addr(b.Addr), Size: b.Size}
			switch b.Owner {
			case blocks.Live:
				span.State, span.Requested = mr.SpanLive, b.Want
			case blocks.Held:
				if !finished[id] {
					span.State, span.Stream = mr.SpanPending, freedOn[id]
				}
			default:
				span.Stream = e.cacheOwning(b.Owner).stream.ID()
			}
			last.Spans, last.Size = append(last.Spans, span), last.Size+b.Size
			last.Addr = last.Spans[0].Addr
		}
	}
	if p := e.pagedBacking(); p != nil {
		list = p.withGrowableSegments(list, empty)
	}
	return slices.DeleteFunc(list, func(s mr.Segment) bool { return s.Size == 0 })
}
