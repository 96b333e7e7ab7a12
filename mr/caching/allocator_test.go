package caching_test

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/ipc"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

type (
	allocator = caching.Allocator[device.Ptr]
	resource  = mr.MemoryResource[device.Ptr]
)

const mib = 1 << 20

var likeHIP = sim.Config{FreeWaits: true, NoPageAlias: true, OptIn: true}

func TestMain(m *testing.M) {
	// The user's own settings must not reach the tests.
	_, _ = os.Unsetenv("GPUMR_ALLOC_CONF"), os.Unsetenv("GPUMR_NO_MEMORY_CACHING")
	testgpu.Main(m)
}

// A rig is an allocator on a simulator, with a stream.
type rig struct {
	*allocator
	gpu     *sim.GPU
	s       *mr.Stream
	notices *strings.Builder
}

func newRig(t *testing.T, config sim.Config, opts caching.Options, faults ...sim.Fault) rig {
	t.Helper()
	devices, gpu := mrtest.Devices(t, config)
	for _, f := range faults {
		gpu.Inject(f)
	}
	r := rig{gpu: gpu, s: mrtest.Stream(t, devices[0]), notices: &strings.Builder{}}
	opts.Logger = slog.New(slog.NewTextHandler(r.notices, nil))
	var err error
	r.allocator, err = caching.New(devices[0], opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close()) })
	return r
}

// take allocates a block, and returns it with a repeatable free that also runs when the test ends.
func take[P mr.Pointer](t *testing.T, a *caching.Allocator[P], size int, s *mr.Stream) (P, func()) {
	t.Helper()
	p, err := a.Allocate(mr.Layout{Size: size}, s)
	require.NoError(t, err)
	free := sync.OnceFunc(func() { assert.NoError(t, a.Free(p, s)) })
	t.Cleanup(free)
	return p, free
}

func (r rig) refuses(size int) bool {
	_, err := r.Allocate(mr.Layout{Size: size}, r.s)
	return errors.Is(err, mr.ErrOutOfMemory)
}

func eachBacking(t *testing.T, test func(t *testing.T, backing caching.Backing)) {
	t.Run("pages", func(t *testing.T) { test(t, caching.Pages) })
	t.Run("chunks", func(t *testing.T) { test(t, caching.Chunks) })
}

func TestAllocatorKeepsTheContract(t *testing.T) {
	build := func(t testing.TB, upstream resource) resource {
		a, err := caching.New(mr.DeviceOf(upstream), caching.Options{})
		require.NoError(t, err)
		return a
	}
	t.Run("like HIP", func(t *testing.T) {
		mrtest.Check(t, device.New, build, mrtest.Options{Sim: likeHIP, Traits: mrtest.TracksUses})
	})
	t.Run("cache off", func(t *testing.T) {
		t.Setenv("GPUMR_NO_MEMORY_CACHING", "1")
		mrtest.Check(t, device.New, build, mrtest.Options{Traits: mrtest.TracksUses})
	})
	t.Run("observed", func(t *testing.T) {
		mrtest.Check(t, device.New, func(t testing.TB, upstream resource) resource {
			a := build(t, upstream).(*allocator)
			a.Observer().Attach(adapt.SinkFunc(func(mr.Record) {}))
			return a
		}, mrtest.Options{Traits: mrtest.TracksUses})
	})
	t.Run("async", func(t *testing.T) {
		t.Setenv("GPUMR_ALLOC_CONF", "backend:cudaMallocAsync")
		mrtest.Check(t, device.New, build, mrtest.Options{Traits: mrtest.TracksUses})
	})
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		mrtest.Check(t, device.New, build, mrtest.Options{
			Device: g.Device(0), Hold: func(s *mr.Stream) func() { return g.Hold(s.Handle()) },
			Traits: mrtest.TracksUses,
		})
	})
}

