//go:build cgo

package onnxmr_test

// Both benchmarks compare three ways to give the runtime its memory, in one run.

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/mlp"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/profile"
)

var memories = []string{"arena", "shrinking", "gpumr"}

const idleTimeout = time.Second

// A runner runs a model in a session of its own.
type runner func(features []float32)

// runnersOn returns n runners on one kind of memory.
func runnersOn(b *testing.B, memory string, model []byte, n int) (runners []runner) {
	options := newOptions(b)
	var runOptions *ort.RunOptions
	switch memory {
	case "shrinking":
		var err error
		runOptions, err = ort.NewRunOptions()
		require.NoError(b, err)
		b.Cleanup(func() { assert.NoError(b, runOptions.Destroy()) })
		// The binding has no call for this. Its struct holds nothing but the C pointer.
		require.Zero(b, buildABI(b).Call("shrink_after_runs", *(*uintptr)(unsafe.Pointer(runOptions))))
	case "gpumr": // the example's stack
		limited := adapt.Limit(hostPool(b, pool.Options{IdleTimeout: idleTimeout}), 4<<30)
		use(b, adapt.Observe(limited, profile.New(profile.Options{})), options, cmr.Options{})
	}
	for range n {
		session := newSessionOf(b, model, options)
		runners = append(runners, func(features []float32) {
			if _, err := infer(session, features, runOptions); err != nil {
				b.Error(err)
			}
		})
	}
	return runners
}

// BenchmarkWarmInference has the three take turns, so that a busy machine slows them alike, and reports medians. Each
// has several sessions, since two alike differ by a few percent with where their weights happen to lie.
func BenchmarkWarmInference(b *testing.B) {
	const sessions, runsInATurn = 6, 8
	for _, size := range []struct{ width, batch int }{{512, 1}, {512, 32}, {512, 1024}, {64, 1}} {
		b.Run(fmt.Sprintf("width-%d/batch-%d", size.width, size.batch), func(b *testing.B) {
			startRuntime(b)
			input, times := features(size.batch), map[string][]time.Duration{}
			runners := map[string][]runner{}
			for _, memory := range memories {
				runners[memory] = runnersOn(b, memory, mlp.Model(size.width, size.width, size.width), sessions)
				for _, run := range runners[memory] {
					run(input)
				}
			}
			for turn := 0; b.Loop(); turn++ {
				for _, memory := range memories {
					for range runsInATurn {
						start := time.Now()
						runners[memory][turn%sessions](input)
						times[memory] = append(times[memory], time.Since(start))
					}
				}
			}
			median := func(memory string) float64 {
				return float64(slices.Sorted(slices.Values(times[memory]))[len(times[memory])/2])
			}
			b.ReportMetric(median("arena"), "ns/op")
			b.ReportMetric(median("shrinking")/median("arena"), "shrinking/arena")
			b.ReportMetric(median("gpumr")/median("arena"), "gpumr/arena")
		})
	}
}

const childsMemory = "GPUMR_BENCHMARK_MEMORY"

// BenchmarkResident gives each a process of its own, which reports what it has resident after a burst and an idle
// spell.
func BenchmarkResident(b *testing.B) {
	startRuntime(b)
	if memory := os.Getenv(childsMemory); memory != "" {
		burstAndIdle(b, memory)
		return
	}
	idle := map[string]float64{}
	for b.Loop() {
		for _, memory := range memories {
			child := exec.Command(os.Args[0], "-test.run=^$", "-test.bench=^BenchmarkResident$", "-test.benchtime=1x")
			child.Env = append(os.Environ(), childsMemory+"="+memory)
			output, err := child.CombinedOutput()
			require.NoError(b, err, "%s", output)
			idle[memory] = mebibytes(b, output, "VmRSS")
			b.ReportMetric(idle[memory], memory+"-idle-MiB")
			b.ReportMetric(mebibytes(b, output, "VmHWM"), memory+"-peak-MiB")
		}
	}
	b.ReportMetric(idle["gpumr"]/idle["arena"], "gpumr/arena")
	b.ReportMetric(idle["shrinking"]/idle["arena"], "shrinking/arena")
}

// burstAndIdle prints the process's status, with its session still open.
func burstAndIdle(b *testing.B, memory string) {
	run := runnersOn(b, memory, model(), 1)[0]
	var callers sync.WaitGroup
	for caller := range 8 {
		callers.Go(func() {
			for i := range 8 {
				run(features(512 * (1 + (caller+i)%8)))
			}
		})
	}
	callers.Wait()
	run(features(1)) // the arena shrinks only as a run ends, and keeps what that run's output lies in
	time.Sleep(3 * idleTimeout)
	debug.FreeOSMemory() // Go's own garbage would go in a longer spell
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(b, err)
	fmt.Printf("%s", status)
}

func mebibytes(b *testing.B, status []byte, field string) float64 {
	match := regexp.MustCompile(field + `:\s*(\d+) kB`).FindSubmatch(status)
	require.NotNil(b, match, "%s", status)
	kibibytes, err := strconv.ParseFloat(string(match[1]), 64)
	require.NoError(b, err)
	return kibibytes / 1024
}
