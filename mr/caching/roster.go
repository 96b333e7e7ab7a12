package caching

import (
	"slices"
	"sync"
)

// A roster is a list of callbacks, which are called with no lock held. The zero roster is empty.
type roster[T any] struct {
	mu    sync.Mutex // guards items
	items []*T
}

// add keeps an item in the list until remove is called.
func (r *roster[T]) add(item T) (remove func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.items = append(r.items, &item)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.items = slices.DeleteFunc(r.items, func(t *T) bool { return t == &item })
	}
}

// all returns a copy of the items, oldest first.
func (r *roster[T]) all() (items []T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, item := range r.items {
		items = append(items, *item)
	}
	return items
}
