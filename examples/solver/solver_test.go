package main

import (
	"context"
	"log"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func Example() {
	if err := run(context.Background(), "sim", 35, os.Stdout); err != nil {
		log.Fatal(err)
	}
	// Output:
	// after 35 steps the pulse is at cell 12288
	// 71 blocks, 128 KiB live at the peak, 0 stream waits
}

func startSolver(t *testing.T, dev *mr.Device) (s *solver, advance func(steps int)) {
	s, err := newSolver(dev)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	require.NoError(t, err)
	return s, func(steps int) {
		for range steps {
			require.NoError(t, s.step(t.Context()))
		}
	}
}

func TestHaloReachesTheHost(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		s, advance := startSolver(t, g.Device(0))
		for _, lap := range []struct {
			steps int
			want  float32
		}{{cells / haloCells, 1}, {1, 0}} {
			advance(lap.steps)
			require.NoError(t, s.transfer.Synchronize(t.Context()))
			assert.Equal(t, slices.Repeat([]float32{lap.want}, haloCells), mr.Elements(s.boundary))
		}
	})
}

// poolAllocations counts the Go allocations made so far in the pool's calls, bar the simulator's own.
func poolAllocations() (n int64) {
	runtime.GC()
	runtime.GC() // a profile lags by up to two cycles
	count, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, 2*count+1000)
	count, _ = runtime.MemProfile(records, true)
	for _, record := range records[:count] {
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			if strings.Contains(frame.Function, "/sim.") {
				break
			}
			if strings.Contains(frame.Function, "/mr/pool.") {
				n += record.AllocObjects
				break
			}
		}
	}
	return n
}

func TestSteadyStateNeitherGrowsNorAllocates(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	gpu := sim.New(sim.Config{})
	dev, err := mr.OpenDriver(gpu, 0)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, dev.Close()) })
	s, advance := startSolver(t, dev)
	// The test, and not the scheduler, says how far the streams lag.
	runAheadBy := func(steps int) {
		compute, transfer := gpu.Hold(s.compute.Handle()), gpu.Hold(s.transfer.Handle())
		advance(steps)
		compute()
		transfer()
		require.NoError(t, dev.Synchronize(t.Context()))
	}
	require.NoError(t, dev.Synchronize(t.Context()))
	cold := poolAllocations()
	for range 125 { // until the halos have been through the whole pool
		runAheadBy(runAhead)
	}
	warm, allocations := s.pool.Stats(), poolAllocations()
	require.Greater(t, allocations, cold, "warming up shows that allocations are seen")
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		runAheadBy(1 + random.IntN(runAhead))
	}
	assert.Equal(t, allocations, poolAllocations())
	assert.Equal(t, warm.Reserved, s.pool.Stats().Reserved)
	assert.Zero(t, s.pool.Stats().StreamWaits)
}
