package mr

import (
	"container/heap"
	"math"
)

// A fenceList holds the entries of a [FenceQueue] that wait for one source. They form a binary heap by mark, and then
// by arrival, since an entry that moves here from another list may be older than those that were added directly.
type fenceList[T any] struct {
	source     fenceSource
	entries    []fenced[T]
	arrivals   uint64
	newest     Fence // the highest mark that has been added
	watched    bool  // the source will post its next change to the queue's inbox, or has posted it
	err        error // from the last poll
	prev, next *fenceList[T]
}

type fenced[T any] struct {
	item        T
	fence, part Fence // the entry waits for part now
	arrival     uint64
}

func (l *fenceList[T]) add(e fenced[T]) {
	if e.part.mark > l.newest.mark {
		l.newest = e.part
	}
	e.arrival, l.arrivals = l.arrivals, l.arrivals+1
	if l.entries = append(l.entries, e); len(l.entries) > 1 {
		heap.Fix(l, len(l.entries)-1)
	}
}

func (l *fenceList[T]) takeOldest() fenced[T] {
	oldest, last := l.entries[0], len(l.entries)-1
	l.entries[0] = l.entries[last]
	if l.Pop(); last > 1 {
		heap.Fix(l, 0)
	}
	return oldest
}

// yieldFinished yields the items whose fences are complete, and reports whether yield wants more. It changes nothing.
func (l *fenceList[T]) yieldFinished(yield func(T) bool) bool {
	held := l.source.join != nil
	if !held && len(l.entries) > 2 {
		_, _ = l.newest.Done() // if the newest is done, that one query answers for all
	}
	unfinished := uint64(math.MaxUint64) // no mark from here on is worth a query
	for _, e := range l.entries {
		if !held {
			if e.part.mark >= unfinished {
				continue
			}
			if done, _ := e.part.poll(); !done {
				unfinished = e.part.mark
				continue
			}
		}
		if done, _ := e.fence.Done(); done && !yield(e.item) {
			return false
		}
	}
	return true
}

// These implement [heap.Interface]. The methods above avoid heap.Push and heap.Pop, which would box each entry.

func (l *fenceList[T]) Len() int      { return len(l.entries) }
func (l *fenceList[T]) Swap(i, j int) { l.entries[i], l.entries[j] = l.entries[j], l.entries[i] }
func (l *fenceList[T]) Push(e any)    { l.entries = append(l.entries, e.(fenced[T])) }

func (l *fenceList[T]) Pop() any {
	last := len(l.entries) - 1
	l.entries[last], l.entries = fenced[T]{}, l.entries[:last]
	return nil
}

func (l *fenceList[T]) Less(i, j int) bool {
	a, b := &l.entries[i], &l.entries[j]
	return a.part.mark < b.part.mark || a.part.mark == b.part.mark && a.arrival < b.arrival
}

// A fenceRing links lists in a circle. The zero fenceRing is empty.
type fenceRing[T any] struct {
	front *fenceList[T]
	len   int
}

func (r *fenceRing[T]) pushBack(l *fenceList[T]) {
	if r.len++; r.front == nil {
		r.front, l.prev, l.next = l, l, l
		return
	}
	l.prev, l.next = r.front.prev, r.front
	l.prev.next, l.next.prev = l, l
}

func (r *fenceRing[T]) remove(l *fenceList[T]) {
	l.prev.next, l.next.prev = l.next, l.prev
	if r.len--; r.len == 0 {
		r.front = nil
	} else if r.front == l {
		r.front = l.next
	}
}

// all yields each list from the front on. The loop may remove the list that it is given.
func (r *fenceRing[T]) all(yield func(*fenceList[T]) bool) {
	for l, left := r.front, r.len; left > 0; left-- {
		next := l.next
		if !yield(l) {
			return
		}
		l = next
	}
}
