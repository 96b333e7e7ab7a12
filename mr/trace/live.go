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
// A snapshot has only the final segments, so [Trace.Reserved] has one level, after the last event.
func FromSnapshot(s mr.Snapshot, opts ReadOptions) (*Trace, error) {
	l := liveReader{builder: newBuilder(opts.Name, ""), stackIDs: map[string]int32{"": 0}}
	activity := map[int]int{}
	for _, seg := range s.Segments {
		activity[max(seg.Device, 0)] += len(seg.Spans)
	}
	for _, r := range s.Records {
		activity[max(r.Device, 0)]++
	}
	if err := l.t.chooseDevice(activity, opts.Device); err != nil {
		return nil, err
	}
	l.playRecords(s.Records)
	if err := l.playSegments(s.Segments); err != nil {
		return nil, err
	}
	t := l.finish()
	if t.Reserved != nil {
		t.Reserved[0].Event, t.Reserved[0].Time = len(t.Events), l.now
	}
	if err := t.validate(); err != nil {
		return nil, err
	}
	return t, nil
}

type liveReader struct {
	*builder
	stackIDs map[string]int32 // by program counters, which are slow to resolve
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
	var start time.Time
	for i, r := range records {
		action, ok := actions[r.Action]
		if !ok || undone[i] || !l.chosen(r.Device) || r.Addr == 0 && action != Fail {
			continue
		}
		if start.IsZero() {
			start = r.Time
		}
		if label, ok := labels[i]; ok {
			r.Label = label
		}
		l.record(Event{
			Action: action, Addr: uint64(r.Addr), Size: int64(max(r.Layout.Size, 0)), Time: r.Time.Sub(start),
			Row: int32(i + 1), Stream: l.stream(handleOf(r.Stream)), Stack: l.resolve(r.Stack),
			Label: l.labels.id(r.Label), alignBits: uint8(bits.Len(uint(max(r.Layout.Align, 0)))),
		})
	}
}

func (l *liveReader) playSegments(segments []mr.Segment) error {
	// An adaptor may have padded a block, so that its record's address lies inside the span.
	recorded := slices.Sorted(maps.Keys(l.slotAt))
	for i, from := range segments {
		if from.Size < 0 {
			return fmt.Errorf("segment %d has a negative size", i+1)
		}
		if !l.chosen(from.Device) {
			continue
		}
		seg := segment{span: span{uint64(from.Addr), int64(from.Size)}, expandable: from.Paged}
		for _, block := range from.Spans {
			if block.State != mr.SpanLive {
				continue
			}
			seg.stream = handleOf(block.Stream)
			addr := uint64(block.Addr)
			if j, _ := slices.BinarySearch(recorded, addr); j < len(recorded) && recorded[j]-addr < uint64(block.Size) {
				continue
			}
			l.preexist(Event{
				Addr: addr, Size: int64(cmp.Or(block.Requested, block.Size)),
				Stream: l.stream(seg.stream), Stack: l.resolve(block.Stack), Label: l.labels.id(block.Label),
			})
		}
		l.t.segments, l.t.HasAddresses = append(l.t.segments, seg), true
	}
	if len(l.t.segments) == 0 {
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
