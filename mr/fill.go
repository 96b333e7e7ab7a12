package mr

import (
	"bytes"
	"context"
	"encoding/binary"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

// Fill queues a write of value to every element. With a nil stream, or plain host memory, it returns when that is done.
func (v View[T, P]) Fill(value T, s *Stream) error {
	r, pattern := v.region().through(s.Device()), raw.Bytes([]T{value})
	x := access{dst: r}
	if err := r.check(); err != nil || r.size == 0 {
		return err
	}
	if r.onlyOnHost() {
		return x.onHost(context.Background(), r, s, func() {
			memory := r.bytes()
			for filled := copy(memory, pattern); filled < len(memory); {
				filled += copy(memory[filled:], memory[:filled])
			}
		}, nil)
	}
	if r.exclusive() {
		return x.fillByCopies(shortestUnit(pattern), s)
	}
	return x.onStream(r, s, func(d driver.Device, on driver.Stream) error { return r.fill(d, on, shortestUnit(pattern)) })
}

// shortestUnit returns the shortest start of pattern that gives all of it when repeated, trying what drivers fill with.
func shortestUnit(pattern []byte) []byte {
	for _, n := range []int{1, 2, 4} {
		if len(pattern)%n == 0 && bytes.Equal(pattern[n:], pattern[:len(pattern)-n]) {
			return pattern[:n]
		}
	}
	return pattern
}

func (r region) fill(d driver.Device, on driver.Stream, unit []byte) error {
	const word = 4
	if len(unit) == 1 {
		return d.Fill(r.addr, unit[0], r.size, on)
	}
	if filler, ok := d.(driver.WordFiller); ok && word%len(unit) == 0 && r.addr%word == 0 && r.size%word == 0 {
		return filler.FillWords(r.addr, binary.NativeEndian.Uint32(bytes.Repeat(unit, word/len(unit))), r.size/word, on)
	}
	return r.spellAndDouble(d, on, unit, func(dst driver.Addr, value byte, size int) error {
		return d.Fill(dst, value, size, on)
	})
}

// spellAndDouble queues a fill with any pattern, in a way that needs no Go memory to outlive the call. It spells the
// pattern out once, with a call of fillRun for each run of equal bytes, and then doubles it by copies.
func (r region) spellAndDouble(
	d driver.Device, on driver.Stream, unit []byte, fillRun func(dst driver.Addr, value byte, size int) error,
) error {
	for start, end := 0, 1; start < len(unit); end++ {
		if end < len(unit) && unit[end] == unit[start] {
			continue
		}
		if err := fillRun(r.addr+driver.Addr(start), unit[start], end-start); err != nil {
			return err
		}
		start = end
	}
	for filled := len(unit); filled < r.size; filled *= 2 {
		if err := d.Copy(r.addr+driver.Addr(filled), r.addr, min(filled, r.size-filled), on); err != nil {
			return err
		}
	}
	return nil
}
