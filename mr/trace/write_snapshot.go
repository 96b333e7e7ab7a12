package trace

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
)

// snapshotNote is the annotation that adapt.SnapshotOf leaves. PyTorch has an action for it.
const snapshotNote = "snapshot"

// WriteSnapshot writes a running program's snapshot as a [PyTorchSnapshot], with every device in the one file.
func WriteSnapshot(ctx context.Context, w io.Writer, s mr.Snapshot) error {
	if w == nil {
		return errNilWriter
	}
	var start time.Time // the devices share a clock
	for _, r := range s.Records {
		if start.IsZero() || !r.Time.IsZero() && r.Time.Before(start) {
			start = r.Time
		}
	}
	var traces []*Trace
	for _, device := range slices.Sorted(maps.Keys(activityByDevice(s))) {
		t, err := fromSnapshot(s, ReadOptions{Device: &device}, start)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		traces = append(traces, t)
	}
	return writeSnapshot(ctx, w, traces...)
}

// A snapshotWriter writes one device's parts of a snapshot.
type snapshotWriter struct {
	*pickle.Encoder
	t        *Trace
	addrs    []uint64 // by event
	segments []segment
	blocks   []placedBlock
	changes  []segmentChange
	madeUp   bool // the segments are there only for the viewer

	frameRefs, stackRefs []pickle.Ref
}

func newSnapshotWriter(out *pickle.Encoder, t *Trace) (*snapshotWriter, error) {
	if t.Device < 0 || t.Device > maxDevice {
		return nil, fmt.Errorf("the trace's device is %d, outside 0 to %d", t.Device, maxDevice)
	}
	addrs, own, err := t.addresses()
	if err != nil {
		return nil, err
	}
	w := &snapshotWriter{
		Encoder: out, t: t, addrs: addrs, blocks: t.finalBlocks(addrs), changes: t.segmentChanges,
		frameRefs: make([]pickle.Ref, len(t.Frames)), stackRefs: make([]pickle.Ref, max(len(t.Stacks), 1)),
	}
	if own {
		w.segments = t.segments
	}
	if w.madeUp = !own || !t.segmentsHoldBlocks(w.blocks); w.madeUp {
		w.segments, w.changes = t.coveringSegments(addrs, w.segments), nil
	}
	return w, nil
}

// writeSnapshot writes traces of different devices, in the order of those.
func writeSnapshot(ctx context.Context, out io.Writer, traces ...*Trace) error {
	file, madeUp := pickle.NewEncoder(out), false
	var devices []*snapshotWriter
	for _, t := range traces {
		w, err := newSnapshotWriter(file, t)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		devices, madeUp = append(devices, w), madeUp || w.madeUp
	}
	file.Dict(func() {
		file.Field("segments").List(func(next func()) {
			for _, w := range devices {
				w.finalSegments(next)
			}
		})
		file.Field("device_traces").List(func(next func()) {
			index := 0
			for _, w := range devices {
				for ; index < w.t.Device; index++ {
					next()
					file.List(func(func()) {})
				}
				next()
				file.List(func(next func()) { w.history(ctx, next) })
				index++
			}
		})
		writeAnnotations(file, traces)
		writeSettings(file, traces)
		file.Field(madeUpSegmentsKey).Bool(madeUp)
	})
	if err := ctx.Err(); err != nil {
		return err
	}
	return file.Close()
}

func (w *snapshotWriter) finalSegments(next func()) {
	blocks := w.blocks
	for _, seg := range w.segments {
		n := 0
		for n < len(blocks) && blocks[n].addr < seg.end() {
			n++
		}
		next()
		w.segment(seg, blocks[:n])
		blocks = blocks[n:]
	}
}

