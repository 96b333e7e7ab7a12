package torture

// The soak builds random stacks, and has a few goroutines use each at random, under the simulator's race detector.

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

var (
	soakSeed = flag.Uint64("soak.seed", 1, "the seed of the soak")
	soakOps  = flag.Int("soak.ops", defaultOps, "how many operations the soak does")
)

const (
	// heapSlack is what caches and tables may add to the Go heap once a stack is warm.
	heapSlack = 1 << 20
	// longestPhase keeps the watchdog fed, and the checks for growth frequent.
	longestPhase = 100_000
)

func TestSoak(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(800)) // the heap is tiny, and would be collected without pause
	// More operations make both more rounds and longer ones, in which a slow leak shows.
	rounds := 24 + *soakOps/250_000
	goroutines, heap := runtime.NumGoroutine(), 0
	for round := range rounds {
		random := rand.New(rand.NewPCG(*soakSeed, uint64(round)))
		st := randomStack(random)
		if !t.Run(fmt.Sprint(round), func(t *testing.T) { soak(t, st, random, *soakOps/rounds+1) }) {
			t.Fatalf("the stack was %q; replay with -soak.seed %d -soak.ops %d -run Soak/^%d$",
				st, *soakSeed, *soakOps, round)
		}
		requireGoroutines(t, goroutines)
		if heap == 0 {
			heap = liveHeap()
		}
		require.Less(t, liveHeap(), heap+heapSlack+round<<10, "the heap after round %d", round) // a subtest stays
	}
}

func randomStack(random *rand.Rand) stack {
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	layers := []string{pick("device", "device pool", "device pool", "async", "paged", "paged", "paged", "caching",
		"Spill", "pinned pool", "managed pool", "managed Steer pool", "device StreamOrdered")}
	for range random.IntN(4) {
		layers = append(layers, pick("pool", "route", "StreamOrdered", "MultiStream", "Budget", "Scope", "Observe",
			"Align", "Count", "Fallback", "Guard", "Limit", "Retry", "Watch", "Zero"))
	}
	config := sim.Config{FreeWaits: random.IntN(4) == 0, NoPageAlias: random.IntN(4) == 0}
	return stack{strings.Join(layers, " "), config}
}

// soak uses one stack in phases. Between them nothing is live, and nothing may have grown.
func soak(t *testing.T, st stack, random *rand.Rand, ops int) {
	dog := watchdog(t)
	defer dog.Stop()
	devices, gpu := mrtest.Devices(t, st.config)
	b := &built{dev: devices[0], capacity: 16 << random.IntN(4)}
	require.NoError(t, b.build(st))
	mail := make(chan letter, 8)
	workers := make([]*worker, 1+random.IntN(4))
	for i := range workers {
		workers[i] = &worker{built: b, gpu: gpu, mail: mail, random: rand.New(rand.NewPCG(random.Uint64(), 0))}
	}

	phases, warmHeap := 2+ops/longestPhase, 0
	for phase := range phases {
		dog.Reset(patience)
		var all sync.WaitGroup
		for _, w := range workers {
			all.Go(func() { w.work(ops/phases/len(workers) + 1) })
		}
		all.Wait()
		// The workers check their blocks as they free them. An integrated device that is full has no room for a backup.
		if b.sleeper != nil && phase == 0 && !b.dev.Info().Integrated {
			require.NoError(t, b.sleeper.Sleep(context.Background(), pinned.New(b.dev)))
			require.Zero(t, gpu.Used(0))
			require.NoError(t, b.sleeper.Wake(context.Background()))
		}
		for _, w := range workers {
			w.finish()
			require.NoError(t, errors.Join(w.failure, gpu.Err()))
		}
		require.NoError(t, b.dev.Synchronize(context.Background()))
		require.NoError(t, mr.Trim(context.Background(), b.resource, 0))
		require.Zero(t, gpu.Live().Events+gpu.Live().Streams-idleStreams(st), "%+v", gpu.Live())
		if phase == 0 {
			warmHeap = liveHeap()
		}
		require.Less(t, liveHeap(), warmHeap+heapSlack, "the heap after phase %d", phase)
	}
	require.NoError(t, b.close())
}

// idleStreams counts those that a stack keeps for itself.
func idleStreams(st stack) int { return strings.Count(st.layers, "async") }

func liveHeap() int {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

// requireGoroutines allows for those that have done their work and have yet to end.
func requireGoroutines(t *testing.T, most int) {
	for start := time.Now(); runtime.NumGoroutine() > most; runtime.Gosched() {
		require.Less(t, time.Since(start), patience, "%d goroutines, from %d", runtime.NumGoroutine(), most)
	}
}
