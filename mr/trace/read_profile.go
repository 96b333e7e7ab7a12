package trace

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpumr/gpumr/mr/trace/internal/chunked"
)

// profileEventJSON has the fields of a [memory] or [OutOfMemory] event as written. Missing totals stay at -1.
type profileEventJSON struct {
	Name string          `json:"name"`
	Time json.RawMessage `json:"ts"`
	Args struct {
		DeviceType int             `json:"Device Type"`
		Device     int             `json:"Device Id"`
		Addr       json.RawMessage `json:"Addr"`
		Bytes      *int64          `json:"Bytes"`
		Allocated  int64           `json:"Total Allocated"`
		Reserved   int64           `json:"Total Reserved"`
	} `json:"args"`
}

// reset prepares for the next event, and keeps the buffers.
func (raw *profileEventJSON) reset() {
	raw.Name, raw.Time = "", raw.Time[:0]
	args := &raw.Args
	args.DeviceType, args.Device, args.Addr, args.Bytes = 0, 0, args.Addr[:0], nil
	args.Allocated, args.Reserved = -1, -1
}

// A profileEvent is one on a GPU, kept until all can be sorted.
type profileEvent struct {
	time                time.Duration
	addr                uint64
	bytes               int64 // negative for a free
	allocated, reserved int64
	row                 int32
	device              uint16
	failed, hasAddr     bool
}

type profileReader struct {
	*reading
	chrome   *chromeTrace
	events   chunked.List[profileEvent]
	activity map[int]deviceActivity
	previous profileEvent
	lastTime json.RawMessage // of the latest event that has one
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
func (p *profileReader) collect(raw *profileEventJSON, position int, mismatch *json.UnmarshalTypeError) error {
	// Time moves on in a real trace, so events that have no time, or that repeat one, count as filler.
	if len(raw.Time) > 0 && !bytes.Equal(raw.Time, p.lastTime) {
		p.lastTime = append(p.lastTime[:0], raw.Time...)
		p.in.CountEventOfSize(p.chrome.size)
	} else {
		p.in.CountNonEvent()
	}
	source, failed := &p.t.Source, raw.Name == "[OutOfMemory]"
	if raw.Name != "[memory]" && !failed {
		return nil // its args may have any shape
	}
	if mismatch != nil {
		return fmt.Errorf("a memory event's %s is a JSON %.40s, unlike in PyTorch's own files",
			strings.TrimPrefix(mismatch.Field, "args."), mismatch.Value)
	}
	const cpu = 0
	if !failed {
		source.MemoryEvents++
	}
	if raw.Args.DeviceType == cpu {
		return p.admit(source.MemoryEvents)
	}
	e, err := raw.decode()
	if err != nil {
		return err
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

func (raw *profileEventJSON) decode() (e profileEvent, err error) {
	args := &raw.Args
	if args.Bytes == nil || *args.Bytes == math.MinInt64 || args.Device > maxDevice {
		return e, errors.New("a memory event has no usable Bytes or Device Id")
	}
	e = profileEvent{bytes: *args.Bytes, allocated: args.Allocated, reserved: args.Reserved}
	e.device = uint16(max(args.Device, 0)) // -1 where a machine has only one
	micros, addr := numberText(raw.Time), numberText(args.Addr)
	if e.time, err = parseMicros(micros); err != nil {
		return e, fmt.Errorf("a memory event's ts is %.40q; want microseconds", micros)
	}
	if e.hasAddr = addr != ""; e.hasAddr {
		if signed, err := strconv.ParseInt(addr, 10, 64); err == nil {
			e.addr = uint64(signed)
		} else if e.addr, err = strconv.ParseUint(addr, 10, 64); err != nil {
			return e, fmt.Errorf("a memory event's Addr is %.40q; want a whole number", addr)
		}
	}
	return e, nil
}

// numberText returns a number without any quotes, or "" for null. A [json.Number] would do that too, but a value that
// is no number would then end the decoding of its event, perhaps before the name that says whether the event matters.
func numberText(value json.RawMessage) string {
	if string(value) == "null" {
		return ""
	}
	return string(bytes.Trim(value, `"`))
}

// parseMicros is exact for plain decimals. A float64 would merge close events once times count from 1970.
func parseMicros(number string) (time.Duration, error) {
	if strings.ContainsAny(number, "eE") {
		micros, _ := strconv.ParseFloat(number, 64) // out of range gives an infinity, which is refused below
		number = strconv.FormatFloat(micros, 'f', 3, 64)
	}
	return time.ParseDuration(number + "us")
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
