package trace

import (
	"cmp"
	"maps"
	"slices"
	"sort"

	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

// reservedRanges lists the final segments, and then the changes to them, newest first. The page draws each range over
// the ones before it, from the start of the trace until the range's event. That undoes the history: what a change
// released was reserved before it.
func (t *Trace) reservedRanges() (ranges []segmentChange) {
	for _, seg := range t.segments {
		ranges = append(ranges, segmentChange{segment: seg, event: len(t.Events), release: true})
	}
	for _, change := range slices.Backward(t.segmentChanges) {
		ranges = append(ranges, change)
	}
	return ranges
}

// blockMap places blocks and reserved ranges on one line of offsets. Real addresses lie terabytes apart, so it closes
// the wide gaps.
func (t *Trace) blockMap(liveRanges []liveRange, addrs []uint64, ranges []segmentChange) *report.Map {
	used := map[span]bool{}
	for _, l := range liveRanges {
		used[span{addrs[l.start], t.Events[l.start].Size}] = true
	}
	for _, change := range ranges {
		used[change.span] = true
	}
	m := &report.Map{}
	var end uint64
	for i, s := range slices.SortedFunc(maps.Keys(used), func(a, b span) int { return cmp.Compare(a.addr, b.addr) }) {
		if i == 0 || s.addr > end && s.addr-end >= segmentGrain {
			m.Bands, end = append(m.Bands, report.Band{Offset: m.Height, Addr: s.addr}), s.addr
		}
		if s.end() > end {
			m.Height, end = m.Height+int64(s.end()-end), s.end()
		}
	}
	offset := func(addr uint64) int64 {
		band := m.Bands[sort.Search(len(m.Bands), func(i int) bool { return m.Bands[i].Addr > addr })-1]
		return band.Offset + int64(addr-band.Addr)
	}
	for _, l := range liveRanges {
		m.Offsets.Append(offset(addrs[l.start]))
	}
	for _, c := range ranges {
		m.ReservedRanges = append(m.ReservedRanges, report.ReservedRange{
			Offset: offset(c.addr), Size: c.size, Until: c.event, Reserved: c.release,
		})
	}
	return m
}
