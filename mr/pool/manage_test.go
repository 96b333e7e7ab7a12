package pool_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestTrimWaitsForQueuedWorkUntilItsDeadline(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		onSecond := func(dev *mr.Device, opts pool.Options) (*pool.Pool[device.Ptr], error) {
			second, err := mr.OpenDriver(dev.Backend(), 1)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, second.Close()) })
			return build(second, opts)
		}
		r := newRig(t, onSecond, sim.Config{Devices: 2}, pool.Options{})
		s := r.stream(1)
		release := r.freeBusy(r.take(40*mib, s), s)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		require.ErrorIs(t, r.devs[0].Do(func() error { return r.pool.Trim(ctx, 0) }), context.DeadlineExceeded)
		assert.Equal(t, 40*mib, r.gpu.Used(1))
		release()
		r.trim()
		assert.Zero(t, r.gpu.Used(1))
	})
}

func TestTrimKeepsWhatItIsAskedToAndTakesFromTheMiddle(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		for _, p := range r.takeMany(5, 4*mib, r.a)[1:4] {
			r.free(p, r.a)
		}
		require.NoError(t, r.pool.Trim(t.Context(), 13*mib))
		assert.Equal(t, 12*mib, r.gpu.Used(0))

		for _, call := range []sim.Call{sim.CallFree, sim.CallReleasePage} {
			defer r.gpu.Inject(sim.Fault{Call: call})()
		}
		require.Error(t, r.pool.Trim(t.Context(), 0))
		r.trim()
		assert.Equal(t, 8*mib, r.gpu.Used(0))
		assert.ErrorIs(t, r.pool.Trim(t.Context(), -1), mr.ErrInvalidLayout)
	})
}

func statisticsAddUp[P mr.Pointer](t *testing.T, build maker[P]) {
	r := capped(t, build, 2*mib)
	check := func() {
		t.Helper()
		s, live, spans := r.pool.Stats(), 0, map[mr.SpanState]int{}
		for _, l := range r.live {
			live += l.Size
		}
		for _, segment := range r.pool.Segments() {
			for _, span := range segment.Spans {
				spans[span.State] += span.Size
			}
		}
		assert.Equal(t, []int{live, len(r.live)}, []int{s.Live.Current, s.Blocks.Current})
		assert.GreaterOrEqual(t, min(s.Pending, s.Cached, s.Fragmented, s.LargestFree), 0)
		assert.Equal(t, r.gpu.Used(0)+r.gpu.Live().HostBytes, s.Reserved.Current)
		assert.Equal(t, []int{s.Allocated.Current, s.Pending, s.Cached},
			[]int{spans[mr.SpanLive], spans[mr.SpanPending], spans[mr.SpanCached]})
	}
	sides := []P{r.take(1000, r.a), r.take(3000, r.a), r.take(5000, r.a)}
	for _, i := range []int{0, 2, 1} {
		check()
		r.free(sides[i], r.a)
	}
	release := r.freeBusy(r.take(100, r.a), r.a)
	check()
	release()
	r.sync()
	assert.Nil(t, r.refused(3*mib, r.a).Wait)
	check()
	r.trim()

	s := r.pool.Stats()
	s.HostWaits = 0
	gone := func(peak, total int) mr.Gauge { return mr.Gauge{Peak: peak, Added: total, Removed: total} }
	assert.Equal(t, mr.Stats{
		Blocks: gone(3, 4), Live: gone(9000, 9100), Allocated: gone(9216, 9472),
		Reserved: gone(2*mib, 2*mib), Segments: gone(1, 1), Failures: 1, MapCalls: r.gpu.CallsTo(sim.CallMap),
		UnmapCalls: r.gpu.CallsTo(sim.CallUnmap),
	}, s)
}

func TestStatisticsAddUpAfterEveryStep(t *testing.T) {
	eachBacking(t, statisticsAddUp[device.Ptr])
	statisticsAddUp(t, over(pinned.New))
}

func TestStatisticsStartAfresh(t *testing.T) {
	r := capped(t, chunked, 0)
	x := r.takeMany(3, 100, r.a)
	r.free(x[0], r.a)
	r.pool.ResetStats(mr.Totals)
	r.free(x[1], r.a)
	assert.Equal(t, mr.Gauge{Current: 100, Peak: 300, Removed: 100}, r.pool.Stats().Live)
	r.pool.ResetStats(mr.Peaks)
	r.take(50, r.a)
	assert.Equal(t, mr.Gauge{Current: 150, Peak: 150, Added: 50, Removed: 100}, r.pool.Stats().Live)
	assert.Equal(t, r.pool.Stats().Cached, r.pool.Stats().Fragmented)
}

