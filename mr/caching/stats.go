package caching

import (
	"cmp"

	"github.com/gpumr/gpumr/mr"
)

// Stats returns the allocator's figures, the largest free block among them. [mr.ResetStats] starts them afresh.
func (a *Allocator[P]) Stats() mr.Stats { return a.streams.Stats() }

// TorchStats returns the figures under the keys of torch.cuda.memory_stats, such as "reserved_bytes.all.peak".
// Keys with no meaning here are left out, such as those of the small and large pools: there is only one.
func (a *Allocator[P]) TorchStats() map[string]int {
	s := a.Stats()
	view := map[string]int{
		"inactive_split_bytes.all.current": s.Fragmented,
		"max_split_size":                   cmp.Or(a.opts.MaxSplitSize, -1),
		"num_alloc_retries":                s.Retries,
		"num_ooms":                         s.Failures,
		"num_sync_all_streams":             s.HostWaits,
		"num_device_alloc":                 s.Segments.Added,
		"num_device_free":                  s.Segments.Removed,
	}
	active := s.Allocated
	active.Current += s.Pending
	active.Peak, active.Removed = max(active.Peak, active.Current), max(active.Removed-s.Pending, 0)
	for name, g := range map[string]mr.Gauge{
		"allocation": s.Blocks, "allocated_bytes": s.Allocated, "active_bytes": active, "requested_bytes": s.Live,
		"segment": s.Segments, "reserved_bytes": s.Reserved,
	} {
		view[name+".all.current"], view[name+".all.peak"] = g.Current, g.Peak
		view[name+".all.allocated"], view[name+".all.freed"] = g.Added, g.Removed
	}
	return view
}
