package trace

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpumr/gpumr/mr/trace/internal/chunked"
)

// profileEventJSON is a [memory] or [OutOfMemory] event as written. Missing totals stay at -1.
type profileEventJSON struct {
	Name string      `json:"name"`
	Time json.Number `json:"ts"`
	Args struct {
		DeviceType int         `json:"Device Type"`
		Device     int         `json:"Device Id"`
		Addr       json.Number `json:"Addr"`
		Bytes      *int64      `json:"Bytes"`
		Allocated  int64       `json:"Total Allocated"`
		Reserved   int64       `json:"Total Reserved"`
	} `json:"args"`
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
	events   chunked.List[profileEvent]
	activity map[int]deviceActivity
}

func (r *reading) readProfile() error {
	r.t.Format = PyTorchProfile
	p := profileReader{reading: r, activity: map[int]deviceActivity{}}
	scanner := chromeScanner{use: p.collect}
	complete, err := scanner.scan(r.in.Reader)
	switch {
	case err != nil:
		return err
	case p.events.Len() == 0 && !complete:
		return errors.New("the JSON is cut off before any GPU memory event")
	case p.events.Len() == 0 && r.t.Source.MemoryEvents > 0:
		return errors.New("the profile's memory events are all on the CPU; profile code that allocates on a GPU")
	case p.events.Len() == 0 && scanner.bare:
		return errors.New("the JSON list has no GPU memory event of a profiler trace; " + noJSONSnapshots)
	case p.events.Len() == 0:
		return fmt.Errorf("none of the %d events is about GPU memory; record on a GPU with profile_memory=True",
			r.t.Source.TraceEvents)
	case !complete:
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

func (p *profileReader) collect(text []byte) error {
	source := &p.t.Source
	source.TraceEvents++
	if !bytes.Contains(text, []byte(`emory]"`)) {
		return nil
	}
	var raw profileEventJSON
	raw.Args.Allocated, raw.Args.Reserved = -1, -1
	err := json.Unmarshal(text, &raw)
	failed := raw.Name == "[OutOfMemory]"
	if raw.Name != "[memory]" && !failed && (err == nil || raw.Name != "") {
		return nil // another event that mentions the name; its args may have any shape
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return fmt.Errorf("a memory event's %s is a JSON %.40s, unlike in PyTorch's own files",
			strings.TrimPrefix(wrong.Field, "args."), wrong.Value)
	} else if err != nil {
		return fmt.Errorf("a memory event is damaged: %w", err)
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
	e.row, e.failed = int32(min(source.TraceEvents, math.MaxInt32)), failed
	activity := p.activity[int(e.device)]
	if failed {
		activity.ranOut = true
	} else if source.GPUMemoryEvents++; e.bytes > 0 {
		activity.allocations++
	}
	p.activity[int(e.device)] = activity
	return p.admit(p.events.Append(e) + 1)
}

func (raw *profileEventJSON) decode() (e profileEvent, err error) {
	args := &raw.Args
	if args.Bytes == nil || *args.Bytes == math.MinInt64 || args.Device > maxDevice {
		return e, errors.New("a memory event has no usable Bytes or Device Id")
	}
	e = profileEvent{bytes: *args.Bytes, allocated: args.Allocated, reserved: args.Reserved}
	e.device = uint16(max(args.Device, 0)) // -1 where a machine has only one
	if e.time, err = parseMicros(string(raw.Time)); err != nil {
		return e, fmt.Errorf("a memory event's ts is %.40q; want microseconds", raw.Time)
	}
	if e.hasAddr = args.Addr != ""; e.hasAddr {
		if signed, err := args.Addr.Int64(); err == nil {
			e.addr = uint64(signed)
		} else if e.addr, err = strconv.ParseUint(string(args.Addr), 10, 64); err != nil {
			return e, fmt.Errorf("a memory event's Addr is %.40q; want a whole number", args.Addr)
		}
	}
	return e, nil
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
