package trace_test

import (
	"bytes"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
)

type (
	pyDict = map[string]any
	pyList = []any
	// pyRepeat is a list that holds one object many times, through the memo.
	pyRepeat struct {
		item  any
		times int
	}
)

func pickled(value any) string {
	var out bytes.Buffer
	e := pickle.NewEncoder(&out)
	var write func(any)
	write = func(value any) {
		switch v := value.(type) {
		case int:
			e.Int(int64(v))
		case string:
			e.String(v)
		case pyDict:
			e.Dict(func() {
				for _, key := range slices.Sorted(maps.Keys(v)) {
					e.Field(key)
					write(v[key])
				}
			})
		case pyList:
			e.List(func(next func()) {
				for _, item := range v {
					next()
					write(item)
				}
			})
		case pyRepeat:
			var ref pickle.Ref
			e.List(func(next func()) {
				for range v.times {
					next()
					e.Shared(&ref, func() { write(v.item) })
				}
			})
		}
	}
	write(value)
	_ = e.Close() // a buffer cannot fail
	return out.String()
}

func pyEntry(action string, addr, size int) pyDict {
	return pyDict{"action": action, "addr": addr, "size": size, "stream": 0}
}

func pySegment(addr, size int, blocks ...any) pyDict {
	return pyDict{"device": 0, "address": addr, "total_size": size, "blocks": blocks}
}

func pySnapshot(segments pyList, entries ...any) string {
	return pickled(pyDict{"segments": segments, "device_traces": pyList{entries}})
}

func with(d, more pyDict) pyDict {
	maps.Copy(d, more)
	return d
}

var (
	pyFrames       = pyList{pyDict{"filename": "<b>m.py", "name": "=forward", "line": 7}}
	sampleSnapshot = pickled(pyDict{
		"segments": pyList{
			with(pySegment(0x9000, 512), pyDict{"device": 2}),
			with(pySegment(0x1000, 2048,
				pyDict{"size": 512, "requested_size": 100, "state": "active_allocated", "frames": pyFrames},
				pyDict{"size": 512, "requested_size": 9, "state": "inactive"},
				pyDict{"size": 1024, "requested_size": 600, "state": "active_pending_free"},
			), pyDict{"device": 1, "stream": 77, "segment_type": "small"}),
		},
		"device_traces": pyList{pyList{}, pyList{
			with(pyEntry("free_completed", 0x1200, 9), pyDict{"time_us": 1000, "compile_context": "N/A"}),
			with(pyEntry("segment_map", 0x4000, 4096), pyDict{"time_us": 1001}),
			with(pyEntry("alloc", 0x4000, 4000), pyDict{"frames": pyFrames, "compile_context": "region"}),
			pyEntry("free_requested", 0x4000, 4000), pyEntry("free_completed", 0x4000, 4000),
			pyEntry("segment_unmap", 0x4000, 4096),
			with(pyEntry("alloc", 0x1400, 600), pyDict{"user_metadata": "mine", "compile_context": "region"}),
			pyEntry("free_requested", 0x1400, 600), pyEntry("not invented yet", 0, 0),
			pyDict{"action": "oom", "size": 1 << 40, "device_free": 5, "time_us": 1003},
		}},
	})
)

func TestSnapshotGivesEventsReserveStacksAndLabels(t *testing.T) {
	original := mustRead(t, sampleSnapshot)
	assert.Equal(t, []int{1, 2}, original.Devices)
	assert.Equal(t, []string{"device 1 was taken because it ran out of memory"}, original.Warnings)
	assert.Equal(t, []string{
		"allocate 100@0x1000 s1 old", "allocate 9@0x1200 s0 old", "free 9@0x1200 s0 old", "allocate 4000@0x4000 s0",
		"free 4000@0x4000 s0", "allocate 600@0x1400 s0", "fail 1099511627776@0x0 s0",
	}, story(original))
	for _, tr := range []*trace.Trace{original, mustRead(t, written(t, original, trace.PyTorchSnapshot))} {
		assert.Equal(t, story(original), story(tr))
		assert.Equal(t, 1, tr.Device)
		assert.Equal(t, []uint64{0, 77}, tr.Streams)
		assert.Equal(t, []trace.Level{
			{Bytes: 2048},
			{Event: 3, Time: time.Microsecond, Bytes: 6144}, {Event: 5, Time: time.Microsecond, Bytes: 2048},
		}, tr.Reserved)
		assert.Equal(t, 3*time.Microsecond, tr.Summary().Duration)
		assert.Equal(t, []trace.Frame{{Function: "=forward", File: "<b>m.py", Line: 7}}, stackOf(tr, tr.Events[0]))
		assert.Equal(t, tr.Events[0].Stack, tr.Events[3].Stack, "equal stacks are stored once")
		assert.Equal(t, []string{"", "region", "mine"}, tr.Labels)
	}
}

