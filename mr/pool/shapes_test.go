package pool_test

import (
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// closedAtEnd takes a constructor's results, and closes the resource when the test ends.
func closedAtEnd[R interface{ Close() error }](r R, err error) func(testing.TB) R {
	return func(t testing.TB) R {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, r.Close()) })
		return r
	}
}

func arenaShape[P mr.Pointer](t testing.TB, upstream mr.MemoryResource[P]) mr.MemoryResource[P] {
	return closedAtEnd(pool.NewArena(upstream, 8*units.MiB))(t)
}

func fixedShape[P mr.Pointer](t testing.TB, upstream mr.MemoryResource[P]) mr.MemoryResource[P] {
	return closedAtEnd(pool.NewFixed(upstream, pool.FixedOptions{BlockSize: 4000, BlocksPerChunk: 4}))(t)
}

func routedShape[P mr.Pointer](t testing.TB, upstream mr.MemoryResource[P]) mr.MemoryResource[P] {
	rest := closedAtEnd(pool.New(upstream, pool.Options{}))(t)
	return must.Get(pool.Route(rest, pool.Bin[P]{MaxSize: 4000, Resource: fixedShape(t, upstream)}))
}

func checkShapes[P mr.Pointer](t *testing.T, base func(*mr.Device) mr.MemoryResource[P], opts mrtest.Options) {
	arena, fixed := opts, opts
	arena.Traits, fixed.MaxSize = mrtest.Arena, 4000
	t.Run("arena", func(t *testing.T) { mrtest.Check(t, base, arenaShape, arena) })
	t.Run("fixed", func(t *testing.T) { mrtest.Check(t, base, fixedShape, fixed) })
	t.Run("routed", func(t *testing.T) { mrtest.Check(t, base, routedShape, opts) })
}

func TestArenaFixedAndRouteKeepTheContract(t *testing.T) {
	t.Run("device", func(t *testing.T) { checkShapes(t, device.New, mrtest.Options{}) })
	t.Run("pinned", func(t *testing.T) { checkShapes(t, pinned.New, mrtest.Options{}) })
	testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) { checkShapes(t, device.New, g.CheckOptions()) })
}

func TestArenaIsReusedInStreamOrderAfterAReset(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	a, b, c := mrtest.Stream(t, dev), mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	arena, whole := closedAtEnd(pool.NewArena(device.New(dev), 1024))(t), mr.Layout{Size: 1024}
	fill := func(value byte, s *mr.Stream) mr.View[byte, device.Ptr] {
		view := must.Get(mr.ViewOf[byte](dev, must.Get(arena.Allocate(whole, s)), whole.Size))
		require.NoError(t, view.Fill(value, s))
		return view
	}
	release := gpu.Hold(a.Handle())
	fill(1, a)
	_, err := arena.Allocate(mr.Layout{Size: 1}, a)
	assert.ErrorContains(t, err, "arena refused 1 B with 0 B of 1 KiB free")

	require.NoError(t, arena.Reset(nil))
	fill(2, a)
	assert.Zero(t, arena.Stats().StreamWaits)
	require.NoError(t, errors.Join(arena.Reset(a), arena.Reset(b)))
	_, err = arena.Allocate(whole, nil)
	assert.ErrorContains(t, err, "waiting would help")

	last := fill(3, c)
	assert.Equal(t, 1, arena.Stats().StreamWaits)
	release()
	assert.Equal(t, byte(3), must.Get(last.At(t.Context(), 0, c)))
	require.NoError(t, arena.Reset(c))
}

func TestArenaAllocatesWithNoDriverCallAndNoGoAllocation(t *testing.T) {
	gpu := testgpu.Polled(t, sim.Config{})
	s, arena := gpu.Stream(0), closedAtEnd(pool.NewArena(device.New(gpu.Device(0)), units.MiB))(t)
	calls, l := gpu.Calls(), mr.Layout{Size: 8}
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		must.Do(arena.Deallocate(must.Get(arena.Allocate(l, s)), l, s))
	}))
	assert.Equal(t, calls, gpu.Calls())
}

func TestHostVisibleArenaWaitsForCompletion(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, arena := mrtest.Stream(t, dev), closedAtEnd(pool.NewArena(pinned.New(dev), 1024))(t)
	release := gpu.Hold(s.Handle())
	require.NoError(t, must.Get(mr.Make[byte](arena, 8, s)).Fill(1, s))
	require.NoError(t, arena.Reset(s))
	_, err := arena.Allocate(mr.Layout{Size: 8}, s)
	assert.ErrorContains(t, err, "waiting would help")
	release()
	assert.NoError(t, must.Get(mr.Make[byte](arena, 8, s)).Free())
}

