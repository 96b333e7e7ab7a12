// Package trace reads, writes, replays and draws histories of GPU allocations.
//
// [Read] takes RMM's CSV logs, PyTorch's memory snapshots and profiler traces, and minimalloc problems, and gives
// the same [Trace] for all of them. docs/formats.md describes the formats and the limits. [FromSnapshot] makes a
// trace of a running program, and [GenerateTraining] and [GenerateServing] make one up.
//
// [Trace.Summary] gives its figures, [Replay] runs it on any resource, [Trace.Write] converts it, and
// [Trace.WriteReport] draws it as a page.
package trace

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/gpumr/gpumr/mr"
)

// A Trace is the history of one device's memory. Treat it as read-only; it is then safe for concurrent use.
type Trace struct {
	Name   string
	Format Format // empty unless read from a file

	// Events begins with the allocations of the blocks that were live before the history began, by address.
	// Every free follows its allocation and repeats its address, size and alignment.
	Events []Event
	Slots  int // more than any event's Slot

	Streams []uint64  // the source's handle of each stream
	Frames  []Frame   // the distinct frames
	Stacks  [][]int32 // indices into Frames, innermost first; Stacks[0] is empty
	Labels  []string  // Labels[0] is empty

	// Reserved is what the recorded allocator held from the driver over time, or nil if the source does not say.
	Reserved []Level

	Device       int   // the device described
	Devices      []int // every device with data in the source, or nil if the format names none
	HasAddresses bool  // false if every Addr is zero because the source has none

	Source   Source
	Warnings []string // what was repaired or left out while reading

	segments       []segment       // at the end, by address
	segmentChanges []segmentChange // oldest first
	annotations    []annotation    // oldest first
	settings       *mr.Settings    // of the recorded allocator, if it was a running one
}

// Format names a kind of file.
type Format string

// The formats that [Read] knows.
const (
	RMMLog          Format = "rmm"
	PyTorchSnapshot Format = "snapshot"
	PyTorchProfile  Format = "profiler"
	Minimalloc      Format = "minimalloc"
)

// Action is what an event does.
type Action uint8

// The actions.
const (
	Allocate Action = iota
	Free
	Fail // an allocation that the recorded allocator refused; it has no address and no slot
)

// String returns "allocate", "free" or "fail".
func (a Action) String() string {
	if a > Fail {
		return fmt.Sprintf("Action(%d)", uint8(a))
	}
	return [...]string{"allocate", "free", "fail"}[a]
}

// NilStream is the [Event.Stream] of an operation in host order.
const NilStream = -1

// An Event is one operation. It takes 48 bytes and holds no pointer, so the collector never scans a trace.
type Event struct {
	Addr uint64
	Size int64
	Time time.Duration // since the first event; never decreases

	// Slot pairs a free with its allocation without a look-up by address: no two live blocks share one.
	// Slots are reused, so a table of live blocks stays small.
	Slot int32
	// Row is the event's line in a CSV file, or its position in the source's list, from 1. It is 0 if there is none.
	Row    int32
	Stream int32 // index into Trace.Streams, or NilStream
	Stack  int32 // index into Trace.Stacks
	Label  int32 // index into Trace.Labels

	Action      Action
	Preexisting bool  // the block was live before the history began
	alignBits   uint8 // bits.Len of the alignment
}

// Align returns the alignment that was asked for, or 0 for the default.
func (e Event) Align() int {
	if e.alignBits == 0 {
		return 0
	}
	return 1 << (e.alignBits - 1)
}

// A Frame is one call in a stack.
type Frame struct {
	Function string
	File     string
	Line     int
}

// A Level is a number of bytes that holds until the next Level.
type Level struct {
	Event int // index of the first event that it applies to; len(Events) if it came after the last
	Time  time.Duration
	Bytes int64
}