func TestPagesWhereSafeAndChunksElsewhere(t *testing.T) {
	for name, c := range map[string]struct {
		device       sim.Config
		opts         caching.Options
		want, notice string
	}{
		"supported":   {want: "pages"},
		"opt-in":      {device: likeHIP, want: "chunks"},
		"unsupported": {device: sim.Config{NoPaging: true}, want: "chunks"},
		"opted in":    {device: likeHIP, opts: caching.Options{Settings: "expandable_segments:True"}, want: "pages"},
		"opted out":   {opts: caching.Options{Settings: "expandable_segments:False"}, want: "chunks"},
		"the driver's": {
			opts: caching.Options{Settings: "backend:cudaMallocAsync,expandable_segments:True,roundup_power2_divisions:4"},
			want: "async", notice: "the driver's own pool",
		},
		"native again": {opts: caching.Options{Backing: caching.Async, Settings: "backend:native"}, want: "pages"},
		"asked for in vain": {
			device: sim.Config{NoPaging: true}, opts: caching.Options{Backing: caching.Pages},
			want: "chunks", notice: "no virtual memory",
		},
	} {
		r := newRig(t, c.device, c.opts)
		take(t, r.allocator, mib, r.s)
		assert.Equal(t, c.want, r.Name(), name)
		assert.Equal(t, c.want == "pages", r.gpu.Live().Pages > 0, name)
		assert.Contains(t, r.notices.String(), c.notice, name)
		assert.Equal(t, c.notice == "", r.notices.Len() == 0, name)
	}
}

func TestFallsBackToChunksWhenNoAddressesCanBeReserved(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, caching.Options{}, sim.Fault{Call: sim.CallReserve, Sticky: true})
	take(t, r.allocator, 200*mib, r.s)
	assert.Equal(t, "chunks", r.Name())
	assert.Contains(t, r.notices.String(), "address space, not memory")
}

func TestAWarmAllocatorMakesNoDriverCallAndNoGoAllocation(t *testing.T) {
	gpu, l := testgpu.Polled(t, sim.Config{}), mr.Layout{Size: mib}
	r, s := must.Get(caching.New(gpu.Device(0), caching.Options{})), gpu.Stream(0)
	defer r.Close()
	cycle := func() { must.Do(r.Deallocate(must.Get(r.Allocate(l, s)), l, s)) }
	cycle()
	calls := gpu.Calls()
	assert.Zero(t, testing.AllocsPerRun(100, cycle))
	assert.Equal(t, calls, gpu.Calls())
}

func TestFreeNeedsNoSize(t *testing.T) {
	r := newRig(t, sim.Config{}, caching.Options{})
	p, free := take(t, r.allocator, 1000, r.s)
	assert.NoError(t, r.Free(0, r.s))
	assert.ErrorIs(t, r.Free(p+1, r.s), mr.ErrInvalidPointer)
	free()
	assert.ErrorIs(t, r.Free(p, r.s), mr.ErrInvalidPointer)
	assert.True(t, r.refuses(1<<60))
}

func TestABlockUsedOnAnotherStreamStaysActiveUntilThatIsDone(t *testing.T) {
	r := newRig(t, sim.Config{}, caching.Options{})
	other := mrtest.Stream(t, r.Device())
	p, free := take(t, r.allocator, mib, r.s)
	release := r.gpu.Hold(other.Handle())
	require.NoError(t, r.UseOn(p, other))
	free()

	stats := r.TorchStats()
	assert.Subset(t, stats, map[string]int{
		"allocation.all.current": 0, "allocated_bytes.all.current": 0,
		"active.all.current": 1, "active_bytes.all.current": mib, "requested_bytes.all.current": mib,
	})
	next, freeNext := take(t, r.allocator, mib, r.s)
	assert.NotEqual(t, p, next)
	freeNext()
	release()
	require.NoError(t, r.EmptyCache(t.Context()))
	assert.Zero(t, r.gpu.Used(0))
}

func TestMemoryFractionCapsWhatIsReserved(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{Capacity: 64 * mib},
			caching.Options{Backing: backing, MemoryFraction: 0.25, Device: pool.Options{MaxSize: 48 * mib}})
		assert.True(t, r.refuses(18*mib))
		take(t, r.allocator, 16*mib, r.s)

		require.NoError(t, r.SetMemoryFraction(0))
		assert.True(t, r.refuses(1))
		assert.Equal(t, 16*mib, r.gpu.Used(0), "lowering it frees nothing")
		for _, bad := range []float64{-0.1, 1.1, math.NaN()} {
			assert.ErrorContains(t, r.SetMemoryFraction(bad), "not from 0 to 1")
		}
		assert.Zero(t, r.MemoryFraction())

		require.NoError(t, r.SetMemoryFraction(0.9))
		assert.Equal(t, 0.9, r.MemoryFraction())
		take(t, r.allocator, 32*mib, r.s)
		assert.True(t, r.refuses(2*mib), "MaxSize still holds")
	})
}