func TestLookupFindsABlockFromInside(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		r.takeMany(3, 3*mib, r.a)
		for _, align := range []int{0, 8, 4096, 4 * mib} {
			l := mr.Layout{Size: 1000, Align: align}
			p, err := r.pool.Allocate(l, r.a)
			require.NoError(t, err)
			assert.Zero(t, int(p)%l.Alignment())
			block, _ := r.pool.Lookup(p + 999)
			assert.Equal(t, mr.Block[device.Ptr]{Ptr: p, Layout: l}, block)
			for _, outside := range []device.Ptr{p + 1000, 1, 1 << 62} {
				_, found := r.pool.Lookup(outside)
				assert.False(t, found)
			}
			require.ErrorIs(t, r.pool.Deallocate(p, mr.Layout{Size: 1000, Align: 512}, r.a), mr.ErrInvalidLayout)
			require.NoError(t, mr.Free(r.pool, p, r.a))
		}
	})
}

func TestABlockGrowsIntoItsFreeNeighbour(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	p, err := pool.New(pinned.New(dev), pool.Options{})
	require.NoError(t, err)
	s, l := mrtest.Stream(t, dev), mr.Layout{Size: 100, Align: 64}
	x, _ := p.Allocate(l, s)
	y, _ := p.Allocate(l, s)
	grows := func(size int) bool {
		grew, err := p.Grow(x, l, size, s)
		if require.NoError(t, err); grew {
			l.Size = size
		}
		return grew
	}
	assert.True(t, grows(256), "into its own padding")
	assert.False(t, grows(257), "the neighbour is live")
	release := gpu.Hold(s.Handle())
	require.NoError(t, mr.Free(p, y, s))
	assert.False(t, grows(257), "the neighbour is pending")
	release()
	require.NoError(t, errors.Join(s.Synchronize(t.Context()), p.Trim(t.Context(), 0)))
	assert.True(t, grows(mib))
	assert.False(t, grows(3*mib), "the chunk ends")
	assert.Equal(t, mib, p.Stats().Live.Current)

	_, err = p.Grow(x, l, 1, s)
	require.ErrorIs(t, err, mr.ErrInvalidLayout)
	_, err = p.Grow(y, l, 2*mib, s)
	require.ErrorIs(t, err, mr.ErrInvalidPointer)
	assert.NoError(t, errors.Join(p.Check(), p.Deallocate(x, l, s), p.Close()))
}

func TestTheCapChangesWhileThePoolRuns(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, sim.Config{}, pool.Options{InitialSize: 4 * mib, MaxSize: 4 * mib})
		assert.Equal(t, 4*mib, r.gpu.Used(0))
		assert.Nil(t, r.refused(8*mib, r.a).Wait)
		require.NoError(t, r.pool.SetMaxSize(0))
		assert.Zero(t, r.pool.MaxSize())
		x := r.take(8*mib, r.a)
		require.NoError(t, r.pool.SetMaxSize(2*mib))
		assert.Equal(t, 2*mib, r.pool.MaxSize())
		r.free(x, r.a)
		r.take(8*mib, r.a)
		assert.Nil(t, r.refused(8*mib, r.a).Wait)
		assert.ErrorIs(t, r.pool.SetMaxSize(-1), mr.ErrInvalidLayout)
	})
}

func TestHeadroomIsLeftOnTheDevice(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, sim.Config{Capacity: 64 * mib}, pool.Options{Headroom: 16 * mib})
		r.take(48*mib, r.a)
		assert.Equal(t, "pool", r.refused(1, r.a).Layer)
	})
}

func TestOverItsSoftLimitThePoolGivesBackBeforeItGrows(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, sim.Config{}, pool.Options{SoftLimit: 16 * mib})
		r.free(r.takeMany(2, 8*mib, r.a)[0], r.a)
		r.take(10*mib, r.a)
		assert.Equal(t, 18*mib, r.gpu.Peak(0))
	})
}

func TestRoundingAndSplittingOptions(t *testing.T) {
	r := newRig(t, chunked, sim.Config{}, pool.Options{Round: func(size int) int { return min(2*size, 4096) }})
	r.take(1000, r.a)
	r.take(1000, r.a)
	r.take(5000, r.a)
	assert.Equal(t, 2048+2048+5120, r.pool.Stats().Allocated.Current)

	opts := pool.Options{MaxSplitSize: 8 * mib, MaxUnsplitWaste: 4 * mib, MaxSize: 26 * mib}
	r = newRig(t, chunked, sim.Config{}, opts)
	large := r.take(16*mib, r.a)
	r.free(large, r.a)
	assert.NotEqual(t, large, r.take(2*mib, r.a), "too small")
	assert.NotEqual(t, large, r.take(8*mib, r.a), "too wasteful")
	assert.Equal(t, large, r.take(13*mib, r.a))
	assert.Zero(t, r.pool.Stats().Cached)
	r.free(large, r.a)
	assert.Equal(t, large, r.take(mib, r.a), "splitting is better than failing")
}