func TestArenaSkipsABlockThatWasFreedInAnOpenGraph(t *testing.T) {
	dev, _ := mrtest.Device(t)
	s, arena, l := mrtest.Stream(t, dev), closedAtEnd(pool.NewArena(device.New(dev), 1024))(t), mr.Layout{Size: 8}
	p := must.Get(arena.Allocate(l, s))
	g := must.Get(s.Capture(func() error { return arena.Deallocate(p, l, s) }))
	require.NoError(t, errors.Join(arena.Reset(s), arena.Reset(s)))
	_, err := arena.Allocate(mr.Layout{Size: 1024}, s)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.Equal(t, p+256, must.Get(arena.Allocate(l, s)), "the rest serves")
	require.NoError(t, errors.Join(g.Close(), arena.Reset(s)))
	assert.Equal(t, p, must.Get(arena.Allocate(l, s)))
	assert.NoError(t, arena.Deallocate(p, l, s))
	assert.ErrorIs(t, arena.Deallocate(p+1024, l, s), mr.ErrInvalidPointer)
}

func TestFixedPoolReusesAnyBlockForAnyRequest(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	opts := pool.FixedOptions{BlockSize: 1000, BlocksPerChunk: 2, MaxSize: 2048}
	fixed := closedAtEnd(pool.NewFixed(device.New(dev), opts))(t)
	small, other := must.Get(mr.Make[byte](fixed, 1, nil)), must.Get(mr.Make[byte](fixed, 1, nil))
	defer other.Free()
	assert.Equal(t, 2048, gpu.Used(0))
	_, err := mr.Make[byte](fixed, 1, nil)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory)

	require.NoError(t, small.Free())
	_, err = mr.Make[byte](fixed, 1001, nil)
	assert.ErrorContains(t, err, "1001 bytes do not fit blocks of 1000")
	assert.NoError(t, must.Get(mr.Make[byte](fixed, 1000, nil)).Free())
}

func TestRouteChoosesTheSmallestBinThatFits(t *testing.T) {
	dev, _ := mrtest.Device(t)
	small, medium, rest := device.New(dev), device.New(dev), device.New(dev)
	r := must.Get(pool.Route(rest, pool.Bin[device.Ptr]{MaxSize: 100, Resource: medium},
		pool.Bin[device.Ptr]{MaxSize: 10, Resource: small}, pool.Bin[device.Ptr]{MaxSize: 200, Resource: medium}))
	for _, size := range []int{10, 11, 200, 201} {
		defer must.Get(mr.Make[byte](r, size, nil)).Free()
	}
	for want, target := range map[int]mr.MemoryResource[device.Ptr]{10: small, 211: medium, 201: rest, 422: r} {
		stats, _ := mr.StatsOf(target)
		assert.Equal(t, want, stats.Live.Current)
	}
}

func TestRouteDoesNotMistakeABinsChunkForABlock(t *testing.T) {
	dev, _ := mrtest.Device(t)
	rest := device.New(dev)
	r := must.Get(pool.Route(rest, pool.Bin[device.Ptr]{MaxSize: 4000, Resource: fixedShape(t, rest)}))
	p := must.Get(r.Allocate(mr.Layout{Size: 8}, nil))
	_, end, err := mr.Export(r, p)
	require.NoError(t, err)
	require.NoError(t, end())
	require.NoError(t, mr.Free(r, p, nil))
	assert.ErrorIs(t, mr.Free(r, p, nil), mr.ErrInvalidPointer)
	_, _, err = mr.Export(r, p)
	assert.ErrorIs(t, err, mr.ErrInvalidPointer)
}

func TestRouteTellsAnArenasChunkFromTheBlocksAroundIt(t *testing.T) {
	dev, _ := mrtest.Device(t)
	pooled := closedAtEnd(pool.New(device.New(dev), pool.Options{}))(t)
	for _, rest := range []deviceResource{device.New(dev), pooled} {
		arena := closedAtEnd(pool.NewArena(rest, 1024))(t)
		r := must.Get(pool.Route(rest, pool.Bin[device.Ptr]{MaxSize: 100, Resource: arena}))
		small, large := must.Get(r.Allocate(mr.Layout{Size: 8}, nil)), must.Get(r.Allocate(mr.Layout{Size: 200}, nil))
		assert.NoError(t, mr.Free(r, large, nil))
		assert.Equal(t, []mr.Span{
			{Addr: driver.Addr(small), Size: 8, Requested: 8, State: mr.SpanLive},
			{Addr: driver.Addr(small + 8), Size: 1016, State: mr.SpanCached},
		}, mr.SegmentsOf(arena)[0].Spans)
		assert.NoError(t, mr.Free(r, small, nil))
		assert.ErrorIs(t, mr.Free(r, small, nil), mr.ErrInvalidPointer, "it would free the whole chunk")
	}
}

func TestAPoolOverScratchMemoryFollowsTheWorkOnItsChunk(t *testing.T) {
	r := newRig(t, over(managed.New), sim.Config{}, pool.Options{Scratch: true})
	fixed := closedAtEnd(pool.NewFixed(r.pool, pool.FixedOptions{BlockSize: mib, BlocksPerChunk: 2}))(t)
	defer r.freeBusy(r.take(2*mib, r.a), r.a)()
	for _, s := range []*mr.Stream{r.a, r.b} {
		buf := must.Get(mr.Make[byte](fixed, mib, s))
		defer buf.Free()
		require.NoError(t, buf.Fill(1, s))
	}
	assert.NoError(t, r.gpu.Err())
}

