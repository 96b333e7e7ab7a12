package trace_test

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testtraces"
	"github.com/gpumr/gpumr/mr/trace"
)

// figuresOf gives a trace's figures under the names that expected.json uses.
func figuresOf(t *trace.Trace) map[string]any {
	s, src := t.Summary(), t.Source
	return map[string]any{
		"format": t.Format, "device": t.Device, "devices": t.Devices, "has_addresses": t.HasAddresses,
		"allocations": s.Allocations, "frees": s.Frees, "streams": s.Streams, "distinct_sizes": s.DistinctSizes,
		"peak_live_bytes": s.PeakLive, "final_live_blocks": s.FinalBlocks, "final_live_bytes": s.FinalLive,
		"preexisting_blocks": s.PreexistingBlocks, "preexisting_bytes": s.PreexistingLive,
		"history_allocations": s.Allocations - s.PreexistingBlocks, "history_frees": s.Frees,
		"history_unmatched_frees": s.PreexistingFrees, "history_distinct_sizes": s.HistoryDistinctSizes,
		"history_peak_live_bytes":   s.HistoryPeakLive,
		"torch_peak_reserved_bytes": s.PeakReserved, "torch_initial_reserved_bytes": s.InitialReserved,
		"torch_final_reserved_bytes": s.FinalReserved, "torch_final_requested_bytes": s.FinalLive,
		"torch_peak_allocated_bytes": src.PeakAllocated, "unlisted_live_bytes": src.UnlistedLive,
		"segments": src.Segments, "blocks": src.Blocks, "block_states": src.BlockStates,
		"trace_entries": src.TraceEntries, "actions": src.Actions, "trace_frames": src.TraceFrames,
		"segment_frames": src.SegmentFrames, "block_frames": src.BlockFrames,
		"total_frames": src.TraceFrames + src.SegmentFrames + src.BlockFrames,
		"trace_events": src.TraceEvents, "memory_events": src.MemoryEvents, "gpu_memory_events": src.GPUMemoryEvents,
		"inferred_frees": src.InferredFrees, "rows": src.Rows, "failed_allocations": s.Failures,
		"null_pointer_rows": src.NullPointerRows,
	}
}

func TestRealTracesGiveTheirFiguresAndSurviveConversion(t *testing.T) {
	t.Parallel()
	for name, want := range testtraces.Expected[map[string]json.RawMessage](t) {
		if raceEnabled && name == "raw/profiler-ddp-rank1.json.gz" {
			continue // 54 MB on one goroutine: as slow there as all the other tests, and with no race to find
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			data, err := os.ReadFile(testtraces.Path(t, name))
			require.NoError(t, err)
			tr := mustRead(t, string(data))
			assert.Empty(t, repairsOf(tr))

			figures, converted := figuresOf(tr), strings.HasPrefix(name, "replay/")
			for key, value := range want {
				aboutItsSource := strings.HasPrefix(key, "torch_") || strings.HasPrefix(key, "preexisting_") ||
					key == "unlisted_live_bytes" || key == "source_format"
				if key == "sha256" || converted && aboutItsSource {
					continue
				}
				got, err := json.Marshal(figures[key])
				require.NoError(t, err)
				assert.JSONEq(t, string(value), string(got), key)
			}
			if !converted || len(tr.Events) < 10_000 {
				checkConversions(t, tr)
			}
		})
	}
}

func TestRealSnapshotsKeepTheirReserveAndStacks(t *testing.T) {
	t.Parallel()
	for _, name := range realSnapshots {
		data, err := os.ReadFile(testtraces.Path(t, name))
		require.NoError(t, err)
		before := mustRead(t, string(data))
		after := mustRead(t, written(t, before, trace.PyTorchSnapshot))
		assert.Equal(t, before.Summary(), after.Summary(), name)
		assert.Equal(t, before.Reserved, after.Reserved, name)
		require.NotEmpty(t, before.Frames, name)
		for i, e := range before.Events {
			require.Equal(t, stackOf(before, e), stackOf(after, after.Events[i]), "%s, event %d", name, i)
		}
	}
}

var realSnapshots = []string{
	"raw/snapshot-attention.pickle", "raw/snapshot-kv-one-entry.pickle",
	"raw/snapshot-lm-late-history.pickle", "raw/snapshot-vllm-no-history.pickle",
}

func mustRead(tb testing.TB, data string) *trace.Trace {
	tb.Helper()
	tr, err := trace.Read(tb.Context(), strings.NewReader(data), trace.ReadOptions{})
	require.NoError(tb, err)
	return tr
}

func written(tb testing.TB, tr *trace.Trace, format trace.Format) string {
	tb.Helper()
	var out bytes.Buffer
	require.NoError(tb, tr.Write(tb.Context(), &out, format))
	return out.String()
}

func stackOf(tr *trace.Trace, e trace.Event) (frames []trace.Frame) {
	for _, id := range tr.Stacks[e.Stack] {
		frames = append(frames, tr.Frames[id])
	}
	return frames
}

// repairsOf returns a trace's warnings, apart from those that say that the file has no blocks or no history.
func repairsOf(tr *trace.Trace) []string {
	return slices.DeleteFunc(slices.Clone(tr.Warnings), func(warning string) bool {
		return len(tr.Events) == 0 && strings.Contains(warning, "has no blocks") ||
			tr.Summary().PeakUnknown && strings.Contains(warning, "has no history")
	})
}

// checkConversions writes a trace in each format, and expects the same work when it is read back.
func checkConversions(t *testing.T, tr *trace.Trace) {
	t.Helper()
	work := func(tr *trace.Trace) []int64 {
		s := tr.Summary()
		return []int64{
			int64(s.Allocations), int64(s.Frees), int64(s.Failures), int64(s.DistinctSizes), s.PeakLive, s.FinalLive,
		}
	}
	for _, format := range []trace.Format{trace.RMMLog, trace.PyTorchSnapshot} {
		back := mustRead(t, written(t, tr, format))
		require.Empty(t, repairsOf(back), format)
		require.Equal(t, work(tr), work(back), format)
	}
}
