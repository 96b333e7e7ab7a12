package mr

// A stream's fences complete in order. So the queue keeps a list for each stream, oldest first, and a sweep asks the
// driver about the front of a list, not about every item. A fence of several parts waits in the list of one unfinished
// part, and moves on when that is done. Held parts come first, so whatever is in a stream's list can be waited for.
//
// The streams' lists form a ring, and a sweep asks about a few of them in turn. It also reads the inbox, which names
// the joins that have been released, and the streams that somebody else has seen advance.

import (
	"cmp"
	"container/heap"
	"iter"
	"math"
	"slices"
	"sync"
)

// listsPerSweep is how many unfinished lists a routine sweep asks about, and how many empty ones are kept for reuse.
const listsPerSweep = 8

// A FenceQueue holds items, such as freed blocks, until their fences complete. A lost device's fences complete as
// those of [Stream.ReuseFence] do. A slow stream holds up no other's items. The zero FenceQueue is empty.
//
// Only SweepAll, Remove, All, Finished and Fence cost more as the queue holds more streams, graphs or items.
type FenceQueue[T any] struct {
	inbox fenceInbox

	mu            sync.Mutex // guards the fields below
	streams, held fenceRing[T]
	bySource      map[fenceSource]*fenceList[T]
	unreadable    int // the lists that have an error
	spare         []*fenceList[T]
	spareSources  []fenceSource
	ready         []T
	length        int
	swept         int // counts the items that have left
	fenceWaiters
}

// Add holds item until f completes.
func (q *FenceQueue[T]) Add(f Fence, item T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.length++
	if f = f.in(f.mode | tolerant); f.line != nil {
		q.insert(fenced[T]{item: item, fence: f, part: f})
	} else {
		q.place(fenced[T]{item: item, fence: f}, true)
	}
}

// place puts an entry in the list of a part that is held or else unfinished, or among the ready items if it has none.
func (q *FenceQueue[T]) place(e fenced[T], mayBeHeld bool) {
	if mayBeHeld {
		if holder, _ := e.fence.holder(); holder != nil {
			e.part = Fence{join: holder}
			q.insert(e)
			return
		}
	}
	finished := e.fence.eachPart(func(part Fence) bool {
		e.part = part
		done, _ := part.Done() // the next sweep meets the error again
		return done
	})
	if finished {
		q.makeReady(e.item)
	} else {
		q.insert(e)
	}
}

func (q *FenceQueue[T]) makeReady(item T) {
	if q.ready = append(q.ready, item); len(q.ready) == 1 {
		q.endWaits(wakeBatch)
	} else {
		q.endWaits(1)
	}
}

func (q *FenceQueue[T]) insert(e fenced[T]) {
	list := q.bySource[e.part.source()]
	if list == nil {
		list = q.newList(e.part.source())
	}
	if len(list.entries) == 0 || e.part.mark < list.entries[0].part.mark {
		broadcast(&q.changed)
		q.watch(list, e.part)
	}
	list.add(e)
}

// watch has a list's source post its next change, unless every sweep asks about it anyway. If the ring grows later, the
// lists that were spared are at its front, so the next sweep still reaches them.
func (q *FenceQueue[T]) watch(list *fenceList[T], front Fence) {
	if !list.watched && (list.source.join != nil || q.streams.len > listsPerSweep) {
		list.watched = true
		q.inbox.watch(front)
	}
}

func (q *FenceQueue[T]) ringOf(source fenceSource) *fenceRing[T] {
	if source.join != nil {
		return &q.held
	}
	return &q.streams
}

func (q *FenceQueue[T]) newList(source fenceSource) (list *fenceList[T]) {
	if last := len(q.spare) - 1; last >= 0 {
		list, q.spare = q.spare[last], q.spare[:last]
	} else {
		list = new(fenceList[T])
	}
	if q.bySource == nil {
		q.bySource = map[fenceSource]*fenceList[T]{}
	}
	list.source, q.bySource[source] = source, list
	q.ringOf(source).pushBack(list)
	return list
}

// drop forgets an empty list.
func (q *FenceQueue[T]) drop(list *fenceList[T]) {
	q.setError(list, nil)
	q.ringOf(list.source).remove(list)
	delete(q.bySource, list.source)
	if *list = (fenceList[T]{entries: list.entries}); len(q.spare) < listsPerSweep {
		q.spare = append(q.spare, list)
	}
	if !q.waitable() {
		q.endWaits(wakeBatch)
	}
}

func (q *FenceQueue[T]) setError(list *fenceList[T], err error) {
	switch {
	case list.err != nil && err == nil:
		q.unreadable--
	case list.err == nil && err != nil:
		if q.unreadable++; !q.waitable() {
			q.endWaits(wakeBatch)
		}
	}
	list.err = err
}

