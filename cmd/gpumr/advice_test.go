package main

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/bytesize"
	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// logOf makes a log of rows such as "allocate a 64", with sizes in MiB.
func logOf(rows ...string) string {
	text := "Action,Pointer,Size,Stream\n"
	for _, row := range rows {
		var action, block string
		var size int
		_, _ = fmt.Sscan(row, &action, &block, &size) // a bad row makes a bad log, which its test shows
		text += fmt.Sprintf("%s,0x%s000,%d,0\n", strings.Replace(action, "refuse", "allocate failure", 1), block, size*mib)
	}
	return text
}

// A profiled is an event of a profile, with sizes in MiB.
type profiled struct {
	name                             string
	addr, bytes, allocated, reserved int
}

func profileOf(events ...profiled) string {
	var list []string
	for i, e := range events {
		list = append(list, fmt.Sprintf(`{"name": "[%s]", "ts": %d, "args": {"Device Type": 1, "Device Id": 0, `+
			`"Addr": %d, "Bytes": %d, "Total Allocated": %d, "Total Reserved": %d}}`,
			e.name, i, e.addr<<40, e.bytes*mib, e.allocated*mib, e.reserved*mib))
	}
	return `{"traceEvents": [` + strings.Join(list, ",") + "]}"
}

func snapshotWithNoHistory(t *testing.T) string {
	spans := []mr.Span{{Addr: 0x1000000, Size: 64 * mib, State: mr.SpanLive}}
	tr, err := trace.FromSnapshot(mr.Snapshot{Segments: []mr.Segment{{Addr: 0x1000000, Size: 64 * mib, Spans: spans}}},
		trace.ReadOptions{})
	require.NoError(t, err)
	return written(t, tr, trace.PyTorchSnapshot)
}

// An adviceCase is a trace, and what its advice must and must not say.
type adviceCase struct {
	file     string
	says     []string
	saysNone string // a regular expression
}

func adviceCases(t *testing.T) map[string]adviceCase {
	const twoStreams = "Action,Pointer,Size,Stream\nallocate,0x1,1073741824,1\nallocate,0x2,1073741824,3\n"
	const anyDevice = `a device of|it takes`
	return map[string]adviceCase{
		"a run that ended at a refusal": {logOf("allocate a 1024", "refuse 0 4096", "free a 1024"), []string{
			"needs a device of at least 5 GiB.", "counts the request for 4 GiB that was refused with 1 GiB live",
			"lower bound: the recorded run ended", "the gain is unknown",
		}, "fits a device"},
		"only a refusal": {logOf("refuse 0 4096"), []string{"at least 4 GiB."}, "fits a device"},
		"several refusals": {logOf("allocate a 64", "refuse 0 512", "allocate b 64", "refuse 0 256"), []string{
			"at least 576 MiB.", "2 refused requests", "was for 512 MiB with 64 MiB live",
		}, "fits a device"},
		"a refusal that was retried": {logOf("allocate a 64", "refuse 0 512", "allocate b 512"), []string{
			"fits a device of 576 MiB,", "not counted twice",
		}, "lower bound|at least|was granted fits"},
		"a refusal that the run did without": {logOf("allocate a 64", "refuse 0 512", "allocate b 64"), []string{
			"at least 576 MiB.", "lower bound: the recorded run went on", "was granted fits a device of 128 MiB",
		}, "ended"},
		"an impossible request": {logOf("allocate a 64", "refuse 0 1073741824"), []string{
			"No device could grant the request for 1 PiB at line 3.", "at least 64 MiB.",
		}, "fits a device|That counts"},
		"only an impossible request": {logOf("refuse 0 1073741824"), []string{"No device could grant"}, anyDevice},
		"a huge refusal": {
			logOf("allocate a 64", "refuse 0 4194304"), []string{"No device fits"}, anyDevice,
		},
		"two streams": {twoStreams, []string{
			"fits a device of 2.10 GiB,", "With pool or paged, the size includes a margin of 5%",
		}, "at least"},
		"a refusal on two streams": {
			twoStreams + "allocate failure,0,1073741824,1\n",
			[]string{"at least 3 GiB."}, "margin",
		},
		"one stream":   {logOf("allocate a 1024", "allocate b 1024"), []string{"fits a device of 2 GiB,"}, "margin"},
		"a huge block": {logOf("allocate a 33554432"), []string{"No device fits: this needs at least 32 TiB"}, anyDevice},
		"no history":   {snapshotWithNoHistory(t), []string{"the peak is unknown"}, anyDevice},
		"unlisted weights": {profileOf(profiled{"memory", 1, 64, 1024, 1030}), []string{
			"fits a device of 1 GiB,", "include 960 MiB", "ran this in 1.01 GiB, so there is no real gain",
		}, "Use |Add "},
		"a roomy allocator": {profileOf(profiled{"memory", 1, 1024, 1024, 2048}), []string{
			"Use ", "ran this in 2 GiB, so the gain is at most 1 GiB (50%)", "it too may fit a smaller device",
		}, "no real gain"},
		"a full device": {profileOf(
			profiled{"memory", 1, 1024, 80_180, 80_400}, profiled{"OutOfMemory", 0, 5060, 80_180, 80_400},
		), []string{
			"at least 83.3 GiB.", "request for 4.94 GiB that was refused with 78.3 GiB live",
			"would have needed up to 83.5 GiB, so there is no real gain",
		}, "Use |enough for"},
		"a fragmented device": {profileOf(
			profiled{"memory", 1, 512, 512, 1024}, profiled{"OutOfMemory", 0, 256, 512, 1024},
		), []string{"at least 768 MiB.", "It held 1 GiB when it refused, and that would have been enough"}, "no real gain"},
	}
}

