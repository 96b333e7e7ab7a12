package main

import (
	"context"
	"encoding/csv"
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/trace"
)

// madeUp measures contenders that take 10 ns (ours) or 15 ns times 1, 9 and 4 in the three rounds, and four times as
// long on the trace "b". Ours need 1.01 times the live peak, and the peers 1.25. A cold pass makes 10 driver
// allocations (ours), 50 (Thrust) or 100, and the first warm pass 10 more. `pool` runs out of memory on "c".
func madeUp(t *testing.T, p plan) (c *comparison, turns []string) {
	p.rounds = 3
	chosen, err := p.choose(contenders(""))
	require.NoError(t, err)
	c = &comparison{plan: p, contenders: chosen, workloads: []*workload{
		{name: "a", set: oneStream}, {name: "b", set: oneStream}, {name: "c", set: manyStreams, streams: 2},
		{name: "streams-4", set: synthetic, streams: 4},
	}}
	for _, w := range c.workloads {
		w.trace, w.ops, w.peakLive = &trace.Trace{}, 1000, 100*units.GiB
	}
	for i, who := range c.contenders {
		c.contenders[i].run = func(_ context.Context, w *workload, tried trial) (sample, error) {
			time, need, cold := 15.0, 125*units.GiB, lineup.Calls{"cudaMalloc": 100, "cudaGetDevice": 999}
			if who.ours {
				time, need, cold = 10, 101*units.GiB, lineup.Calls{"NewPage": 10, "Map": 10, "Grant": 10}
			} else if who.ignoresStreams {
				cold["cudaMalloc"] = 50
			}
			if tried.capacity > 100*units.GiB && tried.capacity < need || who.name == "pool" && w.name == "c" {
				return sample{}, mr.ErrOutOfMemory
			}
			if w.name == "b" {
				time *= 4
			}
			turns = append(turns, who.name)
			s := sample{
				NsPerOp:      time * []float64{1, 9, 4}[len(w.samples[who.name])],
				PeakReserved: int64(need), WarmPeakReserved: int64(need + units.GiB), moved: units.GiB,
				ColdCalls: cold, WarmPasses: tried.warmPasses, WarmCalls: lineup.Calls{"NewPage": 10, "Map": 10},
			}
			if tried.minCapacity {
				s.MinCapacity = need
			}
			return s, nil
		}
	}
	require.NoError(t, c.measure(t.Context(), io.Discard))
	return c, turns
}

func csvOf(t *testing.T, c *comparison) string {
	var text strings.Builder
	require.NoError(t, c.writeCSV(&text))
	_, err := csv.NewReader(strings.NewReader(text.String())).ReadAll()
	require.NoError(t, err, "every row has every column")
	return text.String()
}

func TestTheSummaryGivesMeansOfMedians(t *testing.T) {
	c, turns := madeUp(t, plan{})
	require.Equal(t, "pool", turns[len(turns)-len(c.contenders)], "contenders take turns within a round")
	for _, want := range []string{
		"### 2 workloads on one stream",
		"| `caching` | 10.1 | 10 | 80.0 | 1.010 | 1.020 | 1.010 | 1.010 |",
		"| `rmm-arena` | 22.9 | 100 | 120.0 | – | – | 1.250 | 1.250 |",
		"| `pool` | – | – | – | – | – | – | – |",
		"| `thrust-sync` | (11.2) | (50) | (60.0) |",
	} {
		require.Contains(t, c.summary(), want)
	}
	require.Contains(t, c.headline(), "| Thrust, synchronized pool | 18 | (11) | 120 | 1.26 | 1.25 |")
	require.Equal(t, 2+len(headlineNames), strings.Count(c.headline(), "\n"), "each name is a contender's")
}

