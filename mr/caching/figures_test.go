package caching_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// everyBacking is eachBacking with the driver's own pool.
func everyBacking(t *testing.T, test func(t *testing.T, backing caching.Backing)) {
	eachBacking(t, test)
	t.Run("async", func(t *testing.T) { test(t, caching.Async) })
}

// cycle allocates a block, frees it, and empties the cache.
func (r rig) cycle(t *testing.T, size int, s *mr.Stream) {
	t.Helper()
	_, free := take(t, r.allocator, size, s)
	free()
	require.NoError(t, r.EmptyCache(t.Context()))
}

// captureScratch returns a private pool with one open graph, which uses size bytes of scratch.
func (r rig) captureScratch(t *testing.T, size int) *pool.Private[devicePtr] {
	t.Helper()
	private, err := pool.NewPrivate(r.allocator, pool.PrivateOptions{})
	require.NoError(t, err)
	graph, err := r.s.Capture(func() error {
		buf, err := mr.Make[byte](private, size, r.s)
		return errors.Join(err, buf.Free())
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(private.Close(), graph.Close())) })
	return private
}

func TestPeaksAndTotalsAreRightThoughNobodyLooked(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		// Each way of allocating has its own counts, whose peaks must not be added up.
		r.cycle(t, 40*mib, r.s)
		r.cycle(t, 30*mib, nil)
		r.SetCaching(false)
		r.cycle(t, 20*mib, r.s)
		r.SetCaching(true)
		r.cycle(t, 10*mib, r.s)

		s := r.Stats()
		assert.Equal(t, mr.Gauge{Peak: 1, Added: 4, Removed: 4}, s.Blocks)
		assert.Equal(t, mr.Gauge{Peak: 40 * mib, Added: 100 * mib, Removed: 100 * mib}, s.Live)
		assert.Equal(t, s.Live, s.Allocated)
		assert.Equal(t, r.gpu.Peak(0), s.Reserved.Peak)
		assert.GreaterOrEqual(t, s.Reserved.Added, 100*mib)
		assert.Equal(t, s.Reserved.Added, s.Reserved.Removed)
		assert.Subset(t, r.TorchStats(), map[string]int{"active.all.peak": 1, "active_bytes.all.peak": 40 * mib})

		mr.ResetStats(r.allocator, mr.Peaks|mr.Totals)
		assert.Zero(t, r.Stats())
	})
}

func TestCachedAndUncachedBlocksThatAreLiveTogetherShareAPeak(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		r.SetCaching(false)
		_, free := take(t, r.allocator, 20*mib, r.s)
		r.SetCaching(true)
		r.cycle(t, 10*mib, r.s)
		free()
		r.cycle(t, 24*mib, r.s)
		assert.Equal(t, 30*mib, r.Stats().Live.Peak)
		assert.Equal(t, r.gpu.Peak(0), r.Stats().Reserved.Peak)
	})
}

func TestNotingAPeakAsksNothingAboutPendingFrees(t *testing.T) {
	gpu := sim.New(sim.Config{})
	m, err := caching.OpenDriver(gpu, caching.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	pinned := m.Pinned()
	pinned.SetCaching(false)
	_, freeUncached := take(t, pinned, mib, nil)
	defer freeUncached()
	pinned.SetCaching(true)
	const streams = 32
	for range streams {
		s := mrtest.Stream(t, pinned.Device())
		defer gpu.Hold(s.Handle())()
		_, free := take(t, pinned, 512, s)
		free()
	}
	before := gpu.Calls()
	_, free := take(t, pinned, 512, nil)
	defer free()
	assert.Less(t, gpu.Calls()-before, streams/2)
}

func TestThePeakOfActiveBlocksOutlastsTheirWork(t *testing.T) {
	want := map[string]int{
		"allocation.all.peak": 1, "allocated_bytes.all.peak": mib,
		"active.all.peak": 3, "active_bytes.all.peak": 3 * mib,
		"active.all.current": 0, "active_bytes.all.freed": 3 * mib,
	}
	t.Run("pinned", func(t *testing.T) {
		gpu := sim.New(sim.Config{})
		m, err := caching.OpenDriver(gpu, caching.Options{})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, m.Close()) })
		s := mrtest.Stream(t, m.Pinned().Device())
		release := gpu.Hold(s.Handle())
		for range 3 {
			_, free := take(t, m.Pinned(), mib, s)
			free()
		}
		release()
		require.NoError(t, m.EmptyCache(t.Context()))
		assert.Subset(t, m.Pinned().TorchStats(), want)
		mr.ResetStats(m.Pinned(), mr.Peaks)
		assert.Zero(t, m.Pinned().TorchStats()["active_bytes.all.peak"])
	})
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		var graphs []*mr.Graph
		for range 3 {
			graphs = append(graphs, r.freeInCapture(t, mib))
		}
		assert.Equal(t, 3*mib, r.Stats().Pending)
		for _, graph := range graphs {
			require.NoError(t, graph.Close())
		}
		assert.Subset(t, r.TorchStats(), want)
	})
}

// freeInCapture returns an open graph that holds a freed block.
func (r rig) freeInCapture(t *testing.T, size int) *mr.Graph {
	t.Helper()
	_, free := take(t, r.allocator, size, r.s)
	graph, err := r.s.Capture(func() error { free(); return nil })
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, graph.Close()) })
	return graph
}

func TestDriverCallsAreCountedAsPyTorchDoes(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		r.cycle(t, 40*mib, r.s)
		r.SetCaching(false)
		r.cycle(t, mib, r.s)
		calls := r.gpu.CallsTo
		assert.Subset(t, r.TorchStats(), map[string]int{
			"num_device_alloc": calls(sim.CallAlloc) + calls(sim.CallMap) + calls(sim.CallAllocAsync),
			"num_device_free":  calls(sim.CallFree) + calls(sim.CallUnmap) + calls(sim.CallFreeAsync),
		})
	})
}

