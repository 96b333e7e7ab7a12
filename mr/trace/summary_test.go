package trace_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

func TestOneEntryIsNoHistoryUnlessItIsAFailure(t *testing.T) {
	for action, unknown := range map[trace.Action]bool{trace.Allocate: true, trace.Free: true, trace.Fail: false} {
		tr := trace.Trace{Format: trace.PyTorchSnapshot, Events: []trace.Event{{Preexisting: true}, {Action: action}}}
		require.Equal(t, unknown, tr.Summary().PeakUnknown, action)
	}
}

func TestThePeakIsUnknownWithBlocksButNoHistory(t *testing.T) {
	segmentOf := func(state mr.SpanState) []mr.Segment {
		return []mr.Segment{{Addr: 0x1000, Size: 512, Spans: []mr.Span{{Addr: 0x1000, Size: 512, State: state}}}}
	}
	for name, c := range map[string]struct {
		snapshot mr.Snapshot
		unknown  bool
	}{
		"nothing":      {mr.Snapshot{}, false},
		"a live block": {mr.Snapshot{Segments: segmentOf(mr.SpanLive)}, true},
		"a free block": {mr.Snapshot{Segments: segmentOf(mr.SpanCached)}, true},
		"a history": {mr.Snapshot{
			Segments: segmentOf(mr.SpanLive),
			Records:  []mr.Record{{Action: mr.Allocated, Addr: 0x1000, Layout: mr.Layout{Size: 512}}},
		}, false},
	} {
		tr, err := trace.FromSnapshot(c.snapshot, trace.ReadOptions{})
		require.NoError(t, err, name)
		require.Equal(t, c.unknown, tr.Summary().PeakUnknown, name)
	}
}
