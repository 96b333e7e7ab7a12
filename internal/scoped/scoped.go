// Package scoped ties the buffers of package mr to the scopes that they came from, without adding to the API of either.
// Its type parameter is always *mr.Stream, which it cannot import, and it has functions where methods would show
// through a scope.
package scoped

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
)

// A Buffer is what a scope knows of one.
type Buffer[Stream any] struct {
	Addr uintptr
	// Free frees it behind the work on the scope's stream, and all its own. It is repeatable.
	Free func(Stream) error
}

// An Owner is a resource that embeds a [Set].
type Owner[Stream any] interface{ set() *Set[Stream] }

// A Set is the buffers whose blocks a scope holds.
type Set[Stream any] struct {
	mu      sync.Mutex // guards the fields below
	ended   bool
	buffers map[*Buffer[Stream]]struct{}
}

func (s *Set[Stream]) set() *Set[Stream] { return s } //nolint:unused // it is how a Set is an Owner

// Add gives a new buffer to a scope. It reports false if that has ended, and so frees the block by itself.
func Add[Stream any](o Owner[Stream], b *Buffer[Stream]) bool {
	s := o.set()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return false
	}
	if s.buffers == nil {
		s.buffers = map[*Buffer[Stream]]struct{}{}
	}
	s.buffers[b] = struct{}{}
	return true
}

// Remove forgets a buffer whose block has been deallocated.
func Remove[Stream any](o Owner[Stream], b *Buffer[Stream]) {
	s := o.set()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.buffers, b)
}

// End frees the buffers, and takes no more. It returns, in order, the addresses of those that still have their blocks:
// their free has failed, is under way elsewhere, or waits for a graph to close.
func End[Stream any](s *Set[Stream], on Stream) (kept []uintptr, err error) {
	buffers := s.end()
	if buffers == nil {
		return nil, nil
	}
	for _, b := range buffers {
		err = errors.Join(err, b.Free(on))
	}
	for _, b := range s.end() {
		kept = append(kept, b.Addr)
	}
	return kept, err
}

// end returns the buffers by address, so that a run can be repeated.
func (s *Set[Stream]) end() []*Buffer[Stream] {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended = true; len(s.buffers) == 0 {
		return nil
	}
	return slices.SortedFunc(maps.Keys(s.buffers), func(a, b *Buffer[Stream]) int { return cmp.Compare(a.Addr, b.Addr) })
}
