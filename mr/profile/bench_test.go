package profile_test

import (
	"math"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/profile"
	"github.com/gpumr/gpumr/mr/trace"
)

// workloads returns the traces in $GPUMR_TRACES, or else a generated one.
func workloads(b *testing.B) (traces []*trace.Trace) {
	paths, err := filepath.Glob(filepath.Join(os.Getenv("GPUMR_TRACES"), "replay", "*.csv.gz"))
	require.NoError(b, err)
	if len(paths) == 0 {
		return []*trace.Trace{trace.GenerateTraining(10)}
	}
	for _, path := range paths {
		file, err := os.Open(path)
		require.NoError(b, err)
		t, err := trace.Read(b.Context(), file, trace.ReadOptions{})
		require.NoError(b, err)
		require.NoError(b, file.Close())
		traces = append(traces, t)
	}
	return traces
}

// BenchmarkReplay gives the geometric mean time of an operation on a paged pool: bare, under an idle observer, and
// under a profile. The three take turns, so that the machine's load falls on them alike.
func BenchmarkReplay(b *testing.B) {
	dev, err := mr.OpenDriver(sim.New(sim.Config{}), 0)
	require.NoError(b, err)
	defer dev.Close()
	traces, logs, rounds := workloads(b), map[string]float64{}, 0.0
	opts := trace.ReplayOptions{WarmPasses: 9, WarmTime: 20 * time.Millisecond}
	for b.Loop() {
		for _, t := range traces {
			p, err := pool.NewPaged(dev, pool.Options{})
			require.NoError(b, err)
			for name, r := range map[string]resource{
				"pool": p, "observed": adapt.Observe(p), "profiled": adapt.Observe(p, profile.New(profile.Options{})),
			} {
				result, err := trace.Replay(b.Context(), t, r, opts)
				require.NoError(b, err)
				logs[name] += math.Log(result.NsPerOp)
			}
			require.NoError(b, p.Close())
			rounds++
		}
	}
	b.ReportMetric(0, "ns/op")
	for name, sum := range logs {
		b.ReportMetric(math.Exp(sum/rounds), name+"-ns/op")
	}
}
