package trace

import (
	"cmp"
	"maps"
	"slices"
	"sort"

	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

// coats lists the final segments and then the changes, newest first. Painted in that order, each from the start until
// its event, they undo the history: what a change released was reserved before it.
func (t *Trace) coats() (coats []segmentChange) {
	for _, seg := range t.segments {
		coats = append(coats, segmentChange{segment: seg, event: len(t.Events), release: true})
	}
	for _, change := range slices.Backward(t.segmentChanges) {
		coats = append(coats, change)
	}
	return coats
}

// blockMap places blocks and coats on one line. Real addresses lie terabytes apart, so it closes the wide gaps.
func (t *Trace) blockMap(lives []life, addrs []uint64, coats []segmentChange) *report.Map {
	used := map[span]bool{}
	for _, l := range lives {
		used[span{addrs[l.start], t.Events[l.start].Size}] = true
	}
	for _, coat := range coats {
		used[coat.span] = true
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
	for _, l := range lives {
		m.Offsets.Append(offset(addrs[l.start]))
	}
	for _, c := range coats {
		m.Coats = append(m.Coats, report.Coat{
			Offset: offset(c.addr), Size: c.size, Until: c.event, Reserved: c.release,
		})
	}
	return m
}
