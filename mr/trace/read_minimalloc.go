package trace

import (
	"cmp"
	"math"
	"math/bits"
	"regexp"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/csvtable"
	"github.com/gpumr/gpumr/mr/trace/internal/chunked"
)

// A lifetime is a buffer of a static problem, live over [lower, upper).
type lifetime struct {
	lower, upper, size int64
	line, slot         int32
	alignBits          uint8
}

// totalsID matches the id of a spreadsheet's row of totals, which would pass for one more buffer.
var totalsID = regexp.MustCompile(`(?i)^((grand )?totals?|sum|):?$`)

func (r *reading) readMinimalloc(h *csvtable.Header) error {
	id, lower, size := h.Column("id"), h.Column("lower"), h.Column("size")
	alignment, gaps := h.Column("alignment"), h.Column("gaps")
	upper, inclusive := h.Column("upper"), int64(0)
	if upper < 0 {
		upper, inclusive = h.Column("end"), 1
	}
	var buffers chunked.List[lifetime]
	var total int64
	err := r.eachRow(h, func(row *row) {
		l := lifetime{line: row.line, size: row.integer(size, 0)}
		// A row of totals often leaves the times blank.
		if row.err == nil && l.size == total && id >= 0 && totalsID.MatchString(row.fields[id]) {
			r.warn(row.line, "holds the totals of the rows above and was left out")
			return
		}
		l.lower = row.integer(lower, math.MinInt64)
		if l.upper = row.integer(upper, math.MinInt64) + inclusive; l.upper < l.lower {
			row.reject(upper, "a time that is not before the start")
		}
		align := int64(1)
		if alignment >= 0 && row.fields[alignment] != "" {
			align = row.integer(alignment, 1)
		}
		if row.err != nil {
			return
		}
		r.warnIfUnterminated(row)
		total += l.size
		if align&(align-1) != 0 {
			r.warn(row.line, "has an alignment that is no power of two; the default is used")
		} else if align > 1 {
			l.alignBits = uint8(bits.Len64(uint64(align)))
		}
		if gaps >= 0 && row.fields[gaps] != "" {
			r.warn(row.line, "has gaps; the buffer counts as live throughout")
		}
		if l.lower == l.upper {
			r.warn(row.line, "is live for no time and was left out")
			return
		}
		buffers.Append(l)
		r.countEventRow()
	})
	if err != nil {
		return err
	}
	return r.playLifetimes(buffers.Drain(nil))
}

// playLifetimes orders events by time, then frees before allocations, then by line. A unit of time is a microsecond.
func (r *reading) playLifetimes(buffers []lifetime) error {
	if len(buffers) == 0 {
		return nil
	}
	slices.SortFunc(buffers, func(a, b lifetime) int {
		return cmp.Or(cmp.Compare(a.lower, b.lower), int(a.line-b.line))
	})
	ending := make([]*lifetime, len(buffers))
	for i := range buffers {
		ending[i] = &buffers[i]
	}
	slices.SortFunc(ending, func(a, b *lifetime) int {
		return cmp.Or(cmp.Compare(a.upper, b.upper), int(a.line-b.line))
	})

	start, stream := buffers[0].lower, r.stream(0)
	for i, l := range ending {
		if err := r.admit(i); err != nil {
			return err
		}
		for ; len(buffers) > 0 && buffers[0].lower < l.upper; buffers = buffers[1:] {
			b := &buffers[0]
			b.slot = r.begin(Event{
				Size: b.size, Time: microsecondsSince(start, b.lower), Row: b.line,
				Stream: stream, alignBits: b.alignBits,
			})
		}
		r.end(l.slot, Event{Time: microsecondsSince(start, l.upper), Row: l.line, Stream: stream})
	}
	return nil
}

// microsecondsSince returns now-start as a duration, held between zero and the longest there is.
func microsecondsSince(start, now int64) time.Duration {
	if now < start {
		return 0
	}
	return time.Duration(min(uint64(now-start), math.MaxInt64/1000)) * time.Microsecond
}
