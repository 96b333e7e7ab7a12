package adapt

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpumr/gpumr/mr"
)

// A backlog holds items until their fences complete. A stream's fences complete in order, so a sweep asks the driver
// about one unfinished fence a stream, and a slow stream holds up no other. Its owner locks it.
type backlog[T any] struct {
	lines []fenceLine[T]
}

type fenceLine[T any] struct {
	stream mr.StreamID
	graph  mr.Fence // set for an open graph's fence, which is out of order with the rest of its stream's
	items  []fenced[T]
}

type fenced[T any] struct {
	fence mr.Fence
	item  T
}

func (b *backlog[T]) add(stream mr.StreamID, f mr.Fence, item T) {
	var graph mr.Fence
	if f.HeldByGraph() {
		graph = f
	}
	i := slices.IndexFunc(b.lines, func(l fenceLine[T]) bool { return l.stream == stream && l.graph == graph })
	if i < 0 {
		i = len(b.lines)
		b.lines = slices.Grow(b.lines, 1)[:i+1] // finds the array of a line that has emptied
		b.lines[i].stream, b.lines[i].graph = stream, graph
	}
	b.lines[i].items = append(b.lines[i].items, fenced[T]{f, item})
}

// sweep removes the items whose fences are complete, and calls done for each.
func (b *backlog[T]) sweep(done func(T)) error {
	var failure error
	for i := len(b.lines) - 1; i >= 0; i-- {
		line := &b.lines[i]
		if err := line.sweep(done); err != nil {
			failure = err
		}
		if len(line.items) == 0 {
			last := len(b.lines) - 1
			b.lines[i], b.lines[last] = b.lines[last], b.lines[i]
			b.lines = b.lines[:last]
		}
	}
	return failure
}

func (l *fenceLine[T]) sweep(done func(T)) error {
	for i, next := range l.items {
		// Nothing runs on a lost device any more.
		if finished, err := next.fence.Done(); !finished && !errors.Is(err, mr.ErrDeviceLost) {
			l.items = slices.Delete(l.items, 0, i)
			return err
		}
		done(next.item)
	}
	l.items = slices.Delete(l.items, 0, len(l.items))
	return nil
}

// waitable yields the items that waiting would release: all but those of open graphs.
func (b *backlog[T]) waitable(yield func(T) bool) {
	for _, line := range b.lines {
		if line.graph.HeldByGraph() {
			continue
		}
		for _, next := range line.items {
			if !yield(next.item) {
				return
			}
		}
	}
}

// Fences can be waited for only one at a time, and any of several may finish first, so a backlog is polled.
const (
	firstPoll   = 20 * time.Microsecond
	slowestPoll = 2 * time.Millisecond
)

// pollUntil calls done, ever less often, until it says so or fails, or ctx ends.
func pollUntil(ctx context.Context, done func() (bool, error)) error {
	for pause := firstPoll; ; pause = min(2*pause, slowestPoll) {
		if finished, err := done(); finished || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}

// waitForEither joins the Wait functions of two refusals, either of which may be nil.
func waitForEither(a, b func(context.Context) error) func(context.Context) error {
	if a == nil {
		return b
	}
	if b == nil {
		return a
	}
	return func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		results := make(chan error, 2)
		go func() { results <- a(ctx) }()
		go func() { results <- b(ctx) }()
		first := <-results
		cancel()
		<-results
		return first
	}
}
