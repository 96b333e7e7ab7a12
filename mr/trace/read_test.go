package trace_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/trace"
)

func failureEvent(ts, args string) string {
	return strings.Replace(memoryEvent(ts, args), "[memory]", "[OutOfMemory]", 1)
}

func TestAFailedRequestKeepsAllThatTheFileSaysOfIt(t *testing.T) {
	const size = 5 << 30
	for name, c := range map[string]struct {
		file   string
		stream uint64
		frames int
	}{
		"log": {logHeader + "1,09:00:00.000010,allocate,0x10,8,0\n" +
			"1,09:00:00.000035,allocate failure,(nil),5368709120,0x4d\n", 77, 0},
		"snapshot": {pySnapshot(nil, with(pyEntry("alloc", 16, 8), pyDict{"time_us": 10}), pyDict{
			"action": "oom", "size": size, "device_free": 9, "stream": 77, "time_us": 35, "frames": pyFrames,
		}), 77, 1},
		"profile": {
			profileOf(failureEvent("35", `"Bytes": 5368709120`), memoryEvent("10", `"Addr": 16, "Bytes": 8`)), 0, 0,
		},
	} {
		read := mustRead(t, c.file)
		for _, tr := range []*trace.Trace{read, mustRead(t, written(t, read, trace.PyTorchSnapshot))} {
			require.Len(t, tr.Events, 2, name)
			e := tr.Events[1]
			assert.Equal(t, trace.Fail, e.Action, name)
			assert.EqualValues(t, size, e.Size, name)
			assert.Equal(t, 25*time.Microsecond, e.Time, name)
			assert.Equal(t, c.stream, tr.Streams[e.Stream], name)
			assert.Len(t, stackOf(tr, e), c.frames, name)
		}
	}
}

func TestProfileOfNothingButAFailureKnowsWhatWasLive(t *testing.T) {
	tr := mustRead(t, profileOf(failureEvent("1", `"Bytes": 99, "Total Allocated": 1000`)))
	assert.EqualValues(t, 1000, tr.Source.UnlistedLive)
}

// devicesThatRanOut returns a reader for each source that has devices. Device 0 has three allocations, device 1 has
// one, and device 2 has two. Each device that is listed also has a failure.
func devicesThatRanOut(t *testing.T, failing ...int) map[string]func(trace.ReadOptions) (*trace.Trace, error) {
	var events []string
	var running mr.Snapshot
	entries := make([]pyList, 3)
	for i, device := range []int{0, 0, 0, 1, 2, 2} {
		entries[device] = append(entries[device], pyEntry("alloc", 8+8*i, 8))
		events = append(events, memoryEvent("1", fmt.Sprintf(`"Device Id": %d, "Bytes": 8`, device)))
		running.Records = append(running.Records,
			mr.Record{Action: mr.Allocated, Device: device, Addr: driver.Addr(8 + 8*i), Layout: mr.Layout{Size: 8}})
	}
	for _, device := range failing {
		entries[device] = append(entries[device], pyDict{"action": "oom", "size": 99})
		events = append(events, failureEvent("2", fmt.Sprintf(`"Device Id": %d, "Bytes": 99`, device)))
		running.Records = append(running.Records, mr.Record{Action: mr.AllocateFailed, Device: device})
	}
	snapshot := pickled(pyDict{"segments": pyList{}, "device_traces": pyList{entries[0], entries[1], entries[2]}})
	reader := func(file string) func(trace.ReadOptions) (*trace.Trace, error) {
		return func(opts trace.ReadOptions) (*trace.Trace, error) {
			return trace.Read(t.Context(), strings.NewReader(file), opts)
		}
	}
	return map[string]func(trace.ReadOptions) (*trace.Trace, error){
		"snapshot": reader(snapshot),
		"profile":  reader(profileOf(events...)),
		"running":  func(opts trace.ReadOptions) (*trace.Trace, error) { return trace.FromSnapshot(running, opts) },
	}
}