func TestIdleMemoryGoesBackUnasked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // which also fails if the goroutine outlives Close
		p, err := pool.New(host.New(), pool.Options{IdleTimeout: time.Minute})
		require.NoError(t, err)
		use := func(sizes ...int) {
			var blocks []host.Ptr
			for _, size := range sizes {
				block, err := p.Allocate(mr.Layout{Size: size}, nil)
				require.NoError(t, err)
				blocks = append(blocks, block)
			}
			for _, block := range blocks {
				require.NoError(t, mr.Free(p, block, nil))
			}
			time.Sleep(time.Minute)
			synctest.Wait()
		}
		use(8*mib, 8*mib)
		assert.Equal(t, 16*mib, p.Stats().Reserved.Current)
		use(8 * mib)
		assert.Equal(t, 8*mib, p.Stats().Reserved.Current)
		use()
		assert.Equal(t, []int{0, 16 * mib}, []int{p.Stats().Reserved.Current, p.Stats().Allocated.Peak})
		assert.NoError(t, errors.Join(p.Close(), p.Close()))
	})
}

func TestCloseLeavesLiveBlocksUntilTheyAreFreed(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		x := r.takeMany(2, 4*mib, r.a)
		r.free(x[1], r.a)
		require.ErrorContains(t, r.pool.Close(), "1 live block")
		assert.Equal(t, 4*mib, r.gpu.Used(0))
		_, err := r.try(1, r.a)
		require.ErrorIs(t, err, mr.ErrClosed)
		r.fill(x[0], 1, r.a)
		r.free(x[0], r.a)
		assert.Zero(t, r.gpu.Used(0)+r.gpu.Live().Reservations)
	})
}

func TestBadOptionsAreRefused(t *testing.T) {
	devs, _ := mrtest.Devices(t, sim.Config{Capacity: 8 * mib})
	for opts, want := range map[*pool.Options]error{
		{MaxSize: -1}: mr.ErrInvalidLayout, {IdleTimeout: -1}: mr.ErrInvalidLayout,
		{InitialSize: 2, MaxSize: 1}: mr.ErrInvalidLayout, {ChunkSize: 1 << 62}: mr.ErrInvalidLayout,
		{InitialSize: 9 * mib}: mr.ErrOutOfMemory,
	} {
		for _, build := range []maker[device.Ptr]{chunked, paged} {
			_, err := build(devs[0], *opts)
			assert.ErrorIs(t, err, want, "%+v", opts)
		}
	}
	_, err := pool.New(host.New(), pool.Options{Headroom: 1})
	require.ErrorIs(t, err, mr.ErrUnsupported)
	_, err = pool.New[host.Ptr](nil, pool.Options{})
	assert.ErrorContains(t, err, "nil")
}

func TestABlockGrowsOnlyIntoWhatItsStreamMayUse(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 2*mib)
		l := mr.Layout{Size: mib}
		x, err := r.pool.Allocate(l, r.a)
		require.NoError(t, err)
		neighbour := r.take(mib, r.a)
		require.Equal(t, x+mib, neighbour)
		r.freeBusy(neighbour, r.b)

		grew, err := r.pool.Grow(x, l, 2*mib, r.a)
		require.NoError(t, err)
		assert.False(t, grew)
		require.NoError(t, r.a.Close())
		_, err = r.pool.Grow(x, l, 2*mib, r.a)
		assert.ErrorIs(t, err, mr.ErrClosed)
		assert.NoError(t, mr.Free(r.pool, x, r.a))
	})
}

func TestAPoolThatCannotMeasureItsHeadroomDoesNotGrow(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, sim.Config{}, pool.Options{Headroom: mib})
		repair := r.gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Sticky: true})
		_, err := r.try(mib, r.a)
		require.Error(t, err)
		assert.NotErrorIs(t, err, mr.ErrOutOfMemory)
		assert.Zero(t, r.gpu.Used(0))
		repair()
		r.take(mib, r.a)
	})
}

func TestAPoolClosedByAPressureCallbackHandsOutNothing(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 2*mib)
		full := r.take(2*mib, r.a)
		r.pool.OnPressure(func(int) bool {
			r.free(full, r.a)
			return assert.NoError(t, r.pool.Close())
		})
		_, err := r.try(mib, r.a)
		assert.ErrorIs(t, err, mr.ErrClosed)
		assert.Zero(t, r.gpu.Used(0))
	})
}
