//go:build !race

// These replays run on one goroutine, where the race detector would only cost time.

package pool_test

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testtraces"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/trace"
)

// overhead replays a workload on a device of room times its live peak, and returns the reserved peak over the live one.
func overhead(t *testing.T, build maker[device.Ptr], workload *trace.Trace, room float64, warmPasses int) float64 {
	peak := float64(workload.Summary().PeakLive)
	dev, err := mr.OpenDriver(sim.New(sim.Config{Capacity: int(room * peak)}), 0)
	require.NoError(t, err)
	defer dev.Close()
	p, err := build(dev, pool.Options{})
	require.NoError(t, err)
	defer p.Close()
	_, err = trace.Replay(t.Context(), workload, p, trace.ReplayOptions{WarmPasses: warmPasses})
	require.NoError(t, err)
	return float64(p.Stats().Reserved.Peak) / peak
}

func TestRealWorkloadsNeedLittleMoreThanTheirLivePeak(t *testing.T) {
	names, err := filepath.Glob(filepath.Join(testtraces.Path(t, "replay"), "*.csv.gz"))
	require.NoError(t, err)
	var count, logPaged, logChunked float64
	for _, name := range names {
		file, err := os.Open(name)
		require.NoError(t, err)
		workload, err := trace.Read(t.Context(), file, trace.ReadOptions{Name: filepath.Base(name)})
		require.NoError(t, err)
		require.NoError(t, file.Close())
		summary := workload.Summary()
		if summary.PeakLive < 100*mib {
			continue
		}
		count++
		logPaged += math.Log(overhead(t, paged, workload, 2, 0))
		logChunked += math.Log(overhead(t, chunked, workload, 2, 0))
		t.Run(filepath.Base(name), func(t *testing.T) {
			overhead(t, paged, workload, 1.02, min(20_000/summary.Allocations, 15))
		})
	}
	assert.LessOrEqual(t, math.Exp(logPaged/count), 1.05)
	assert.LessOrEqual(t, math.Exp(logChunked/count), 1.155)
}

func TestServingOnSeveralStreamsStopsGrowing(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		assert.Less(t, overhead(t, build, trace.GenerateServing(200), 10, 5), 1.7)
	})
}
