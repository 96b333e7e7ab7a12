package adapt_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver"
)

func TestHistoryKeepsTheLatestRecordsAndEveryLiveBlock(t *testing.T) {
	r, s := obsDevice(t)
	history := adapt.NewHistory(adapt.HistoryOptions{Records: 3})
	o := adapt.Observe(r, history)
	p, _ := obsTake(t, o.Label("old"), 1000, s)
	for i := range 7 {
		o.Annotate(strconv.Itoa(i))
	}

	snapshot := history.Snapshot(nil)
	var notes string
	for _, r := range snapshot.Records {
		notes += r.Label
	}
	assert.Equal(t, "456", notes)
	require.Len(t, snapshot.Segments, 1)
	span := snapshot.Segments[0].Spans[0]
	assert.Contains(t, span.Stack.String(), "obsTake")
	assert.Equal(t, mr.Span{
		Addr: driver.Addr(p), Size: 1000, Requested: 1000, State: mr.SpanLive, Stream: s.ID(),
		Label: "old", Stack: span.Stack,
	}, span)

	history.Clear()
	assert.Equal(t, mr.Snapshot{Segments: snapshot.Segments}, history.Snapshot(nil))
}

func TestHistoryStackModes(t *testing.T) {
	for mode, want := range map[adapt.StackMode][3]bool{
		adapt.AllStacks:        {true, true, true},
		adapt.AllocationStacks: {true, true, false},
		adapt.LiveStacks:       {true, false, false},
		adapt.NoStacks:         {false, false, false},
	} {
		history := adapt.NewHistory(adapt.HistoryOptions{Stacks: mode, Records: -1})
		_, free := obsTake(t, adapt.Observe(obsInstant{}, history), 1, nil)
		live := history.Snapshot(nil).Segments[0].Spans[0]
		free()
		records := history.Snapshot(nil).Records
		assert.Equal(t, want, [3]bool{live.Stack != nil, records[0].Stack != nil, records[1].Stack != nil}, mode)
	}
}

func TestHistorySkipsActionsThatOtherSinksStillGet(t *testing.T) {
	r, s := obsDevice(t)
	history, tape := adapt.NewHistory(adapt.HistoryOptions{Skip: []mr.Action{mr.Freed}}), newObsTape()
	o := adapt.Observe(r, history, tape)
	p, free := obsTake(t, o, 1000, s)
	require.Error(t, o.Deallocate(p, mr.Layout{Size: 1}, s))
	assert.Len(t, history.Holders(), 1)
	free()
	assert.Empty(t, history.Holders())
	assert.Equal(t, []mr.Action{mr.Allocated}, obsActions(history.Snapshot(nil).Records))
	assert.Len(t, tape.records, 4)
}

func TestSnapshotAttributesOnlyTheLiveSpanThatHoldsABlock(t *testing.T) {
	history := &adapt.History{}
	obsTake(t, adapt.Observe(obsInstant{}, history).Label("padded"), 8, nil) // at 256
	segments := []mr.Segment{{Addr: 64, Size: 1024, Spans: []mr.Span{
		{Addr: 64, Size: 64, State: mr.SpanLive},
		{Addr: 128, Size: 512, State: mr.SpanLive},
		{Addr: 640, Size: 448, State: mr.SpanLive},
	}}}
	spans := history.Snapshot(segments).Segments[0].Spans
	assert.Equal(t, []string{"", "padded", ""}, []string{spans[0].Label, spans[1].Label, spans[2].Label})
	assert.Empty(t, segments[0].Spans[1].Label, "the argument is not changed")

	var off *adapt.History
	assert.Equal(t, mr.Snapshot{Segments: segments}, off.Snapshot(segments))
}
