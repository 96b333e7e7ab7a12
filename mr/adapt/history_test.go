package adapt_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestHistoryKeepsTheLatestRecordsAndEveryLiveBlock(t *testing.T) {
	r, s := obsDevice(t)
	history := adapt.NewHistory(adapt.HistoryOptions{Records: 3})
	o := adapt.Observe(r, history)
	p, _ := obsTake(t, o.Label("old"), 1000, s)
	for i := range 7 {
		o.Annotate(strconv.Itoa(i))
	}

	snapshot := adapt.SnapshotOf(o)
	var notes string
	for _, r := range snapshot.Records {
		notes += r.Label
	}
	assert.Equal(t, "56snapshot", notes)
	require.Len(t, snapshot.Segments, 1)
	span := snapshot.Segments[0].Spans[0]
	assert.Contains(t, span.Stack.String(), "obsTake")
	assert.Equal(t, mr.Span{
		Addr: driver.Addr(p), Size: 1000, Requested: 1000, State: mr.SpanLive, Stream: s.ID(),
		Label: "old", Stack: span.Stack,
	}, span)

	history.Clear()
	assert.Empty(t, history.Records())
	assert.Equal(t, snapshot.Segments, adapt.SnapshotOf(o).Segments)
}

func TestHistoryStackModes(t *testing.T) {
	for mode, want := range map[adapt.StackMode][3]bool{
		adapt.AllStacks:        {true, true, true},
		adapt.AllocationStacks: {true, true, false},
		adapt.LiveStacks:       {true, false, false},
		adapt.NoStacks:         {false, false, false},
	} {
		history := adapt.NewHistory(adapt.HistoryOptions{Stacks: mode, Records: -1})
		o := adapt.Observe(obsInstant{}, history)
		_, free := obsTake(t, o, 1, nil)
		live := adapt.SnapshotOf(o).Segments[0].Spans[0]
		free()
		records := history.Records()
		assert.Equal(t, want, [3]bool{live.Stack != nil, records[0].Stack != nil, records[2].Stack != nil}, mode)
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
	assert.Equal(t, []mr.Action{mr.Allocated}, obsActions(history.Records()))
	assert.Len(t, tape.records, 4)
}

// obsLaidOut is a resource that claims to have some segments.
type obsLaidOut struct {
	obsInstant
	segments []mr.Segment
}

func (r obsLaidOut) Segments() []mr.Segment { return r.segments }

func TestSnapshotAttributesOnlyTheLiveSpanThatHoldsABlock(t *testing.T) {
	segments := []mr.Segment{{Addr: 64, Size: 1024, Spans: []mr.Span{
		{Addr: 64, Size: 64, State: mr.SpanLive},
		{Addr: 128, Size: 512, State: mr.SpanLive},
		{Addr: 640, Size: 448, State: mr.SpanLive},
	}}}
	o := adapt.Observe(obsLaidOut{segments: segments}, &adapt.History{})
	obsTake(t, o.Label("padded"), 8, nil) // at 256
	spans := adapt.SnapshotOf(o).Segments[0].Spans
	assert.Equal(t, []string{"", "padded", ""}, []string{spans[0].Label, spans[1].Label, spans[2].Label})
	assert.Empty(t, segments[0].Spans[1].Label, "the resource's list is not changed")
	assert.Equal(t, mr.Snapshot{Segments: segments}, adapt.SnapshotOf(adapt.Observe(o.Upstream())))
}

func TestSnapshotLeavesOutTheOtherResourcesOfASharedHistory(t *testing.T) {
	dev, _ := mrtest.Device(t)
	history := &adapt.History{}
	ours := adapt.Observe(device.New(dev), history)
	p, _ := obsTake(t, ours, 100, nil)
	obsTake(t, adapt.Observe(device.New(dev), history), 200, nil)
	obsTake(t, adapt.Observe(managed.New(dev), history), 300, nil)

	snapshot := adapt.SnapshotOf(ours)
	require.Len(t, snapshot.Segments, 1)
	assert.Equal(t, driver.Addr(p), snapshot.Segments[0].Addr)
	assert.Equal(t, []mr.Action{mr.Allocated, mr.Allocated, mr.Annotated}, obsActions(snapshot.Records))
}

func TestHistoryNeverKeepsAFreeWithoutItsFailure(t *testing.T) {
	r, s := obsDevice(t)
	history := adapt.NewHistory(adapt.HistoryOptions{Skip: []mr.Action{mr.FreeFailed}})
	o := adapt.Observe(r, history)
	p, _ := obsTake(t, o, 1000, s)
	require.Error(t, o.Deallocate(p, mr.Layout{Size: 1}, s))
	assert.Equal(t, []mr.Action{mr.Allocated, mr.Freed, mr.FreeFailed}, obsActions(history.Records()))
}
