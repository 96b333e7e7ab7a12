package trace_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testtraces"
	"github.com/gpumr/gpumr/mr/trace"
)

// python runs Python with some input and returns its output. It skips the test if there is none.
func python(tb testing.TB, stdin string, args ...string) string {
	tb.Helper()
	path, err := exec.LookPath("python3")
	if err != nil {
		tb.Skip("needs python3")
	}
	var stderr strings.Builder
	cmd := exec.CommandContext(tb.Context(), path, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	require.NoError(tb, err, stderr.String())
	return string(out)
}

// checkViewerRules has Python load each trace's snapshot and check it as PyTorch's viewer needs it.
func checkViewerRules(t *testing.T, traces ...*trace.Trace) {
	t.Helper()
	var pickles strings.Builder
	var want, got []int64
	for _, tr := range traces {
		pickles.WriteString(written(t, tr, trace.PyTorchSnapshot))
		want = append(want, tr.Summary().PeakLive)
	}
	require.NoError(t, json.Unmarshal([]byte(python(t, pickles.String(), "testdata/viewer_rules.py")), &got))
	assert.Equal(t, want, got, "peak live bytes")
}

func TestWrittenSnapshotsMeetTheViewersRules(t *testing.T) {
	t.Parallel()
	block := pyDict{"size": 512, "state": "active_allocated"}
	traces := []*trace.Trace{liveTrace(t), {}}
	for _, data := range []string{
		cleanLog, sampleProfile, sampleSnapshot, generatedLog(3000),
		"id,lower,upper,size\na,0,3,0\nb,0,9,0\nc,1,4,3000001\nd,3,5,7\n",
		// Blocks that overlap, segments that do, a block across two segments, and one outside any.
		"action,pointer,size\nallocate,1,4096\nallocate,2,4096\nfree,1,4096\nfree,1,9\n",
		pySnapshot(pyList{pySegment(0x1000, 512, block), pySegment(0x1100, 1024)}),
		pySnapshot(pyList{pySegment(0x1000, 512), pySegment(0x1200, 512)}, pyEntry("alloc", 0x1100, 512)),
		pySnapshot(pyList{pySegment(0x1000, 512, block)}, pyEntry("free_completed", 0x8000, 512)),
		pySnapshot(nil, with(pyEntry("alloc", 1, 1), pyDict{"user_metadata": "x"})),
	} {
		traces = append(traces, mustRead(t, data))
	}
	traces[len(traces)-1].Labels[1] = "not UTF-8: \xff"
	checkViewerRules(t, traces...)
}

func TestSnapshotsOfRealTracesMeetTheViewersRules(t *testing.T) {
	t.Parallel()
	var traces []*trace.Trace
	for _, name := range append(realSnapshots, "raw/profiler-norm-hip.json.gz", "replay/static-iopddl-g.csv.gz") {
		data, err := os.ReadFile(testtraces.Path(t, name))
		require.NoError(t, err)
		traces = append(traces, mustRead(t, string(data)))
	}
	checkViewerRules(t, traces...)
}

func TestSnapshotIsReadInEveryProtocol(t *testing.T) {
	t.Parallel()
	const script = `import pickle, sys
snapshot = pickle.load(sys.stdin.buffer)
snapshot["allocator_settings"] = {"a": 0.5, "b": (), "c": (1, 2, 3, 4), "d": None, "e": True, "f": 2**80}
print(*(pickle.dumps(snapshot, protocol).hex() for protocol in (2, 3, 4, 5)))`
	var pickles [4][]byte
	_, err := fmt.Sscanf(python(t, sampleSnapshot, "-c", script), "%x %x %x %x",
		&pickles[0], &pickles[1], &pickles[2], &pickles[3])
	require.NoError(t, err)
	for _, data := range pickles {
		assert.Equal(t, mustRead(t, sampleSnapshot), mustRead(t, string(data)))
	}
}

func TestMadeUpSegmentsAreNotReadAsAReserve(t *testing.T) {
	assert.Nil(t, mustRead(t, written(t, mustRead(t, cleanLog), trace.PyTorchSnapshot)).Reserved)
}

// The files in testdata were written by the first release. Later ones must read them, and write the same.
func TestWrittenFormatsStayCompatible(t *testing.T) {
	source := mustRead(t, sampleSnapshot)
	for format, path := range map[trace.Format]string{
		trace.RMMLog: "testdata/written.csv", trace.PyTorchSnapshot: "testdata/written.pickle",
	} {
		stored, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, string(stored), written(t, source, format))
		tr := mustRead(t, string(stored))
		assert.Equal(t, format, tr.Format)
		assert.EqualValues(t, 4100, tr.Summary().PeakLive)
	}
}

func TestWriteReportsFailure(t *testing.T) {
	tr := mustRead(t, generatedLog(5000))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	r, closed := io.Pipe()
	require.NoError(t, r.Close())
	for _, format := range []trace.Format{trace.RMMLog, trace.PyTorchSnapshot} {
		require.ErrorIs(t, tr.Write(cancelled, io.Discard, format), context.Canceled)
		require.ErrorIs(t, tr.Write(t.Context(), closed, format), io.ErrClosedPipe)
		huge := mustRead(t, "id,lower,upper,size\na,0,1,9007199254740992\n")
		require.ErrorContains(t, huge.Write(t.Context(), io.Discard, format), "line 2 does not fit")
	}
	require.ErrorContains(t, tr.Write(t.Context(), io.Discard, trace.Minimalloc), `format "minimalloc"`)
	require.ErrorContains(t, tr.Write(t.Context(), nil, trace.RMMLog), "nil")
}

func TestWriteRefusesAnInconsistentTrace(t *testing.T) {
	one := func(events ...trace.Event) *trace.Trace {
		return &trace.Trace{Events: events, Slots: 1, Streams: []uint64{0}}
	}
	for want, tr := range map[string]*trace.Trace{
		"the trace is nil":          nil,
		"3 slots for 0 events":      {Slots: 3},
		"stack 0 names frame 4":     {Stacks: [][]int32{{4}}},
		"device is -1":              {Device: -1},
		"event 1 has an unknown":    one(trace.Event{Action: 9}),
		"entry 5 names a stream":    one(trace.Event{Label: 1, Row: 5}),
		"block at 0x10 names a slo": one(trace.Event{Slot: 1, Addr: 16, Preexisting: true}),
		"event 1 frees a slot":      one(trace.Event{Action: trace.Free}),
		"event 2 allocates into":    one(trace.Event{}, trace.Event{}),
	} {
		require.ErrorContains(t, tr.Write(t.Context(), io.Discard, trace.PyTorchSnapshot), want)
		assert.NotPanics(t, func() { tr.Summary() })
	}
}
