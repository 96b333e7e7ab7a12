package trace_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

func liveTrace(t *testing.T) *trace.Trace {
	t.Helper()
	stack := make(mr.Stack, 1)
	runtime.Callers(1, stack)
	start, small, padded := time.Unix(1e9, 0), mr.Layout{Size: 100}, mr.Layout{Size: 200, Align: 64}
	tr, err := trace.FromSnapshot(mr.Snapshot{
		Segments: []mr.Segment{{Device: 1, Addr: 0x1000, Size: 0x800, Spans: []mr.Span{
			{Addr: 0x1000, Size: 0x200, Requested: 300, State: mr.SpanLive, Label: "weights"},
			{Addr: 0x1200, Size: 0x200, State: mr.SpanPending},
			{Addr: 0x1400, Size: 0x400, State: mr.SpanLive},
		}}, {Device: 3, Addr: 0x9000, Size: 0x100}},
		Records: []mr.Record{
			{Device: 1, Action: mr.Allocated, Addr: 0x1200, Layout: small, Stream: 5, Stack: stack, Time: start},
			{Device: 1, Action: mr.Allocated, Addr: 0x1440, Layout: padded, Stream: 5, Stack: stack, Label: "first"},
			{Device: 1, Action: mr.Annotated, Addr: 0x1440, Label: "second"},
			{Device: 3, Action: mr.Allocated, Addr: 0x9000, Layout: small},
			{Device: 1, Action: mr.Allocated},
			{Device: 1, Action: mr.Freed, Addr: 0x1440, Layout: small},
			{Device: 1, Action: mr.Freed, Addr: 0x1200, Layout: small, Time: start.Add(time.Second)},
			{Device: 1, Action: mr.FreeFailed, Addr: 0x1440, Layout: small},
			{Device: 1, Action: mr.AllocateFailed, Layout: mr.Layout{Size: 1 << 40}, Stream: 5},
		},
	}, trace.ReadOptions{})
	require.NoError(t, err)
	return tr
}

func TestLiveSnapshotBecomesATrace(t *testing.T) {
	tr := liveTrace(t)
	require.Equal(t, []string{
		"allocate 300@0x1000 s-1 old", "allocate 100@0x1200 s0", "allocate 200@0x1440 s0", "free 100@0x1200 s-1",
		"fail 1099511627776@0x0 s0",
	}, story(tr))
	assert.Equal(t, 1, tr.Device)
	assert.Equal(t, []uint64{5}, tr.Streams)
	assert.Equal(t, 64, tr.Events[2].Align())
	assert.Equal(t, []trace.Level{{Event: 5, Time: time.Second, Bytes: 0x800}}, tr.Reserved)
	assert.Equal(t, []string{"device 1 was taken because it ran out of memory"}, tr.Warnings)
	checkConversions(t, tr)

	for _, tr := range []*trace.Trace{tr, mustRead(t, written(t, tr, trace.PyTorchSnapshot))} {
		assert.Equal(t, "weights", tr.Labels[tr.Events[0].Label])
		assert.Equal(t, "second", tr.Labels[tr.Events[2].Label])
		assert.Contains(t, stackOf(tr, tr.Events[2])[0].Function, "liveTrace")
		assert.EqualValues(t, 0x800, tr.Summary().FinalReserved)
	}
}

func TestTheLiveBlocksOfAProgramDoNotPassForItsPeakReserved(t *testing.T) {
	for _, unpooled := range []bool{false, true} {
		tr, err := trace.FromSnapshot(mr.Snapshot{
			Segments: []mr.Segment{{
				Addr: 0x1000, Size: 0x400, Unpooled: unpooled,
				Spans: []mr.Span{{Addr: 0x1000, Size: 0x400, State: mr.SpanLive}},
			}},
			Records: []mr.Record{
				{Action: mr.Allocated, Addr: 0x2000, Layout: mr.Layout{Size: 0x100}},
				{Action: mr.Freed, Addr: 0x2000, Layout: mr.Layout{Size: 0x100}},
			},
		}, trace.ReadOptions{})
		require.NoError(t, err)
		assert.Equal(t, unpooled, tr.Reserved == nil, "only a pool's segments say what is reserved at the end")
		assert.Zero(t, tr.Summary().PeakReserved)
		assert.Zero(t, mustRead(t, written(t, tr, trace.PyTorchSnapshot)).Summary().PeakReserved)
	}
}

func TestEmptyAndBadLiveSnapshots(t *testing.T) {
	tr, err := trace.FromSnapshot(mr.Snapshot{}, trace.ReadOptions{Name: "idle"})
	require.NoError(t, err)
	assert.Equal(t, "idle", tr.Name)
	assert.Zero(t, tr.Summary())

	_, err = trace.FromSnapshot(mr.Snapshot{}, trace.ReadOptions{Device: new(1)})
	require.ErrorContains(t, err, "no data for device 1")
	_, err = trace.FromSnapshot(mr.Snapshot{Segments: []mr.Segment{{Size: -1}}}, trace.ReadOptions{})
	require.ErrorContains(t, err, "negative size")
}