func TestTheCSVHasARowForEachRun(t *testing.T) {
	c, _ := madeUp(t, plan{})
	text := csvOf(t, c)
	for _, want := range []string{
		"replay,a,0,1000,107374182400,paged,85899345920,completed,5.74,10,40.0,1.0100,1.0200,1.0100,,\n",
		"replay,b,0,1000,107374182400,paged,109521666048,completed,,,,,,,10.00,1073741824\n",
		"replay,b,0,1000,107374182400,torch-expandable,109521666048,out of memory,,,,,,,,\n",
		"streams,c,2,1000,107374182400,pool,85899345920,out of memory,,,,,,,,\n",
		"synthetic,streams-4,4,1000,107374182400,rmm-arena,85899345920,completed,,,60.0,,,1.2500,,\n",
	} {
		require.Contains(t, text, want)
	}
	onSmallDevices := len(c.in(oneStream)) * len(pagers) * len(smallDeviceFactors)
	require.Equal(t, 1+len(c.workloads)*len(c.contenders)+onSmallDevices, strings.Count(text, "\n"))
}

func TestTargetsAreJudged(t *testing.T) {
	c, _ := madeUp(t, plan{})
	for _, want := range []string{
		"| `caching` | at most 90 driver allocations in a cold pass | met | 10.0 |",
		"| `pool` | warm, at least 4 times as fast as `torch` | **missed** | 1.50 times |",
		"| `paged` | fits a device of 1.02 on every trace | met | 1.010 |",
		"| `paged` | on streams-4, fits a smaller device than any peer, 1.250 | met | 1.010 |",
	} {
		require.Contains(t, c.targetsTable(), want)
	}
}

func TestThePricedJobChargesSettlingOnceAndThrustIsNoRivalOnStreams(t *testing.T) {
	c, _ := madeUp(t, plan{})
	require.InDelta(t, 20*0.087+100*1000*40e-6, pricedJob(c.workloads[0], c.named("caching")), 1e-9)
	for _, want := range []string{
		"half the cheapest peer's: `thrust-sync`, 18.1 ms | **missed** | 0.56: 10.1 ms |",
		"the cheapest peer that knows them: `rmm-pool`, 15.6 ms | met | 0.37: 5.7 ms |",
	} {
		require.Contains(t, c.targetsTable(), want)
	}
}

func TestAPartialRunJudgesOnlyWhatItMeasured(t *testing.T) {
	c, _ := madeUp(t, plan{contenders: []string{"caching"}, noSearch: true})
	require.Equal(t, []target{
		{"caching", "at most 90 driver allocations in a cold pass", "10.0", true},
		{"caching", "reserves at most 1.05 of the live peak", "1.010", true},
		{"caching", "reserves at most 1.20 on several streams", "1.010", true},
	}, c.targets())
	require.NotContains(t, c.summary(), "Smallest device")

	delete(c.workloads[0].samples, "caching")
	require.Contains(t, c.targets(),
		target{"caching", "reserves at most 1.05 of the live peak", "out of memory", false})
}

func TestPublishingKeepsTheProseAndDrawsEveryDot(t *testing.T) {
	c, _ := madeUp(t, plan{})
	root := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(root, "docs"), 0o700))
	write := func(path, text string) {
		require.NoError(t, os.WriteFile(filepath.Join(root, path), []byte(text), 0o600))
	}
	read := func(path string) string {
		text, err := os.ReadFile(filepath.Join(root, path))
		require.NoError(t, err)
		return string(text)
	}
	const above, below = "above\n" + beginMarker, endMarker + "below\n"
	write(pagePath, above+"stale\n"+below)
	write(readmePath, "no markers")
	require.ErrorContains(t, c.publish(t.Context(), root), "README.md lacks the lines")
	write(readmePath, above+"stale\n"+below)
	require.NoError(t, c.publish(t.Context(), root))
	require.Equal(t, above+"\n"+c.summary()+pricesTable()+"\n"+below, read(pagePath))
	require.Equal(t, above+"\n"+c.headline()+"\n"+below, read(readmePath))
	require.Equal(t, csvOf(t, c), read(csvPath))

	var svg struct {
		Dots []string `xml:"circle>title"`
		Bars []string `xml:"rect>title"`
	}
	require.NoError(t, xml.Unmarshal([]byte(read(chartPath)), &svg))
	require.Len(t, svg.Dots, 2*len(c.contenders)-2, "two peers have no reserved peak")
	require.Contains(t, svg.Dots, "paged: 80.0 ns, 1.020×")
	require.Len(t, svg.Bars, 2*len(c.contenders)-1, "one ran out of memory")
	require.Equal(t, "thrust-sync: 11.2 ms", svg.Bars[len(svg.Bars)-1])

	_, _, err := readPages("../..")
	require.NoError(t, err)
}

