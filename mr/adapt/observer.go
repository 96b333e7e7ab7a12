package adapt

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumr/gpumr/internal/callsite"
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
	attached atomic.Pointer[[]*attachment] // nil for none; replaced, never changed
	kind     mr.Kind
	device   int

	mu     sync.Mutex // guards labels, and orders changes to attached
	labels map[mr.StreamID][]*string
}

// An attachment gives a sink, which may not be comparable, an identity.
type attachment struct{ Sink }

// Observe returns an observer of r, with sinks attached for good.
func Observe[P mr.Pointer](r mr.MemoryResource[P], sinks ...Sink) *Observer[P] {
	o := &Observer[P]{upstream: orMissing(r), audience: &audience{kind: P(0).Kind(), device: -1}}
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
	added := &attachment{sink}
	if sink != nil {
		o.edit(func(list []*attachment) []*attachment { return append(list, added) })
	}
	return func() {
		o.edit(func(list []*attachment) []*attachment { return without(list, added) })
	}
}

func without[T comparable](list []T, unwanted T) []T {
	return slices.DeleteFunc(list, func(t T) bool { return t == unwanted })
}

func (a *audience) edit(change func([]*attachment) []*attachment) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if list := change(slices.Clone(a.sinks())); len(list) > 0 {
		a.attached.Store(&list)
	} else {
		a.attached.Store(nil)
	}
}

func (a *audience) sinks() []*attachment {
	if list := a.attached.Load(); list != nil {
		return *list
	}
	return nil
}

// Upstream implements [mr.Adaptor].
func (o *Observer[P]) Upstream() mr.MemoryResource[P] { return o.upstream }

// Allocate implements [mr.MemoryResource].
func (o *Observer[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	p, err := o.upstream.Allocate(l, s)
	if err != nil {
		return 0, o.refused(l, s, err)
	}
	if sinks := o.sinks(); p != 0 {
		for i, sink := range sinks {
			if detail := sink.Wants(mr.Allocated, driver.Addr(p), l.Size); detail != NoRecord {
				deliver(o.record(mr.Allocated, p, l, s, nil), detail, sinks[i:])
				break
			}
		}
	}
	return p, nil
}

func (o *Observer[P]) refused(l mr.Layout, s *mr.Stream, err error) error {
	sinks := o.sinks()
	if sinks != nil {
		err = nameHolders(err, sinks)
		offer(o.record(mr.AllocateFailed, 0, l, s, err), sinks)
	}
	return err
}

// Deallocate implements [mr.MemoryResource].
func (o *Observer[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	sinks := o.sinks()
	if sinks == nil || p == 0 {
		return o.upstream.Deallocate(p, l, s)
	}
	// The record comes first: another goroutine may be given the address before the upstream returns.
	var undos []func()
	for i, sink := range sinks {
		if detail := sink.Wants(mr.Freed, driver.Addr(p), l.Size); detail != NoRecord {
			undos = deliver(o.record(mr.Freed, p, l, s, nil), detail, sinks[i:])
			break
		}
	}
	err := o.upstream.Deallocate(p, l, s)
	if err != nil {
		for _, undo := range undos {
			undo()
		}
		offer(o.record(mr.FreeFailed, p, l, s, err), sinks)
	}
	return err
}

// Annotate records a note, such as the start of a training step, among the other records.
func (o *Observer[P]) Annotate(text string) {
	if sinks := o.sinks(); sinks != nil {
		r := o.record(mr.Annotated, 0, mr.Layout{}, nil, nil)
		r.Label = text
		offer(r, sinks)
	}
}

func (o *Observer[P]) record(a mr.Action, p P, l mr.Layout, s *mr.Stream, err error) mr.Record {
	return mr.Record{
		Action: a, Time: time.Now(), Kind: o.kind, Device: o.device, Addr: driver.Addr(p), Layout: l, Stream: s.ID(),
		Label: joinLabels(o.label, o.streamLabel(s.ID())), Err: err,
	}
}

// offer gives r to the sinks that want it.
func offer(r mr.Record, sinks []*attachment) {
	deliver(r, sinks[0].Wants(r.Action, r.Addr, r.Layout.Size), sinks)
}

// deliver is offer for when the first sink has already said what it wants.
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
