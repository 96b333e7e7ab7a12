package mr

// A stream's fences complete in order. So the queue keeps a list for each stream, oldest first, and a sweep asks the
// driver about the front of a list, not about every item. A fence of several parts waits in the list of its first
// unfinished part, and moves on when that is done.

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/poll"
)

// listsPerSweep is how many unfinished lists a routine sweep looks at, and how many empty ones are kept for reuse.
const listsPerSweep = 8

// A FenceQueue holds items, such as freed blocks, until their fences complete. It treats every fence as one from
// [Stream.ReuseFence]. A slow stream holds up no other's items. The zero FenceQueue is empty.
type FenceQueue[T any] struct {
	mu       sync.Mutex // guards the fields below
	lists    []*fenceList[T]
	bySource map[fenceSource]*fenceList[T]
	spare    []*fenceList[T]
	next     int // the list at which the next sweep starts
	ready    []T
	length   int
	swept    int           // counts the items that have left
	changed  chan struct{} // closed when items leave or the lists change; nil while nobody waits for that
	poller   chan struct{} // full while a caller polls on behalf of all who wait
}

// A fenceSource is a stream's timeline, or a held join.
type fenceSource struct {
	line *timeline
	join *join
}

type fenceList[T any] struct {
	source  fenceSource
	entries []fenced[T]
	err     error // from the last poll
}

type fenced[T any] struct {
	item        T
	fence, part Fence // the entry waits for part now
}

// Add holds item until f completes.
func (q *FenceQueue[T]) Add(f Fence, item T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.length++
	if f = f.reuse(); f.line != nil {
		q.insert(fenced[T]{item, f, f})
	} else {
		q.place(fenced[T]{item: item, fence: f})
	}
}

// place puts an entry in the list of its first unfinished part, or among the ready items if it has none.
func (q *FenceQueue[T]) place(e fenced[T]) {
	finished := e.fence.eachPart(func(part Fence) bool {
		e.part = part
		done, _ := part.Done() // the next sweep meets the error again
		return done
	})
	if !finished {
		q.insert(e)
		return
	}
	q.ready = append(q.ready, e.item)
	q.wake()
}

func (q *FenceQueue[T]) insert(e fenced[T]) {
	source := fenceSource{e.part.line, e.part.join}
	list := q.bySource[source]
	if list == nil {
		if last := len(q.spare) - 1; last >= 0 {
			list, q.spare = q.spare[last], q.spare[:last]
		} else {
			list = new(fenceList[T])
		}
		if q.bySource == nil {
			q.bySource = map[fenceSource]*fenceList[T]{}
		}
		list.source, q.bySource[source], q.lists = source, list, append(q.lists, list)
	}
	at := len(list.entries)
	for at > 0 && list.entries[at-1].part.mark > e.part.mark {
		at--
	}
	if list.entries = slices.Insert(list.entries, at, e); at == 0 {
		q.wake()
	}
}

// Sweep removes items whose fences are complete, and calls done for each, which must not use the queue. It looks at
// only a few busy streams, in turn, so its cost does not grow with their number. If a fence cannot be read, its item
// stays, and the error is returned.
func (q *FenceQueue[T]) Sweep(done func(T)) error { return q.sweep(false, done) }

// SweepAll is [FenceQueue.Sweep] over every stream, for a resource that is about to refuse a request.
func (q *FenceQueue[T]) SweepAll(done func(T)) error { return q.sweep(true, done) }

func (q *FenceQueue[T]) sweep(all bool, done func(T)) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	err := q.advance(all)
	if len(q.ready) > 0 {
		for _, item := range q.ready {
			done(item)
		}
		q.length, q.swept = q.length-len(q.ready), q.swept+len(q.ready)
		q.ready = slices.Delete(q.ready, 0, len(q.ready))
		q.wake()
	}
	return err
}

// advance polls the lists from where it last stopped, and drops those that have emptied.
func (q *FenceQueue[T]) advance(all bool) (err error) {
	if all {
		q.next = 0
	}
	for left, busy := len(q.lists), 0; left > 0 && (all || busy < listsPerSweep); left-- {
		q.next %= len(q.lists)
		list := q.lists[q.next]
		if q.advanceList(list); len(list.entries) > 0 {
			err, q.next, busy = errors.Join(err, list.err), q.next+1, busy+1
			continue
		}
		delete(q.bySource, list.source)
		q.lists = slices.Delete(q.lists, q.next, q.next+1)
		if list.source = (fenceSource{}); len(q.spare) < listsPerSweep {
			q.spare = append(q.spare, list)
		}
	}
	return err
}