func TestOnlyARefusalThatWaitingCannotCureIsAnOutOfMemory(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, smallDevice, caching.Options{Backing: backing})
		other := mrtest.Stream(t, r.Device())
		p, free := take(t, r.allocator, 40*mib, r.s)
		release := r.gpu.Hold(other.Handle())
		require.NoError(t, r.UseOn(p, other))
		free()
		refusal := r.figuresOfRefusal(t, 40*mib)
		release()
		require.NoError(t, refusal.Wait(t.Context()))
		assert.Subset(t, r.TorchStats(), map[string]int{"num_ooms": 0, "num_sync_all_streams": 1})

		require.NoError(t, r.SetMemoryFraction(0.5))
		_, err := r.Observer().Label("view").Allocate(mr.Layout{Size: 50 * mib}, r.s)
		require.ErrorIs(t, err, mr.ErrOutOfMemory)
		assert.Subset(t, r.TorchStats(), map[string]int{"num_ooms": 1, "num_oom_rejections": 1})
		assert.Equal(t, 2, r.Stats().Failures)
		mr.ResetStats(r.allocator, mr.Totals)
		assert.Subset(t, r.TorchStats(), map[string]int{"num_ooms": 0, "num_sync_all_streams": 0})
		assert.Zero(t, r.Stats().Failures)
	})
}

func TestEachPrivatePoolHasItsReservedBytes(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		key := func(p *pool.Private[devicePtr], figure string) string {
			return fmt.Sprintf("reserved_bytes_by_private_pools.0_%d.all.%s", p.Number(), figure)
		}
		busy := r.captureScratch(t, 8*mib)
		idle, err := pool.NewPrivate(r.allocator, pool.PrivateOptions{})
		require.NoError(t, err)
		buf, err := mr.Make[byte](idle, 4*mib, nil)
		require.NoError(t, errors.Join(err, buf.Free(), r.EmptyCache(t.Context())))
		assert.Subset(t, r.TorchStats(), map[string]int{
			key(busy, "current"): 8 * mib, key(idle, "current"): 0,
			key(idle, "peak"): 4 * mib, key(idle, "freed"): 4 * mib,
		})
		mr.ResetStats(r.allocator, mr.Peaks)
		assert.Subset(t, r.TorchStats(), map[string]int{key(busy, "peak"): 8 * mib, key(idle, "peak"): 0})
		require.NoError(t, idle.Close())
		assert.NotContains(t, r.TorchStats(), key(idle, "current"))
	})
}

func TestCacheInfoFindsTheLargestBlockOfAnyStreamOrPool(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, smallDevice, caching.Options{Backing: backing})
		largest := func(atLeast int) int {
			size, err := r.CacheInfo(atLeast)
			require.NoError(t, err)
			return size
		}
		assert.Equal(t, 64*mib, largest(0))
		assert.Equal(t, 1, largest(1))

		r.captureScratch(t, 10*mib)
		assert.Equal(t, 10*mib, largest(1))
		assert.Equal(t, 64*mib-r.gpu.Used(0), largest(0))
		_, free := take(t, r.allocator, 40*mib, mrtest.Stream(t, r.Device()))
		free()
		assert.InDelta(t, 40*mib, largest(0), 2*mib)
		assert.Equal(t, 50*mib, largest(50*mib))

		_, err := r.CacheInfo(-1)
		assert.ErrorIs(t, err, mr.ErrInvalidLayout)
		r.gpu.Inject(sim.Fault{Call: sim.CallFreeMemory})
		_, err = r.CacheInfo(0)
		assert.Error(t, err)
	})
}

func TestTheCollectionThresholdFollowsTheMemoryFraction(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{Capacity: 400 * mib},
			caching.Options{Backing: backing, Settings: "garbage_collection_threshold:0.5"})
		require.NoError(t, r.SetMemoryFraction(0.25))
		_, free := take(t, r.allocator, 20*mib, r.s)
		free()
		require.NoError(t, r.s.Synchronize(t.Context()))
		take(t, r.allocator, 40*mib, nil)
		assert.LessOrEqual(t, r.gpu.Peak(0), 50*mib)
		assert.Equal(t, 50*mib, r.Snapshot(caching.SnapshotOptions{}).Settings[0].SoftLimit)
		assert.Empty(t, r.notices.String())
	})
}

func TestABlockWhoseFreeIsPutOffIsPendingWithItsRounding(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		other := mrtest.Stream(t, r.Device())
		_, freeFirst := take(t, r.allocator, 100, r.s)
		p, free := take(t, r.allocator, 1000, r.s)
		defer r.gpu.Hold(other.Handle())()
		require.NoError(t, r.UseOn(p, other))
		free()
		assert.Equal(t, []int{256, 1024}, []int{r.Stats().Allocated.Current, r.Stats().Pending})
		freeFirst()
		assert.Zero(t, r.Stats().Allocated.Current)
	})
}

func TestUncachedBlocksLeaveThePoolsPeaksAloneAndAddToTheAllocators(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		r.cycle(t, 40*mib, r.s)
		r.SetCaching(false)
		_, freeUncached := take(t, r.allocator, 20*mib, r.s)
		r.SetCaching(true)
		r.cycle(t, 30*mib, r.s)
		freeUncached()

		p, _ := mr.As[*pool.Pool[devicePtr]](r.allocator)
		assert.Equal(t, []int{40 * mib, 50 * mib}, []int{p.Stats().Live.Peak, r.Stats().Live.Peak})
	})
}
