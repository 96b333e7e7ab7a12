package trace

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/rmmcsv"
	"github.com/gpumr/gpumr/mr/trace/internal/chunked"
)

// A builder makes a Trace from operations in order. Every source goes through one.
//
// Sources with addresses call record, which pairs frees by address. Others call begin and end, and keep the slots.
type builder struct {
	t *Trace

	history     chunked.List[Event]
	preexisting chunked.List[Event] // until finish, the Slot of number i is ^i
	blocks      []Event             // by slot: the allocation that holds it
	freeSlots   []int32
	slotAt      map[uint64]int32
	now         time.Duration

	streams interner[uint64]
	frames  interner[Frame]
	labels  interner[string]
	stacks  map[uint64]int32 // by hash, so that no stack is kept twice

	warnings []warning
}

var stackSeed = maphash.MakeSeed()

// A warning stands for every occurrence of one oddity, so that a long file cannot flood the user.
type warning struct {
	text  string
	row   int32
	count int
}

// An interner numbers distinct values.
type interner[T comparable] struct {
	values []T
	ids    map[T]int32
}

func (in *interner[T]) id(v T) int32 {
	id, ok := in.ids[v]
	if !ok {
		if in.ids == nil {
			in.ids = map[T]int32{}
		}
		id = int32(len(in.values))
		in.values, in.ids[v] = append(in.values, v), id
	}
	return id
}

func newBuilder(name string, format Format) *builder {
	b := &builder{
		t:      &Trace{Name: name, Format: format, Stacks: [][]int32{nil}},
		slotAt: map[uint64]int32{},
		stacks: map[uint64]int32{},
	}
	b.labels.id("")
	return b
}

// stream returns the Event.Stream for a handle.
func (b *builder) stream(handle uint64) int32 {
	if handle == rmmcsv.NilStream {
		return NilStream
	}
	if known := b.streams.values; len(known) > 0 && known[0] == handle {
		return 0
	}
	return b.streams.id(handle)
}

// stack returns the Event.Stack for frames that b.frames has numbered. It does not keep the slice.
func (b *builder) stack(frames []int32) int32 {
	if len(frames) == 0 {
		return 0
	}
	for hash := maphash.Bytes(stackSeed, raw.Bytes(frames)); ; hash++ {
		id, taken := b.stacks[hash]
		if !taken {
			id = int32(len(b.t.Stacks))
			b.t.Stacks, b.stacks[hash] = append(b.t.Stacks, slices.Clone(frames)), id
		}
		if slices.Equal(b.t.Stacks[id], frames) {
			return id
		}
	}
}

func (b *builder) len() int { return b.history.Len() + b.preexisting.Len() }

func (b *builder) add(e Event) {
	b.now = max(b.now, e.Time)
	e.Time = b.now
	b.history.Append(e)
}

// begin adds an allocation and returns its slot.
func (b *builder) begin(e Event) int32 {
	e.Action = Allocate
	if n := len(b.freeSlots); n > 0 {
		e.Slot, b.freeSlots = b.freeSlots[n-1], b.freeSlots[:n-1]
		b.blocks[e.Slot] = e
	} else {
		e.Slot = int32(len(b.blocks))
		b.blocks = append(b.blocks, e)
	}
	b.add(e)
	return e.Slot
}

// end adds the free of the block in a slot. Its address, size and alignment are the allocation's.
func (b *builder) end(slot int32, e Event) {
	block := &b.blocks[slot]
	e.Action, e.Slot, e.Addr, e.Size, e.alignBits = Free, slot, block.Addr, block.Size, block.alignBits
	b.freeSlots = append(b.freeSlots, slot)
	b.add(e)
}

// preexist adds a block that was live before the history began.
func (b *builder) preexist(e Event) (slot int32) {
	e.Action, e.Preexisting, e.Time, e.Slot = Allocate, true, 0, ^int32(b.preexisting.Len())
	b.preexisting.Append(e)
	return e.Slot
}

