package adapt

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumr/gpumr/internal/callsite"
	"github.com/gpumr/gpumr/internal/late"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// An Observer is the adaptor that reports what happens to a resource. With no sink attached it costs one atomic load
// a call, so it can stay in a stack until it is needed. Blocks of no bytes are not reported.
type Observer[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	label    string
	*observerState
}

// An observerState is what an observer shares with its labelled views.
type observerState struct {
	attached atomic.Pointer[[]*attachment] // nil for none; replaced, never changed
	kind     mr.Kind
	dev      *mr.Device
	binder   late.Binder // in place of dev, if the resource had yet to choose that
	owned    bool        // an owner below may end the blocks
	refusals atomic.Int64

	mu     sync.Mutex // guards labels, and orders changes to attached
	labels map[mr.StreamID][]*string
}

// An attachment gives a sink, which may not be comparable, an identity.
type attachment struct{ Sink }

// Observe returns an observer of r, with sinks attached for good.
func Observe[P mr.Pointer](r mr.MemoryResource[P], sinks ...Sink) *Observer[P] {
	o := &Observer[P]{
		upstream:      orMissing(r),
		observerState: &observerState{kind: P(0).Kind(), owned: mr.PropertiesOf(r).Owned()},
	}
	o.dev, o.binder = late.DeviceOf(r)
	for _, sink := range sinks {
		o.Attach(sink)
	}
	return o
}

// ordinal returns the device for a record that is made now, or -1 for none.
func (a *observerState) ordinal() int {
	dev := a.dev
	if a.binder != nil {
		dev = a.binder.ChosenDevice()
	}
	if dev == nil {
		return -1
	}
	return dev.Info().Ordinal
}

// Attach sends records to sink until detach is called. A call that is under way then may still deliver one.
func (o *Observer[P]) Attach(sink Sink) (detach func()) {
	if sink == nil {
		return func() {}
	}
	added := &attachment{sink}
	o.edit(func(list []*attachment) []*attachment { return append(list, added) })
	return func() {
		o.edit(func(list []*attachment) []*attachment { return without(list, added) })
	}
}

// AttachWithSegments is Attach for a sink that also wants the changes to the segments of the pool below, as records of
// [mr.SegmentAllocated] and the like. They are the whole pool's, whoever caused them. A segment's record comes before
// those of its blocks, and that of its end comes after them.
func (o *Observer[P]) AttachWithSegments(sink Sink) (detach func()) {
	if sink == nil {
		return func() {}
	}
	only := []*attachment{{sink}}
	stopSegments := mr.WatchSegments(o.upstream, func(c mr.SegmentChange) {
		o.report(only, event[P]{action: c.Action(), ptr: P(c.Addr), layout: mr.Layout{Size: c.Size}}, time.Time{})
	})
	stopBlocks := o.Attach(sink)
	return func() {
		stopBlocks()
		stopSegments()
	}
}

// PassesThrough reports whether the observer has nothing to add to a call just now, bar counting a refusal, so that a
// layer above may as well call the upstream. That needs no sink to be attached, and no owner below.
func (o *Observer[P]) PassesThrough() bool { return o.attached.Load() == nil && !o.owned }

// Refusals returns how many requests have been refused for lack of memory that waiting could not cure. They are the
// ones that [OnOutOfMemory] hears of, but they are counted with no sink attached too.
func (o *Observer[P]) Refusals() int { return int(o.refusals.Load()) }

// ResetStats implements [mr.StatsResetter].
func (o *Observer[P]) ResetStats(which mr.Reset) {
	if which&mr.Totals != 0 {
		o.refusals.Store(0)
	}
}

// countRefusal counts err if it is a final refusal, and returns it.
func (a *observerState) countRefusal(err error) error {
	if refusal, ok := refusalIn(err, mr.Layout{}); ok && refusal.Wait == nil {
		a.refusals.Add(1)
	}
	return err
}

// SinkOf returns the first sink of type T, such as *History, that is attached to an observer from r downwards.
func SinkOf[T Sink, P mr.Pointer](r mr.MemoryResource[P]) (sink T, ok bool) {
	sink, o := findSink[T](r)
	return sink, o != nil
}

// findSink returns a sink with its observer, which is nil if there is none.
func findSink[T Sink, P mr.Pointer](r mr.MemoryResource[P]) (none T, _ *Observer[P]) {
	o, _ := mr.As[*Observer[P]](r)
	if o == nil {
		return none, nil
	}
	for _, attached := range o.sinks() {
		if sink, ok := attached.Sink.(T); ok {
			return sink, o
		}
	}
	return findSink[T](o.upstream)
}

func without[T comparable](list []T, unwanted T) []T {
	return slices.DeleteFunc(list, func(t T) bool { return t == unwanted })
}

func (a *observerState) edit(change func([]*attachment) []*attachment) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if sinks := change(slices.Clone(a.sinks())); len(sinks) > 0 {
		a.attached.Store(&sinks)
	} else {
		a.attached.Store(nil)
	}
}

func (a *observerState) sinks() []*attachment {
	if sinks := a.attached.Load(); sinks != nil {
		return *sinks
	}
	return nil
}

