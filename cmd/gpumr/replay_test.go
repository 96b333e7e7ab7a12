package main

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/testkit/testtraces"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

const mib = units.MiB

// standIn is a simulator that the command takes for a real GPU.
type standIn struct{ *sim.GPU }

func (standIn) Name() string { return "stand-in" }

func init() { driver.Register(standIn{sim.New(sim.Config{Capacity: 64 * mib, OptIn: true})}) }

func TestReplayWithNoFileRunsGeneratedWorkloads(t *testing.T) {
	out := replayOnSim(t, "")
	require.Zero(t, out.status, out.stderr)
	require.Regexp(t, `(?s)^Device: sim .*80 GiB.*\ntraining \(generated\)\n.*\nserving \(generated\)\n.*on 5 streams`,
		out.stdout)
	for _, name := range lineup.Names() {
		rows := regexp.MustCompile(`\n  ` + name + ` +[\d,]+ +([\d,.]+ ms|no price)` +
			` +[\d.]+ GiB \([\d.]+x\) +[\d,.]+ +[\d.]+\n`)
		require.Len(t, rows.FindAllString(out.stdout, -1), 2, out.stdout)
	}
}

func TestReplayJSONHasTheFixedForm(t *testing.T) {
	keys := []string{
		"trace", "resource", "allocations", "frees", "peak_live", "peak_reserved", "ns_per_op", "driver_calls_per_op",
		"cold_driver_calls", "cold_driver_allocations", "cold_calls_by_name", "cold_modelled_ns", "cold_measured_ns",
		"warm_peak_reserved", "prices",
	}
	lines := decoded[map[string]any](t, replayOnSim(t, smallLog, "--json", "--resource", "paged,async,paged", "-"))
	require.Len(t, lines, 2)
	require.ElementsMatch(t, keys, slices.Collect(maps.Keys(lines[0])))
	require.Subset(t, lines[0], map[string]any{"trace": "stdin", "resource": "paged", "allocations": 2., "frees": 1.,
		"peak_live": 5. * mib, "peak_reserved": 6. * mib, "driver_calls_per_op": 0.})
	require.Subset(t, lines[1], map[string]any{"resource": "async", "driver_calls_per_op": 1.})

	out := replayOnSim(t, smallLog, "--json", "--resource", "paged", "--min-capacity", "-")
	line := decoded[map[string]any](t, out)[0]
	require.ElementsMatch(t, append(keys, "min_capacity"), slices.Collect(maps.Keys(line)))
	require.InEpsilon(t, 6*mib, line["min_capacity"], 0.005)
	require.Contains(t, out.stderr, "Use paged")
}

func TestRunningOutOfMemoryNamesTheRowAndWhatWouldFit(t *testing.T) {
	out := replayOnSim(t, smallLog, "--capacity", "4MiB", "--min-capacity", "-")
	require.Equal(t, exitFailure, out.status)
	for _, name := range lineup.Names() {
		require.Contains(t, out.stderr, "stdin on "+name+": line 3: allocating 3 MiB: out of memory")
	}
	require.Regexp(t, `\n  paged +- +- +out of memory .* 6(\.0\d)? MiB`, out.stdout)
	require.Regexp(t, `\n  Use [a-z ]+: this fits a device of [56]`, out.stdout)
	require.Empty(t, replayOnSim(t, smallLog, "--capacity", "4MiB", "--json", "-").stdout)
}

