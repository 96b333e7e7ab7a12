package sim

import (
	"fmt"
	"iter"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

// A Range is a run of bytes that the simulator knows.
type Range struct {
	Addr driver.Addr
	Size int
}

// RangeOf returns the size bytes at a pointer of any kind.
func RangeOf[P ~uintptr](p P, size int) Range { return Range{driver.Addr(p), size} }

// String gives the size and the address.
func (r Range) String() string { return fmt.Sprintf("%d bytes at %#x", r.Size, r.Addr) }

func (r Range) bounds() (lo, hi int) { return int(r.Addr), int(r.Addr) + r.Size }

func (r Range) end() driver.Addr { return r.Addr + driver.Addr(r.Size) }

func (r Range) holds(inner Range) bool { return r.Addr <= inner.Addr && inner.end() <= r.end() }

// An operand is a range that a piece of work uses.
type operand struct {
	Range
	writes bool
	by     *physicalDevice // the device that accesses the range
	copied bool            // by a copy engine, which needs no peer access
	inert  bool            // of a kernel with no Run, which leaves the bytes as they are
	row    bool            // of a pitched copy
	pad    int             // the bytes between such a row and the next
}

func (o operand) verb() string {
	if o.writes {
		return verbWrite
	}
	return verbRead
}

func (o operand) conflicts(other operand) bool {
	lo, hi := o.bounds()
	otherLo, otherHi := other.bounds()
	return (o.writes || other.writes) && max(lo, otherLo) < min(hi, otherHi)
}

// A view is the memory behind a range. It has several pieces if the range runs over several mappings.
type view []piece

type piece struct {
	*region
	offset, length int
	shadowed       bool // it is host memory, but the work uses its shadow
}

// array returns what holds the piece's bytes, or nil if the host's own memory does.
func (p piece) array() *sparse.Bytes {
	if p.shadowed {
		return &p.memory.shadow.bytes
	}
	return p.memory.device
}

func (p piece) bounds() (lo, hi int) { return p.offset, p.offset + p.length }

// piecesIn yields the memory that there is behind a range, whoever may use it.
func (g *GPU) piecesIn(r Range) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for span := range g.regions.Within(r.bounds()) {
			if !yield(piece{region: span.Value, offset: span.Lo - span.Value.base, length: span.Hi - span.Lo}) {
				return
			}
		}
	}
}

// resolve finds the memory behind an operand, and checks that its device may use it.
func (g *GPU) resolve(o operand) (view, error) {
	lo, hi := o.bounds()
	if hi < lo {
		return nil, g.misuse(driver.ErrInvalidLayout, "size %d", o.Size)
	}
	var v view
	for at := lo; at < hi; {
		r := g.regionAt(driver.Addr(at))
		if len(v) > 0 && (r == nil || r.source != fromMap || v[0].source != fromMap) {
			return nil, g.misuse(driver.ErrInvalidPointer, "out of bounds: %v run %d bytes past the %s made%v",
				o.Range, hi-at, v[0].source, v[0].site.orElse(" earlier"))
		}
		if r == nil {
			return nil, g.misuse(driver.ErrInvalidPointer, "%v are not allocated%s", o.Range, g.freed.explain(at))
		}
		if err := g.permit(o, r); err != nil {
			return nil, err
		}
		length := min(hi, r.base+r.size) - at
		v = append(v, piece{region: r, offset: at - r.base, length: length})
		at += length
	}
	return v, nil
}

func (g *GPU) permit(o operand, r *region) error {
	switch {
	case o.writes && r.readOnly:
		return g.misuse(driver.ErrInvalidPointer, "%v are registered as read-only", o.Range)
	case r.source == fromMap:
		if r.granted&o.by.bit() == 0 {
			return g.misuse(driver.ErrInvalidPointer, "%v are not granted to device %d", o.Range, o.by.info.Ordinal)
		}
	case r.memory.host == nil && r.physical != o.by && !o.copied && o.by.peers&r.physical.bit() == 0:
		return g.misuse(driver.ErrWrongDevice, "%v are on device %d, to which device %d has no peer access",
			o.Range, r.physical.info.Ordinal, o.by.info.Ordinal)
	}
	return nil
}

func (p piece) hostBytes() []byte { return p.memory.host[p.offset:][:p.length] }

// fillHost repeats a pattern over some of the host's bytes of m.
func (m *memory) fillHost(pattern sparse.Pattern, dst []byte) {
	if m.tiles != nil {
		m.tiles.fill(pattern, dst)
	} else {
		pattern.Fill(dst)
	}
}

func (v view) read(dst []byte) { v.readWith(dst, sparse.Pattern.Fill) }

func (v view) readWith(dst []byte, fill func(sparse.Pattern, []byte)) {
	for _, p := range v {
		if p.array() == nil {
			copy(dst, p.hostBytes())
		} else {
			p.array().ReadWith(p.offset, dst[:p.length], fill)
		}
		dst = dst[p.length:]
	}
}

func (v view) write(src []byte) {
	for _, p := range v {
		if p.array() == nil {
			copy(p.hostBytes(), src)
		} else {
			p.array().Write(p.offset, src[:p.length])
		}
		src = src[p.length:]
	}
}

// fill needs no care for the pattern's phase: pieces meet at the edges of pages.
func (v view) fill(pattern sparse.Pattern) {
	for _, p := range v {
		if p.array() == nil {
			p.memory.fillHost(pattern, p.hostBytes())
		} else {
			p.array().Fill(p.offset, p.length, pattern)
		}
	}
}

func (v view) copyFrom(src view) {
	switch {
	case len(v) == 0:
	case v[0].array() == nil:
		src.readWith(v[0].hostBytes(), v[0].memory.fillHost)
	case src[0].array() == nil:
		v.write(src[0].hostBytes())
	default:
		var staged sparse.Bytes // since the pieces of the two need not line up
		at := 0
		for _, p := range src {
			staged.Copy(at, p.array(), p.offset, p.length)
			at += p.length
		}
		at = 0
		for _, p := range v {
			p.array().Copy(p.offset, &staged, at, p.length)
			at += p.length
		}
	}
}
