// Package minheap is a priority queue of values with integer keys, from which any entry can be removed.
package minheap

import "container/heap"

// An Entry is a value that can be in one [Heap] at a time. Its user embeds or allocates it, so the heap need not.
type Entry[V any] struct {
	Value V
	key   int
	place int // its index plus one, or 0 while it is in no heap
}

// Key returns the key that the entry was last given.
func (e *Entry[V]) Key() int { return e.key }

// A Heap holds entries by key. A change takes logarithmic time, and adding keys in rising order takes constant time.
// The zero Heap is empty.
type Heap[V any] struct{ entries entries[V] }

// Min returns an entry with the least key, or nil if the heap is empty.
func (h *Heap[V]) Min() *Entry[V] {
	if len(h.entries) == 0 {
		return nil
	}
	return h.entries[0]
}

// Set gives e a key, and adds it unless it is in the heap already.
func (h *Heap[V]) Set(e *Entry[V], key int) {
	if e.key = key; e.place == 0 {
		heap.Push(&h.entries, e)
	} else {
		heap.Fix(&h.entries, e.place-1)
	}
}

// Remove takes e out, if it is in the heap.
func (h *Heap[V]) Remove(e *Entry[V]) {
	if e.place != 0 {
		heap.Remove(&h.entries, e.place-1)
	}
}

// entries implements [heap.Interface].
type entries[V any] []*Entry[V]

func (s *entries[V]) Len() int           { return len(*s) }
func (s *entries[V]) Less(i, j int) bool { return (*s)[i].key < (*s)[j].key }

func (s *entries[V]) Swap(i, j int) {
	all := *s
	all[i], all[j] = all[j], all[i]
	all[i].place, all[j].place = i+1, j+1
}

func (s *entries[V]) Push(entry any) {
	e := entry.(*Entry[V])
	*s = append(*s, e)
	e.place = len(*s)
}

func (s *entries[V]) Pop() any {
	last := len(*s) - 1
	e := (*s)[last]
	(*s)[last], *s, e.place = nil, (*s)[:last], 0
	return e
}
