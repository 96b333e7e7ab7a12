package trace

// The parts of a written snapshot that say what the program was doing, and how its allocators were set up.

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
)

func writeAnnotations(file *pickle.Encoder, traces []*Trace) {
	if !slices.ContainsFunc(traces, func(t *Trace) bool { return t.annotations != nil }) {
		return
	}
	file.Field("external_annotations").List(func(next func()) {
		for _, t := range traces {
			for _, n := range t.annotations {
				if n.text == snapshotNote {
					continue
				}
				next()
				file.Dict(func() {
					file.Field("name").String(n.text)
					file.Field("device").Int(int64(t.Device))
					file.Field("time_us").Int(n.time.Microseconds())
				})
			}
		}
	})
}

// writeSettings writes PyTorch's keys, which are for all devices, from the first, and then each device's own settings.
func writeSettings(file *pickle.Encoder, traces []*Trace) {
	var all []*mr.Settings
	for _, t := range traces {
		if t.settings != nil {
			all = append(all, t.settings)
		}
	}
	if all == nil {
		return
	}
	file.Field("allocator_settings").Dict(func() {
		first := all[0]
		file.Field("PYTORCH_CUDA_ALLOC_CONF").String(first.Text)
		file.Field("max_split_size").Int(int64(cmp.Or(first.MaxSplitSize, -1)))
		file.Field("garbage_collection_threshold").Float(first.CollectionThreshold)
		file.Field("expandable_segments").Bool(first.Backing == "pages")
		file.Field("gpumr_devices").List(func(next func()) {
			for _, s := range all {
				next()
				file.Dict(func() {
					file.Field("device").Int(int64(s.Device))
					file.Field("backing").String(s.Backing)
					file.Field("caching").Bool(s.Caching)
					file.Field("memory_fraction").Float(s.MemoryFraction)
					file.Field("max_size").Int(int64(s.MaxSize))
					file.Field("soft_limit").Int(int64(s.SoftLimit))
					file.Field("headroom").Int(int64(s.Headroom))
					file.Field("idle_timeout_us").Int(s.IdleTimeout.Microseconds())
				})
			}
		})
	})
}
