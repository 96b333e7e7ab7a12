package adapt

import (
	"bufio"
	"errors"
	"io"
	"sync"

	"github.com/gpumr/gpumr/internal/rmmcsv"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A CSV is a [Sink] that writes RMM's allocation log, for package trace, the gpumr command and RMM's own tools.
//
// The log always replays. So it leaves out failures other than for lack of memory, and frees of blocks that it did not
// see allocated; and a free that fails is followed by a row that allocates the block again.
type CSV struct {
	mu    sync.Mutex // guards the fields below
	out   *bufio.Writer
	sizes map[driver.Addr]int // of live blocks
}

// NewCSV returns a sink that writes to w, which must not call the resource. Rows are buffered until [CSV.Flush].
func NewCSV(w io.Writer) *CSV {
	if w == nil {
		return &CSV{}
	}
	c := &CSV{out: bufio.NewWriter(w), sizes: map[driver.Addr]int{}}
	_, _ = c.out.WriteString(rmmcsv.Header) // Flush reports errors
	return c
}

// Flush writes the buffered rows. It returns the first error that the writer has given; no allocation fails for that.
func (c *CSV) Flush() error {
	if c == nil || c.out == nil {
		return errors.New("the CSV log has no writer")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.out.Flush()
}

// Wants implements [Sink].
func (c *CSV) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	return plainIf(c != nil && c.out != nil && (a == mr.Allocated || a == mr.Freed || a == mr.AllocateFailed))
}

// Record implements [Sink].
func (c *CSV) Record(r mr.Record) (undo func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	size, live := c.sizes[r.Addr]
	known := r // the block that the log has at this address
	known.Action, known.Layout.Size = mr.Allocated, size
	switch {
	case r.Action == mr.Allocated:
		if live { // it was freed while the log was detached
			c.write(rmmcsv.Free, known)
		}
		c.sizes[r.Addr] = r.Layout.Size
		c.write(rmmcsv.Allocate, r)
	case r.Action == mr.Freed && live:
		delete(c.sizes, r.Addr)
		c.write(rmmcsv.Free, known)
		again := known // only this copy goes to the heap
		return func() { c.Record(again) }
	case r.Action == mr.AllocateFailed && errors.Is(r.Err, mr.ErrOutOfMemory):
		c.write(rmmcsv.Failure, r)
	}
	return nil
}

func (c *CSV) write(action rmmcsv.Action, r mr.Record) {
	row := rmmcsv.Row{
		Time: rmmcsv.TimeOfDay(r.Time), Action: action,
		Pointer: uint64(r.Addr), Size: int64(r.Layout.Size), Stream: uint64(r.Stream),
	}
	if r.Stream == 0 {
		row.Stream = rmmcsv.NilStream
	}
	_, _ = c.out.Write(rmmcsv.Append(c.out.AvailableBuffer(), row)) // Flush reports errors
}
