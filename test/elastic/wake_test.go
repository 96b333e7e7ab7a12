package elastic

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/trace"
)

func TestAWakeKeepsFreeMemoryUsableAtTheCap(t *testing.T) {
	for _, size := range []int{64 * mib, 8 * gib} {
		for _, sleeps := range []bool{false, true} {
			t.Run(fmt.Sprint(size/mib, " MiB, sleeps ", sleeps), func(t *testing.T) {
				r := newRig(t, sim.Config{}, pool.Options{MaxSize: size})
				var blocks []*buffer
				n := min(size/(2*mib), 128)
				for range n {
					blocks = append(blocks, r.make(r.pool, size/n, r.a))
				}
				if sleeps {
					require.NoError(t, r.pool.Sleep(t.Context(), nil))
					r.wake()
				}
				for i := 0; i < n; i += 2 {
					require.NoError(t, blocks[i].Free())
				}
				r.sync()
				r.make(r.pool, size/4, r.a)
			})
		}
	}
}

func TestWakesWhosePressureCallbacksSleepEachOtherDoNotDeadlock(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, pool.Options{})
	pools := []*pool.Pool[device.Ptr]{r.pool, r.paged(pool.Options{})}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var both, wakes sync.WaitGroup
	both.Add(2)
	for i, p := range pools {
		r.make(p, 150*mib, r.a)
		require.NoError(t, p.Sleep(ctx, nil))
		meet := sync.OnceFunc(func() { both.Done(); both.Wait() })
		p.OnPressure(func(int) bool { meet(); _ = pools[1-i].Sleep(ctx, nil); return false })
	}
	r.make(device.New(r.dev), 150*mib, nil)
	for _, p := range pools {
		wakes.Go(func() { _ = p.Wake(ctx) })
	}
	wakes.Wait()
	require.NoError(t, ctx.Err(), "only the deadline ended the wait")
}

func TestAWakeDoesNotStrandWhatWasFreed(t *testing.T) {
	r := newRig(t, sim.Config{}, pool.Options{})
	var holes []*buffer
	for range 1000 {
		r.make(r.pool, 2*mib, r.a)
		holes = append(holes, r.make(r.pool, 8*mib, r.a))
	}
	require.NoError(t, r.pool.Sleep(t.Context(), nil))
	for _, b := range holes {
		require.NoError(t, b.Free())
	}
	r.wake()
	r.trim()
	assert.LessOrEqual(t, r.gpu.Used(0)/mib, 2*2000)
}

func TestAWakeThatFallsBackMapsOnlyItsOwnAddresses(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 2 * gib}, pool.Options{})
	var holes []*buffer
	for range 300 {
		r.make(r.pool, 2*mib, r.a)
		holes = append(holes, r.make(r.pool, 2*mib, r.a))
	}
	cache := r.growable(r.pool, mib, gib, r.a)
	require.NoError(t, r.pool.Sleep(t.Context(), nil))
	for _, b := range holes {
		require.NoError(t, b.Free())
	}
	// As other goroutines might during the wake: one frees the cache, and one takes the room for the holes.
	once := sync.OnceFunc(func() {
		assert.NoError(t, cache.Free())
		r.make(device.New(r.dev), 2*gib-620*mib, nil)
	})
	defer r.pool.WatchSegments(func(mr.SegmentChange) { once() })()
	require.NoError(t, r.pool.Wake(t.Context()))
}

func TestAWakeRefusesABackupThatItsScopeHasEnded(t *testing.T) {
	r := plainRig(t)
	r.filled(r.pool, mib, 1)
	scope := adapt.NewScope(r.pinned, nil)
	require.NoError(t, r.pool.Sleep(t.Context(), scope))
	must.Get(scope.End())
	require.ErrorIs(t, r.pool.Wake(t.Context()), mr.ErrClosed)
	r.requireAsleep()
}

func TestAPoolStopsFollowingOneThatItHasNoMemoryOf(t *testing.T) {
	r := plainRig(t)
	small := must.Get(pool.NewPaged(r.dev, pool.Options{}))
	routed := must.Get(pool.Route(r.pool, pool.Bin[device.Ptr]{MaxSize: 4 * mib, Resource: small}))
	top := must.Get(pool.New(routed, pool.Options{}))
	r.atEnd(top.Close)
	require.NoError(t, r.make(top, mib, r.a).Free())
	require.NoError(t, top.Trim(t.Context(), 0))
	require.NoError(t, small.Sleep(t.Context(), nil))
	require.NoError(t, small.Close())
	r.make(top, 8*mib, r.a) // from r.pool, which is awake
}

func TestASnapshotOfASleepingPoolHasItsReservedBytes(t *testing.T) {
	r := plainRig(t)
	o := adapt.Observe[device.Ptr](r.pool)
	defer o.AttachWithSegments(adapt.NewHistory(adapt.HistoryOptions{}))()
	r.make(o, 8*mib, r.a)
	require.NoError(t, r.pool.Sleep(t.Context(), r.pinned))
	got := must.Get(trace.FromSnapshot(adapt.SnapshotOf[device.Ptr](o), trace.ReadOptions{})).Summary()
	assert.Equal(t, [3]int64{0, 8 * mib, 0}, [3]int64{got.InitialReserved, got.PeakReserved, got.FinalReserved})
	require.NoError(t, r.pool.Wake(t.Context()))
	var file bytes.Buffer
	must.Do(trace.WriteSnapshot(t.Context(), &file, adapt.SnapshotOf[device.Ptr](o)))
	got = must.Get(trace.Read(t.Context(), &file, trace.ReadOptions{})).Summary()
	assert.Equal(t, [3]int64{0, 8 * mib, 8 * mib}, [3]int64{got.InitialReserved, got.PeakReserved, got.FinalReserved})
}
