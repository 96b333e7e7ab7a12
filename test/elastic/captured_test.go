package elastic

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestResettingACapturedCacheDoesNotDrainItsBudget(t *testing.T) {
	r := plainRig(t)
	root := must.Get(adapt.NewBudget(gib, adapt.BudgetOptions{}))
	budget := must.Get(adapt.NewBudget(100*mib, adapt.BudgetOptions{Parent: root, Floor: 16 * mib}))
	b := r.growable(adapt.Charge(r.pool, budget), 16*mib, 16*mib, r.a)
	g := r.capture(r.a, func() error { b.Ptr(); return nil })
	for request := range 20 {
		r.resize(b, 0, r.a)
		r.sync()
		assert.Equal(t, 16*mib, budget.Stats().Pending, "the graph holds what request %d has freed", request)
		r.resize(b, 16*mib, r.a)
		assert.Equal(t, [2]int{16 * mib, 16 * mib}, [2]int{budget.Stats().Used, budget.Stats().Live})
	}
	r.resize(b, mib, r.a)
	require.NoError(t, g.Close())
	r.sync()
	assert.Equal(t, [2]int{mib, 0}, [2]int{budget.Stats().Used, budget.Stats().Pending})
}

func TestResettingACapturedCacheTakesNoGoMemory(t *testing.T) {
	r := plainRig(t)
	b := r.growable(r.pool, 16*mib, 16*mib, r.a)
	r.capture(r.a, func() error { b.Ptr(); return nil })
	cycles := func(n int) {
		for range n {
			r.resize(b, 0, r.a)
			r.resize(b, 16*mib, r.a)
		}
	}
	before := heapInUse()
	cycles(4000)
	assert.Less(t, heapInUse()-before, 256*kib)
}

func heapInUse() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

func TestAGraphHoldsABufferThatWasResizedOnItsStream(t *testing.T) {
	for _, neighbour := range []bool{true, false} {
		t.Run(fmt.Sprint("neighbour ", neighbour), func(t *testing.T) {
			r := plainRig(t)
			b := r.make(r.pool, kib, nil)
			if neighbour {
				r.make(r.pool, kib, nil)
			}
			r.resize(b, 4*mib, r.a)
			g := r.capture(r.a, func() error {
				return r.gpu.Launch(r.a.Handle(), sim.Kernel{Writes: []sim.Range{sim.RangeOf(b.Ptr(), 4*mib)}})
			})
			require.NoError(t, b.Free())
			r.trim()
			require.NoError(t, g.Launch(r.a))
		})
	}
}

func TestASleepWaitsForALaunchOnAnotherDevice(t *testing.T) {
	r := newRig(t, sim.Config{Devices: 2}, pool.Options{})
	s := mrtest.Stream(t, r.devs[1])
	b, from := r.filled(r.pool, mib, 1), r.make(device.New(r.devs[1]), mib, nil)
	require.NoError(t, from.Fill(2, nil))
	r.sync()
	g := r.capture(s, func() error { return mr.Copy(b, from, s) })
	r.hold(s)
	require.NoError(t, g.Launch(s))
	r.requireWaits(func(ctx context.Context) error { return r.pool.Sleep(ctx, r.pinned) })
}

func TestAGraphThatHoldsAFreedBlockIsRefusedAsleep(t *testing.T) {
	for _, bare := range []bool{false, true} {
		t.Run(fmt.Sprint("bare ", bare), func(t *testing.T) {
			r := plainRig(t)
			l := mr.Layout{Size: mib}
			var p device.Ptr
			var free func() error
			if bare {
				p = must.Get(r.pool.Allocate(l, r.a))
				free = func() error { return r.pool.Deallocate(p, l, r.a) }
			} else {
				b := r.make(r.pool, mib, r.a)
				p, free = b.Ptr(), b.Free
			}
			g := r.capture(r.a, func() error {
				kernel := sim.Kernel{Writes: []sim.Range{sim.RangeOf(p, mib)}}
				return errors.Join(r.gpu.Launch(r.a.Handle(), kernel), free())
			})
			r.sleep()
			assert.ErrorIs(t, g.Launch(r.a), mr.ErrAsleep)
		})
	}
}
