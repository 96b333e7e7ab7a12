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
	// Skip lists actions to leave out of the records. Live blocks are still known. A free and its failure are kept or
	// left out together, as mr.Freed.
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

// A History is a [Sink] that keeps the latest records, and who allocated each live block. [SnapshotOf] joins that with
// a pool's layout. Like a [Tracker], it has out-of-memory errors name the largest holders.
// The zero History has the default options.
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
	return &History{opts: opts}
}

// Wants implements [Sink].
func (h *History) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	if a == mr.Allocated && h.opts.Stacks < NoStacks || h.keeps(a) && h.keepsStack(a) {
		return RecordWithStack
	}
	return PlainRecord
}

func (h *History) keeps(a mr.Action) bool {
	if a == mr.FreeFailed {
		a = mr.Freed // which it takes back
	}
	return !slices.Contains(h.opts.Skip, a)
}

func (h *History) keepsStack(a mr.Action) bool {
	return h.opts.Stacks == AllStacks || h.opts.Stacks == AllocationStacks && a != mr.Freed
}

// Record implements [Sink].
func (h *History) Record(r mr.Record) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.blocks.Record(r)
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
}

// Clear drops the records. Live blocks are still known.
func (h *History) Clear() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ring, h.oldest = nil, 0
}

// Holders is [Tracker.Holders].
func (h *History) Holders() []mr.Holder {
	return h.blocks.Holders()
}

// Records returns the records that are kept, oldest first.
func (h *History) Records() []mr.Record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.inOrder()
}

// recordsAndLive returns the records, and the blocks that were live after the last of them.
func (h *History) recordsAndLive() (records, live []mr.Record) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.inOrder(), h.blocks.Live()
}

// inOrder needs mu.
func (h *History) inOrder() []mr.Record { return slices.Concat(h.ring[h.oldest:], h.ring[:h.oldest]) }
