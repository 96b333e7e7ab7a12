package mr

import (
	"time"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Snapshot is the state of a resource, and the history that led to it. Package trace writes it to a file.
type Snapshot struct {
	Segments []Segment
	Records  []Record   // oldest first, for each device
	Settings []Settings // of each caching allocator, if the snapshot is one of theirs
}

// Settings are those of a device's caching allocator at the time of a [Snapshot]. A limit that is 0 is off.
type Settings struct {
	Device  int
	Backing string // "pages", "chunks" or "async"
	Caching bool
	Text    string // as given in the options and the environment, in the grammar of PYTORCH_CUDA_ALLOC_CONF

	MemoryFraction, CollectionThreshold        float64
	MaxSize, SoftLimit, Headroom, MaxSplitSize int // the first two with the fraction and the threshold applied
	IdleTimeout                                time.Duration
}

// A Segment is a chunk from an upstream, or a run of mapped pages.
type Segment struct {
	Kind   Kind
	Device int // the ordinal, or -1 for none
	Addr   driver.Addr
	Size   int
	Paged  bool
	Pool   int    // 0, or the number of the private pool that owns it
	Spans  []Span // they tile the segment, in address order
	// Unpooled marks a segment that stands for one live block outside any pool. What is reserved for it is not known.
	Unpooled bool
}

// A Span is a block of a segment, live or not.
type Span struct {
	Addr      driver.Addr
	Size      int
	Requested int // the size that was asked for, if live
	State     SpanState
	Stream    StreamID // the one that it was freed on, or allocated on if that is known

	// Who allocated it, where a history knows.
	Label string
	Stack Stack
}

// SpanState says who may use a [Span].
type SpanState uint8

// The states of a span, as counted in [Stats].
const (
	SpanCached SpanState = iota
	SpanLive
	SpanPending
)

// A SegmentChange is memory that a resource has taken from below, or is giving back.
type SegmentChange struct {
	Addr  driver.Addr
	Size  int
	Added bool
	Paged bool // it is a mapping of pages, not a chunk
}

// Action returns the action of the change's [Record].
func (c SegmentChange) Action() Action {
	switch {
	case c.Paged && c.Added:
		return SegmentMapped
	case c.Paged:
		return SegmentUnmapped
	case c.Added:
		return SegmentAllocated
	}
	return SegmentFreed
}

// A SegmentWatcher is a resource that reports changes to its segments.
type SegmentWatcher interface {
	// WatchSegments calls watch, with no lock held, for each change until stop is called. Memory is reported before any
	// of it is handed out, and again before its address can be reused. If giving it back fails, it is added again.
	WatchSegments(watch func(SegmentChange)) (stop func())
}

// WatchSegments watches the first layer of r that is a [SegmentWatcher]; below a [Junction], all of those.
func WatchSegments[P Pointer](r MemoryResource[P], watch func(SegmentChange)) (stop func()) {
	var stops []func()
	topmost(LinkTo(r), func(watcher SegmentWatcher) { stops = append(stops, watcher.WatchSegments(watch)) })
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}