func TestShapesRefuseBadOptions(t *testing.T) {
	devs, _ := mrtest.Devices(t, sim.Config{Devices: 2})
	r := device.New(devs[0])
	failure := func(_ any, err error) error { return err }
	type bin = pool.Bin[device.Ptr]
	for cause, err := range map[string]error{
		"an arena of 0 bytes":     failure(pool.NewArena(r, 0)),
		"the resource is nil":     failure(pool.NewArena[device.Ptr](nil, 1)),
		"128 blocks of -1 bytes":  failure(pool.NewFixed(r, pool.FixedOptions{BlockSize: -1})),
		"blocks of 1 bytes":       failure(pool.NewFixed(r, pool.FixedOptions{BlockSize: 1, BlocksPerChunk: 1 << 60})),
		"upstream is nil":         failure(pool.NewFixed[device.Ptr](nil, pool.FixedOptions{})),
		"to route to is nil":      failure(pool.Route(r, bin{MaxSize: 1})),
		"bin size 8":              failure(pool.Route(r, bin{MaxSize: 8, Resource: r}, bin{MaxSize: 8, Resource: r})),
		"between sim:1 and sim:0": failure(pool.Route(r, bin{MaxSize: 8, Resource: device.New(devs[1])})),
	} {
		assert.ErrorContains(t, err, cause)
	}
}

func TestALostDeviceDoesNotBreakASharedPinnedArena(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	arena, l := must.Get(pool.NewArena(pinned.New(devs[0]), 1024)), mr.Layout{Size: 1024}
	far := mrtest.Stream(t, devs[1])
	must.Get(arena.Allocate(l, far))
	defer gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})()
	_, err := devs[1].FreeMemory()
	require.ErrorIs(t, err, mr.ErrDeviceLost)

	require.NoError(t, arena.Reset(nil))
	assert.NoError(t, errors.Join(arena.Deallocate(must.Get(arena.Allocate(l, nil)), l, nil), arena.Close()))
}

func TestAFreeFromBeforeAResetDoesNotLetCloseTakeALiveBlock(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	arena, l := must.Get(pool.NewArena(device.New(dev), 1024)), mr.Layout{Size: 256}
	must.Get(arena.Allocate(l, nil))
	stale := must.Get(arena.Allocate(l, nil))
	require.NoError(t, arena.Reset(nil))
	live := must.Get(arena.Allocate(l, nil))
	require.ErrorIs(t, arena.Deallocate(stale, l, nil), mr.ErrInvalidPointer)
	for range 2 {
		assert.ErrorContains(t, arena.Close(), "1 live block")
	}
	assert.Positive(t, gpu.Used(0))
	require.NoError(t, arena.Deallocate(live, l, nil))
	assert.Zero(t, gpu.Used(0))
}

func ExampleArena() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())

	scratch := must.Get(pool.NewArena(device.New(dev), 1<<20))
	defer scratch.Close()
	for range 3 {
		partial := must.Get(mr.Make[float32](scratch, 200_000, s))
		must.Do(partial.Fill(0, s))
		must.Do(scratch.Reset(s)) // frees everything, behind the work on s
	}
	fmt.Println(scratch.Stats().Live.Peak)
	// Output: 800000
}

func ExampleRoute() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()

	large := must.Get(pool.NewPaged(dev, pool.Options{}))
	defer large.Close()
	small := must.Get(pool.NewFixed(device.New(dev), pool.FixedOptions{BlockSize: 4096}))
	defer small.Close()
	r := must.Get(pool.Route(large, pool.Bin[device.Ptr]{MaxSize: 4096, Resource: small}))

	buf := must.Get(mr.Make[byte](r, 100, nil))
	defer buf.Free()
	stats, _ := mr.StatsOf(small)
	fmt.Println(stats.Allocated.Current, large.Stats().Allocated.Current)
	// Output: 4096 0
}

func TestAClosedArenaGivesBackItsChunkWithTheLastBlockOnceItsWorkIsDone(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	s, far, l := mrtest.Stream(t, devs[0]), mrtest.Stream(t, devs[1]), mr.Layout{Size: 8}
	arena := must.Get(pool.NewArena(device.New(devs[0]), 1024))
	p := must.Get(arena.Allocate(l, s))
	assert.ErrorContains(t, arena.Close(), "1 live block")
	_, err := arena.Allocate(l, s)
	assert.ErrorIs(t, err, mr.ErrClosed)
	assert.ErrorIs(t, arena.Deallocate(p, l, far), mr.ErrWrongDevice)
	assert.ErrorIs(t, arena.Reset(far), mr.ErrWrongDevice)
	assert.Equal(t, 1024, gpu.Used(0))

	release, notices := gpu.Hold(s.Handle()), gpu.CallsTo(sim.CallNotify)
	defer release()
	require.NoError(t, devs[0].Driver().Fill(driver.Addr(p), 1, l.Size, s.Handle()))
	go func() {
		for gpu.CallsTo(sim.CallNotify) == notices && gpu.CallsTo(sim.CallFree) == 0 {
			runtime.Gosched()
		}
		release()
	}()
	require.NoError(t, arena.Deallocate(p, l, s))
	assert.Zero(t, gpu.Used(0))
}