func TestBlocksOutliveASwitchOfTheCache(t *testing.T) {
	r := newRig(t, sim.Config{}, caching.Options{})
	_, freeCached := take(t, r.allocator, 1000, r.s)
	r.SetCaching(false)
	assert.False(t, r.Caching())
	p, freeDirect := take(t, r.allocator, 3000, r.s)
	assert.Equal(t, 1, r.gpu.Live().Allocations)
	assert.Equal(t, 4000, r.Stats().Live.Current)
	base, err := r.BaseAllocation(p + 10)
	require.NoError(t, err)
	assert.Equal(t, mr.Block[device.Ptr]{Ptr: p, Layout: mr.Layout{Size: 3000}}, base)
	_, end, err := mr.Export(r.allocator, p)
	require.NoError(t, err)
	require.NoError(t, end())

	freeCached()
	r.SetCaching(true)
	assert.ErrorContains(t, r.Close(), "1 live block(s), 2.93 KiB in all, outside the cache")
	assert.NoError(t, r.Close(), "it says so once, as a pool does")
	freeDirect()
	assert.Zero(t, r.gpu.Used(0))
}

func TestBaseAllocationLargestFreeBlockAndMappedSizes(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		small := sim.Config{Capacity: 256 * mib} // so that the pieces are single pages
		r := newRig(t, small, caching.Options{Backing: backing, Device: pool.Options{InitialSize: 16 * mib}})
		var (
			blocks [4]device.Ptr
			frees  [4]func()
		)
		for i := range blocks {
			blocks[i], frees[i] = take(t, r.allocator, 4*mib, r.s)
		}
		base, err := r.BaseAllocation(slices.Max(blocks[:]) + 1)
		require.NoError(t, err)
		assert.Equal(t, mr.Block[device.Ptr]{Ptr: slices.Min(blocks[:]), Layout: mr.Layout{Size: 16 * mib}}, base)

		second := slices.Index(blocks[:], base.Ptr+4*mib)
		frees[second]()
		_, err = r.BaseAllocation(blocks[second])
		assert.ErrorIs(t, err, mr.ErrInvalidPointer)
		assert.Equal(t, 4*mib, r.Stats().LargestFree)

		require.NoError(t, r.EmptyCache(t.Context()))
		assert.Equal(t, map[caching.Backing][]int{caching.Pages: {4 * mib, 8 * mib}}[backing], r.MappedSizes())
		assert.Equal(t, map[caching.Backing]int{caching.Chunks: 4 * mib}[backing],
			r.TorchStats()["inactive_split_bytes.all.current"])
	})
}

func TestStatisticsUnderPyTorchsNames(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 64 * mib}, caching.Options{Backing: caching.Chunks})
	take(t, r.allocator, 1000, r.s)
	_, free := take(t, r.allocator, 8*mib, r.s)
	free()
	require.NoError(t, r.EmptyCache(t.Context()))
	require.True(t, r.refuses(128*mib))
	assert.Subset(t, r.TorchStats(), map[string]int{
		"allocation.all.current": 1, "allocation.all.peak": 2, "allocation.all.allocated": 2, "allocation.all.freed": 1,
		"requested_bytes.all.current": 1000, "allocated_bytes.all.current": 1024, "active_bytes.all.peak": 8*mib + 1024,
		"reserved_bytes.all.current": r.gpu.Used(0), "reserved_bytes.all.peak": r.gpu.Peak(0), "segment.all.current": 1,
		"num_ooms": 1, "num_device_alloc": 2, "num_device_free": 1, "max_split_size": -1,
		"active.all.peak": 2, "inactive_split.all.current": 1, "num_oom_rejections": 0,
	})

	mr.ResetStats(r.allocator, mr.Totals)
	assert.Subset(t, r.TorchStats(), map[string]int{"allocation.all.freed": 0, "num_ooms": 0, "allocation.all.peak": 2})
	mr.ResetStats(r.allocator, mr.Peaks)
	assert.Subset(t, r.TorchStats(), map[string]int{"allocation.all.peak": 1, "requested_bytes.all.peak": 1000})
}