// Source has figures about the file itself, over all its devices. Those of other formats are zero.
type Source struct {
	// CSV files.
	Rows            int `json:"rows,omitempty"`
	NullPointerRows int `json:"null_pointer_rows,omitempty"` // empty allocations and their frees, which are no events

	// Snapshots. A frame counts at each use.
	Segments      int            `json:"segments,omitempty"`
	Blocks        int            `json:"blocks,omitempty"`
	BlockStates   map[string]int `json:"block_states,omitempty"`
	TraceEntries  int            `json:"trace_entries,omitempty"`
	Actions       map[string]int `json:"actions,omitempty"`
	TraceFrames   int            `json:"trace_frames,omitempty"`
	SegmentFrames int            `json:"segment_frames,omitempty"`
	BlockFrames   int            `json:"block_frames,omitempty"`

	// Profiler traces. The byte figures are for the chosen device.
	TraceEvents     int   `json:"trace_events,omitempty"`
	MemoryEvents    int   `json:"memory_events,omitempty"`
	GPUMemoryEvents int   `json:"gpu_memory_events,omitempty"`
	PeakAllocated   int64 `json:"peak_allocated,omitempty"` // by PyTorch's own count
	UnlistedLive    int64 `json:"unlisted_live,omitempty"`  // live throughout, such as weights, and so in no event

	// InferredFrees counts the frees that were added because a live address was allocated again.
	InferredFrees int `json:"inferred_frees,omitempty"`
}

// A span is a range of addresses.
type span struct {
	addr uint64
	size int64
}

func (s span) end() uint64 { return s.addr + uint64(s.size) }

// A segment is memory that the recorded allocator held from the driver.
type segment struct {
	span
	stream     uint64   // a handle, since Trace.Streams lists only the streams of events
	pool       [2]int64 // PyTorch's name for the private pool that owns it, or zero
	stack      int32
	small      bool
	expandable bool
}

// A segmentChange adds or removes reserved memory just before an event.
type segmentChange struct {
	segment
	event   int
	time    time.Duration
	release bool
}

// An annotation is a note that the program made just before an event.
type annotation struct {
	text  string
	event int
	time  time.Duration
}

// maxLive bounds the sum of live sizes, so that sums, also rounded ones, cannot overflow.
const maxLive = math.MaxInt64 / 4

// validate checks what code that walks a trace relies on, since a caller can fill in a Trace by hand.
func (t *Trace) validate() error {
	if t == nil {
		return errors.New("the trace is nil")
	}
	if t.Slots < 0 || t.Slots > len(t.Events) {
		return fmt.Errorf("the trace has %d slots for %d events", t.Slots, len(t.Events))
	}
	for i, stack := range t.Stacks {
		for _, frame := range stack {
			if !within(frame, len(t.Frames)) {
				return fmt.Errorf("stack %d names frame %d of %d", i, frame, len(t.Frames))
			}
		}
	}
	held := make([]int64, t.Slots) // each live block's size plus one
	var live int64
	for i := range t.Events {
		e := &t.Events[i]
		var fault string
		switch {
		case e.Action > Fail || e.Size < 0:
			fault = "has an unknown action or a negative size"
		case !within(e.Stream+1, len(t.Streams)+1) || !within(e.Stack, max(len(t.Stacks), 1)) ||
			!within(e.Label, max(len(t.Labels), 1)):
			fault = "names a stream, stack or label that the trace lacks"
		case e.Action == Fail:
		case !within(e.Slot, t.Slots):
			fault = "names a slot that the trace lacks"
		case e.Action == Free && held[e.Slot] != e.Size+1:
			fault = "frees a slot that holds no block of its size"
		case e.Action == Free:
			held[e.Slot], live = 0, live-e.Size
		case held[e.Slot] != 0:
			fault = "allocates into a slot that is in use"
		case e.Size > maxLive-live:
			fault = "brings the live memory above 2 EiB"
		default:
			held[e.Slot], live = e.Size+1, live+e.Size
		}
		if fault != "" {
			return fmt.Errorf("%s %s", t.place(i), fault)
		}
	}
	return nil
}

func within(index int32, n int) bool { return index >= 0 && int(index) < n }

// place says where event i is in the source, for messages.
func (t *Trace) place(i int) string {
	switch e := t.Events[i]; {
	case e.Row != 0:
		return t.Format.place(e.Row)
	case e.Preexisting:
		return fmt.Sprintf("the pre-existing block at %#x", e.Addr)
	}
	return fmt.Sprintf("event %d", i+1)
}

func (f Format) place(row int32) string {
	if f == RMMLog || f == Minimalloc {
		return fmt.Sprintf("line %d", row)
	}
	return fmt.Sprintf("entry %d", row)
}
