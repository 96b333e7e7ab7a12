package trace

import (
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

	// maxFiller is how much of a file may go by without events. It leaves room for the million blank rows that a
	// spreadsheet can save.
	maxFiller = 64 << 20
	// Up to this size, gzip may expand an input by any ratio. The rows of CSV raise it: see reading.countEventRow.
	anyRatioBytes = 32 << 20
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

// Read reads a trace in any [Format], plain or gzipped. It tells them apart by content. A snapshot may also be inside
// the HTML page that PyTorch makes of it.
//
// Input that is odd but has one meaning, such as a log cut off in its last row, gives a trace with warnings.
// Anything else gives an error that names the place and the cause. Read stops soon after ctx is done, but cannot
// interrupt a call to r that blocks.
func Read(ctx context.Context, r io.Reader, opts ReadOptions) (*Trace, error) {
	t, err := read(ctx, r, opts, maxFiller)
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

func read(ctx context.Context, source io.Reader, opts ReadOptions, fillerLimit int64) (*Trace, error) {
	if source == nil {
		return nil, errors.New("the reader is nil")
	}
	if opts.MaxEvents < 0 || opts.MaxBytes < 0 {
		return nil, errors.New("MaxEvents and MaxBytes must not be negative")
	}
	opts.MaxEvents = min(cmp.Or(opts.MaxEvents, defaultMaxEvents), math.MaxInt32/2)
	limits := unpack.Limits{Bytes: cmp.Or(opts.MaxBytes, defaultMaxBytes), AnyRatio: anyRatioBytes, Filler: fillerLimit}
	in, err := unpack.Open(ctx, source, limits, opts.Progress)
	if err != nil {
		return nil, err
	}
	r := &reading{builder: newBuilder(opts.Name, ""), ctx: ctx, opts: opts, in: in}
	if err := r.readByContent(); err != nil {
		return nil, err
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
		return r.readSnapshot(r.in.Reader)
	}
	r.in.AsText()
	head, err := r.in.Peek(unpack.PeekSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	switch {
	case startsJSON(head):
		return r.readProfile(head)
	case startsHTML.Match(head):
		return r.readMemoryViz()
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

// admit is called with a running count of rows or entries. It enforces the limit and notices cancellation.
func (r *reading) admit(count int) error {
	if count > r.opts.MaxEvents {
		return fmt.Errorf("%w: more than %d events", ErrTooLarge, r.opts.MaxEvents)
	}
	if count%4096 != 0 {
		return nil
	}
	return r.ctx.Err()
}
