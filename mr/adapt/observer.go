package adapt

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumr/gpumr/internal/callsite"
	"github.com/gpumr/gpumr/internal/sample"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// An Observer is the adaptor that reports what happens to a resource. With no sink attached it costs one atomic load
// a call, so it can stay in a stack until it is needed. Empty blocks are not reported.
type Observer[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	label    string
	*audience
}

// An audience is what an observer shares with its labelled views.
type audience struct {
	attached atomic.Pointer[listeners] // nil for none; replaced, never changed
	size     atomic.Int64              // the number of sinks
	kind     mr.Kind
	device   int

	mu     sync.Mutex // guards labels, and orders changes to attached
	labels map[mr.StreamID][]*string
}

type listeners struct {
	sinks   []*attachment   // at least one
	sampler *sample.Sampler // set if the only sink is a profile, which must cost next to nothing
}

// An attachment gives a sink, which may not be comparable, an identity.
type attachment struct{ Sink }

// Observe returns an observer of r, with sinks attached for good.
func Observe[P mr.Pointer](r mr.MemoryResource[P], sinks ...Sink) *Observer[P] {
	o := &Observer[P]{upstream: r, audience: &audience{kind: P(0).Kind(), device: -1}}
	if dev := mr.DeviceOf(r); dev != nil {
		o.device = dev.Info().Ordinal
	}
	for _, sink := range sinks {
		o.Attach(sink)
	}
	return o
}

// Attach sends records to sink until detach is called. A call that is under way then may still deliver one.
func (o *Observer[P]) Attach(sink Sink) (detach func()) {
	if !o.valid() || sink == nil {
		return func() {}
	}
	added := &attachment{sink}
	o.edit(func(list []*attachment) []*attachment { return append(list, added) })
	return func() {
		o.edit(func(list []*attachment) []*attachment { return without(list, added) })
	}
}

// SinkOf returns the first sink of type T, such as *History, that is attached to an observer from r downwards.
func SinkOf[T Sink, P mr.Pointer](r mr.MemoryResource[P]) (sink T, ok bool) {
	sink, o := findSink[T](r)
	return sink, o != nil
}

// findSink returns a sink with its observer, which is nil if there is none.
func findSink[T Sink, P mr.Pointer](r mr.MemoryResource[P]) (none T, _ *Observer[P]) {
	o, _ := mr.As[*Observer[P]](r)
	if !o.valid() {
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

func (a *audience) edit(change func([]*attachment) []*attachment) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var next *listeners
	if sinks := change(slices.Clone(a.sinks())); len(sinks) > 0 {
		next = &listeners{sinks: sinks}
		if len(sinks) == 1 {
			next.sampler = sample.Of(sinks[0].Sink)
		}
	}
	a.attached.Store(next)
	a.size.Store(int64(len(a.sinks())))
}

func (a *audience) sinks() []*attachment {
	if to := a.attached.Load(); to != nil {
		return to.sinks
	}
	return nil
}

func (o *Observer[P]) valid() bool { return o != nil && o.upstream != nil }

// Upstream returns the resource below.
func (o *Observer[P]) Upstream() mr.MemoryResource[P] {
	if o == nil {
		return nil
	}
	return o.upstream
}

// Allocate implements [mr.MemoryResource].
func (o *Observer[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if !o.valid() {
		return 0, errNoUpstream
	}
	p, err := o.upstream.Allocate(l, s)
	switch to := o.attached.Load(); {
	case to == nil:
	case err != nil:
		err = nameHolders(err, to.sinks)
		o.report(to, mr.AllocateFailed, 0, l, s, err)
	case p == 0:
	case to.sampler == nil:
		o.report(to, mr.Allocated, p, l, s, nil)
	default:
		if tick := to.sampler.Count(l.Size); tick.Due() {
			o.offer(to, tick, p, l, s)
		}
	}
	return p, err
}

// offer gives the only sink an allocation, if its sampler picks it.
func (o *Observer[P]) offer(to *listeners, tick sample.Tick, p P, l mr.Layout, s *mr.Stream) {
	if to.sampler.Picks(tick, l.Size) {
		r := o.record(mr.Allocated, p, l, s, nil)
		r.Stack = callsite.Capture()
		to.sinks[0].Record(r)
	}
}

// Deallocate implements [mr.MemoryResource].
func (o *Observer[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if !o.valid() {
		return errNoUpstream
	}
	if to := o.attached.Load(); to != nil && (to.sampler == nil || to.sampler.Marked(uintptr(p))) && p != 0 {
		return o.free(to, p, l, s)
	}
	return o.upstream.Deallocate(p, l, s)
}

func (o *Observer[P]) free(to *listeners, p P, l mr.Layout, s *mr.Stream) error {
	// The record comes first: another goroutine may be given the address before the upstream returns.
	undos := o.report(to, mr.Freed, p, l, s, nil)
	err := o.upstream.Deallocate(p, l, s)
	if err != nil {
		for _, undo := range undos {
			undo()
		}
		o.report(to, mr.FreeFailed, p, l, s, err)
	}
	return err
}

// report makes a record only once a sink wants it.
func (o *Observer[P]) report(to *listeners, a mr.Action, p P, l mr.Layout, s *mr.Stream, err error) (undos []func()) {
	for i, sink := range to.sinks {
		if detail := sink.Wants(a, driver.Addr(p), l.Size); detail != NoRecord {
			return deliver(o.record(a, p, l, s, err), detail, to.sinks[i:])
		}
	}
	return nil
}

// Annotate records a note, such as the start of a training step, among the other records.
func (o *Observer[P]) Annotate(text string) {
	if !o.valid() {
		return
	}
	if sinks := o.sinks(); sinks != nil {
		r := o.record(mr.Annotated, 0, mr.Layout{}, nil, nil)
		r.Label = text
		deliver(r, sinks[0].Wants(mr.Annotated, 0, 0), sinks)
	}
}

func (o *Observer[P]) record(a mr.Action, p P, l mr.Layout, s *mr.Stream, err error) mr.Record {
	return mr.Record{
		Action: a, Time: time.Now(), Kind: o.kind, Device: o.device, Addr: driver.Addr(p), Layout: l, Stream: s.ID(),
		Label: joinLabels(o.label, o.streamLabel(s.ID())), Err: err,
	}
}

// deliver gives r to the sinks that want it. The first has already said how much it wants.
func deliver(r mr.Record, detail Detail, sinks []*attachment) (undos []func()) {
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
		if undo := sink.Record(r); undo != nil {
			undos = append(undos, undo)
		}
	}
	return undos
}
