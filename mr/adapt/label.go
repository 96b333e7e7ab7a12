package adapt

import "github.com/gpumr/gpumr/mr"

// Label returns a view of the observer, with the same sinks, whose records say who made them. Build a tenant's budget
// or a request's scope on it, and all that they allocate is labelled. Labels nest, as in "tenant/request".
func (o *Observer[P]) Label(label string) *Observer[P] {
	return &Observer[P]{upstream: o.upstream, label: joinLabels(o.label, label), observerState: o.observerState}
}

// LabelStream labels the records of calls on s until end is called, for a phase of work such as "prefill". Since every
// layer passes the stream on, this holds whatever is stacked on the observer or its views. A stream's newest label
// wins, and follows that of the view. End is repeatable.
func (o *Observer[P]) LabelStream(s *mr.Stream, label string) (end func()) {
	id := s.ID()
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.labels == nil {
		o.labels = map[mr.StreamID][]*string{}
	}
	o.labels[id] = append(o.labels[id], &label)
	return func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.labels[id] = without(o.labels[id], &label); len(o.labels[id]) == 0 {
			delete(o.labels, id)
		}
	}
}

func (a *observerState) streamLabel(id mr.StreamID) string {
	a.mu.Lock()
	defer a.mu.Unlock()
	if labels := a.labels[id]; len(labels) > 0 {
		return *labels[len(labels)-1]
	}
	return ""
}

func joinLabels(outer, inner string) string {
	if outer == "" || inner == "" {
		return outer + inner
	}
	return outer + "/" + inner
}
