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

const (
	// pieceSize bounds the data that one surviving byte of a write keeps alive.
	pieceSize = 64 << 10
	// A copy merges its source's extents if they are within smallCopy bytes, or average less than the extentCost bytes
	// that each takes to keep. A wide pattern, which is spelt out and then doubled by copies, so stays one extent.
	smallCopy, extentCost = 4 << 10, 128
)

// Fill repeats the pattern over dst.
func (p Pattern) Fill(dst []byte) { repeat(dst, p[:], 0) }

// repeat fills dst with unit over and over, beginning at the given index of unit.
func repeat(dst, unit []byte, from int) {
	n := copy(dst, unit[from:])
	for n += copy(dst[n:], unit[:from]); n < len(dst); n *= 2 {
		copy(dst[n:], dst[:n])
	}
}

// From returns the pattern as it goes on after offset bytes.
func (p Pattern) From(offset int) Pattern {
	return Pattern{p[offset&3], p[(offset+1)&3], p[(offset+2)&3], p[(offset+3)&3]}
}

// An extent is data, or else a pattern, repeated from origin on. It never changes, so arrays can share it.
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
		e := extent{origin: offset}
		if n := len(e.pattern); len(piece) > n && bytes.Equal(piece[n:], piece[:len(piece)-n]) {
			e.pattern = Pattern(piece)
		} else {
			e.data = bytes.Clone(piece)
		}
		b.put(offset, offset+len(piece), e)
		offset += len(piece)
	}
}

// put stores an extent, as part of the one before it if that goes on with the same bytes. It needs the lock.
func (b *Bytes) put(lo, hi int, e extent) {
	if last, ok := b.extents.At(lo - 1); ok && last.Value.goesOnAs(e) {
		lo, e = last.Lo, last.Value
	}
	b.extents.Put(lo, hi, e)
}

// goesOnAs reports whether e, repeated further, has the same bytes as next.
func (e extent) goesOnAs(next extent) bool {
	if e.data == nil || next.data == nil {
		return e.data == nil && next.data == nil && e.pattern.From(next.origin-e.origin) == next.pattern
	}
	return &e.data[0] == &next.data[0] && (next.origin-e.origin)%len(e.data) == 0
}

// Drop makes size bytes [Junk] again, and lets go of their data.
func (b *Bytes) Drop(offset, size int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.extents.Delete(offset, offset+size)
}

// Mismatch returns the index of the first byte of data that differs from the array at offset, or -1 if none does.
func (b *Bytes) Mismatch(offset int, data []byte) int {
	kept, at := make([]byte, min(len(data), pieceSize)), 0
	for piece := range slices.Chunk(data, pieceSize) {
		if b.Read(offset+at, kept[:len(piece)]); !bytes.Equal(piece, kept[:len(piece)]) {
			for i := range piece {
				if piece[i] != kept[i] {
					return at + i
				}
			}
		}
		at += len(piece)
	}
	return -1
}

// Read fills dst.
func (b *Bytes) Read(offset int, dst []byte) { b.ReadWith(offset, dst, Pattern.Fill) }

// ReadWith is Read, with fill called for each part of dst that is a pattern.
func (b *Bytes) ReadWith(offset int, dst []byte, fill func(Pattern, []byte)) {
	b.mu.Lock()
	extents := b.cover(offset, len(dst))
	b.mu.Unlock()
	spell(dst, extents, fill)
}

// spell writes out the extents that cover dst.
func spell(dst []byte, extents []spans.Span[extent], fill func(Pattern, []byte)) {
	for _, s := range extents {
		if e, part := s.Value, dst[:s.Hi-s.Lo]; e.data != nil {
			repeat(part, e.data, (s.Lo-e.origin)%len(e.data))
		} else {
			fill(e.pattern.From(s.Lo-e.origin), part)
		}
		dst = dst[s.Hi-s.Lo:]
	}
}

// Copy takes size bytes from src, which may be b.
func (b *Bytes) Copy(offset int, src *Bytes, srcOffset, size int) {
	extents, shift := src.merged(srcOffset, size), offset-srcOffset
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, s := range extents {
		s.Value.origin += shift
		b.put(s.Lo+shift, s.Hi+shift, s.Value)
	}
}

// merged returns extents that cover a range, having made one of them if they are small. It takes the lock.
func (b *Bytes) merged(offset, size int) []spans.Span[extent] {
	b.mu.Lock()
	defer b.mu.Unlock()
	extents := b.cover(offset, size)
	if len(extents) < 2 || size > max(smallCopy, extentCost*len(extents)) {
		return extents
	}
	whole := extent{origin: offset, data: make([]byte, size)}
	spell(whole.data, extents, Pattern.Fill)
	b.extents.Put(offset, offset+size, whole)
	return b.cover(offset, size)
}

// cover returns extents that cover a range without gaps. It needs the lock.
func (b *Bytes) cover(offset, size int) []spans.Span[extent] {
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
