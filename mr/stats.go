package mr

// Stats is a consistent copy of a resource's figures. Sizes are in bytes. A figure that a resource lacks is 0.
// In a pool, Reserved = Allocated + Pending + Cached - Asleep.
type Stats struct {
	Blocks    Gauge // blocks that callers hold
	Live      Gauge // their sizes as requested
	Allocated Gauge // their sizes after rounding
	Reserved  Gauge // bytes held from the upstream or the driver
	Segments  Gauge // the chunks or pages that those bytes are in

	Pending     int // freed, but unusable until work that is known to be queued completes
	Cached      int // free for reuse, at least by the stream that freed it
	Fragmented  int // the part of Cached that a trim cannot give back
	LargestFree int // the largest cached block
	Asleep      int // the part of Allocated and Pending that has no memory, since its pool is asleep

	Failures    int // requests refused for lack of memory
	Retries     int // times that cached memory was given back to serve a request
	StreamWaits int // times that a stream was made to wait for another's work
	HostWaits   int // times that a caller waited for queued work
	MapCalls    int // driver calls that mapped pages
	UnmapCalls  int // driver calls that unmapped pages
	Moved       int // bytes of idle pages mapped at a new address
}

// A PrivatePool describes a pool for graphs. All that it reserves counts as live in the resource that it is built on.
type PrivatePool struct {
	Number int // as in [Segment]
	Graphs int // those that have used it, and are open or still running
	Stats  Stats
}

// A Gauge is an amount that rises and falls.
type Gauge struct {
	Current, Peak  int
	Added, Removed int // running totals of the rises and the falls
}

// Add records a rise.
func (g *Gauge) Add(n int) {
	g.Current += n
	g.Added += n
	g.Peak = max(g.Peak, g.Current)
}

// Remove records a fall.
func (g *Gauge) Remove(n int) {
	g.Current -= n
	g.Removed += n
}

// Change records a rise, or a fall if n is negative.
func (g *Gauge) Change(n int) {
	g.Add(max(n, 0))
	g.Remove(max(-n, 0))
}

// Restore takes back a fall, as when a free has failed. The totals may have been reset since.
func (g *Gauge) Restore(n int) {
	g.Current += n
	g.Peak, g.Removed = max(g.Peak, g.Current), max(g.Removed-n, 0)
}

func (g *Gauge) reset(which Reset) {
	if which&Peaks != 0 {
		g.Peak = g.Current
	}
	if which&Totals != 0 {
		g.Added, g.Removed = 0, 0
	}
}

// A Reset chooses figures to start afresh.
type Reset uint8

// The resets, which can be combined.
const (
	Peaks  Reset = 1 << iota // each peak becomes its current value
	Totals                   // running totals and counts of events become 0
)

// Reset starts some figures afresh. It is for implementers of [StatsResetter].
func (s *Stats) Reset(which Reset) {
	for _, g := range []*Gauge{&s.Blocks, &s.Live, &s.Allocated, &s.Reserved, &s.Segments} {
		g.reset(which)
	}
	if which&Totals != 0 {
		s.Failures, s.Retries, s.StreamWaits, s.HostWaits = 0, 0, 0, 0
		s.MapCalls, s.UnmapCalls, s.Moved = 0, 0, 0
	}
}

// Plus returns the figures of two resources together. Peaks are summed, so they are upper bounds.
func (s Stats) Plus(t Stats) Stats {
	sum := func(a, b Gauge) Gauge {
		return Gauge{a.Current + b.Current, a.Peak + b.Peak, a.Added + b.Added, a.Removed + b.Removed}
	}
	return Stats{
		Blocks: sum(s.Blocks, t.Blocks), Live: sum(s.Live, t.Live), Allocated: sum(s.Allocated, t.Allocated),
		Reserved: sum(s.Reserved, t.Reserved), Segments: sum(s.Segments, t.Segments),
		Pending: s.Pending + t.Pending, Cached: s.Cached + t.Cached, Fragmented: s.Fragmented + t.Fragmented,
		LargestFree: max(s.LargestFree, t.LargestFree), Asleep: s.Asleep + t.Asleep,
		Failures: s.Failures + t.Failures, Retries: s.Retries + t.Retries,
		StreamWaits: s.StreamWaits + t.StreamWaits, HostWaits: s.HostWaits + t.HostWaits,
		MapCalls: s.MapCalls + t.MapCalls, UnmapCalls: s.UnmapCalls + t.UnmapCalls, Moved: s.Moved + t.Moved,
	}
}
