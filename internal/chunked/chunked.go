// Package chunked has a list that grows without copying, for inputs whose length is unknown and may be huge.
// A slice grown by append would allocate five times its final size.
package chunked

import "slices"

const chunkLen = 1 << 12

// List is a sequence of T. The zero value is empty.
type List[T any] struct {
	chunks [][]T
	n      int
}

// Len returns the number of items.
func (l *List[T]) Len() int { return l.n }

// At returns the address of item i, which is valid until the next Append.
func (l *List[T]) At(i int) *T { return &l.chunks[uint(i)/chunkLen][uint(i)%chunkLen] }

// Append adds v and returns its index.
func (l *List[T]) Append(v T) int {
	if l.n%chunkLen == 0 {
		// The first chunk starts small, so that short lists stay cheap.
		l.chunks = append(l.chunks, make([]T, 0, min(l.n+chunkLen/32, chunkLen)))
	}
	last := &l.chunks[len(l.chunks)-1]
	*last = append(*last, v)
	l.n++
	return l.n - 1
}

// Drain appends the items to dst and empties the list.
func (l *List[T]) Drain(dst []T) []T {
	dst = slices.Grow(dst, l.n)
	for _, chunk := range l.chunks {
		dst = append(dst, chunk...)
	}
	*l = List[T]{}
	return dst
}