func TestARecordedRefusalReplaysUnderItsCapButNotALowerOne(t *testing.T) {
	dev, _ := mrtest.Device(t)
	a, b := mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	p, err := pool.New(device.New(dev), pool.Options{MaxSize: 4 * mib})
	require.NoError(t, err)
	defer p.Close()
	var log strings.Builder
	csv := adapt.NewCSV(&log)
	r := adapt.Observe(p, csv)
	three, err := r.Allocate(mr.Layout{Size: 3 * mib}, a)
	require.NoError(t, err)
	_, err = r.Allocate(mr.Layout{Size: 2 * mib}, b)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	require.NoError(t, r.Deallocate(three, mr.Layout{Size: 3 * mib}, b))
	one, err := r.Allocate(mr.Layout{Size: mib}, nil)
	require.NoError(t, err)
	require.NoError(t, p.Deallocate(one, mr.Layout{Size: mib}, nil))
	require.NoError(t, csv.Flush())

	recorded := decoded[statsLine](t, gpumr(t, log.String(), "stats", "--json"))[0]
	require.Equal(t, []int{1, 3}, []int{recorded.Failures, recorded.Streams})
	line := decoded[replayLine](t, replayOnSim(t, log.String(), "--json", "--resource=pool", "--capacity=4MiB", "-"))[0]
	require.Equal(t, []int{2, 1, 3 * mib}, []int{line.Allocations, line.Frees, int(line.PeakLive)})
	out := replayOnSim(t, log.String(), "--resource=pool", "--capacity=2MiB", "-")
	require.Equal(t, exitFailure, out.status)
	require.Contains(t, out.stderr, "line 2: allocating 3 MiB: out of memory")
}

func TestSizesAreExactAndBadSizesAndSpecsAreQuoted(t *testing.T) {
	for text, bytes := range map[string]int{"4GiB": 4 << 30, "2TiB": 2 << 40, "1.5GiB": 3 << 29} {
		for extra, status := range []int{0, exitFailure} {
			log := fmt.Sprintf("Action,Pointer,Size,Stream\nallocate,0x1000,%d,0\n", bytes+extra)
			out := replayOnSim(t, log, "--resource", "direct", "--capacity", text, "-")
			require.Equal(t, status, out.status, out.stderr)
		}
	}
	for _, bad := range []string{strings.Repeat("9", 400), "9000000TiB", "-1", "NaN", "4 potatoes", "", "0"} {
		out := replayOnSim(t, smallLog, "--capacity", bad, "-")
		require.Equal(t, exitUsage, out.status, bad)
		require.Contains(t, out.stderr, `"`+bad+`"`)
	}
	for _, bad := range []string{"sim:9", "sim:-1", "cuda:x", "nope", ""} {
		out := gpumr(t, smallLog, "replay", "--device", bad, "-")
		require.Equal(t, exitFailure, out.status, bad)
		require.Contains(t, out.stderr, `"`+bad+`"`)
		require.Empty(t, out.stdout)
	}
}

func TestReplayOnARealDevice(t *testing.T) {
	replay := func(args ...string) output {
		return gpumr(t, smallLog, append([]string{"replay", "--device=stand-in", "--warm-time=0", "-"}, args...)...)
	}
	var names []string
	for _, line := range decoded[replayLine](t, replay("--json", "--min-capacity")) {
		require.Nil(t, line.DriverCallsPerOp, "a real driver does not count")
		require.GreaterOrEqual(t, *line.MinCapacity, 5*mib)
		names = append(names, line.Resource)
	}
	require.Equal(t, []string{"direct", "pool", "caching"}, names, "what is opt-in must be named")

	capped := replay("--capacity=4MiB", "--resource", strings.Join(lineup.Names(), ","))
	require.Contains(t, capped.stdout, "Device: stand-in:0 (Simulated GPU, 64 MiB, capped at 4 MiB)")
	require.Equal(t, len(lineup.All), strings.Count(capped.stderr, "line 3: allocating 3 MiB: out of memory"))
	require.Contains(t, replay("--capacity=1GiB").stderr, "has only 64 MiB")
	require.Regexp(t, `^gpumr: replaying on \w`, gpumr(t, smallLog, "replay", "--json", "--warm-time=0", "-").stderr)
}

func TestRealTracesReplayOnThePoolWithTheirFigures(t *testing.T) {
	type figures struct {
		Allocations, Frees int
		PeakLive           int64 `json:"peak_live_bytes"`
	}
	replayed := 0
	for name, want := range testtraces.Expected[figures](t) {
		if strings.HasPrefix(name, "replay/") {
			line := decoded[replayLine](t, replayOnSim(t, "", "--json", "--resource=pool", testtraces.Path(t, name)))[0]
			require.Equal(t, want, figures{line.Allocations, line.Frees, line.PeakLive}, name)
			require.GreaterOrEqual(t, line.PeakReserved, line.PeakLive, name)
			replayed++
		}
	}
	require.Equal(t, 16, replayed)
}
