package trace

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/gpumr/gpumr/mr/trace/internal/chunked"
)

type profileReader struct {
	*reading
	chrome   *chromeTrace
	events   chunked.List[profileEvent]
	activity map[int]deviceActivity
	previous profileEvent
	lastTime []byte // of the latest event that has one
}

// readProfile reads the JSON that starts with head.
func (r *reading) readProfile(head []byte) error {
	r.t.Format = PyTorchProfile
	notAProfile := unknownJSON(head) // reading overwrites head
	chrome, err := openChromeTrace(r.in, head)
	if errors.Is(err, io.EOF) {
		return notAProfile
	} else if err != nil {
		return fmt.Errorf("looking for a profiler trace's traceEvents array: %w", err)
	}
	p := profileReader{reading: r, chrome: chrome, activity: map[int]deviceActivity{}}
	complete, err := chrome.eachEvent(p.collect)
	r.t.Source.TraceEvents = chrome.count
	switch {
	case err != nil:
		return fmt.Errorf("entry %d: %w", chrome.count, err)
	case p.events.Len() > 0:
	case !complete:
		return errors.New("the JSON is cut off before any GPU memory event")
	case r.t.Source.MemoryEvents > 0:
		return errors.New("the profile's memory events are all on the CPU; profile code that allocates on a GPU")
	case chrome.bare && p.lastTime == nil:
		return notAProfile
	default:
		return fmt.Errorf("the profile has no memory events among its %d; record on a GPU with profile_memory=True",
			chrome.count)
	}
	if !complete {
		r.warn(0, "the JSON is cut off; a profile is not in time order, so events may be missing throughout")
	}
	if err := r.chooseDevice(p.activity, r.opts.Device); err != nil {
		return err
	}
	events := slices.DeleteFunc(p.events.Drain(nil), func(e profileEvent) bool { return int(e.device) != r.t.Device })
	slices.SortFunc(events, func(a, b profileEvent) int {
		return cmp.Or(cmp.Compare(a.time, b.time), int(a.row-b.row))
	})
	return p.play(events)
}

// collect keeps an event if it is about GPU memory.
func (p *profileReader) collect(raw *profileEventJSON, position int) error {
	// Time moves on in a real trace, so events that have no time, or that repeat one, count as filler.
	if len(raw.time) > 0 && !bytes.Equal(raw.time, p.lastTime) {
		p.lastTime = append(p.lastTime[:0], raw.time...)
		p.in.CountEventOfSize(p.chrome.size)
	} else {
		p.in.CountNonEvent()
	}
	memory, failed := raw.kind()
	if !memory {
		return nil
	}
	source := &p.t.Source
	if !failed {
		source.MemoryEvents++
	}
	e, onGPU, err := raw.decode()
	if err != nil {
		return err
	} else if !onGPU {
		return p.admit(source.MemoryEvents)
	}
	e.row, e.failed = int32(min(position, math.MaxInt32)), failed
	activity := p.activity[int(e.device)]
	if failed {
		activity.ranOut = true
	} else if source.GPUMemoryEvents++; e.bytes > 0 {
		activity.allocations++
	}
	p.activity[int(e.device)] = activity
	if p.previous.row = e.row; e != p.previous { // memory events may share a time, as long as they differ
		p.in.CountEvents(1)
	}
	p.previous = e
	return p.admit(p.events.Append(e) + 1)
}

func (p *profileReader) play(events []profileEvent) error {
	source, stream := &p.t.Source, p.stream(0)
	byAddress := !slices.ContainsFunc(events, func(e profileEvent) bool { return !e.hasAddr && !e.failed })
	slotsBySize := map[int64][]int32{} // without addresses, a free takes the newest block of its size
	allocatedAtStart, started := int64(0), false
	for i, from := range events {
		if err := p.admit(i); err != nil {
			return err
		}
		e := Event{Size: max(from.bytes, -from.bytes), Row: from.row, Stream: stream}
		e.Time = from.time - events[0].time
		if from.reserved >= 0 {
			p.reserve(e.Time, from.reserved)
		}
		source.PeakAllocated = max(source.PeakAllocated, from.allocated)
		if from.failed {
			if !started { // the failure may be all that the profile has
				allocatedAtStart = from.allocated
			}
			e.Action = Fail
			p.record(e)
			continue
		}
		if !started && from.allocated >= 0 {
			allocatedAtStart = from.allocated - from.bytes
		}
		started = true
		if from.bytes < 0 {
			e.Action = Free
		}
		switch {
		case from.bytes == 0:
		case byAddress:
			e.Addr = from.addr
			p.record(e)
		case e.Action == Allocate:
			slotsBySize[e.Size] = append(slotsBySize[e.Size], p.begin(e))
		case len(slotsBySize[e.Size]) == 0:
			p.endPreexisting(e)
		default:
			slots := slotsBySize[e.Size]
			p.end(slots[len(slots)-1], e)
			slotsBySize[e.Size] = slots[:len(slots)-1]
		}
	}
	for i := range p.preexisting.Len() {
		allocatedAtStart -= p.preexisting.At(i).Size
	}
	source.UnlistedLive = max(allocatedAtStart, 0)
	return nil
}