func TestAdviceClaimsWhatTheFileShows(t *testing.T) {
	for name, c := range adviceCases(t) {
		t.Run(name, func(t *testing.T) {
			out := replayOnSim(t, c.file, "--min-capacity", "--resource=pool,paged", "-").stdout
			advice := out[strings.LastIndex(out, "\n\n"):]
			for _, want := range c.says {
				require.Contains(t, advice, want)
			}
			require.NotRegexp(t, c.saysNone, advice)
		})
	}
}

func TestARefusedRequestIsTriedOnTheResourceAndNotMerelyAdded(t *testing.T) {
	// The peak is 160 MiB, but a pool of chunks cannot use the rest of a chunk that a small block pins.
	log := logOf("allocate a 128", "free a 128", "allocate b 2", "refuse 0 158")
	granted := strings.Replace(log, "allocate failure,0x0000", "allocate,0xc000", 1)
	args := []string{"--json", "--min-capacity", "--resource=pool,paged", "-"}
	got := decoded[replayLine](t, replayOnSim(t, log, args...))
	for i, want := range decoded[replayLine](t, replayOnSim(t, granted, args...)) {
		require.Equal(t, *want.MinCapacity, *got[i].MinCapacity, want.Resource)
		require.True(t, got[i].LowerBound)
		require.False(t, want.LowerBound)
	}
	require.Greater(t, *got[0].MinCapacity, 256*mib)
}

