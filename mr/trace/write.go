package trace

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/gpumr/gpumr/internal/rmmcsv"
)

// Write writes the trace as an [RMMLog] or a [PyTorchSnapshot]. Reading either back gives the same allocations, frees
// and failures in the same order. docs/formats.md says what else each one keeps.
func (t *Trace) Write(ctx context.Context, w io.Writer, format Format) error {
	if err := t.validate(); err != nil {
		return err
	}
	if w == nil {
		return errNilWriter
	}
	switch format {
	case RMMLog:
		return t.writeRMMLog(ctx, w)
	case PyTorchSnapshot:
		return writeSnapshot(ctx, w, t)
	}
	return fmt.Errorf("cannot write the format %q, only %q and %q", format, RMMLog, PyTorchSnapshot)
}

var errNilWriter = errors.New("the writer is nil")

// handle returns the source's handle for an Event.Stream.
func (t *Trace) handle(stream int32) uint64 {
	if stream == NilStream {
		return rmmcsv.NilStream
	}
	return t.Streams[stream]
}

func (t *Trace) writeRMMLog(ctx context.Context, w io.Writer) (err error) {
	var madeUp []uint64
	if !t.addressesPairEvents() {
		if madeUp, err = t.pack(); err != nil {
			return err
		}
	}
	actions := [...]rmmcsv.Action{Allocate: rmmcsv.Allocate, Free: rmmcsv.Free, Fail: rmmcsv.Failure}
	out := bufio.NewWriterSize(w, 64<<10)
	_, _ = out.WriteString(rmmcsv.Header) // it fits the buffer
	for i, e := range t.Events {
		row := rmmcsv.Row{
			Time: e.Time, Action: actions[e.Action], Pointer: e.Addr, Size: e.Size, Stream: t.handle(e.Stream),
		}
		if madeUp != nil {
			row.Pointer = madeUp[i]
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, err := out.Write(rmmcsv.Append(out.AvailableBuffer(), row)); err != nil {
			return err
		}
	}
	return out.Flush()
}

// addressesPairEvents reports whether a reader could pair each free with its allocation by address alone.
func (t *Trace) addressesPairEvents() bool {
	slotAt := map[uint64]int32{}
	for _, e := range t.Events {
		switch slot, live := slotAt[e.Addr]; {
		case e.Action == Fail:
		case e.Action == Allocate && !live && e.Addr != 0:
			slotAt[e.Addr] = e.Slot
		case e.Action == Free && live && slot == e.Slot:
			delete(slotAt, e.Addr)
		default:
			return false
		}
	}
	return true
}
