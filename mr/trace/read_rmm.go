package trace

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpumr/gpumr/internal/csvtable"
	"github.com/gpumr/gpumr/internal/rmmcsv"
)

// perThreadStream is the handle that means a different stream on each thread.
const perThreadStream = 2

type rmmReader struct {
	*reading
	thread, time, action, pointer, size, handle int // columns, or -1

	threads      interner[string] // those that used their per-thread stream
	previous     Event
	sawNilStream bool
	times        rmmcsv.TimeParser
	started      bool
	timeOfDay    time.Duration
	elapsed      time.Duration
}

func (r *reading) readRMMLog(h *csvtable.Header) error {
	log := rmmReader{
		reading: r, thread: h.Column("thread"), time: h.Column("time"), action: h.Column("action"),
		pointer: h.Column("pointer"), size: h.Column("size"), handle: h.Column("stream"),
	}
	if log.handle < 0 {
		r.warn(0, "the header has no column named stream; every row is taken to be on stream 0")
	}
	return r.eachRow(h, log.use)
}

func (r *rmmReader) use(row *row) {
	action, ok := rmmcsv.ParseAction(row.fields[r.action])
	if !ok {
		row.reject(r.action, `"allocate", "free" or "allocate failure"`)
	}
	e := Event{Row: row.line, Addr: handleIn(row, r.pointer), Size: r.sizeIn(row, action)}
	handle := handleIn(row, r.handle)
	if row.err != nil {
		return
	}
	if row.unterminated && !r.endsInWholeStream(row, handle) {
		r.warnIfUnterminated(row)
	}
	switch {
	case action == rmmcsv.Failure:
		e.Action = Fail
	case e.Addr == 0:
		if r.t.Source.NullPointerRows++; e.Size > 0 {
			r.warn(row.line, "has a size but a null pointer, and was left out")
		}
		return
	case action == rmmcsv.Free:
		e.Action = Free
	}
	if handle == perThreadStream && r.thread >= 0 {
		handle |= uint64(r.threads.id(row.fields[r.thread])) << 48 // above every real handle
	}
	e.Stream, e.Time = r.stream(handle), r.clock(row)
	r.sawNilStream = r.sawNilStream || e.Stream == NilStream
	r.record(e)
	if e.Row = 0; e != r.previous { // a row that only repeats the one before it is filler
		r.countEventRow()
	}
	r.previous = e
}

// endsInWholeStream reports whether a row's last field names a known stream, and is the start of no other's name.
func (r *rmmReader) endsInWholeStream(row *row, handle uint64) bool {
	known := r.streams.values
	if r.sawNilStream {
		known = append(slices.Clip(known), rmmcsv.NilStream)
	}
	if r.handle != len(row.fields)-1 || !slices.Contains(known, handle) && handle != rmmcsv.NilStream {
		return false
	}
	field := strings.ToLower(row.fields[r.handle])
	return !slices.ContainsFunc(known, func(other uint64) bool {
		hex, decimal := "0x"+strconv.FormatUint(other, 16), strconv.FormatUint(other, 10)
		return other != handle && (strings.HasPrefix(hex, field) || strings.HasPrefix(decimal, field))
	})
}

func handleIn(row *row, column int) uint64 {
	if column < 0 {
		return 0
	}
	handle, ok := rmmcsv.ParseHandle(row.fields[column])
	if !ok {
		row.reject(column, "hexadecimal after 0x, or plain decimal digits")
	}
	return handle
}

func (r *rmmReader) sizeIn(row *row, action rmmcsv.Action) int64 {
	if action == rmmcsv.Failure { // often of a negative number cast to size_t
		if size, err := strconv.ParseUint(row.fields[r.size], 10, 64); err == nil {
			return int64(min(size, math.MaxInt64))
		}
	}
	return row.integer(r.size, 0)
}

// clock returns the time since the first row. Row order is what counts, so a bad time is only worth a warning.
func (r *rmmReader) clock(row *row) time.Duration {
	if r.time < 0 {
		return 0
	}
	now, ok := r.times.Parse(row.fields[r.time])
	if !ok {
		r.warn(row.line, "has a time that is not HH:MM:SS.ffffff; the previous row's is used")
		return r.elapsed
	}
	if !r.started {
		r.started, r.timeOfDay = true, now
	}
	// The clock wraps at midnight. It also steps back a little between threads, and an hour when summer time ends.
	const longestStepBack = 2 * time.Hour
	if step := ((now-r.timeOfDay)%rmmcsv.Day + rmmcsv.Day) % rmmcsv.Day; step < rmmcsv.Day-longestStepBack {
		r.timeOfDay, r.elapsed = now, r.elapsed+step
	}
	return r.elapsed
}
