package trace

import (
	"cmp"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/rmmcsv"
	"github.com/gpumr/gpumr/mr"
)

// FromSnapshot makes a trace of a running program's segments and records; either may be empty. Live blocks that the
// records do not explain are pre-existing. Of the options, only Name and Device apply.
//
// If the records have the changes to the segments, [Trace.Reserved] follows them. Otherwise it has one level, after the
// last event. With no pool, it is nil: the live blocks say nothing of what the driver has reserved for them.
func FromSnapshot(s mr.Snapshot, opts ReadOptions) (*Trace, error) {
	return fromSnapshot(s, opts, time.Time{})
}

// fromSnapshot counts time from start or, if that is zero, from the device's first record.
func fromSnapshot(s mr.Snapshot, opts ReadOptions, start time.Time) (*Trace, error) {
	l := liveReader{builder: newBuilder(opts.Name, ""), stackIDs: map[string]int32{"": 0}, start: start}
	if err := l.chooseDevice(activityByDevice(s), opts.Device); err != nil {
		return nil, err
	}
	l.playRecords(s.Records)
	if err := l.playSegments(s.Segments); err != nil {
		return nil, err
	}
	t := l.finish()
	if len(t.Reserved) == 1 {
		t.Reserved[0].Event, t.Reserved[0].Time = len(t.Events), l.now
	}
	if i := slices.IndexFunc(s.Settings, func(s mr.Settings) bool { return l.chosen(s.Device) }); i >= 0 {
		t.settings = new(s.Settings[i])
	}
	if err := t.validate(); err != nil {
		return nil, err
	}
	return t, nil
}

// activityByDevice has a key for each device in a snapshot, and counts its spans and records.
func activityByDevice(s mr.Snapshot) map[int]deviceActivity {
	activity := map[int]deviceActivity{}
	add := func(device, count int, failed bool) {
		before := activity[max(device, 0)]
		activity[max(device, 0)] = deviceActivity{before.allocations + count, before.ranOut || failed}
	}
	for _, settings := range s.Settings {
		add(settings.Device, 0, false)
	}
	for _, seg := range s.Segments {
		add(seg.Device, len(seg.Spans), false)
	}
	for _, r := range s.Records {
		add(r.Device, 1, r.Action == mr.AllocateFailed)
	}
	return activity
}

type liveReader struct {
	*builder
	stackIDs map[string]int32 // by program counters, which are slow to resolve
	start    time.Time
}

// chosen reports whether memory of a device belongs in the trace. That of no device goes with device 0.
func (l *liveReader) chosen(device int) bool { return max(device, 0) == l.t.Device }

func (l *liveReader) playRecords(records []mr.Record) {
	// Two kinds of record amend an earlier one, so look for them from the end.
	type amendment struct {
		label       string
		failedFrees int
	}
	amendments, labels, undone := map[uint64]amendment{}, map[int]string{}, map[int]bool{}
	for i, r := range slices.Backward(records) {
		if !l.chosen(r.Device) {
			continue
		}
		a := amendments[uint64(r.Addr)]
		switch {
		case r.Action == mr.FreeFailed:
			a.failedFrees++
		case r.Action == mr.Freed && a.failedFrees > 0:
			a.failedFrees, undone[i] = a.failedFrees-1, true
		case r.Action == mr.Annotated && a.label == "":
			a.label = r.Label
		case r.Action == mr.Allocated && a.label != "":
			labels[i], a.label = a.label, ""
		default:
			continue
		}
		amendments[uint64(r.Addr)] = a
	}

	actions := map[mr.Action]Action{mr.Allocated: Allocate, mr.Freed: Free, mr.AllocateFailed: Fail}
	for i, r := range records {
		if !l.chosen(r.Device) {
			continue
		}
		if l.start.IsZero() {
			l.start = r.Time
		}
		action, ok := actions[r.Action]
		if !ok {
			l.playBetweenEvents(r)
		}
		if !ok || undone[i] || r.Addr == 0 && action != Fail {
			continue
		}
		if label, ok := labels[i]; ok {
			r.Label = label
		}
		l.record(Event{
			Action: action, Addr: uint64(r.Addr), Size: int64(max(r.Layout.Size, 0)), Time: r.Time.Sub(l.start),
			Row: int32(i + 1), Stream: l.stream(handleOf(r.Stream)), Stack: l.resolve(r.Stack),
			Label: l.labels.id(r.Label), alignBits: uint8(bits.Len(uint(max(r.Layout.Align, 0)))),
		})
	}
}

