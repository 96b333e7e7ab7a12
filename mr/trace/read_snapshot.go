package trace

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
)

// madeUpSegmentsKey marks a snapshot of ours whose segments exist only for the viewer, and say nothing about what
// was reserved.
const madeUpSegmentsKey = "gpumr_made_up_segments"

type snapshotReader struct {
	*reading
	f        *snapshotFields
	segments []pickle.Value
	traces   []pickle.Value // by device
	tallies  map[int]*deviceTally
}

// A deviceTally counts a device's entries by action, and its final blocks.
type deviceTally struct {
	actions         map[pickle.Value]int
	active, pending int
}

// readSnapshot reads the pickle that source holds, which is the input or a part of it.
func (r *reading) readSnapshot(source *bufio.Reader) error {
	r.t.Format, r.t.HasAddresses = PyTorchSnapshot, true
	doc, err := pickle.Decode(source, r.in.CountEvents)
	if err != nil {
		return err
	}
	if err := r.readPastPickle(source); err != nil {
		return err
	}
	s := snapshotReader{reading: r, f: newSnapshotFields(doc, r.builder), tallies: map[int]*deviceTally{}}
	switch root := doc.Root; {
	case root.IsList():
		s.segments = doc.Items(root)
	case doc.Get(root, doc.Key("segments")).IsList():
		s.segments, s.traces = s.f.list(root, doc.Key("segments")), s.f.list(root, doc.Key("device_traces"))
	default:
		return errors.New("the pickle is not a memory snapshot: it has no list of segments")
	}
	for _, step := range [...]func() error{s.surveySegments, s.surveyTraces, s.choose, s.play} {
		if err := cmp.Or(step(), s.f.err); err != nil {
			return err
		}
	}
	if doc.Get(doc.Root, doc.Key(madeUpSegmentsKey)) == pickle.True {
		r.t.Reserved, r.t.segments, r.t.segmentChanges = nil, nil, nil
	}
	return nil
}

// readPastPickle reads to the end of source, since a pickle ends short of gzip's checksum and of whatever was appended.
// It warns of anything but the NULs with which PyTorch pads the pickle in its page.
func (r *reading) readPastPickle(source *bufio.Reader) error {
	appended := false
	for {
		chunk, err := source.Peek(source.Size())
		appended = appended || bytes.Count(chunk, []byte{0}) < len(chunk)
		_, _ = source.Discard(len(chunk)) // they are buffered
		switch {
		case err == nil:
		case appended && (errors.Is(err, io.EOF) || errors.Is(err, ErrTooLarge)): // a second snapshot can be large
			r.warn(0, "what follows the first pickle was left out; give each snapshot a file")
			return nil
		case errors.Is(err, io.EOF):
			return nil
		default:
			return err
		}
	}
}

func (s *snapshotReader) tally(device int) *deviceTally {
	if s.tallies[device] == nil {
		s.tallies[device] = &deviceTally{actions: map[pickle.Value]int{}}
	}
	return s.tallies[device]
}

// addNamed adds counts to totals under the names that their keys stand for.
func (s *snapshotReader) addNamed(totals map[string]int, counts map[pickle.Value]int) {
	for name, n := range counts {
		totals[s.f.doc.Text(name)] += n
	}
}

// blockDetails returns the dict with a block's frames. In PyTorch 1.13 and 2.0 that is the first of its history.
func (s *snapshotReader) blockDetails(block pickle.Value) pickle.Value {
	if history := s.f.list(block, s.f.key.history); len(history) > 0 && s.f.visit(history[0]) {
		return history[0]
	}
	return block
}

