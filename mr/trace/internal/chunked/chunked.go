// Package chunked has a list that grows without copying, for inputs whose length is unknown and may be huge.
// A slice grown by append would allocate five times its final size.
package chunked

import "slices"

const chunkLen = 256 // small, so that short lists stay cheap

// List is a sequence of T. The zero value is empty.
type List[T any] struct {
	chunks []*[chunkLen]T
	n      int
}

// Len returns the number of items.
func (l *List[T]) Len() int { return l.n }

// At returns the address of item i.
func (l *List[T]) At(i int) *T { return &l.chunks[uint(i)/chunkLen][uint(i)%chunkLen] }

// Append adds v and returns its index.
func (l *List[T]) Append(v T) int {
	if l.n%chunkLen == 0 {
		l.chunks = append(l.chunks, new([chunkLen]T))
	}
	*l.At(l.n) = v
	l.n++
	return l.n - 1
}

// Drain appends the items to dst and empties the list.
func (l *List[T]) Drain(dst []T) []T {
	dst = slices.Grow(dst, l.n)
	for i, chunk := range l.chunks {
		dst = append(dst, chunk[:min(chunkLen, l.n-i*chunkLen)]...)
	}
	*l = List[T]{}
	return dst
}
