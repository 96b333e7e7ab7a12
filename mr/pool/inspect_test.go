package pool_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestReadingAPoolChangesNothingThatItDoesLater(t *testing.T) {
	// run makes the same random requests on three streams, which lag at times, and calls look after each.
	run := func(t *testing.T, build maker[device.Ptr], look func(*deviceRig, device.Ptr)) ([]device.Ptr, mr.Stats) {
		r := newRig(t, build, sim.Config{Capacity: 16 << 30}, pool.Options{})
		random, streams := rand.New(rand.NewPCG(1, 2)), []*mr.Stream{r.a, r.b, r.c}
		var addrs []device.Ptr
		var live [3][]device.Ptr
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
				p := r.take((1+random.IntN(3))<<(9+4*random.IntN(5)), streams[on])
				live[on], addrs = append(blocks, p), append(addrs, p)
			}
			look(r, addrs[len(addrs)-1])
		}
		return addrs, r.pool.Stats()
	}
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		wantAddrs, wantStats := run(t, build, func(*deviceRig, device.Ptr) {})
		for name, look := range map[string]func(*deviceRig, device.Ptr){
			"statistics": func(r *deviceRig, _ device.Ptr) { r.pool.Stats(); r.pool.Gauges(); r.pool.Active() },
			"snapshots":  func(r *deviceRig, _ device.Ptr) { adapt.SnapshotOf(r.pool) },
			"look-ups":   func(r *deviceRig, p device.Ptr) { r.pool.Lookup(p + 1) },
		} {
			addrs, stats := run(t, build, look)
			require.Equal(t, wantStats, stats, name)
			require.Equal(t, wantAddrs, addrs, name)
		}
	})
}