func TestEveryOutputGivesTheSameFiguresAndAdvice(t *testing.T) {
	files := map[string]string{"holes": logOf("allocate a 200", "allocate b 1", "allocate c 200", "free a 200",
		"free c 200", "allocate d 2", "allocate e 1", "allocate f 200", "free b 1", "free d 2", "allocate a 200",
		"allocate c 200", "free c 200")}
	for name, c := range adviceCases(t) {
		files[name] = c.file
	}
	files["serving"] = written(t, trace.GenerateServing(2), trace.RMMLog)

	for name, file := range files {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			status, html, stderr := runReport(t.Context(), file, "-o-")
			require.Zero(t, status, stderr)
			page := dataOfReport(t, html)
			table := replayOnSim(t, file, "--min-capacity", "-").stdout
			require.Equal(t, "\n\n  "+strings.Join(page.Advice, "\n  ")+"\n", table[strings.LastIndex(table, "\n\n"):])

			asJSON := replayOnSim(t, file, "--min-capacity", "--json", "-")
			require.Contains(t, asJSON.stderr, strings.Join(page.Advice, "\n  "))
			lines := map[string]replayLine{}
			if asJSON.status == 0 {
				for _, line := range decoded[replayLine](t, asJSON) {
					lines[line.Resource] = line
				}
			}
			for _, a := range page.Allocators[1:] {
				require.Equal(t, a.PeakReserved, lines[a.Name].PeakReserved, a.Name)
				cell := regexp.MustCompile(`(?m)^  ` + a.Name + `  .*  (-|([\d.]+ \w+) \([\d.]+x\))$`).FindStringSubmatch(table)
				require.NotNil(t, cell, table)
				if a.MinCapacity == 0 {
					require.Equal(t, "-", cell[1])
					continue
				}
				shown, err := bytesize.Parse(cell[2])
				require.NoError(t, err)
				require.Equal(t, []int{a.MinCapacity, a.MinCapacity}, []int{shown, *lines[a.Name].MinCapacity}, a.Name)
			}
		})
	}
}

func TestJSONHasTheSmallestDeviceOfAResourceThatRanOut(t *testing.T) {
	out := replayOnSim(t, smallLog, "--capacity=4MiB", "--min-capacity", "--json", "--resource=paged", "-")
	require.Equal(t, exitFailure, out.status)
	require.Regexp(t, `^\{"trace":"stdin",.*"min_capacity":6291456,"error":"line 3: [^\n]*\}\n$`, out.stdout)
}

func TestASearchEndsAtTheLargestDevice(t *testing.T) {
	// It peaks below the largest device, but a pool of chunks needs far more.
	most := lineup.LargestCapacity / mib
	log := logOf(fmt.Sprint("allocate a ", most*3/4), fmt.Sprint("free a ", most*3/4), "allocate b 2",
		fmt.Sprint("allocate c ", most*7/8))
	out := replayOnSim(t, log, "--min-capacity", "--resource=pool,paged", "-")
	require.Contains(t, out.stderr, "it fits no device of up to "+units.Format(lineup.LargestCapacity))
	require.Regexp(t, `Use paged: this fits a device of 3\.5\d TiB`, out.stdout)
}

func TestStatsAndReplayTellOfRefusalsAndOfAnUnknownPeak(t *testing.T) {
	refused := smallLog + "1,00:00:02.000001,allocate failure,0x0,8388608,0\n"
	const told = "8 MiB with 3 MiB live, at line 5, 2s into the trace"
	require.Contains(t, gpumr(t, refused, "stats").stdout, told)
	require.Contains(t, replayOnSim(t, refused, "--resource=pool", "-").stdout, told)

	again := refused + "1,00:00:03.000001,allocate failure,0x0,1048576,0\n"
	require.Regexp(t, `refused +2 requests\n +the worst: `+told+`\n +the last: 1 MiB`, gpumr(t, again, "stats").stdout)
	line := decoded[statsLine](t, gpumr(t, again, "stats", "--json"))[0]
	require.Equal(t, []string{"line 5", "line 6"}, []string{line.WorstFailure.Place, line.LastFailure.Place})

	snapshot := snapshotWithNoHistory(t)
	stats := gpumr(t, snapshot, "stats")
	require.Regexp(t, `peak live +unknown\n`, stats.stdout)
	require.NotContains(t, stats.stdout, "peak reserved")
	require.Contains(t, stats.stderr, "_record_memory_history")
	replayed := decoded[replayLine](t, replayOnSim(t, snapshot, "--json", "--min-capacity", "-"))[0]
	require.True(t, replayed.PeakUnknown)
	require.Nil(t, replayed.MinCapacity)
}
