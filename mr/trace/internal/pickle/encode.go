package pickle

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
	"strings"
)

// batchLen is how many items one APPENDS takes, as in Python. Some readers overflow their stack on more.
const batchLen = 1000

// An Encoder writes a pickle of protocol 4, value by value. Close reports any error.
type Encoder struct {
	w       *bufio.Writer
	strings map[string]*Ref
	memoLen Ref
}

// A Ref remembers a value that was written. The zero Ref remembers none.
type Ref uint32

// NewEncoder starts a pickle. The caller writes one value and calls Close.
func NewEncoder(w io.Writer) *Encoder {
	e := &Encoder{w: bufio.NewWriterSize(w, 64<<10), strings: map[string]*Ref{}}
	e.op(opProto, 4)
	return e
}

// Close ends the pickle and flushes it.
func (e *Encoder) Close() error {
	e.op(opStop)
	return e.w.Flush()
}

// write leaves errors to bufio, which keeps the first for Flush.
func (e *Encoder) write(b []byte) { _, _ = e.w.Write(b) }

func (e *Encoder) op(code ...byte) { e.write(append(e.w.AvailableBuffer(), code...)) }

func (e *Encoder) op32(code byte, arg uint32) {
	e.write(binary.LittleEndian.AppendUint32(append(e.w.AvailableBuffer(), code), arg))
}

// Shared calls write the first time, and afterwards refers to the value that it wrote.
func (e *Encoder) Shared(ref *Ref, write func()) {
	switch {
	case *ref == 0:
		write()
		e.op(opMemoize)
		e.memoLen++
		*ref = e.memoLen
	case *ref <= 256:
		e.op(opBinGet, byte(*ref-1))
	default:
		e.op32(opLongBinGet, uint32(*ref-1))
	}
}

// Bool writes True or False.
func (e *Encoder) Bool(b bool) {
	if b {
		e.op(opNewTrue)
	} else {
		e.op(opNewFalse)
	}
}

// Int writes an integer.
func (e *Encoder) Int(n int64) {
	switch {
	case 0 <= n && n <= math.MaxUint8:
		e.op(opBinInt1, byte(n))
	case n == int64(int32(n)):
		e.op32(opBinInt, uint32(n))
	default:
		e.write(binary.LittleEndian.AppendUint64(append(e.w.AvailableBuffer(), opLong1, 8), uint64(n)))
	}
}

// Float writes a floating-point number.
func (e *Encoder) Float(x float64) {
	e.write(binary.BigEndian.AppendUint64(append(e.w.AvailableBuffer(), opBinFloat), math.Float64bits(x)))
}

// String writes a string, once however often it is used. Python accepts only valid UTF-8, so other bytes are replaced.
func (e *Encoder) String(s string) {
	ref := e.strings[s]
	if ref == nil {
		ref = new(Ref)
		e.strings[s] = ref
	}
	e.Shared(ref, func() {
		valid := strings.ToValidUTF8(s, "\uFFFD")
		e.op32(opBinUnicode, uint32(len(valid)))
		e.write([]byte(valid))
	})
}

// Pair writes a tuple of two integers.
func (e *Encoder) Pair(a, b int64) {
	e.Int(a)
	e.Int(b)
	e.op(opTuple2)
}

// Dict writes a dict, whose keys and values fill writes in turn.
func (e *Encoder) Dict(fill func()) {
	e.op(opEmptyDict, opMark)
	fill()
	e.op(opSetItems)
}

// Field writes a key and returns e, for writing its value.
func (e *Encoder) Field(key string) *Encoder {
	e.String(key)
	return e
}

// List writes a list. For each item, fill calls next and then writes it.
func (e *Encoder) List(fill func(next func())) {
	e.op(opEmptyList)
	n := 0
	fill(func() {
		if n == 0 {
			e.op(opMark)
		} else if n%batchLen == 0 {
			e.op(opAppends, opMark)
		}
		n++
	})
	if n > 0 {
		e.op(opAppends)
	}
}