// playBetweenEvents keeps a record that is no event, if it is a note or a change to the segments.
func (l *liveReader) playBetweenEvents(r mr.Record) {
	at := max(l.now, r.Time.Sub(l.start))
	switch r.Action {
	case mr.Annotated:
		if r.Addr == 0 { // with an address, it is a block's label
			l.t.annotations = append(l.t.annotations, annotation{r.Label, l.history.Len(), at})
		}
	case mr.SegmentAllocated, mr.SegmentFreed, mr.SegmentMapped, mr.SegmentUnmapped:
		l.now = at
		l.t.segmentChanges = append(l.t.segmentChanges, segmentChange{
			segment: segment{
				span: span{uint64(r.Addr), int64(max(r.Layout.Size, 0))}, stream: handleOf(r.Stream),
				stack:      l.resolve(r.Stack),
				expandable: r.Action == mr.SegmentMapped || r.Action == mr.SegmentUnmapped,
			},
			event: l.history.Len(), time: at, release: r.Action == mr.SegmentFreed || r.Action == mr.SegmentUnmapped,
		})
	}
}

// endLentBlocks frees the recorded blocks that private pools are made of, and returns their addresses. The history
// shows such a block whole, as its allocator saw it, but the final segments show what is inside.
func (l *liveReader) endLentBlocks(segments []mr.Segment) (lent addressSet) {
	// A block that lies within one live span is that span's own record. So the edges of the spans tell the two apart.
	var edges []uint64
	var unused addressSet
	for _, seg := range segments {
		if seg.Pool == 0 || !l.chosen(seg.Device) {
			continue
		}
		for _, block := range seg.Spans {
			edges = append(edges, uint64(block.Addr), uint64(block.Addr)+uint64(block.Size))
			if block.State != mr.SpanLive && block.Size > 0 {
				unused.add(span{uint64(block.Addr), int64(block.Size)})
			}
		}
	}
	slices.Sort(edges)
	for _, addr := range slices.Sorted(maps.Keys(l.slotAt)) {
		block := extent(addr, l.blocks[l.slotAt[addr]].Size)
		i, _ := slices.BinarySearch(edges, addr+1)
		if i < len(edges) && edges[i] < block.end() || unused.covers(block) {
			lent.add(block)
			l.record(Event{Action: Free, Addr: addr, Size: block.size, Stream: NilStream})
		}
	}
	return lent
}

func (l *liveReader) playSegments(segments []mr.Segment) error {
	lent := l.endLentBlocks(segments)
	// An adaptor may have padded a block, so that its record's address lies inside the span.
	recorded := slices.Sorted(maps.Keys(l.slotAt))
	for i, from := range segments {
		if from.Size < 0 {
			return fmt.Errorf("segment %d has a negative size", i+1)
		}
		if !l.chosen(from.Device) {
			continue
		}
		seg := segment{
			span: span{uint64(from.Addr), int64(from.Size)}, expandable: from.Paged,
			pool: [2]int64{0, int64(from.Pool)},
		}
		for _, block := range from.Spans {
			if block.State != mr.SpanLive {
				continue
			}
			seg.stream = handleOf(block.Stream)
			addr := uint64(block.Addr)
			if j, _ := slices.BinarySearch(recorded, addr); j < len(recorded) && recorded[j]-addr < uint64(block.Size) {
				continue
			}
			e := Event{
				Addr: addr, Size: int64(cmp.Or(block.Requested, block.Size)),
				Stream: l.stream(seg.stream), Stack: l.resolve(block.Stack), Label: l.labels.id(block.Label),
			}
			if lent.covers(span{addr, 1}) {
				l.record(e)
			} else {
				l.preexist(e)
			}
		}
		l.t.segments, l.t.HasAddresses = append(l.t.segments, seg), true
	}
	pooled := slices.ContainsFunc(segments, func(seg mr.Segment) bool { return l.chosen(seg.Device) && !seg.Unpooled })
	if !pooled && len(l.t.segmentChanges) == 0 {
		l.t.segments = nil
		return nil
	}
	return l.deriveReserved()
}

func handleOf(id mr.StreamID) uint64 {
	if id == 0 {
		return rmmcsv.NilStream
	}
	return uint64(id)
}

// resolve returns the Event.Stack for program counters.
func (l *liveReader) resolve(stack mr.Stack) int32 {
	pcs := raw.Bytes(stack)
	id, known := l.stackIDs[string(pcs)]
	if !known {
		var frames []int32
		for _, f := range stack.Frames() {
			frames = append(frames, l.frames.id(Frame{Function: f.Function, File: f.File, Line: f.Line}))
		}
		id = l.stack(frames)
		l.stackIDs[string(pcs)] = id
	}
	return id
}