// surveySegments counts what the segments of all devices hold.
func (s *snapshotReader) surveySegments() error {
	f, source, key := s.f, &s.t.Source, s.f.doc.Key
	states, inactive, pending := map[pickle.Value]int{}, key("inactive"), key("active_pending_free")
	for i, seg := range s.segments {
		f.visit(seg)
		device := f.optional(seg, key("device"), 0)
		if device < 0 || device > maxDevice {
			f.fail("device is %d", device)
		}
		tally, blocks := s.tally(int(device)), f.list(seg, key("blocks"))
		source.SegmentFrames += len(f.list(seg, f.key.frames))
		for _, block := range blocks {
			if !f.visit(block) {
				break
			}
			state := f.doc.Get(block, f.key.state)
			if states[state]++; f.doc.Text(state) == "" {
				f.fail("a block has no state")
			} else if state == pending {
				tally.pending++
			} else if state != inactive {
				tally.active++
			}
			source.BlockFrames += len(f.list(s.blockDetails(block), f.key.frames))
		}
		source.Segments, source.Blocks = i+1, source.Blocks+len(blocks)
		if err := cmp.Or(f.err, s.admit(source.Segments+source.Blocks)); err != nil {
			return fmt.Errorf("segment %d: %w", i+1, err)
		}
	}
	source.BlockStates = map[string]int{}
	s.addNamed(source.BlockStates, states)
	return nil
}

// surveyTraces counts the entries of all devices.
func (s *snapshotReader) surveyTraces() error {
	f, source := s.f, &s.t.Source
	actions := map[pickle.Value]int{}
	for device, list := range s.traces {
		if !list.IsList() || device > maxDevice {
			return fmt.Errorf("device_traces[%d] is not a device's list of entries", device)
		}
		entries := f.doc.Items(list)
		if len(entries) == 0 {
			continue
		}
		tally := s.tally(device)
		for i, entry := range entries {
			if f.visit(entry) {
				action := f.doc.Get(entry, f.key.action)
				if tally.actions[action]++; f.doc.Text(action) == "" {
					f.fail("it has no action")
				}
				source.TraceFrames += len(f.list(entry, f.key.frames))
			}
			source.TraceEntries++
			if err := cmp.Or(f.err, s.admit(source.TraceEntries)); err != nil {
				return fmt.Errorf("device %d, entry %d: %w", device, i+1, err)
			}
		}
		for action, n := range tally.actions {
			actions[action] += n
		}
	}
	source.Actions = map[string]int{}
	s.addNamed(source.Actions, actions)
	return nil
}

func (s *snapshotReader) choose() error {
	activity, key := map[int]deviceActivity{}, s.f.doc.Key
	for device, tally := range s.tallies {
		// Every block, pre-existing or not, was freed or is still there.
		ended := tally.actions[key("free_completed")] + tally.active + tally.pending
		activity[device] = deviceActivity{
			allocations: max(tally.actions[key("alloc")], ended), ranOut: tally.actions[key("oom")] > 0,
		}
	}
	return s.chooseDevice(activity, s.opts.Device)
}

// play builds the chosen device's trace.
func (s *snapshotReader) play() error {
	t, tally, key := s.t, s.tally(s.t.Device), s.f.doc.Key
	// The user can filter actions out of a history. A request is then the only sign of a free.
	free := "free_completed"
	if tally.actions[key(free)] == 0 && tally.actions[key("free_requested")] > tally.pending {
		free = "free_requested"
		s.warn(0, "the history has no free_completed entries; blocks end at free_requested")
	}
	if t.Device < len(s.traces) {
		if err := s.playEntries(s.f.doc.Items(s.traces[t.Device]), free); err != nil {
			return err
		}
	}
	confirmed := 0 // of the blocks that the history leaves live
	for i, seg := range s.segments {
		if s.f.optional(seg, key("device"), 0) == int64(t.Device) {
			if confirmed += s.playSegment(seg, free == "free_requested"); s.f.err != nil {
				return fmt.Errorf("segment %d: %w", i+1, s.f.err)
			}
		}
	}
	if lost := len(s.slotAt) - confirmed; lost > 0 && len(t.segments) > 0 {
		s.warn(0, fmt.Sprintf("the history never frees %d blocks that the segments lack; they count as live", lost))
	}
	return s.deriveReserved()
}

