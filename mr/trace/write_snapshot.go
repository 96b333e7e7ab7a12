package trace

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
)

type snapshotWriter struct {
	*pickle.Encoder
	t       *Trace
	addrs   []uint64 // by event
	changes []segmentChange

	frameRefs, stackRefs []pickle.Ref
}

func (t *Trace) writeSnapshot(ctx context.Context, out io.Writer) error {
	if t.Device < 0 || t.Device > maxDevice {
		return fmt.Errorf("the trace's device is %d, outside 0 to %d", t.Device, maxDevice)
	}
	addrs, own, err := t.addresses()
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	w := &snapshotWriter{
		Encoder: pickle.NewEncoder(out), t: t, addrs: addrs, changes: t.segmentChanges,
		frameRefs: make([]pickle.Ref, len(t.Frames)), stackRefs: make([]pickle.Ref, max(len(t.Stacks), 1)),
	}
	segments, blocks := t.segments, t.finalBlocks(addrs)
	if !own {
		segments = nil
	}
	madeUp := !own || !t.segmentsHoldBlocks(blocks)
	if madeUp {
		segments, w.changes = t.coveringSegments(addrs, segments), nil
	}
	w.Dict(func() {
		w.Field("segments").List(func(next func()) {
			for _, seg := range segments {
				n := 0
				for n < len(blocks) && blocks[n].addr < seg.end() {
					n++
				}
				next()
				w.segment(seg, blocks[:n])
				blocks = blocks[n:]
			}
		})
		w.Field("device_traces").List(func(next func()) {
			for range t.Device {
				next()
				w.List(func(func()) {})
			}
			next()
			w.List(func(next func()) { w.history(ctx, next) })
		})
		w.Field(madeUpSegmentsKey).Bool(madeUp)
	})
	if err := ctx.Err(); err != nil {
		return err
	}
	return w.Close()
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
		w.Field("segment_pool_id").Pair(0, 0)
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
	for i := 0; ctx.Err() == nil; i++ {
		for ; len(w.changes) > 0 && w.changes[0].event <= i; w.changes = w.changes[1:] {
			c := &w.changes[0]
			entry(c.action(), c.span, c.stream, c.time, &Event{Stack: c.stack})
		}
		if i == len(w.t.Events) {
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
