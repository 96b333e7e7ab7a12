// Package sparse keeps a long array of bytes in little memory: fills are kept as patterns, and copies share data.
package sparse

import (
	"bytes"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/spans"
)

// A Pattern is four bytes that repeat.
type Pattern [4]byte

// Junk is what unwritten bytes hold. It has no zero, so that nobody can take new memory for cleared.
var Junk = Pattern{0xDE, 0xC0, 0xAD, 0xBA}

// pieceSize bounds the data that one surviving byte of a write keeps alive.
const pieceSize = 64 << 10

// Fill repeats the pattern over dst.
func (p Pattern) Fill(dst []byte) {
	for n := copy(dst, p[:]); n < len(dst); n *= 2 {
		copy(dst[n:], dst[:n])
	}
}

// From returns the pattern as it goes on after offset bytes.
func (p Pattern) From(offset int) Pattern {
	return Pattern{p[offset&3], p[(offset+1)&3], p[(offset+2)&3], p[(offset+3)&3]}
}

// An extent is data, or else a pattern, laid down from origin on. It never changes, so arrays can share it.
type extent struct {
	origin  int
	data    []byte
	pattern Pattern
}

// Bytes is an array without end, safe for concurrent use. The zero value holds [Junk].
type Bytes struct {
	mu      sync.Mutex
	extents spans.Map[extent]
}

// Fill repeats a pattern over size bytes.
func (b *Bytes) Fill(offset, size int, p Pattern) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.extents.Put(offset, offset+size, extent{origin: offset, pattern: p})
}

// Write stores a copy of src. A piece of it that repeats a pattern is kept as that.
func (b *Bytes) Write(offset int, src []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for piece := range slices.Chunk(src, pieceSize) {
		lo, e := offset, extent{origin: offset}
		if n := len(e.pattern); len(piece) > n && bytes.Equal(piece[n:], piece[:len(piece)-n]) {
			e.pattern = Pattern(piece)
			if last, ok := b.extents.At(lo - 1); ok && last.Value.goesOnAs(e) {
				lo = last.Lo
			}
		} else {
			e.data = bytes.Clone(piece)
		}
		offset += len(piece)
		b.extents.Put(lo, offset, e)
	}
}

// goesOnAs reports whether e is a pattern that has the same bytes as the pattern next.
func (e extent) goesOnAs(next extent) bool {
	return e.data == nil && e.pattern.From(next.origin-e.origin) == next.pattern
}

// Read fills dst.
func (b *Bytes) Read(offset int, dst []byte) { b.ReadWith(offset, dst, Pattern.Fill) }

// ReadWith is Read, with fill called for each part of dst that is a pattern.
func (b *Bytes) ReadWith(offset int, dst []byte, fill func(Pattern, []byte)) {
	for _, s := range b.snapshot(offset, len(dst)) {
		part := dst[s.Lo-offset : s.Hi-offset]
		if e := s.Value; e.data != nil {
			copy(part, e.data[s.Lo-e.origin:])
		} else {
			fill(e.pattern.From(s.Lo-e.origin), part)
		}
	}
}

// Copy takes size bytes from src, which may be b.
func (b *Bytes) Copy(offset int, src *Bytes, srcOffset, size int) {
	extents, shift := src.snapshot(srcOffset, size), offset-srcOffset
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, s := range extents {
		s.Value.origin += shift
		b.extents.Put(s.Lo+shift, s.Hi+shift, s.Value)
	}
}

// snapshot returns extents that cover a range without gaps.
func (b *Bytes) snapshot(offset, size int) []spans.Span[extent] {
	b.mu.Lock()
	defer b.mu.Unlock()
	var all []spans.Span[extent]
	next := offset
	junkUpTo := func(hi int) {
		if next < hi {
			all = append(all, spans.Span[extent]{Lo: next, Hi: hi, Value: extent{pattern: Junk}})
		}
	}
	for s := range b.extents.Within(offset, offset+size) {
		junkUpTo(s.Lo)
		all, next = append(all, s), s.Hi
	}
	junkUpTo(offset + size)
	return all
}