func TestSnapshotsGainAHistoryWhileOneIsAttached(t *testing.T) {
	r := newRig(t, sim.Config{}, caching.Options{})
	detach := r.Observer().Attach(adapt.NewHistory(adapt.HistoryOptions{}))
	r.Observer().Annotate("step 1")
	end := r.Observer().LabelStream(r.s, "forward")
	p, _ := take(t, r.allocator, 1000, r.s)
	end()

	snapshot := adapt.SnapshotOf(r.allocator)
	require.Len(t, snapshot.Records, 3)
	assert.Equal(t, "snapshot", snapshot.Records[2].Label)
	spans := snapshot.Segments[0].Spans
	span := spans[slices.IndexFunc(spans, func(s mr.Span) bool { return s.Addr == driver.Addr(p) })]
	assert.Equal(t, "forward", span.Label)
	assert.Equal(t, r.s.ID(), span.Stream)
	assert.Contains(t, span.Stack.String(), "caching_test.take")

	detach()
	assert.Equal(t, mr.Snapshot{Segments: mr.SegmentsOf(r.allocator)}, adapt.SnapshotOf(r.allocator))
}

func TestEmptyCacheSparesAPrivatePoolUntilItsGraphIsClosed(t *testing.T) {
	r := newRig(t, sim.Config{}, caching.Options{})
	private, err := pool.NewPrivate(r.allocator, pool.PrivateOptions{})
	require.NoError(t, err)
	defer private.Close()
	graph, err := r.s.Capture(func() error {
		_, err := r.Allocate(mr.Layout{Size: mib}, r.s)
		assert.ErrorIs(t, err, mr.ErrCapturing)
		buf, err := mr.Make[byte](private, 4*mib, r.s)
		require.NoError(t, err)
		return errors.Join(buf.Fill(1, r.s), buf.Free())
	})
	require.NoError(t, err)

	require.NoError(t, r.EmptyCache(t.Context()))
	assert.GreaterOrEqual(t, r.gpu.Used(0), 4*mib)
	require.NoError(t, errors.Join(graph.Launch(r.s), graph.Close(), r.EmptyCache(t.Context())))
	assert.Zero(t, r.gpu.Used(0))
}

func TestPeersAndOtherProcessesReachItsBlocks(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{Devices: 2}, caching.Options{Backing: backing, Device: pool.Options{Shareable: true}})
		peer, err := mr.OpenDriver(r.gpu, 1)
		require.NoError(t, err)
		defer peer.Close()
		p, _ := take(t, r.allocator, mib, nil)
		require.NoError(t, mr.GrantPeer(r.allocator, peer))
		s := mrtest.Stream(t, peer)
		require.NoError(t, r.gpu.Launch(s.Handle(), sim.Kernel{Writes: []sim.Range{sim.RangeOf(p, mib)}}))
		require.NoError(t, s.Synchronize(t.Context()))

		exported, err := ipc.Export(r.allocator, p, r.s)
		require.NoError(t, err)
		assert.NoError(t, exported.Close())
	})
}

// statsReader is a log handler that calls back into the allocator.
type statsReader struct {
	slog.Handler
	read func()
}

func (h statsReader) Enabled(context.Context, slog.Level) bool  { return true }
func (h statsReader) Handle(context.Context, slog.Record) error { h.read(); return nil }

func TestPressureCallbacksMayCallBackLieOrPanic(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing, Device: pool.Options{MaxSize: 4 * mib}})
		var logged []int
		detach := r.Observer().Attach(adapt.LogSink(slog.New(statsReader{
			read: func() { logged = append(logged, r.Stats().Live.Current/mib) },
		})))
		take(t, r.allocator, 2*mib, r.s)
		_, evict := take(t, r.allocator, 2*mib, r.s)
		remove := r.OnPressure(func(int) bool {
			assert.Equal(t, 4*mib, r.Stats().Live.Current)
			evict()
			return assert.NoError(t, r.EmptyCache(t.Context()))
		})
		_, free := take(t, r.allocator, 2*mib, r.s)
		assert.Equal(t, []int{2, 4, 4, 4}, logged)
		remove()
		detach()

		lies := 0
		remove = r.OnPressure(func(int) bool { lies++; return true })
		assert.True(t, r.refuses(2*mib))
		assert.True(t, lies > 0 && lies <= 16, lies)
		remove()

		r.OnPressure(func(int) bool { panic("in a callback") })
		assert.PanicsWithValue(t, "in a callback", func() { r.refuses(2 * mib) })
		free()
		take(t, r.allocator, 2*mib, r.s)
	})
}
