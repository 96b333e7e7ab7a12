// Package unpack opens untrusted input, plain or gzipped, under limits on its size and expansion.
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

	bufferSize = 16 << 10
)

// Limits bound the unpacked bytes.
type Limits struct {
	Bytes    int64 // in all
	AnyRatio int64 // before MaxRatio applies
}

// An Input reads the unpacked bytes.
type Input struct {
	*bufio.Reader
	Limits Limits // may be changed between reads
	CutOff bool   // the gzip stream stopped short; the reader gave what there was, and then io.EOF

	stored, unpacked int64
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
	switch in.unpacked += int64(n); {
	case in.unpacked > in.Limits.Bytes:
		return fmt.Errorf("%w: more than %d bytes", ErrTooLarge, in.Limits.Bytes)
	case in.unpacked > in.Limits.AnyRatio:
		return in.CheckRatio()
	}
	return nil
}

// CheckRatio applies MaxRatio now, for a caller that has seen other signs of a bomb.
func (in *Input) CheckRatio() error {
	if in.unpacked > MaxRatio*in.stored {
		return fmt.Errorf("%w: gzip expands it more than %d times; if you trust it, unpack it first",
			ErrTooLarge, MaxRatio)
	}
	return nil
}

// AsText makes the input drop a byte-order mark, and decode UTF-16 if the mark says so.
func (in *Input) AsText() {
	in.Reader = bufio.NewReaderSize(transform.NewReader(in.Reader, unicode.BOMOverride(transform.Nop)), PeekSize)
}
