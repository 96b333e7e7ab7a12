// Package unpack opens untrusted input, plain or gzipped, under limits on its size and expansion.
//
// A real trace may be very large, so size alone cannot refuse bad input quickly. But a real trace also keeps giving
// events. An Input therefore counts every byte as filler until its caller reports events that account for the bytes,
// and it fails once too much filler has built up. That one rule covers blank lines, padding and the like in any format.
package unpack

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrTooLarge is wrapped by every refusal for size, nesting or expansion.
var ErrTooLarge = errors.New("over the limit")

const (
	// PeekSize is how far ahead an Input can look after AsText.
	PeekSize = 64 << 10
	// MaxRatio is how far gzip may expand an input. Real traces stay under 50, and bombs reach 1000.
	MaxRatio = 200

	// An event accounts for up to bytesPerEvent of the bytes before it.
	bytesPerEvent = 16 << 10
	// Parsing a row or an object takes time however short it is, so one that gives no event adds this much filler.
	nonEventCost = 32

	bufferSize = 16 << 10
)

// Limits bound the unpacked bytes.
type Limits struct {
	Bytes    int64 // in all
	AnyRatio int64 // before MaxRatio applies
	Filler   int64 // that no event accounts for
}

// An Input reads the unpacked bytes.
type Input struct {
	*bufio.Reader
	Limits Limits // may be changed between reads
	CutOff bool   // the gzip stream stopped short; the reader gave what there was, and then io.EOF

	stored, unpacked, filler int64
}

type readerFunc func(p []byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// Open starts reading r. Reads fail once ctx is done. If progress is not nil, it gets the bytes taken from r so far.
func Open(ctx context.Context, r io.Reader, limits Limits, progress func(int64)) (*Input, error) {
	in := &Input{Limits: limits}
	stored := bufio.NewReader(readerFunc(func(p []byte) (int, error) {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		n, err := r.Read(p)
		if in.stored += int64(n); progress != nil && n > 0 {
			progress(in.stored)
		}
		return n, err
	}))
	head, err := stored.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	var source io.Reader = stored
	gzipped := bytes.Equal(head, []byte{0x1f, 0x8b})
	if gzipped {
		if source, err = gzip.NewReader(stored); err != nil {
			return nil, fmt.Errorf("reading the gzip header: %w", err)
		}
	}
	var failure error // kept, since bufio forgets an error once Peek has reported it
	in.Reader = bufio.NewReaderSize(readerFunc(func(p []byte) (n int, _ error) {
		if failure != nil {
			return 0, failure
		}
		if failure = ctx.Err(); failure != nil { // one buffer of stored bytes can unpack to megabytes
			return 0, failure
		}
		n, failure = source.Read(p)
		if gzipped && errors.Is(failure, io.ErrUnexpectedEOF) {
			in.CutOff, failure = true, io.EOF
		}
		if err := in.count(n); err != nil {
			failure = err
		}
		return n, failure
	}), bufferSize)
	return in, nil
}

func (in *Input) count(n int) error {
	in.unpacked, in.filler = in.unpacked+int64(n), in.filler+int64(n)
	switch {
	case in.unpacked > in.Limits.Bytes:
		return fmt.Errorf("%w: more than %d bytes", ErrTooLarge, in.Limits.Bytes)
	case in.filler > in.Limits.Filler:
		return fmt.Errorf("%w: a long stretch of the file holds next to no events", ErrTooLarge)
	case in.unpacked > in.Limits.AnyRatio && in.unpacked > MaxRatio*in.stored:
		return fmt.Errorf("%w: gzip expands it more than %d times; if you trust it, unpack it first",
			ErrTooLarge, MaxRatio)
	}
	return nil
}

// CountEvents reports that the bytes read lately gave n events. Events never account for bytes that come after them,
// so filler behind a long trace is refused as soon as filler alone is.
func (in *Input) CountEvents(n int) { in.filler = max(in.filler-int64(n)*bytesPerEvent, 0) }

// CountEventOfSize is CountEvents for one event that may be large, such as one with a deep call stack.
func (in *Input) CountEventOfSize(bytes int) { in.CountEvents(1 + bytes/bytesPerEvent) }

// CountNonEvent reports a row or an object that was parsed and gave no event.
func (in *Input) CountNonEvent() { in.filler += nonEventCost }

// AsText makes the input drop a byte-order mark, and decode UTF-16 if the mark says so.
func (in *Input) AsText() {
	in.Reader = bufio.NewReaderSize(transform.NewReader(in.Reader, unicode.BOMOverride(transform.Nop)), PeekSize)
}
