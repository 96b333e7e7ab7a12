package pool

import (
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// Upstream returns the resource that the chunk came from.
func (a *Arena[P]) Upstream() mr.MemoryResource[P] { return a.upstream }

// Properties implements [mr.PropertyReporter].
func (a *Arena[P]) Properties() mr.Properties { return mr.Properties{Ending: mr.EndsWithOwner} }

// Claim implements [mr.Owner].
func (a *Arena[P]) Claim(c mr.Claim) error { return a.blocks.Claim(c) }

// Export implements [mr.Exporter].
func (a *Arena[P]) Export(addr driver.Addr, until mr.Fence) ([]mr.Mapping, error) {
	return a.blocks.Export(addr, until)
}

// Uses implements [mr.UseReporter].
func (a *Arena[P]) Uses(addr driver.Addr) (mr.Fence, error) { return a.blocks.Uses(addr) }

// Lookup returns the live block that holds p.
func (a *Arena[P]) Lookup(p P) (mr.Block[P], bool) {
	block, _, found := a.blocks.Lookup(p)
	return block, found
}

// Segments returns the arena's chunk. All that is not free for the next block is one live span.
func (a *Arena[P]) Segments() []mr.Segment {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.hasChunk {
		return nil
	}
	chunk, used := emptySegment(a.dev, a.base.Kind()), a.used
	for _, b := range a.skipped {
		used = int(b.Ptr-a.base) + b.Layout.Size
	}
	chunk.Addr, chunk.Size = driver.Addr(a.base), a.layout.Size
	chunk.Spans = slices.DeleteFunc([]mr.Span{
		{Addr: chunk.Addr, Size: used, Requested: a.blocks.Stats().Live.Current, State: mr.SpanLive},
		{Addr: chunk.Addr + driver.Addr(used), Size: chunk.Size - used, State: mr.SpanCached},
	}, func(span mr.Span) bool { return span.Size == 0 })
	return []mr.Segment{chunk}
}

// Stats returns the arena's figures. Allocated counts what was handed out since the last reset, or outlasted it.
func (a *Arena[P]) Stats() mr.Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	stats := a.stats.Plus(a.blocks.Stats())
	stats.Cached = stats.Reserved.Current - stats.Allocated.Current
	stats.LargestFree, stats.Fragmented = stats.Cached, stats.Cached
	return stats
}

// ResetStats starts some figures afresh.
func (a *Arena[P]) ResetStats(which mr.Reset) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stats.Reset(which)
	a.blocks.ResetStats(which)
}
