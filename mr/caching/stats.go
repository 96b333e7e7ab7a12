package caching

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// Stats returns the allocator's figures, the largest free block among them. [mr.ResetStats] starts them afresh.
func (a *Allocator[P]) Stats() mr.Stats { return a.streams.Stats() }

// TorchStats returns the figures under the keys of torch.cuda.memory_stats, such as "reserved_bytes.all.peak".
// Keys with no meaning here are left out, such as those of the small and large pools: there is only one.
// It walks every block.
func (a *Allocator[P]) TorchStats() map[string]int {
	// Below the layer that puts off the free of a block used on other streams, that block is still live: it is active.
	s, active := a.Stats(), a.cache.stats()
	pending, stranded := countSpans(mr.SegmentsOf(a))
	view := map[string]int{
		"inactive_split.all.current":       stranded,
		"inactive_split_bytes.all.current": s.Fragmented,
		"max_split_size":                   cmp.Or(a.cache.opts.MaxSplitSize, -1),
		"num_alloc_retries":                s.Retries,
		"num_ooms":                         s.Failures,
		"num_oom_rejections":               int(a.cache.rejections.Load()),
		"num_sync_all_streams":             s.HostWaits,
		"num_device_alloc":                 s.Segments.Added,
		"num_device_free":                  s.Segments.Removed,
	}
	for name, g := range map[string]mr.Gauge{
		"allocation": s.Blocks, "allocated_bytes": s.Allocated, "requested_bytes": active.Live,
		"active": withPending(active.Blocks, pending), "active_bytes": withPending(active.Allocated, active.Pending),
		"segment": s.Segments, "reserved_bytes": s.Reserved,
	} {
		view[name+".all.current"], view[name+".all.peak"] = g.Current, g.Peak
		view[name+".all.allocated"], view[name+".all.freed"] = g.Added, g.Removed
	}
	return view
}

// withPending takes back the frees that the pool itself is holding.
func withPending(g mr.Gauge, pending int) mr.Gauge {
	g.Restore(pending)
	return g
}

// countSpans counts the pending blocks, and the cached ones in chunks that are partly in use.
func countSpans(segments []mr.Segment) (pending, stranded int) {
	for _, segment := range segments {
		inUse := slices.ContainsFunc(segment.Spans, func(s mr.Span) bool { return s.State != mr.SpanCached })
		for _, span := range segment.Spans {
			if span.State == mr.SpanPending {
				pending++
			} else if span.State == mr.SpanCached && inUse && !segment.Paged {
				stranded++
			}
		}
	}
	return pending, stranded
}