// Sweep removes items whose fences are complete, and calls done for each, which must not use the queue. It asks the
// driver about only a few busy streams, in turn, so its cost does not grow with their number. It does find every item
// whose stream has been synchronized, and stops short only if some other item is unfinished. If a fence cannot be read,
// its item stays, and the error is returned.
func (q *FenceQueue[T]) Sweep(done func(T)) error { return q.sweep(listsPerSweep, done) }

// SweepAll is [FenceQueue.Sweep] with a question to the driver about every stream.
func (q *FenceQueue[T]) SweepAll(done func(T)) error { return q.sweep(math.MaxInt, done) }

func (q *FenceQueue[T]) sweep(busyLists int, done func(T)) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	err := q.advance(busyLists)
	if len(q.ready) > 0 {
		for _, item := range q.ready {
			done(item)
		}
		q.length, q.swept = q.length-len(q.ready), q.swept+len(q.ready)
		q.ready = slices.Delete(q.ready, 0, len(q.ready))
	}
	return err
}

// advance reads the inbox, and polls the ring from where it last stopped until it has met that many busy lists.
// It returns the first error.
func (q *FenceQueue[T]) advance(busyLists int) error {
	err := q.readInbox()
	for left := q.streams.len; left > 0 && busyLists > 0; left-- {
		list := q.streams.front
		q.streams.front = list.next
		if q.advanceList(list) {
			err = cmp.Or(err, list.err)
			busyLists--
		}
	}
	return err
}

// readInbox advances the lists whose sources have posted a change, and returns the first error.
func (q *FenceQueue[T]) readInbox() (err error) {
	if !q.inbox.filled.Load() {
		return nil
	}
	posted := q.inbox.take(q.spareSources)
	// A source is posted twice if its list was dropped and made again. Two passes watch it only once.
	for _, source := range posted {
		if list := q.bySource[source]; list != nil {
			list.watched = false
		}
	}
	for _, source := range posted {
		if list := q.bySource[source]; list != nil && !list.watched && q.advanceList(list) {
			err = cmp.Or(err, list.err)
		}
	}
	q.spareSources = slices.Delete(posted, 0, len(posted))
	return err
}

// advanceList moves on the entries whose parts are done. It reports whether any are left, and drops the list if not.
func (q *FenceQueue[T]) advanceList(list *fenceList[T]) (busy bool) {
	held := list.source.join != nil // and so it has posted its release
	if !held && len(list.entries) > 2 {
		_, _ = list.newest.Done() // if the newest is done, that one query answers for all
	}
	for len(list.entries) > 0 {
		if front := list.entries[0].part; !held {
			done, err := front.poll()
			if q.setError(list, err); !done {
				q.watch(list, front)
				return true
			}
		}
		if e := list.takeOldest(); e.fence.join == nil {
			q.makeReady(e.item)
		} else {
			q.place(e, held)
		}
	}
	q.drop(list)
	return false
}

// lists yields every list. The loop may drop the list that it is given.
func (q *FenceQueue[T]) lists(yield func(*fenceList[T]) bool) {
	for _, ring := range [...]*fenceRing[T]{&q.streams, &q.held} {
		for list := range ring.all {
			if !yield(list) {
				return
			}
		}
	}
}

// Remove drops the items for which take reports true, whatever their fences say. The function must not use the queue.
func (q *FenceQueue[T]) Remove(take func(T) bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ready = slices.DeleteFunc(q.ready, take)
	left := len(q.ready)
	for list := range q.lists {
		list.entries = slices.DeleteFunc(list.entries, func(e fenced[T]) bool { return take(e.item) })
		heap.Init(list)
		// A held list stays until its release, or each one made in its place would add a watcher to the join.
		if left += len(list.entries); len(list.entries) == 0 && list.source.join == nil {
			q.drop(list)
		}
	}
	if left < q.length {
		q.length, q.swept = left, q.swept+q.length-left
		q.endWaits(wakeBatch)
	}
}

// Len returns the number of items.
func (q *FenceQueue[T]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.length
}

// AllHeld reports whether every item's fence is [Fence.Held], as is so if there are no items.
func (q *FenceQueue[T]) AllHeld() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	_ = q.readInbox() // the next sweep meets the error again
	return len(q.ready)+q.streams.len == 0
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
		for list := range q.lists {
			for _, e := range list.entries {
				if !yield(e.item, e.fence) {
					return
				}
			}
		}
	}
}

// Finished yields the items that [FenceQueue.SweepAll] would remove, in no set order, and leaves them in the queue. It
// is for statistics, which must not change what their resource does next. The loop must not use the queue.
func (q *FenceQueue[T]) Finished() iter.Seq[T] {
	return func(yield func(T) bool) {
		q.mu.Lock()
		defer q.mu.Unlock()
		for _, item := range q.ready {
			if !yield(item) {
				return
			}
		}
		for list := range q.lists {
			if !list.yieldFinished(yield) {
				return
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