func TestAPeerMustHaveSeenTheSameWork(t *testing.T) {
	w := &workload{ops: 10, peakLive: 99}
	s, err := parseSample([]byte(`{"ops":10,"peak_live":99,"warm_calls":{"cuMemMap":5}}`), w)
	require.NoError(t, err)
	require.Equal(t, 5, s.WarmCalls.To(sim.CallMap))
	_, err = parseSample([]byte(`{"ops":11,"peak_live":99}`), w)
	require.ErrorContains(t, err, "11 operations")
	_, err = parseSample([]byte(`{"ops":10,"peak_live":99,"error":"out of memory"}`), w)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	_, err = peer(t.TempDir(), "rmm-pool").run(t.Context(), w, trial{})
	require.ErrorContains(t, err, filepath.Join("bin", "rmm"))
}

func TestAMissingFolderOrABadFlagIsNamed(t *testing.T) {
	t.Setenv("GPUMR_PEERS", "")
	require.ErrorContains(t, run(t.Context(), nil, io.Discard, io.Discard), "set GPUMR_PEERS")
	t.Setenv("GPUMR_PEERS", t.TempDir())
	t.Setenv("GPUMR_TRACES", t.TempDir())
	require.ErrorContains(t, run(t.Context(), nil, io.Discard, io.Discard), "performance.md")
	require.ErrorContains(t, run(t.Context(), []string{"-quick"}, io.Discard, io.Discard), "replay")
	require.ErrorContains(t, run(t.Context(), []string{"-contenders=pool,pol"}, io.Discard, io.Discard), `"pol"`)
	require.ErrorContains(t, run(t.Context(), []string{"-rounds=-1"}, io.Discard, io.Discard), "negative")
}

func TestAPeerThatIsStoppedEarlyIsStillChargedForEveryPass(t *testing.T) {
	peers := os.Getenv("GPUMR_PEERS")
	if peers == "" {
		t.Skip("set GPUMR_PEERS to the folder of built peers")
	}
	w := &workload{path: filepath.Join(peers, "traces", "pair.csv")}
	require.NoError(t, w.read(t.Context()))
	const passes = 1 << 30
	s, err := peer(peers, "rmm-pool").run(t.Context(), w, trial{capacity: units.GiB, warmPasses: passes})
	require.NoError(t, err)
	require.Equal(t, passes, s.WarmPasses)
	require.Equal(t, lineup.Calls{"cudaEventRecord": passes * (w.ops / 2)}, s.WarmCalls, "one in every free")
}

func TestQuickRunBesideTheRealPeers(t *testing.T) {
	if os.Getenv("GPUMR_PEERS") == "" || os.Getenv("GPUMR_TRACES") == "" {
		t.Skip("set GPUMR_PEERS and GPUMR_TRACES to the folders of built peers and real traces")
	}
	var output strings.Builder
	require.NoError(t, run(t.Context(), []string{"-quick"}, &output, io.Discard))
	for name, reserved := range map[string]string{"torch": "1.16[34]", "torch-expandable": "1.16[89]"} {
		require.Regexp(t, ",attention,.*,"+name+`,\d+,completed,([\d.]+,){3}`+reserved, output.String(),
			"torch reserves what it did on a GPU, and its expandable segments are on")
	}
	for name, allocations := range map[string]string{
		"rmm-pool": "11", "rmm-pool-whole": "1", "rmm-arena": "1", "rmm-binning": "17", "thrust-sync": "118",
		"torch": "35", "torch-expandable": "161",
	} {
		require.Regexp(t, ",fsdp2-train-3-streams,.*,"+name+`,\d+,completed,[\d.]+,`+allocations+",", output.String(),
			"the peers' driver allocations include those of their constructors")
	}
	require.ErrorContains(t, run(t.Context(), []string{"-traces=pear"}, io.Discard, io.Discard), `unknown trace "pear"`)
}
