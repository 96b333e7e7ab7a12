package adapt

import (
	"bufio"
	"errors"
	"io"
	"sync"

	"github.com/gpumr/gpumr/internal/holders"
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
	sizes holders.Live[int]
}

// NewCSV returns a sink that writes to w, which must not call the resource. Rows are buffered until [CSV.Flush].
func NewCSV(w io.Writer) *CSV {
	if w == nil {
		return &CSV{}
	}
	c := &CSV{out: bufio.NewWriter(w)}
	_, _ = c.out.WriteString(rmmcsv.Header) // Flush reports errors
	return c
}

// Flush writes the buffered rows. It returns the first error that the writer has given; no allocation fails for that.
func (c *CSV) Flush() error {
	if c.out == nil {
		return errors.New("the CSV log has no writer")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.out.Flush()
}

// Wants implements [Sink].
func (c *CSV) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	return plainIf(c.out != nil && a != mr.Annotated)
}

// Record implements [Sink].
func (c *CSV) Record(r mr.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch r.Action {
	case mr.Allocated:
		if size, known := c.sizes.Blocks[r.Addr]; known { // it was freed while the log was detached
			c.write(rmmcsv.Free, r, size)
		}
		c.sizes.Add(r.Addr, r.Layout.Size)
		c.write(rmmcsv.Allocate, r, r.Layout.Size)
	case mr.Freed:
		if size, known := c.sizes.Remove(r); known {
			c.write(rmmcsv.Free, r, size)
		}
	case mr.FreeFailed:
		if size, known := c.sizes.Restore(r); known {
			c.write(rmmcsv.Allocate, r, size)
		}
	case mr.AllocateFailed:
		if errors.Is(r.Err, mr.ErrOutOfMemory) {
			c.write(rmmcsv.Failure, r, r.Layout.Size)
		}
	}
}

func (c *CSV) write(action rmmcsv.Action, r mr.Record, size int) {
	row := rmmcsv.Row{
		Time: rmmcsv.TimeOfDay(r.Time), Action: action,
		Pointer: uint64(r.Addr), Size: int64(size), Stream: uint64(r.Stream),
	}
	if r.Stream == 0 {
		row.Stream = rmmcsv.NilStream
	}
	_, _ = c.out.Write(rmmcsv.Append(c.out.AvailableBuffer(), row)) // Flush reports errors
}