func TestListOnlySnapshotWithOldBlocks(t *testing.T) {
	tr := mustRead(t, pickled(pyList{pySegment(0x1000, 2048,
		pyDict{"size": 512, "state": "active_allocated"},
		pyDict{"size": 1536, "state": "active_allocated", "history": pyList{
			pyDict{"real_size": 1500, "frames": pyFrames},
		}},
	)}))
	assert.Equal(t, []string{"allocate 512@0x1000 s0 old", "allocate 1500@0x1200 s0 old"}, story(tr))
	assert.Len(t, stackOf(tr, tr.Events[1]), 1)
	assert.Equal(t, 1, tr.Source.BlockFrames)
	assert.Empty(t, mustRead(t, pickled(pyList{})).Events)
}

func TestSnapshotWithActionsFilteredOutWarns(t *testing.T) {
	idle := pyList{pySegment(0x1000, 512, pyDict{"size": 512, "state": "inactive"})}
	for _, c := range []struct {
		last    pyDict
		warning string
		live    int64
	}{
		{pyEntry("free_requested", 0x1000, 8), "blocks end at free_requested", 0},
		{pyEntry("snapshot", 0, 8), "never frees 1 blocks", 8},
		{pyEntry("segment_alloc", 0x8000, 4096), "reserved memory is unknown", 8},
	} {
		tr := mustRead(t, pySnapshot(idle, pyEntry("alloc", 0x1000, 8), c.last))
		assert.Contains(t, strings.Join(tr.Warnings, "\n"), c.warning)
		assert.Equal(t, c.live, tr.Summary().FinalLive)
		checkConversions(t, tr)
	}
}

func TestWhatFollowsASnapshotIsNotDroppedInSilence(t *testing.T) {
	for _, more := range []string{pySnapshot(nil), "x", strings.Repeat("\x00", 100_000) + "x"} {
		tr := mustRead(t, sampleSnapshot+more)
		assert.Equal(t, story(mustRead(t, sampleSnapshot)), story(tr))
		require.Len(t, tr.Warnings, 2)
		assert.Contains(t, tr.Warnings[0], "what follows the first pickle was left out")
	}
}

func TestNULsAfterASnapshotAreOnlyPadding(t *testing.T) {
	want := mustRead(t, sampleSnapshot)
	for _, n := range []int{1, 3, 100_000} {
		assert.Equal(t, want, mustRead(t, sampleSnapshot+strings.Repeat("\x00", n)), n)
	}
}

func TestBadSnapshotNamesThePlaceAndTheCause(t *testing.T) {
	withEntry := func(more pyDict) string { return pySnapshot(nil, with(pyEntry("alloc", 1, 1), more)) }
	for data, want := range map[string]string{
		pickled(pyDict{"weights": 1}):                                     "not a memory snapshot",
		pickled(pyList{1}):                                                "segment 1: expected a dict",
		pickled(pyList{pyDict{"blocks": 1}}):                              "segment 1: blocks is not a list",
		pickled(pyList{pyDict{"device": -3}}):                             "device is -3",
		pickled(pyList{pyDict{"address": 1}}):                             "segment 1: total_size is missing",
		pickled(pyList{pySegment(0, 1, pyDict{"size": 1})}):               "a block has no state",
		pickled(pyRepeat{pySegment(0, 1<<60), 4}):                         "more than 2 EiB",
		pickled(pyDict{"segments": pyList{}, "device_traces": pyList{1}}): "device_traces[0]",
		pySnapshot(nil, pyDict{}):                                         "device 0, entry 1: it has no action",
		withEntry(pyDict{"size": -1}):                                     "entry 1: size is -1",
		withEntry(pyDict{"stream": "main"}):                               "stream is not a 64-bit integer",
		withEntry(pyDict{"frames": pyList{"f"}}):                          "a frame is not a dict",
		sampleSnapshot[:200]:                                              "cut off",
		"\x80\x02cos\nsystem\nX\x04\x00\x00\x00true\x85R.":                "code is never run",
		"\x80\x04]\x94h\x00a.":                                            "segment 1: expected a dict", // a cycle
	} {
		assert.ErrorContains(t, readError(t, data), want)
	}
	require.Len(t, mustRead(t, withEntry(nil)).Events, 1)
}

func TestASegmentThatWasFreedIsStillFreedAfterConversion(t *testing.T) {
	original := mustRead(t, pySnapshot(pyList{},
		pyEntry("segment_alloc", 0x1000, 512), pyEntry("alloc", 0x1000, 8),
		pyEntry("free_requested", 0x1000, 8), pyEntry("free_completed", 0x1000, 8),
		pyEntry("segment_free", 0x1000, 512),
	))
	converted := written(t, original, trace.PyTorchSnapshot)
	assert.Contains(t, converted, "segment_free")
	assert.Equal(t, []trace.Level{{Bytes: 512}, {Event: 2}}, original.Reserved[len(original.Reserved)-2:])
	assert.Equal(t, original.Reserved, mustRead(t, converted).Reserved)
}
