package trace

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
	"github.com/gpumr/gpumr/mr/trace/internal/unpack"
)

// ErrTooLarge matches a refusal of input for its size, nesting or expansion.
var ErrTooLarge = unpack.ErrTooLarge

const (
	defaultMaxEvents = 32_000_000
	defaultMaxBytes  = 32 << 30
	maxDevice        = 1<<16 - 1

	// Up to these sizes, gzip may expand an input by any ratio, so that even the most repetitive log of ten million
	// rows is read. A pickle gets less because all of it stays in memory.
	eventsAnyRatio = 10_500_000
	textAnyRatio   = 768 << 20
	pickleAnyRatio = 32 << 20
)

// ReadOptions configure [Read]. The zero value gives the defaults.
type ReadOptions struct {
	// Name becomes the trace's name, and starts every error.
	Name string
	// Device picks a device by its index. Nil means the one that ran out of memory, or else the one with most
	// allocations.
	Device *int
	// MaxEvents limits the rows, entries or memory events in the input. Zero means 32 million.
	MaxEvents int
	// MaxBytes limits the input's size after unpacking. Zero means 32 GiB.
	MaxBytes int64
	// Progress, if set, is called often with the number of bytes taken from the reader so far.
	Progress func(bytesRead int64)
}

// Read reads a trace in any [Format], plain or gzipped. It tells them apart by content.
//
// Input that is odd but has one meaning, such as a log cut off in its last row, gives a trace with warnings.
// Anything else gives an error that names the place and the cause. Read stops soon after ctx is done, but cannot
// interrupt a call to r that blocks.
func Read(ctx context.Context, r io.Reader, opts ReadOptions) (*Trace, error) {
	t, err := read(ctx, r, opts)
	if err != nil && opts.Name != "" {
		err = fmt.Errorf("%s: %w", opts.Name, err)
	}
	return t, err
}

// A reading is the state that the readers of all formats share.
type reading struct {
	*builder
	ctx  context.Context
	opts ReadOptions
	in   *unpack.Input
}

func read(ctx context.Context, source io.Reader, opts ReadOptions) (*Trace, error) {
	if source == nil {
		return nil, errors.New("the reader is nil")
	}
	if opts.MaxEvents < 0 || opts.MaxBytes < 0 {
		return nil, errors.New("MaxEvents and MaxBytes must not be negative")
	}
	opts.MaxEvents = min(cmp.Or(opts.MaxEvents, defaultMaxEvents), math.MaxInt32/2)
	limits := unpack.Limits{Bytes: cmp.Or(opts.MaxBytes, defaultMaxBytes), AnyRatio: textAnyRatio}
	in, err := unpack.Open(ctx, source, limits, opts.Progress)
	if err != nil {
		return nil, err
	}
	r := &reading{builder: newBuilder(opts.Name, ""), ctx: ctx, opts: opts, in: in}
	if err := r.readByContent(); err != nil {
		return nil, err
	}
	// A pickle ends by itself, short of gzip's checksum and of whatever was appended.
	rest, err := io.Copy(io.Discard, in)
	if err != nil {
		return nil, err
	}
	if rest > 0 {
		r.warn(0, fmt.Sprintf("the %d bytes after the first pickle were left out; give each snapshot a file", rest))
	}
	if in.CutOff {
		r.warn(0, "the gzip data is cut off; the trace has what came before")
	}
	t := r.finish()
	if err := cmp.Or(ctx.Err(), t.validate()); err != nil {
		return nil, err
	}
	t.warnOfMissingHistory()
	return t, nil
}

// warnOfMissingHistory explains a trace whose figures would mislead, because the file recorded little or nothing.
func (t *Trace) warnOfMissingHistory() {
	// Pre-existing blocks come first, so this spares a long history the pass that Summary makes.
	if n := len(t.Events); n > 2 && !t.Events[n-2].Preexisting {
		return
	}
	switch {
	case t.Summary().PeakUnknown:
		t.Warnings = append(t.Warnings, "the snapshot has no history, so the peak is unknown; to record one, call "+
			"torch.cuda.memory._record_memory_history() before the work, or turn on gpumr's history")
	case len(t.Events) > 0:
	case len(t.Devices) > 1:
		t.Warnings = append(t.Warnings, fmt.Sprintf("the file has no blocks on device %d", t.Device))
	default:
		t.Warnings = append(t.Warnings, "the file has no blocks: nothing was allocated while it was recorded")
	}
}

func (r *reading) readByContent() error {
	if head, _ := r.in.Peek(1); len(head) == 1 && head[0] == pickle.Magic { // an error comes again below
		r.in.Limits.AnyRatio = pickleAnyRatio
		return r.readSnapshot()
	}
	r.in.AsText()
	head, err := r.in.Peek(unpack.PeekSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if startsJSON(head) {
		return r.readProfile()
	}
	h, err := findHeader(head)
	if err != nil {
		return err
	}
	if r.opts.Device != nil && *r.opts.Device != 0 {
		return fmt.Errorf("device %d was asked for, but a CSV file does not tell devices apart", *r.opts.Device)
	}
	if r.t.Format = csvFormats[h.Layout]; r.t.Format == Minimalloc {
		return r.readMinimalloc(h)
	}
	return r.readRMMLog(h)
}

// unknownFormat explains why a file that starts with head is no trace.
func unknownFormat(head []byte) error {
	if len(bytes.TrimSpace(head)) == 0 {
		return errors.New("the file is empty")
	}
	for _, other := range [...]struct{ magic, advice string }{
		{"PK\x03\x04", "a zip archive, such as a workbook or a file from torch.save; extract or export the trace"},
		{"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
		{"\xfd7zXZ", "compressed with xz; unpack it first"},
		{"BZh", "compressed with bzip2; unpack it first"},
		{"\x1f\x8b", "gzipped twice; unpack it first"},
		{"version https://git-lfs", "a Git LFS pointer; fetch the real file with git lfs pull"},
		{"Event Type,Device ID,", "the event log of RMM before 0.15; record one with the logging resource adaptor"},
	} {
		if bytes.HasPrefix(head, []byte(other.magic)) {
			return errors.New("the file is " + other.advice)
		}
	}
	first, _, _ := bytes.Cut(bytes.TrimSpace(head), []byte("\n"))
	return fmt.Errorf("unknown format, starting %.40q: expected a PyTorch snapshot or profiler trace, or CSV with the "+
		"header Thread,Time,Action,Pointer,Size,Stream or id,lower,upper,size", first)
}

// admit is called with a running count of rows or entries. It enforces the limit and notices cancellation.
func (r *reading) admit(count int) error {
	if count > r.opts.MaxEvents {
		return fmt.Errorf("%w: more than %d events", ErrTooLarge, r.opts.MaxEvents)
	}
	if count%4096 != 0 {
		return nil
	}
	if max(count, r.len()) > eventsAnyRatio {
		return cmp.Or(r.ctx.Err(), r.in.CheckRatio())
	}
	return r.ctx.Err()
}
