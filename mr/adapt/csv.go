package adapt

import (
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
	out io.Writer

	writing sync.Mutex // held while out is called, which happens outside mu
	err     error      // the first that out has given; guarded by writing

	mu    sync.Mutex // guards the fields below
	rows  []byte     // not yet written
	sizes holders.Live[int]
}

// csvBatch is how many bytes of rows are written at a time.
const csvBatch = 4096

// NewCSV returns a sink that writes to w. Rows are buffered until [CSV.Flush].
func NewCSV(w io.Writer) *CSV { return &CSV{out: w, rows: []byte(rmmcsv.Header)} }

// Flush writes the buffered rows. It returns the first error that the writer has given; no allocation fails for that.
func (c *CSV) Flush() error {
	if c.out == nil {
		return errors.New("the CSV log has no writer")
	}
	c.writing.Lock()
	defer c.writing.Unlock()
	c.writeRows()
	return c.err
}

// writeRows needs writing.
func (c *CSV) writeRows() {
	c.mu.Lock()
	rows := c.rows
	c.rows = make([]byte, 0, 2*csvBatch)
	c.mu.Unlock()
	if c.err == nil {
		_, c.err = c.out.Write(rows)
	}
}

// Wants implements [Sink].
func (c *CSV) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	return plainIf(c.out != nil && a != mr.Annotated)
}

// Record implements [Sink].
func (c *CSV) Record(r mr.Record) {
	// The writer may itself use the resource, so a record that finds it busy leaves its row for later.
	if full := c.addRow(r); full && c.writing.TryLock() {
		defer c.writing.Unlock()
		c.writeRows()
	}
}

func (c *CSV) addRow(r mr.Record) (full bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch r.Action {
	case mr.Allocated:
		if size, known := c.sizes.Blocks[r.Addr]; known { // it was freed while the log was detached
			c.appendRow(rmmcsv.Free, r, size)
		}
		c.sizes.Add(r.Addr, r.Layout.Size)
		c.appendRow(rmmcsv.Allocate, r, r.Layout.Size)
	case mr.Freed:
		if size, known := c.sizes.Remove(r); known {
			c.appendRow(rmmcsv.Free, r, size)
		}
	case mr.FreeFailed:
		if size, known := c.sizes.Restore(r); known {
			c.appendRow(rmmcsv.Allocate, r, size)
		}
	case mr.AllocateFailed:
		if errors.Is(r.Err, mr.ErrOutOfMemory) {
			c.appendRow(rmmcsv.Failure, r, r.Layout.Size)
		}
	}
	return len(c.rows) >= csvBatch
}

func (c *CSV) appendRow(action rmmcsv.Action, r mr.Record, size int) {
	row := rmmcsv.Row{
		Time: rmmcsv.TimeOfDay(r.Time), Action: action,
		Pointer: uint64(r.Addr), Size: int64(size), Stream: uint64(r.Stream),
	}
	if r.Stream == 0 {
		row.Stream = rmmcsv.NilStream
	}
	c.rows = rmmcsv.Append(c.rows, row)
}
