package pool_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// runWatched makes the same random requests on three streams, which lag at times, and calls look after each. It returns
// the size of the pool and the offset of the block in its segment after each allocation, since host addresses vary.
func runWatched[P mr.Pointer](t *testing.T, build maker[P], look func(*rig[P], P)) (placed [][2]int, end mr.Stats) {
	r := newRig(t, build, sim.Config{}, pool.Options{InitialSize: 16 << 20})
	random, streams := rand.New(rand.NewPCG(1, 2)), []*mr.Stream{r.a, r.b, r.c}
	var live [3][]P
	var newest P
	for step := range 600 {
		switch step % 40 {
		case 0:
			r.hold(streams[random.IntN(len(streams))])
		case 20:
			r.gpu.ReleaseAll()
			r.sync()
		}
		on := step / 7 % len(streams)
		if blocks := live[on]; len(blocks) > random.IntN(12) {
			i := random.IntN(len(blocks))
			r.free(blocks[i], streams[on])
			live[on] = slices.Delete(blocks, i, i+1)
		} else {
			newest = r.take((1+random.IntN(3))<<(9+3*random.IntN(5)), streams[on])
			live[on], placed = append(blocks, newest), append(placed, [2]int{
				r.pool.Gauges().Reserved.Current, r.pool.OffsetInSegment(int(newest)),
			})
		}
		look(r, newest)
	}
	return placed, r.pool.Stats()
}

func requireUnchangedByWatching[P mr.Pointer](t *testing.T, build maker[P]) {
	wantPlaced, wantEnd := runWatched(t, build, func(*rig[P], P) {})
	for name, look := range map[string]func(*rig[P], P){
		"statistics": func(r *rig[P], _ P) { r.pool.Stats(); r.pool.Active() },
		"snapshots":  func(r *rig[P], _ P) { adapt.SnapshotOf(r.pool) },
		"look-ups":   func(r *rig[P], p P) { r.pool.Lookup(p + 1) },
	} {
		placed, end := runWatched(t, build, look)
		require.Equal(t, wantEnd, end, name)
		require.Equal(t, wantPlaced, placed, name)
	}
}

func TestReadingAPoolChangesNothingThatItDoesLater(t *testing.T) {
	eachBacking(t, requireUnchangedByWatching)
	t.Run("pinned, where every free is pending", func(t *testing.T) { requireUnchangedByWatching(t, over(pinned.New)) })
}

func TestFinishedFreesCountAsIfTheyWereCollected(t *testing.T) {
	uncollected := 0
	runWatched(t, over(pinned.New), func(r *rig[pinned.Ptr], _ pinned.Ptr) {
		stats := r.pool.Stats()
		count, bytes := r.pool.Active()
		uncollected += r.pool.Gauges().Pending - stats.Pending
		require.NoError(t, r.pool.CollectPending())
		require.Equal(t, r.pool.Stats(), stats)
		wantCount, wantBytes := r.pool.ActiveGauges()
		require.Equal(t, []mr.Gauge{wantCount, wantBytes}, []mr.Gauge{count, bytes})
	})
	require.Positive(t, uncollected)
}