func (q *FenceQueue[T]) advanceList(list *fenceList[T]) {
	if last := len(list.entries) - 1; last > 1 { // if the newest is done, that one query answers for all
		_, _ = list.entries[last].part.Done()
	}
	var joined []fenced[T]
	count := 0
	for _, e := range list.entries {
		var done bool
		if list.source.join != nil {
			done = !e.part.Held()
		} else {
			done, list.err = e.part.poll()
		}
		if !done {
			break
		}
		count++
		if e.fence.join == nil {
			q.ready = append(q.ready, e.item)
		} else {
			joined = append(joined, e)
		}
	}
	list.entries = slices.Delete(list.entries, 0, count)
	for _, e := range joined {
		q.place(e)
	}
}

// Remove drops the items for which take reports true, whatever their fences say. The function must not use the queue.
func (q *FenceQueue[T]) Remove(take func(T) bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ready = slices.DeleteFunc(q.ready, take)
	left := len(q.ready)
	for _, list := range q.lists {
		list.entries = slices.DeleteFunc(list.entries, func(e fenced[T]) bool { return take(e.item) })
		left += len(list.entries)
	}
	q.length, q.swept = left, q.swept+q.length-left
	q.wake()
}

// Len returns the number of items.
func (q *FenceQueue[T]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.length
}

// All yields each item with its fence, in no set order. The loop must not use the queue.
func (q *FenceQueue[T]) All() iter.Seq2[T, Fence] {
	return func(yield func(T, Fence) bool) {
		q.mu.Lock()
		defer q.mu.Unlock()
		for _, item := range q.ready {
			if !yield(item, Fence{}) {
				return
			}
		}
		for _, list := range q.lists {
			for _, e := range list.entries {
				if !yield(e.item, e.fence) {
					return
				}
			}
		}
	}
}

// Fence returns a fence that completes when every item now in the queue is ready, bar those that are [Fence.Held].
func (q *FenceQueue[T]) Fence() Fence {
	var uses Uses
	for _, f := range q.All() {
		if !f.Held() {
			uses.AddFence(f)
		}
	}
	return joinFences(uses.fences)
}

// Waiter returns the Wait function for an [OutOfMemoryError], or nil if no item can be waited for. The function returns
// once an item is ready, or has been swept since this call, or none can be waited for any more.
func (q *FenceQueue[T]) Waiter() func(context.Context) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.waitable() {
		return nil
	}
	swept := q.swept
	return func(ctx context.Context) error {
		return q.wait(ctx, func() bool { return q.swept != swept || !q.waitable() })
	}
}

// Wait waits until an item is ready for a sweep, however long that takes, or until ctx ends.
func (q *FenceQueue[T]) Wait(ctx context.Context) error {
	return q.wait(ctx, func() bool { return false })
}

// waitable reports whether waiting would make an item ready. A fence that cannot be read would end every wait at once.
func (q *FenceQueue[T]) waitable() bool {
	return len(q.ready) > 0 || slices.ContainsFunc(q.lists, func(list *fenceList[T]) bool {
		return list.err == nil && slices.ContainsFunc(list.entries, func(e fenced[T]) bool { return !e.fence.Held() })
	})
}

// wait lets one caller poll the driver. The others sleep until the queue changes or the poller leaves.
// Over runs under mu, and says that there is no more point in waiting.
func (q *FenceQueue[T]) wait(ctx context.Context, over func() bool) error {
	var changed poll.Signal
	finished := func(polls bool) bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		if polls {
			_ = q.advance(true) // the sweep that follows reports it
		}
		if q.poller == nil {
			q.poller = make(chan struct{}, 1)
		}
		if q.changed == nil {
			q.changed = make(chan struct{})
		}
		changed = q.changed
		return len(q.ready) > 0 || over()
	}
	for !finished(false) {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-changed:
		case q.poller <- struct{}{}:
			defer func() { <-q.poller }()
			return poll.Until(ctx,
				func() (bool, error) { return finished(true), nil },
				func() []poll.Signal { return append(q.signals(), changed) })
		}
	}
	return nil
}

// signals returns a signal for the front of each list.
func (q *FenceQueue[T]) signals() []poll.Signal {
	q.mu.Lock()
	defer q.mu.Unlock()
	signals := make([]poll.Signal, len(q.lists), len(q.lists)+1)
	for i, list := range q.lists {
		if list.source.line != nil && list.err == nil && len(list.entries) > 0 {
			signals[i] = list.entries[0].part.signal()
		}
	}
	return signals
}

func (q *FenceQueue[T]) wake() {
	if q.changed != nil {
		close(q.changed)
		q.changed = nil
	}
}