// endPreexisting adds the free of a block whose allocation the history lacks.
func (b *builder) endPreexisting(e Event) {
	e.Slot = b.preexist(Event{Addr: e.Addr, Size: e.Size, Row: e.Row, Stream: e.Stream, alignBits: e.alignBits})
	e.Action, e.Preexisting = Free, true
	b.add(e)
}

// record adds an operation on e.Addr.
func (b *builder) record(e Event) {
	if e.Action == Fail {
		e.Addr = 0
		b.add(e)
		return
	}
	b.t.HasAddresses = true
	slot, live := b.slotAt[e.Addr]
	switch {
	case e.Action == Allocate:
		if live {
			b.warn(e.Row, "allocates an address that is still live; a free was added before it")
			b.t.Source.InferredFrees++
			b.end(slot, Event{Time: e.Time, Row: e.Row, Stream: b.blocks[slot].Stream})
		}
		b.slotAt[e.Addr] = b.begin(e)
	case live:
		if e.Size != b.blocks[slot].Size {
			b.warn(e.Row, "frees another size than was allocated; the allocation's size is used")
		}
		delete(b.slotAt, e.Addr)
		b.end(slot, e)
	default:
		b.endPreexisting(e)
	}
}

// reserve notes what the recorded allocator holds from the next event on.
func (b *builder) reserve(at time.Duration, bytes int64) {
	if n := len(b.t.Reserved); n == 0 || b.t.Reserved[n-1].Bytes != bytes {
		b.now = max(b.now, at)
		b.t.Reserved = append(b.t.Reserved, Level{Event: b.history.Len(), Time: b.now, Bytes: bytes})
	}
}

// warn notes an oddity at a row, or of the whole file if row is 0.
func (b *builder) warn(row int32, text string) {
	i := slices.IndexFunc(b.warnings, func(w warning) bool { return w.text == text })
	if i < 0 {
		i, b.warnings = len(b.warnings), append(b.warnings, warning{text: text, row: row})
	}
	b.warnings[i].count++
}

// finish returns the trace. The builder must not be used again.
func (b *builder) finish() *Trace {
	t, first := b.t, b.preexisting.Len()
	t.Events = b.history.Drain(b.preexisting.Drain(make([]Event, 0, b.len())))
	slices.SortFunc(t.Events[:first], func(x, y Event) int {
		return cmp.Or(cmp.Compare(x.Addr, y.Addr), cmp.Compare(^x.Slot, ^y.Slot))
	})
	t.Slots = len(b.blocks) + first
	t.Streams, t.Frames, t.Labels = b.streams.values, b.frames.values, b.labels.values
	if first > 0 {
		b.makeRoomForPreexisting(first)
	}
	for _, w := range b.warnings {
		if w.row != 0 {
			w.text = t.Format.place(w.row) + " " + w.text
		}
		if w.count > 1 {
			w.text += fmt.Sprintf(" (and %d more like it)", w.count-1)
		}
		t.Warnings = append(t.Warnings, w.text)
	}
	return t
}

// makeRoomForPreexisting renumbers slots and positions, now that n blocks go before the history.
func (b *builder) makeRoomForPreexisting(n int) {
	t := b.t
	freedBefore := make(map[uint64]bool, n) // has a key for each pre-existing address
	for i := range t.Events {
		e := &t.Events[i]
		if e.Preexisting {
			e.Slot = int32(len(b.blocks)) + ^e.Slot
		}
		if i < n {
			freedBefore[e.Addr] = false
		} else if e.Action == Free && t.HasAddresses {
			freed, tracked := freedBefore[e.Addr]
			if freed && e.Preexisting {
				b.warn(e.Row, "frees an address that is already free; it counts as a block from before the history")
			} else if tracked {
				freedBefore[e.Addr] = true
			}
		}
	}
	for i := 1; i < len(t.Reserved); i++ { // the first level covers the pre-existing blocks too
		t.Reserved[i].Event += n
	}
	for i := range t.segmentChanges {
		t.segmentChanges[i].event += n
	}
	for i := range t.annotations {
		t.annotations[i].event += n
	}
}