// Upstream returns the resource below.
func (o *Observer[P]) Upstream() mr.MemoryResource[P] { return o.upstream }

// IsEqual implements [mr.Equaler]: an observer and its labelled views may free each other's blocks.
func (o *Observer[P]) IsEqual(other mr.MemoryResource[P]) bool {
	view, ok := other.(*Observer[P])
	return ok && view.observerState == o.observerState
}

// Allocate implements [mr.MemoryResource].
func (o *Observer[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if !o.PassesThrough() {
		return o.allocate(l, s)
	}
	p, err := o.upstream.Allocate(l, s)
	if err != nil {
		return 0, o.countRefusal(err)
	}
	return p, nil
}

func (o *Observer[P]) allocate(l mr.Layout, s *mr.Stream) (P, error) {
	ticket := ticketIf(o.owned, o.upstream)
	p, err := o.upstream.Allocate(l, s)
	if err != nil {
		err = o.countRefusal(err)
	}
	switch sinks := o.sinks(); {
	case sinks == nil:
	case err != nil:
		err = nameHolders(err, sinks)
		o.report(sinks, event[P]{mr.AllocateFailed, 0, l, s, err}, time.Time{})
	case l.Size > 0:
		if first, detail := firstWanting(sinks, mr.Allocated, driver.Addr(p), l.Size); detail != NoRecord {
			deliver(o.record(event[P]{mr.Allocated, p, l, s, nil}), detail, sinks[first:])
		}
	}
	if o.owned && err == nil {
		if err := ticket.Claim(o, p, l, s); err != nil {
			o.reportBlock(o.sinks(), mr.Freed, p, l, s)
			return 0, err
		}
	}
	return p, err
}

// Deallocate implements [mr.MemoryResource].
func (o *Observer[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if sinks := o.attached.Load(); sinks != nil && p != 0 && (l.Size != 0 || l.Room == 0) {
		return o.deallocate(*sinks, p, l, s)
	}
	return o.upstream.Deallocate(p, l, s)
}

func (o *Observer[P]) deallocate(sinks []*attachment, p P, l mr.Layout, s *mr.Stream) error {
	// The record comes first: another goroutine may be given the address before the upstream returns.
	var when time.Time
	if first, detail := firstWanting(sinks, mr.Freed, driver.Addr(p), l.Size); detail != NoRecord {
		r := o.record(event[P]{mr.Freed, p, l, s, nil})
		when = r.Time
		deliver(r, detail, sinks[first:])
	}
	err := o.upstream.Deallocate(p, l, s)
	if err != nil {
		o.report(sinks, event[P]{mr.FreeFailed, p, l, s, err}, when)
	}
	return err
}

// An event is a call, before anyone has asked for its record.
type event[P mr.Pointer] struct {
	action mr.Action
	ptr    P
	layout mr.Layout
	stream *mr.Stream
	err    error
}

// firstWanting returns the first sink that wants an event, and how much it wants. A profile wants few, so the calls
// that succeed ask this before they build anything.
func firstWanting(sinks []*attachment, a mr.Action, addr driver.Addr, size int) (int, Detail) {
	for i, sink := range sinks {
		if detail := sink.Wants(a, addr, size); detail != NoRecord {
			return i, detail
		}
	}
	return 0, NoRecord
}

// report records a failure or its consequence. The record's time is when, unless that is zero.
func (o *Observer[P]) report(sinks []*attachment, e event[P], when time.Time) {
	if first, detail := firstWanting(sinks, e.action, driver.Addr(e.ptr), e.layout.Size); detail != NoRecord {
		r := o.record(e)
		r.Time = cmp.Or(when, r.Time)
		deliver(r, detail, sinks[first:])
	}
}

// Annotate records a note, such as the start of a training step, among the other records.
func (o *Observer[P]) Annotate(text string) {
	if sinks := o.sinks(); sinks != nil {
		deliver(o.annotation(text), sinks[0].Wants(mr.Annotated, 0, 0), sinks)
	}
}

func (o *Observer[P]) annotation(text string) mr.Record {
	r := o.record(event[P]{action: mr.Annotated})
	r.Label = text
	return r
}

func (o *Observer[P]) record(e event[P]) mr.Record {
	id := e.stream.ID()
	return mr.Record{
		Action: e.action, Time: time.Now(), Kind: o.kind, Device: o.ordinal(), Addr: driver.Addr(e.ptr),
		Layout: e.layout, Stream: id, Label: joinLabels(o.label, o.streamLabel(id)), Err: e.err,
	}
}

// deliver gives r to the sinks that want it. The first has already said how much it wants.
func deliver(r mr.Record, detail Detail, sinks []*attachment) {
	var stack mr.Stack
	for i, sink := range sinks {
		if i > 0 {
			detail = sink.Wants(r.Action, r.Addr, r.Layout.Size)
		}
		switch detail {
		case NoRecord:
			continue
		case RecordWithStack:
			if stack == nil {
				stack = callsite.Capture()
			}
			r.Stack = stack
		default:
			r.Stack = nil
		}
		sink.Record(r)
	}
}
