package adapt

import (
	"cmp"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// HistoryOptions are the options of [NewHistory].
type HistoryOptions struct {
	// Records is how many of the latest records are kept. Zero or less means 100,000.
	Records int
	// Stacks says which call stacks are kept.
	Stacks StackMode
	// Skip lists actions to leave out of the records. Live blocks are still known.
	Skip []mr.Action
}

// A StackMode says which call stacks a [History] keeps.
type StackMode uint8

// The stack modes, from the dearest to the cheapest.
const (
	AllStacks        StackMode = iota
	AllocationStacks           // of live blocks, and of records other than frees
	LiveStacks                 // of live blocks only
	NoStacks
)

const defaultHistoryRecords = 100_000

// A History is a [Sink] that keeps the latest records, and who allocated each live block. Like a [Tracker], it has
// out-of-memory errors name the largest holders. The zero History has the default options.
type History struct {
	opts   HistoryOptions
	blocks Tracker

	mu     sync.Mutex // guards the fields below, and keeps blocks in step with them
	ring   []mr.Record
	oldest int // its index in ring
}

// NewHistory returns an empty history. It records while it is attached to an [Observer].
func NewHistory(opts HistoryOptions) *History {
	opts.Skip = slices.Clone(opts.Skip)
	if slices.Contains(opts.Skip, mr.Freed) {
		opts.Skip = append(opts.Skip, mr.FreeFailed) // there would be nothing for it to take back
	}
	return &History{opts: opts}
}

// Wants implements [Sink].
func (h *History) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	if h != nil && (a == mr.Allocated && h.opts.Stacks < NoStacks || h.keeps(a) && h.keepsStack(a)) {
		return RecordWithStack
	}
	return plainIf(h != nil)
}

func (h *History) keeps(a mr.Action) bool { return !slices.Contains(h.opts.Skip, a) }

func (h *History) keepsStack(a mr.Action) bool {
	return h.opts.Stacks == AllStacks || h.opts.Stacks == AllocationStacks && a != mr.Freed
}

// Record implements [Sink].
func (h *History) Record(r mr.Record) (undo func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	undo = h.blocks.Record(r)
	if !h.keepsStack(r.Action) {
		r.Stack = nil
	}
	switch {
	case !h.keeps(r.Action):
	case len(h.ring) < cmp.Or(max(h.opts.Records, 0), defaultHistoryRecords):
		h.ring = append(h.ring, r)
	default:
		h.ring[h.oldest] = r
		h.oldest = (h.oldest + 1) % len(h.ring)
	}
	return undo
}

// Clear drops the records. Live blocks are still known.
func (h *History) Clear() {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ring, h.oldest = nil, 0
}

// Holders is [Tracker.Holders].
func (h *History) Holders() []mr.Holder {
	if h == nil {
		return nil
	}
	return h.blocks.Holders()
}

// Snapshot returns the records, with a copy of segments, as from [mr.SegmentsOf], whose live spans say who allocated
// them. If there are no segments, as for a resource that is no pool, each live block is one.
// A nil history adds nothing.
func (h *History) Snapshot(segments []mr.Segment) mr.Snapshot {
	snapshot := mr.Snapshot{Segments: slices.Clone(segments)}
	if h == nil {
		return snapshot
	}
	h.mu.Lock()
	snapshot.Records = slices.Concat(h.ring[h.oldest:], h.ring[:h.oldest])
	live := h.blocks.Live()
	h.mu.Unlock()
	if len(segments) == 0 {
		for _, r := range live {
			span := mr.Span{Addr: r.Addr, Size: r.Layout.Size, Requested: r.Layout.Size, State: mr.SpanLive}
			snapshot.Segments = append(snapshot.Segments,
				mr.Segment{Kind: r.Kind, Device: r.Device, Addr: r.Addr, Size: span.Size, Spans: []mr.Span{span}})
		}
	}
	for i := range snapshot.Segments {
		snapshot.Segments[i].Spans = attribute(snapshot.Segments[i].Spans, live)
	}
	return snapshot
}

// attribute returns a copy of spans that says who allocated them. A layer in between may have moved a block's start.
func attribute(spans []mr.Span, live []mr.Record) []mr.Span {
	spans = slices.Clone(spans)
	for i := range spans {
		span := &spans[i]
		at, _ := slices.BinarySearchFunc(live, span.Addr, func(r mr.Record, start driver.Addr) int {
			return cmp.Compare(r.Addr, start)
		})
		if span.State == mr.SpanLive && at < len(live) && int(live[at].Addr-span.Addr) < span.Size {
			span.Label, span.Stack, span.Stream = live[at].Label, live[at].Stack, live[at].Stream
		}
	}
	return spans
}