// segment writes a segment, tiled by its live blocks and the gaps between them.
func (w *snapshotWriter) segment(seg segment, blocks []placedBlock) {
	var allocated, requested int64
	w.Dict(func() {
		w.Field("device").Int(int64(w.t.Device))
		w.Field("address").Int(int64(seg.addr))
		w.Field("total_size").Int(seg.size)
		w.Field("stream").Int(int64(seg.stream))
		if w.Field("segment_type"); seg.small {
			w.String("small")
		} else {
			w.String("large")
		}
		w.Field("segment_pool_id").Pair(seg.pool[0], seg.pool[1])
		w.Field("is_expandable").Bool(seg.expandable)
		w.frames(seg.stack)
		w.Field("blocks").List(func(next func()) {
			at := seg.addr
			gapUntil := func(end uint64) {
				if at < end {
					next()
					w.block(span{at, int64(end - at)}, "inactive", &Event{})
				}
			}
			for i, b := range blocks {
				// Rounding up where there is room keeps padding from showing as free blocks.
				limit := seg.end()
				if i+1 < len(blocks) {
					limit = blocks[i+1].addr
				}
				b.size = int64(min(units.RoundUp(uint64(b.size), blockGrain), limit-b.addr))
				gapUntil(b.addr)
				next()
				w.block(b.span, "active_allocated", b.event)
				at, allocated, requested = b.end(), allocated+b.size, requested+b.event.Size
			}
			gapUntil(seg.end())
		})
		w.Field("allocated_size").Int(allocated)
		w.Field("active_size").Int(allocated)
		w.Field("requested_size").Int(requested)
	})
}

func (w *snapshotWriter) block(s span, state string, allocation *Event) {
	w.Dict(func() {
		w.Field("address").Int(int64(s.addr))
		w.Field("size").Int(s.size)
		w.Field("requested_size").Int(allocation.Size)
		w.Field("state").String(state)
		w.origin(allocation)
	})
}

// history writes the entries. Pre-existing blocks get no alloc, as in PyTorch's own files.
func (w *snapshotWriter) history(ctx context.Context, next func()) {
	streams := make([]uint64, w.t.Slots) // a free's entry names the stream of the allocation
	entry := func(action string, s span, stream uint64, at time.Duration, e *Event) {
		next()
		w.Dict(func() {
			w.Field("action").String(action)
			w.Field("addr").Int(int64(s.addr))
			w.Field("size").Int(s.size)
			w.Field("stream").Int(int64(stream))
			w.Field("time_us").Int(at.Microseconds())
			if action == "oom" {
				w.Field("device_free").Int(0)
			}
			w.origin(e)
		})
	}
	notes := w.t.annotations
	snapshotsUntil := func(event int, at time.Duration) {
		for ; len(notes) > 0 && notes[0].event <= event && notes[0].time < at; notes = notes[1:] {
			if notes[0].text == snapshotNote {
				entry("snapshot", span{}, 0, notes[0].time, &Event{})
			}
		}
	}
	for i := 0; ctx.Err() == nil; i++ {
		for ; len(w.changes) > 0 && w.changes[0].event <= i; w.changes = w.changes[1:] {
			c := &w.changes[0]
			snapshotsUntil(i, c.time)
			entry(c.action(), c.span, c.stream, c.time, &Event{Stack: c.stack})
		}
		if snapshotsUntil(i, math.MaxInt64); i == len(w.t.Events) {
			return
		}
		e := &w.t.Events[i]
		switch block := (span{w.addrs[i], e.Size}); e.Action {
		case Allocate:
			if streams[e.Slot] = w.t.handle(e.Stream); !e.Preexisting {
				entry("alloc", block, streams[e.Slot], e.Time, e)
			}
		case Free:
			entry("free_requested", block, streams[e.Slot], e.Time, e)
			entry("free_completed", block, streams[e.Slot], e.Time, e)
		case Fail:
			entry("oom", block, w.t.handle(e.Stream), e.Time, e)
		}
	}
}

func (c *segmentChange) action() string {
	switch {
	case c.expandable && c.release:
		return "segment_unmap"
	case c.expandable:
		return "segment_map"
	case c.release:
		return "segment_free"
	}
	return "segment_alloc"
}

// origin writes the fields that say where an event came from.
func (w *snapshotWriter) origin(e *Event) {
	w.frames(e.Stack)
	if e.Label != 0 {
		w.Field("user_metadata").String(w.t.Labels[e.Label])
	}
}

// frames writes a stack. Each stack and frame is stored once and shared.
func (w *snapshotWriter) frames(stack int32) {
	w.Field("frames").Shared(&w.stackRefs[stack], func() {
		w.List(func(next func()) {
			if stack == 0 {
				return
			}
			for _, id := range w.t.Stacks[stack] {
				next()
				w.Shared(&w.frameRefs[id], func() { w.frame(w.t.Frames[id]) })
			}
		})
	})
}

func (w *snapshotWriter) frame(f Frame) {
	w.Dict(func() {
		w.Field("filename").String(f.File)
		w.Field("line").Int(int64(f.Line))
		w.Field("name").String(f.Function)
	})
}
