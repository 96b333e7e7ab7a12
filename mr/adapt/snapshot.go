package adapt

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// SnapshotOf returns r's segments. If a [History] is attached to an observer from r downwards, it adds the records of
// that kind of memory and device, and who allocated each live span; a block that lies in no segment is one of its own.
// It leaves the annotation "snapshot" in that history.
func SnapshotOf[P mr.Pointer](r mr.MemoryResource[P]) mr.Snapshot {
	segments := mr.SegmentsOf(r)
	history, o := findSink[*History](r)
	if history == nil {
		return mr.Snapshot{Segments: segments}
	}
	history.Record(o.annotation("snapshot")) // no other sink is told, since one may be taking this snapshot

	records, live := history.recordsAndLive()
	device := o.ordinal()
	for i, r := range records {
		if o.binder != nil && r.Device < 0 { // it may be from before the resource had a device
			records[i].Device = device
		}
	}
	foreign := func(r mr.Record) bool { return r.Kind != o.kind || r.Device != device }
	live = slices.DeleteFunc(live, foreign)
	segments = slices.Concat(segments, o.strays(segments, live))
	slices.SortFunc(segments, func(a, b mr.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	for i := range segments {
		segments[i].Spans = attribute(segments[i].Spans, live)
	}
	return mr.Snapshot{Segments: segments, Records: slices.DeleteFunc(records, foreign)}
}

// strays returns a segment for each live block that lies in none, bar those of a pool that is asleep, which have
// no memory. Both lists are in address order.
func (o *Observer[P]) strays(segments []mr.Segment, live []mr.Record) (strays []mr.Segment) {
	findable := mr.CanLookup(o.upstream)
	stats, _ := mr.StatsOf(o.upstream)
	for _, r := range live {
		for len(segments) > 0 && segments[0].Addr+driver.Addr(segments[0].Size) <= r.Addr {
			segments = segments[1:]
		}
		if len(segments) > 0 && segments[0].Addr <= r.Addr {
			continue
		}
		if stats.Asleep > 0 && o.dev.ResidencyOf(r.Addr) != nil {
			continue
		}
		if findable {
			if _, found := mr.Lookup(o.upstream, P(r.Addr)); !found {
				continue // it is another resource's, or was freed while the history was detached
			}
		}
		span := mr.Span{Addr: r.Addr, Size: r.Layout.Size, Requested: r.Layout.Size, State: mr.SpanLive}
		strays = append(strays, mr.Segment{
			Kind: r.Kind, Device: r.Device, Addr: r.Addr, Size: span.Size, Spans: []mr.Span{span}, Unpooled: true,
		})
	}
	return strays
}

// attribute returns a copy of spans that says who allocated them. A layer in between may have moved a block's start.
func attribute(spans []mr.Span, live []mr.Record) []mr.Span {
	spans = slices.Clone(spans)
	for i := range spans {
		span := &spans[i]
		at, _ := slices.BinarySearchFunc(live, span.Addr, func(r mr.Record, start driver.Addr) int {
			return cmp.Compare(r.Addr, start)
		})
		if span.State == mr.SpanLive && at < len(live) && int(live[at].Addr-span.Addr) < span.Size {
			span.Label, span.Stack, span.Stream = live[at].Label, live[at].Stack, live[at].Stream
		}
	}
	return spans
}
