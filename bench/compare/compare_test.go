package main

import (
	"context"
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// madeUp measures contenders that take 10 ns (ours) or 15 ns times 1, 9 and 4 in the three rounds, and four times as
// long on the trace "b". Ours need 1.01 times the live peak, and the peers 1.25.
func madeUp(t *testing.T) (c *comparison, turns []string) {
	c = &comparison{plan: plan{rounds: 3}, contenders: contenders("")}
	for _, name := range []string{"a", "b", "streams-4"} {
		w := &workload{name: name, real: len(name) == 1, trace: &trace.Trace{}, peakLive: 100 * units.GiB}
		c.workloads = append(c.workloads, w)
	}
	for i, who := range c.contenders {
		c.contenders[i].run = func(_ context.Context, w *workload, j job) (sample, error) {
			time, need := 15.0, 125*units.GiB
			if who.ours {
				time, need = 10, 101*units.GiB
			}
			if j.capacity > 100*units.GiB && j.capacity < need {
				return sample{}, mr.ErrOutOfMemory
			}
			if w.name == "b" {
				time *= 4
			}
			turns = append(turns, who.name)
			time *= []float64{1, 9, 4}[len(w.samples[who.name])]
			return sample{
				NsPerOp: time, PeakReserved: int64(need), MinCapacity: need, mapCalls: 2, moved: units.GiB,
			}, nil
		}
	}
	require.NoError(t, c.measure(t.Context(), io.Discard))
	return c, turns
}

func TestTablesGiveMediansMeansAndVerdicts(t *testing.T) {
	c, turns := madeUp(t)
	require.Equal(t, "pool", turns[len(turns)-len(c.contenders)], "contenders take turns within a round")
	for _, want := range []string{
		"| a | 40.0 | 40.0 | 40.0 | 60.0 |",
		"| **geometric mean** | **80.0** | **80.0** | **80.0** | **120.0** |",
		"| `pool` | at least 4 times as fast as `torch` | **missed** | 1.50 times |",
		"| `paged` | fits a device of 1.02 on every trace | met | 1.010 |",
		"| `paged` | on streams-4, fits a smaller device than any peer, 1.250 | met | 1.010 |",
		"| trace | pool | paged | caching | rmm-pool | rmm-binning |",
		"| b | 2.0 (1 GiB) | out of memory | 2.0 (1 GiB) | out of memory |",
	} {
		require.Contains(t, c.tables(), want)
	}
}

func TestPublishingKeepsTheProseAndDrawsEveryDot(t *testing.T) {
	c, _ := madeUp(t)
	docs := t.TempDir()
	page := filepath.Join(docs, "performance.md")
	require.NoError(t, os.WriteFile(page, []byte("no markers"), 0o600))
	require.ErrorContains(t, c.publish(t.Context(), docs), "lacks the lines")
	require.NoError(t, os.WriteFile(page, []byte("above\n"+beginMarker+"stale\n"+endMarker+"below\n"), 0o600))
	require.NoError(t, c.publish(t.Context(), docs))
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	require.Equal(t, "above\n"+beginMarker+"\n"+c.tables()+endMarker+"below\n", string(text))

	text, err = os.ReadFile(filepath.Join(docs, "performance.svg"))
	require.NoError(t, err)
	var svg struct {
		Dots []string `xml:"circle>title"`
	}
	require.NoError(t, xml.Unmarshal(text, &svg))
	require.Len(t, svg.Dots, 2*len(c.contenders)-2, "two peers have no reserved peak")
	require.Contains(t, svg.Dots, "paged: 80.0 ns, 1.010×")

	_, _, err = readPage("../../docs")
	require.NoError(t, err)
}

func TestAPeerMustHaveSeenTheSameWork(t *testing.T) {
	w := &workload{ops: 10, peakLive: 99}
	s, err := parseSample([]byte(`{"ops":10,"peak_live":99,"driver_calls":{"cuMemMap":0.5}}`), w)
	require.NoError(t, err)
	require.Equal(t, 5.0, s.mapCalls)
	_, err = parseSample([]byte(`{"ops":11,"peak_live":99}`), w)
	require.ErrorContains(t, err, "11 operations")
	_, err = parseSample([]byte(`{"ops":10,"peak_live":99,"error":"out of memory"}`), w)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	_, err = peer(t.TempDir(), "rmm-pool").run(t.Context(), w, job{})
	require.ErrorContains(t, err, filepath.Join("bin", "rmm"))
}

func TestAMissingFolderIsNamed(t *testing.T) {
	t.Setenv("GPUMR_PEERS", "")
	require.ErrorContains(t, run(t.Context(), nil, io.Discard, io.Discard), "set GPUMR_PEERS")
	t.Setenv("GPUMR_PEERS", t.TempDir())
	t.Setenv("GPUMR_TRACES", t.TempDir())
	require.ErrorContains(t, run(t.Context(), nil, io.Discard, io.Discard), "performance.md")
	require.ErrorContains(t, run(t.Context(), []string{"-quick"}, io.Discard, io.Discard), "replay")
}

func TestQuickRunBesideTheRealPeers(t *testing.T) {
	if os.Getenv("GPUMR_PEERS") == "" || os.Getenv("GPUMR_TRACES") == "" {
		t.Skip("set GPUMR_PEERS and GPUMR_TRACES to the folders of built peers and real traces")
	}
	var tables strings.Builder
	require.NoError(t, run(t.Context(), []string{"-quick"}, &tables, io.Discard))
	require.Regexp(t, `\| attention (\| [\d.]+ ){6}\| 1\.164 \| 1\.169 \|\n`, tables.String(),
		"torch reserves what it did on a GPU, and its expandable segments are on")
}