func TestTheDeviceThatRanOutIsTaken(t *testing.T) {
	for _, c := range []struct {
		failing  []int
		wanted   *int
		device   int
		warnings []string
	}{
		{nil, nil, 0, nil},
		{[]int{1}, nil, 1, []string{"device 1 was taken because it ran out of memory"}},
		{[]int{1}, new(1), 1, nil},
		{[]int{1}, new(0), 0, []string{"memory ran out on other devices than 0, which are left out: [1]"}},
		{[]int{1, 2}, nil, 2, []string{
			"device 2 was taken because it ran out of memory",
			"memory ran out on other devices than 2, which are left out: [1]",
		}},
	} {
		for name, read := range devicesThatRanOut(t, c.failing...) {
			tr, err := read(trace.ReadOptions{Device: c.wanted})
			require.NoError(t, err, name)
			assert.Equal(t, c.device, tr.Device, name)
			assert.Equal(t, c.warnings, tr.Warnings, name)
		}
	}
}

func TestSnapshotWithoutHistorySaysHowToRecordOne(t *testing.T) {
	live := pyDict{"size": 512, "state": "active_allocated"}
	segments := pyList{pySegment(0x1000, 2048, live, live, live, live)}
	for _, file := range []string{
		pySnapshot(segments), pickled(segments), pySnapshot(segments, pyEntry("snapshot", 0, 0)),
		pySnapshot(pyList{pySegment(0x1000, 512, pyDict{"size": 512, "state": "inactive"})}),
	} {
		tr := mustRead(t, file)
		require.Len(t, tr.Warnings, 1)
		assert.Regexp(t, `the peak is unknown.*_record_memory_history\(\)`, tr.Warnings[0])
	}
	assert.Empty(t, mustRead(t, pySnapshot(segments, pyEntry("alloc", 0x1000, 8), pyEntry("alloc", 0x1200, 8))).Warnings)
}

func TestFileWithoutBlocksOpensAndSaysSo(t *testing.T) {
	for _, file := range []string{
		written(t, &trace.Trace{}, trace.RMMLog), written(t, &trace.Trace{}, trace.PyTorchSnapshot),
		pySnapshot(nil), pickled(pyList{}), "id,lower,upper,size\n", logHeader + "1,0:0:0,allocate,0,0,0\n",
	} {
		tr := mustRead(t, file)
		assert.Empty(t, tr.Events)
		require.Len(t, tr.Warnings, 1, file)
		assert.Contains(t, tr.Warnings[0], "the file has no blocks")
	}
}

func TestProfileOfTheCPUAloneSaysSo(t *testing.T) {
	event := `{"name": "[memory]", "ts": 5, "args": {"Device Type": 0, "Device Id": -1, "Addr": 1, "Bytes": 7}}`
	for _, file := range []string{profileOf(event), "[" + event + "]"} {
		err := readError(t, file)
		require.ErrorContains(t, err, "memory events are all on the CPU")
		assert.NotContains(t, err.Error(), "profile_memory")
	}
}

func TestOtherToolsFilesAreRefusedWithWhatIsRead(t *testing.T) {
	const umpire = `{"category":"operation","name":"allocate","string_args":{"allocator_ref":"0x10"},"timestamp":7}` + "\n"
	for _, c := range [][2]string{
		{umpire + umpire, "Umpire's replay log"},
		{`{ "kind":"replay", "uid":7, "event": "allocate", "payload": { "allocator_ref": "0x10" } }`, "Umpire"},
		{"[ 4711][09:30:00:000042][error ] [A][Stream 0x1][FAILURE]\n", "RMM's logging adaptor writes the trace"},
		{"[2025-01-02 09:30:00] [info] ----- RMM LOG BEGIN -----\n", "RMM's logging adaptor writes the trace"},
		{`{"level": "info"}` + "\n" + `{"level": "warn"}`, "no profiler trace"},
		{`[{"level": "info"}]`, "no profiler trace"},
		{"<html><body>404</body></html>", "holds no memory snapshot"},
		{"Traceback (most recent call last):", "unknown format"},
	} {
		for _, file := range []string{c[0], gzipped(c[0])} {
			message := readError(t, file).Error()
			assert.Contains(t, message, c[1])
			assert.Contains(t, message, "gpumr reads PyTorch's memory snapshots and profiler traces, and CSV")
			assert.NotContains(t, message, "pickle")
		}
	}
}
