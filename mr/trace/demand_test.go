package trace_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/trace"
)

// needingItsPeak returns a try for an allocator that wastes nothing.
func needingItsPeak(tr *trace.Trace) func(int) error {
	return func(capacity int) error {
		if int64(capacity) < tr.Summary().PeakLive {
			return mr.ErrOutOfMemory
		}
		return nil
	}
}

// requireDemand checks a trace's demand, and that both ways of searching for its capacity find it.
func requireDemand(t *testing.T, tr *trace.Trace, peak int) trace.Demand {
	t.Helper()
	demand, err := tr.Demand()
	require.NoError(t, err)
	require.EqualValues(t, peak, demand.Peak)
	for _, searched := range []*trace.Trace{tr, demand.Trace} {
		capacity, err := searched.MinCapacity(needingItsPeak(searched))
		require.NoError(t, err)
		require.Equal(t, peak, capacity)
	}
	return demand
}

func TestDemandMakesEachRefusedRequestAtItsMoment(t *testing.T) {
	const first, freeFirst, retry = "allocate,0x1000,1000,0", "free,0x1000,1000,0", "allocate,0x2000,4000,0"
	refused := func(size int) string { return fmt.Sprintf("allocate failure,0x0,%d,0", size) }
	type fate struct{ final, retried bool }
	for name, c := range map[string]struct {
		rows  []string
		peak  int
		fates []fate
	}{
		"at the end":       {[]string{first, refused(4000), freeFirst}, 5000, []fate{{final: true}}},
		"alone":            {[]string{refused(4000)}, 4000, []fate{{final: true}}},
		"after the peak":   {[]string{first, freeFirst, refused(600)}, 1000, []fate{{final: true}}},
		"several":          {[]string{first, refused(4000), refused(3000)}, 5000, []fate{{final: true}, {final: true}}},
		"retried":          {[]string{first, refused(4096), retry}, 5096, []fate{{retried: true}}},
		"after a free":     {[]string{first, refused(4000), freeFirst, retry}, 5000, []fate{{retried: true}}},
		"done without":     {[]string{refused(4000), first}, 4000, []fate{{}}},
		"before the start": {[]string{refused(4000), freeFirst}, 5000, []fate{{final: true}}},
	} {
		t.Run(name, func(t *testing.T) {
			tr := replayable(t, c.rows...)
			requireDemand(t, tr, c.peak)
			var fates []fate
			for _, f := range tr.Failures() {
				fates = append(fates, fate{f.Final, f.Retried})
			}
			require.Equal(t, c.fates, fates)
		})
	}
}

func TestAnImpossibleRequestHasNoCapacityAndIsLeftOutOfTheDemand(t *testing.T) {
	tr := replayable(t, "allocate,0x1000,1000,0", "allocate failure,0x0,18446744073709551615,0",
		"allocate failure,0x0,4000,0")
	_, err := tr.MinCapacity(needingItsPeak(tr))
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	require.ErrorContains(t, err, "line 3")
	demand, err := tr.Demand()
	require.NoError(t, err)
	require.EqualValues(t, 5000, demand.Peak)
	require.Equal(t, []trace.Failure{
		{Event: 1, Size: 1<<63 - 1, Live: 1000, Place: "line 3", Final: true, Impossible: true},
		{Event: 2, Size: 4000, Live: 1000, Place: "line 4", Final: true},
	}, tr.Failures())
}

func TestAFailureNamesTheProgramsOwnLine(t *testing.T) {
	tr := &trace.Trace{
		Events: []trace.Event{{Action: trace.Fail, Size: 1, Stream: trace.NilStream, Stack: 1}},
		Stacks: [][]int32{nil, {0, 1}},
		Frames: []trace.Frame{
			{Function: "linear", File: "/env/site-packages/torch/nn/functional.py", Line: 9},
			{Function: "step", File: "/src/train.py", Line: 42},
		},
	}
	require.Equal(t, "step (/src/train.py:42)", tr.Failures()[0].Site)
}

func TestDemandCountsWhatAProfileDoesNotList(t *testing.T) {
	profile := func(events ...string) *trace.Trace {
		tr, err := trace.Read(t.Context(), strings.NewReader(`{"traceEvents": [`+strings.Join(events, ",")+`]}`),
			trace.ReadOptions{})
		require.NoError(t, err)
		return tr
	}
	event := func(name string, addr, bytes, total int) string {
		return fmt.Sprintf(`{"name": "[%s]", "ts": %d, "args": {"Device Type": 1, "Device Id": 0, "Addr": %[2]d,
			"Bytes": %d, "Total Allocated": %d}}`, name, addr, bytes, total)
	}
	weights := event("memory", 512, 1000, 9000)
	require.EqualValues(t, 8000, requireDemand(t, profile(weights), 9000).Unlisted)
	require.EqualValues(t, 8500, requireDemand(t, profile(weights, event("memory", 4096, 100, 9600)), 9600).Unlisted,
		"a thread that the profiler did not follow took 500 bytes")

	refused := profile(weights, event("OutOfMemory", 4096, 4000, 9000))
	requireDemand(t, refused, 13000)
	require.EqualValues(t, 9000, refused.Failures()[0].Live)
}

func TestDemandCountsWhatPrivatePoolsKeepIdle(t *testing.T) {
	record := func(action mr.Action, addr driver.Addr, size int) mr.Record {
		return mr.Record{Action: action, Addr: addr, Layout: mr.Layout{Size: size}}
	}
	graph := mr.Segment{Addr: 0x10000, Size: 4096, Pool: 1, Spans: []mr.Span{
		{Addr: 0x10000, Size: 1024, State: mr.SpanLive}, {Addr: 0x10400, Size: 3072},
	}}
	work := []mr.Record{record(mr.Allocated, 0x20000, 10_000), record(mr.Freed, 0x20000, 10_000)}
	capture := []mr.Record{record(mr.Allocated, 0x10400, 3072), record(mr.Freed, 0x10400, 3072)}
	for peak, records := range map[int][]mr.Record{
		10_000 + 4096: append(capture, work...),
		10_000 + 1024: append(work, capture...), // the pool may have been smaller before
	} {
		tr, err := trace.FromSnapshot(mr.Snapshot{Segments: []mr.Segment{graph}, Records: records}, trace.ReadOptions{})
		require.NoError(t, err)
		require.EqualValues(t, 3072, requireDemand(t, tr, peak).PrivateIdle)
	}
}

func TestASnapshotWithNoHistoryHasNoCapacity(t *testing.T) {
	spans := []mr.Span{{Addr: 0x1000, Size: 512, State: mr.SpanLive}}
	tr, err := trace.FromSnapshot(mr.Snapshot{Segments: []mr.Segment{{Addr: 0x1000, Size: 512, Spans: spans}}},
		trace.ReadOptions{})
	require.NoError(t, err)
	_, err = tr.MinCapacity(needingItsPeak(tr))
	require.ErrorContains(t, err, "peak is unknown")
}
