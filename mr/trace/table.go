package trace

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/gpumr/gpumr/internal/csvtable"
	"github.com/gpumr/gpumr/internal/units"
)

// This file reads the rows of CSV as people save it. The two formats that are CSV only give meaning to them.

var (
	csvFormats = [...]Format{RMMLog, Minimalloc} // by layout
	csvSchema  = csvtable.Schema{
		Layouts: [][]string{{"action", "pointer", "size"}, {"lower", "upper or end", "size"}},
		Aliases: map[string]string{"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower"},
	}
)

// findHeader returns the header at the start of a file, or says what else the file is.
func findHeader(head []byte) (*csvtable.Header, error) {
	h, err := csvSchema.FindHeader(head)
	if errors.Is(err, csvtable.ErrNoHeader) {
		return nil, unknownFormat(head)
	}
	if err == nil && h.Has("upper") && h.Has("end") {
		return nil, h.Repeats(h.Names[max(h.Column("upper"), h.Column("end"))])
	}
	return h, err
}

// A row gives the fields of one line. Its first failure stays in err, so that callers check once.
type row struct {
	fields       []string
	line         int32
	unterminated bool // the file ends here with no newline, so the last field may be incomplete

	header    *csvtable.Header
	err       error
	errColumn int
}

func (r *row) reject(column int, want string) {
	if r.err == nil {
		r.err, r.errColumn = fmt.Errorf("%s is %.40q; want %s", r.header.Names[column], r.fields[column], want), column
	}
}

// integer reads a decimal field that must be at least least.
func (r *row) integer(column int, least int64) int64 {
	// A data frame ends every number of a column in ".0", and a failed parse is too slow for every row.
	n, err := strconv.ParseInt(strings.TrimSuffix(r.fields[column], ".0"), 10, 64)
	if err != nil {
		n, err = strconv.ParseInt(units.PlainDigits(r.fields[column]), 10, 64)
	}
	if err != nil {
		r.reject(column, "a 64-bit whole number, written in full and without separators")
	} else if n < least {
		r.reject(column, fmt.Sprintf("at least %d", least))
	}
	return n
}

// maxRowBytes bounds a row together with the empty lines before it.
const maxRowBytes = 1 << 20

// A rowInput feeds a [csv.Reader], which by itself would buffer a row of any length and knows no line end but LF.
type rowInput struct {
	source   io.Reader
	bareCR   bool
	offset   int64 // bytes read so far
	rowStart int64 // the offset at which the previous row ended
	lastByte byte
}

func (in *rowInput) Read(p []byte) (int, error) {
	if in.offset-in.rowStart > maxRowBytes {
		return 0, fmt.Errorf("%w: no row ends within %d bytes", ErrTooLarge, maxRowBytes)
	}
	n, err := in.source.Read(p)
	if in.bareCR {
		copy(p, bytes.ReplaceAll(p[:n], []byte("\r"), []byte("\n")))
	}
	if n > 0 {
		in.offset, in.lastByte = in.offset+int64(n), p[n-1]
	}
	return n, err
}

// eachRow calls use for each row after the header that has data. It must leave the trace alone if it rejects one.
func (r *reading) eachRow(h *csvtable.Header, use func(*row)) error {
	_, _ = r.in.Discard(h.End) // the header was peeked
	in := &rowInput{source: r.in, bareCR: h.BareCR}
	rows, current := h.NewReader(in), row{header: h}
	for count, line := 1, 0; ; count++ {
		fields, err := rows.Read()
		in.rowStart = rows.InputOffset()
		current.unterminated = in.rowStart == in.offset && in.lastByte != '\n' && in.lastByte != '\r'
		if syntax, ok := errors.AsType[*csv.ParseError](err); ok {
			line, err = syntax.StartLine, syntax.Err
			current.unterminated = current.unterminated && syntax.StartLine == syntax.Line
		} else if len(fields) > 0 {
			line, _ = rows.FieldPos(0)
		}
		current.line = int32(min(h.Line+line, math.MaxInt32))
		switch {
		case err == nil:
			if err = r.admit(count); err == nil {
				err = r.useRow(&current, fields, use)
			}
		case errors.Is(err, io.EOF):
			return nil
		case current.unterminated && errors.Is(err, csv.ErrQuote):
			r.warn(current.line, cutOffRow)
			return nil
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", current.line, err)
		}
	}
}

const cutOffRow = "is cut off and was left out"

func (r *reading) useRow(current *row, fields []string, use func(*row)) error {
	want := len(current.header.Names)
	switch blank, err := current.header.Trim(fields); {
	case blank:
		r.in.CountNonEvent()
		return nil
	case current.unterminated && (len(fields) < want || r.in.CutOff):
		r.warn(current.line, cutOffRow)
		return nil
	case err != nil:
		return err
	}
	current.fields, current.err = fields[:want], nil
	switch use(current); {
	case current.err == nil:
		r.t.Source.Rows++
	case current.header.IsRepeatedBy(current.fields):
		r.in.CountNonEvent()
		r.warn(current.line, "repeats the header and was left out; if files were joined, they are read as one")
	case current.unterminated && current.errColumn == len(fields)-1:
		r.warn(current.line, cutOffRow)
	default:
		return current.err
	}
	return nil
}

// Each of the first anyRatioRows rows with an event lets gzip expand anyRatioRowBytes more by any ratio, so that even
// the most repetitive log of ten million rows is read.
const (
	anyRatioRows     = 10_500_000
	anyRatioRowBytes = 128
)

// countEventRow tells the input's limits of a row that gave an event.
func (r *reading) countEventRow() {
	r.in.CountEvents(1)
	if r.t.Source.Rows < anyRatioRows {
		r.in.Limits.AnyRatio += anyRatioRowBytes
	} else {
		r.in.Limits.AnyRatio = 0
	}
}

// warnIfUnterminated is for a row that was used, though a cut could have shortened its last field.
func (r *reading) warnIfUnterminated(current *row) {
	if current.unterminated {
		r.warn(current.line, "has no line ending; if the file was cut off there, its last field may be wrong")
	}
}
