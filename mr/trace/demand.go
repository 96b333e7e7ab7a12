package trace

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// A Demand is all the memory that a traced program is known to have wanted. That can be more than its events hold.
type Demand struct {
	// Trace is the one to replay when sizing a device. It has the original's allocations and frees, and a block each
	// for Unlisted and PrivateIdle. Every refused request is made at its moment and freed at once, so one that was
	// retried does not count twice. Those that are [Failure.Impossible] are left out.
	Trace *Trace
	// Peak is the most bytes that Trace has live.
	Peak int64
	// Unlisted is live memory that a profile counts but has no events for, such as weights.
	Unlisted int64
	// PrivateIdle is what a snapshot's private pools hold beyond their live blocks. A graph uses it when it runs, and
	// no other request can have it. It counts from the last change in those pools.
	PrivateIdle int64
}

// Demand returns what the program wanted. It is an error if the source does not show that: see [Summary.PeakUnknown].
func (t *Trace) Demand() (Demand, error) {
	if err := t.validate(); err != nil {
		return Demand{}, err
	}
	s := t.Summary()
	if s.PeakUnknown {
		return Demand{}, errors.New("the snapshot has no history, so its peak is unknown")
	}
	idle, idleFrom := t.privateIdle()
	d := Demand{Trace: t, Peak: s.PeakLive, Unlisted: t.unlisted(s), PrivateIdle: idle}
	if s.Failures == 0 && d.Unlisted == 0 && idle == 0 {
		return d, nil
	}

	events, slots := make([]Event, 0, len(t.Events)+s.Failures+2), int32(t.Slots)
	addBlock := func(e Event) {
		if len(events) > 0 {
			e.Time = events[len(events)-1].Time
		}
		if e.Size > 0 {
			e.Stream, e.Slot, slots = NilStream, slots, slots+1
			events = append(events, e)
		}
	}
	refusedSlot := int32(-1) // all refused requests share one
	addEvents := func(from []Event) {
		for _, e := range from {
			if e.Action != Fail {
				events = append(events, e)
			} else if e.Size <= largestRequest {
				if refusedSlot < 0 {
					refusedSlot, slots = slots, slots+1
				}
				free := e
				e.Action, e.Slot, free.Action, free.Slot = Allocate, refusedSlot, Free, refusedSlot
				events = append(events, e, free)
			}
		}
	}
	addBlock(Event{Size: d.Unlisted, Preexisting: true})
	idleFrom = max(idleFrom, s.PreexistingBlocks)
	addEvents(t.Events[:idleFrom])
	addBlock(Event{Size: idle})
	addEvents(t.Events[idleFrom:])

	d.Trace = &Trace{
		Name: t.Name, Format: t.Format, Events: events, Slots: int(slots), Device: t.Device,
		Streams: t.Streams, Frames: t.Frames, Stacks: t.Stacks, Labels: t.Labels,
	}
	d.Peak = d.Trace.Summary().PeakLive
	return d, d.Trace.validate()
}

// privateIdle returns the bytes that the private pools hold at the end beyond their live blocks, and the index of the
// first event after which nothing in those pools changes.
func (t *Trace) privateIdle() (idle int64, from int) {
	var private addressSet
	for _, seg := range t.segments {
		if seg.pool != [2]int64{} && seg.size > 0 && int64(seg.end()) > int64(seg.addr) {
			private.add(seg.span)
			idle += seg.size
		}
	}
	if idle == 0 {
		return 0, 0
	}
	for _, change := range t.segmentChanges {
		if private.covers(span{change.addr, 1}) {
			from = change.event
		}
	}
	for i := range t.Events {
		if e := &t.Events[i]; e.Action != Fail && private.covers(span{e.Addr, 1}) {
			if from = max(from, i+1); e.Action == Allocate {
				idle -= e.Size
			} else {
				idle += e.Size
			}
		}
	}
	return max(idle, 0), from
}

// MinCapacity finds the smallest device that the traced program fits. It doubles from the peak of live bytes until try
// succeeds, and then bisects, so it reads up to 0.5% high. Try replays t on a new resource with so many bytes under
// it; an error that does not match [mr.ErrOutOfMemory] ends the search. An allocator may yet fail at some larger
// capacity, where it places blocks otherwise.
//
// A replay of t lacks its refused requests and the rest of its [Demand], so the result includes what those add to the
// peak. To have them tried on the resource instead, call MinCapacity on the Demand's trace, and replay that.
// It is an error if the peak is unknown, or a refused request is [Failure.Impossible].
func (t *Trace) MinCapacity(try func(capacity int) error) (int, error) {
	demand, err := t.Demand()
	if err != nil {
		return 0, err
	}
	if try == nil {
		return 0, errors.New("MinCapacity needs a function to try each capacity with")
	}
	if i := slices.IndexFunc(t.Events, func(e Event) bool { return e.Action == Fail && e.Size > largestRequest }); i >= 0 {
		return 0, fmt.Errorf("%s: %w: no device could have granted %s",
			t.place(i), mr.ErrOutOfMemory, units.Format(int(t.Events[i].Size)))
	}
	peak := t.Summary().PeakLive
	capacity, err := searchCapacity(int(peak), try)
	if err != nil {
		return 0, err
	}
	return capacity + int(demand.Peak-peak), nil
}

// searchCapacity returns the least capacity from low upwards at which try succeeds, to within 0.5%.
func searchCapacity(low int, try func(capacity int) error) (int, error) {
	if low == 0 {
		return 0, nil
	}
	high := low
	for err := try(high); err != nil; err = try(high) {
		if !errors.Is(err, mr.ErrOutOfMemory) || high > maxLive {
			return 0, err
		}
		low, high = high, 2*high
	}
	for high-low > max(high/200, 1) {
		middle := low + (high-low)/2
		switch err := try(middle); {
		case err == nil:
			high = middle
		case errors.Is(err, mr.ErrOutOfMemory):
			low = middle
		default:
			return 0, err
		}
	}
	return high, nil
}