func (s *snapshotReader) playEntries(entries []pickle.Value, free string) error {
	f := s.f
	var start int64
	for i, entry := range entries {
		now := f.optional(entry, f.key.time, math.MinInt64)
		if i == 0 || start == math.MinInt64 {
			start = now
		}
		e := Event{Row: int32(i + 1), Time: microsecondsSince(start, now)}
		switch action := f.doc.Text(f.doc.Get(entry, f.key.action)); action {
		case "alloc", free:
			if action == free {
				e.Action = Free
			}
			e.Addr, e.Size = uint64(f.required(entry, f.key.addr)), f.size(entry, f.key.size)
			s.recordEntry(entry, e)
		case "oom":
			e.Action, e.Size = Fail, int64(min(uint64(f.required(entry, f.key.size)), math.MaxInt64))
			s.recordEntry(entry, e)
		case "segment_alloc", "segment_free", "segment_map", "segment_unmap":
			s.now = max(s.now, e.Time)
			s.t.segmentChanges = append(s.t.segmentChanges, segmentChange{
				segment: segment{
					span:   span{uint64(f.required(entry, f.key.addr)), f.size(entry, f.key.size)},
					stream: uint64(f.optional(entry, f.key.stream, 0)), stack: f.stack(entry),
					expandable: action == "segment_map" || action == "segment_unmap",
				},
				event: s.history.Len(), time: s.now, release: action == "segment_free" || action == "segment_unmap",
			})
		}
		if err := cmp.Or(f.err, s.admit(i)); err != nil {
			return fmt.Errorf("entry %d: %w", i+1, err)
		}
	}
	return nil
}

func (s *snapshotReader) recordEntry(entry pickle.Value, e Event) {
	e.Stream = s.stream(uint64(s.f.optional(entry, s.f.key.stream, 0)))
	e.Stack, e.Label = s.f.stack(entry), s.f.label(entry)
	s.record(e)
}

// playSegment adds a final segment and its pre-existing blocks. It returns how many other live blocks it has.
func (s *snapshotReader) playSegment(dict pickle.Value, pendingIsFree bool) (inHistory int) {
	f, key := s.f, s.f.doc.Key
	seg := segment{
		span:   span{uint64(f.required(dict, f.key.address)), f.size(dict, key("total_size"))},
		stream: uint64(f.optional(dict, f.key.stream, 0)), stack: f.stack(dict),
		small:      f.doc.Get(dict, key("segment_type")) == key("small"),
		expandable: f.doc.Get(dict, key("is_expandable")) == pickle.True,
	}
	if id := f.doc.Get(dict, key("segment_pool_id")); id.IsList() && len(f.doc.Items(id)) == len(seg.pool) {
		for i, part := range f.doc.Items(id) {
			seg.pool[i], _ = f.doc.Int(part)
		}
	}
	s.t.segments = append(s.t.segments, seg)
	next := seg.addr
	for _, block := range f.list(dict, key("blocks")) {
		e := Event{Addr: uint64(f.optional(block, f.key.address, int64(next))), Size: f.size(block, f.key.size)}
		next = e.Addr + uint64(e.Size)
		state := f.doc.Text(f.doc.Get(block, f.key.state))
		if state == "inactive" || pendingIsFree && state == "active_pending_free" {
			continue
		}
		if _, known := s.slotAt[e.Addr]; known {
			inHistory++
			continue
		}
		details := s.blockDetails(block)
		e.Size = f.optional(block, f.key.requestedSize, f.optional(details, f.key.realSize, e.Size))
		e.Stream, e.Stack, e.Label = s.stream(seg.stream), f.stack(details), f.label(block)
		s.preexist(e)
	}
	return inHistory
}

// deriveReserved works out the reserved bytes over time from the final segments and the changes that led to them.
func (b *builder) deriveReserved() error {
	t := b.t
	slices.SortFunc(t.segments, func(x, y segment) int { return cmp.Compare(x.addr, y.addr) })
	var bytes int64
	for _, seg := range t.segments {
		if bytes += seg.size; bytes > maxLive {
			return errors.New("the segments add up to more than 2 EiB")
		}
	}
	t.Reserved = make([]Level, 1+len(t.segmentChanges))
	for i, change := range slices.Backward(t.segmentChanges) {
		t.Reserved[i+1] = Level{Event: change.event, Time: change.time, Bytes: bytes}
		if change.release {
			bytes += change.size
		} else {
			bytes -= change.size
		}
		if bytes < 0 || bytes > maxLive {
			b.warn(0, "the segment entries do not add up to the final segments, so reserved memory is unknown")
			t.Reserved = nil
			return nil
		}
	}
	t.Reserved[0].Bytes = bytes
	return nil
}
