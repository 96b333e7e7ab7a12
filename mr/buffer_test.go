package mr_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestMakeRefusesLengthsThatOverflowAndTypesWithPointers(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	r, calls := pinned.New(dev), gpu.Calls()
	failure := func(_ any, err error) error { return err }
	type nested struct{ A [2]struct{ B []byte } }
	for i, err := range []error{
		failure(mr.Make[float64](r, 1<<61, nil)), failure(mr.Make[float64](r, 1<<61+1, nil)),
		failure(mr.Make[float64](r, -1, nil)), failure(mr.Make[*int](r, 4, nil)), failure(mr.Make[string](r, 4, nil)),
		failure(mr.Make[nested](r, 4, nil)), failure(mr.Make[nested](r, 0, nil)), failure(mr.Make[any](r, 4, nil)),
	} {
		assert.ErrorIs(t, err, mr.ErrInvalidLayout, i)
	}
	assert.Equal(t, calls, gpu.Calls())

	assert.Len(t, mr.Elements(buffer[struct{}](t, r, 5, nil)), 5)
	assert.Zero(t, buffer[int](t, r, 0, nil).Ptr())
	assert.Equal(t, calls, gpu.Calls(), "nor for empty buffers")
}

func TestViewsAreBoundsCheckedAndDieWithTheirBuffer(t *testing.T) {
	dev, _ := mrtest.Device(t)
	b := buffer[int32](t, managed.New(dev), 4, nil)
	copy(mr.Elements(b), []int32{1, 2, 3, 4})
	for _, bounds := range [][2]int{{-1, 2}, {3, 2}, {0, 5}} {
		_, err := b.Slice(bounds[0], bounds[1])
		assert.ErrorIs(t, err, mr.ErrInvalidLayout)
	}
	middle, err := b.Slice(1, 3)
	require.NoError(t, err)
	assert.Equal(t, b.Ptr()+4, middle.Ptr())
	assert.Equal(t, 8, middle.Size())
	assert.Equal(t, []int32{2, 3}, mr.Elements(middle))
	last, err := middle.At(t.Context(), 1, nil)
	require.NoError(t, err)
	assert.Equal(t, int32(3), last)
	_, err = middle.At(t.Context(), 2, nil)
	assert.ErrorIs(t, err, mr.ErrInvalidLayout)

	require.NoError(t, b.Free())
	assert.Nil(t, mr.Elements(middle))
	_, clone := b.Clone(t.Context(), nil)
	for i, err := range []error{
		clone, middle.Fill(0, nil), middle.UseOn(nil), middle.Download(t.Context(), make([]int32, 2), nil),
		mr.Copy(middle, middle, nil), b.Resize(t.Context(), 1, nil), b.ShrinkToFit(t.Context(), nil),
	} {
		assert.ErrorIs(t, err, mr.ErrClosed, i)
	}
}

func TestViewOfWrapsRawMemory(t *testing.T) {
	dev, _ := mrtest.Device(t)
	b := buffer[byte](t, device.New(dev), 4, nil)
	word, err := mr.ViewOf[uint32](dev, b.Ptr(), 1)
	require.NoError(t, err)
	require.NoError(t, word.Fill(0x07070707, nil))
	assert.Equal(t, []byte{7, 7, 7, 7}, contents(t, b, nil))
	for _, p := range []device.Ptr{0, b.Ptr() + 1} {
		_, err = mr.ViewOf[uint32](dev, p, 1)
		assert.ErrorIs(t, err, mr.ErrInvalidPointer)
	}
	_, err = mr.ViewOf[uint32](dev, b.Ptr(), -1)
	assert.ErrorIs(t, err, mr.ErrInvalidLayout)
}

func checkCopy[D, S mr.Pointer](t *testing.T, to mr.MemoryResource[D], from mr.MemoryResource[S], s *mr.Stream) {
	t.Helper()
	values := []int16{1, -2, 3}
	dst, src := buffer[int16](t, to, 3, nil), buffer[int16](t, from, 3, nil)
	require.NoError(t, src.Upload(t.Context(), values, nil))
	require.NoError(t, mr.Copy(dst, src, s))
	require.NoError(t, s.Synchronize(t.Context()))
	assert.Equal(t, values, contents(t, dst, nil), "%v to %v", src.Ptr().Kind(), dst.Ptr().Kind())
}

func checkCopiesFrom[S mr.Pointer](t *testing.T, from mr.MemoryResource[S], dev *mr.Device, s *mr.Stream) {
	checkCopy(t, device.New(dev), from, s)
	checkCopy(t, managed.New(dev), from, s)
	checkCopy(t, pinned.New(dev), from, s)
	checkCopy(t, host.New(), from, s)
}

func TestCopiesBetweenEveryTwoKinds(t *testing.T) {
	dev, _ := mrtest.Device(t)
	for _, s := range []*mr.Stream{nil, mrtest.Stream(t, dev)} {
		checkCopiesFrom(t, device.New(dev), dev, s)
		checkCopiesFrom(t, managed.New(dev), dev, s)
		checkCopiesFrom(t, pinned.New(dev), dev, s)
		checkCopiesFrom(t, host.New(), dev, s)
	}
}

func TestCopiesBetweenDevicesNeedNoPeerAccess(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 3, NoPeers: true})
	to, from := device.New(devs[0]), device.New(devs[1])
	for _, s := range []*mr.Stream{nil, mrtest.Stream(t, devs[0]), mrtest.Stream(t, devs[1])} {
		checkCopy(t, to, from, s)
	}
	assert.Equal(t, 3, gpu.CallsTo(sim.CallCopyPeer))
	checkCopy(t, pinned.New(devs[2]), from, mrtest.Stream(t, devs[1]))

	x, y, third := buffer[byte](t, to, 1, nil), buffer[byte](t, from, 1, nil), mrtest.Stream(t, devs[2])
	stranger, _ := mrtest.Device(t)
	for i, err := range []error{
		mr.Copy(x, y, third), x.Fill(0, third), x.Upload(t.Context(), []byte{0}, third), x.FreeOn(third),
		mr.Copy(x, buffer[byte](t, pinned.New(stranger), 1, nil), nil),
	} {
		assert.ErrorIs(t, err, mr.ErrWrongDevice, i)
	}

	basic, _ := openBasic(t, 2)
	err := mr.Copy(buffer[byte](t, device.New(basic[0]), 1, nil), buffer[byte](t, device.New(basic[1]), 1, nil), nil)
	assert.ErrorIs(t, err, mr.ErrUnsupported)
}

func TestBadCopiesAreRefused(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	b := buffer[byte](t, device.New(dev), 4, nil)
	front, _ := b.Slice(0, 3)
	back, _ := b.Slice(1, 4)
	assert.ErrorContains(t, mr.Copy(front, back, s), "overlap")
	assert.ErrorContains(t, mr.Copy(front, b, s), "cannot copy 4 elements into 3")
	assert.ErrorContains(t, mr.Copy[byte, device.Ptr, device.Ptr](nil, b, s), "cannot copy 4 elements into 0")
	assert.ErrorIs(t, b.Upload(t.Context(), nil, s), mr.ErrInvalidLayout)
	assert.ErrorIs(t, b.Download(t.Context(), nil, s), mr.ErrInvalidLayout)

	defer gpu.Hold(s.Handle())()
	assert.ErrorIs(t, b.Upload(cancelled(), make([]byte, 4), s), context.Canceled)
	require.NoError(t, s.Close())
	assert.ErrorIs(t, b.Fill(0, s), mr.ErrClosed)
}

// checkFill fills every run of a small buffer, and sees that the rest is left alone.
func checkFill[T comparable, P mr.Pointer](t *testing.T, r mr.MemoryResource[P], s *mr.Stream, value T) {
	t.Helper()
	const n = 7
	var zero T
	b := buffer[T](t, r, n, s)
	for low := range 3 {
		for high := low; high <= n; high++ {
			run, err := b.Slice(low, high)
			require.NoError(t, errors.Join(err, b.Fill(zero, s), run.Fill(value, s)))
			want := slices.Concat(make([]T, low), slices.Repeat([]T{value}, high-low), make([]T, n-high))
			require.Equal(t, want, contents(t, b, s))
		}
	}
}

func checkFills[P mr.Pointer](t *testing.T, r mr.MemoryResource[P], s *mr.Stream) {
	checkFill(t, r, s, byte(9))
	checkFill(t, r, s, int16(0x0102))
	checkFill(t, r, s, float32(1.5))
	checkFill(t, r, s, float64(1.5))
	checkFill(t, r, s, uint64(0x0102030401020304))
	checkFill(t, r, s, [3]byte{1, 1, 2})
	checkFill(t, r, s, [4]byte{1, 2, 3, 4})
	checkFill(t, r, s, [6]byte{1, 2, 3, 4, 1, 2})
}

func TestFillWritesAnyElementType(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	checkFills(t, device.New(dev), s)
	checkFills(t, pinned.New(dev), nil)
	checkFills(t, host.New(), s)
	basic, _ := openBasic(t, 1)
	checkFills(t, device.New(basic[0]), mrtest.Stream(t, basic[0]))

	b, calls := buffer[float32](t, device.New(dev), mib, s), gpu.Calls()
	require.NoError(t, b.Fill(1, s))
	assert.Equal(t, calls+1, gpu.Calls(), "words take one call")
}

func TestResizeKeepsTheElementsAndMovesOnlyToGrow(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	ctx, s, r := t.Context(), mrtest.Stream(t, dev), device.New(dev)
	b := buffer[int32](t, r, 3, s)
	require.NoError(t, b.Upload(ctx, []int32{1, 2, 3}, s))
	first := b.Ptr()
	require.NoError(t, errors.Join(b.Resize(ctx, 2, s), b.Reserve(ctx, 3, s)))
	assert.Equal(t, first, b.Ptr())

	require.NoError(t, b.Resize(ctx, 500, s))
	assert.Equal(t, []int{500, 500}, []int{b.Len(), b.Cap()})
	require.NoError(t, errors.Join(b.Resize(ctx, 2, s), b.ShrinkToFit(ctx, s)))
	assert.Equal(t, []int{2, 2}, []int{b.Len(), b.Cap()})
	clone, err := b.Clone(ctx, s)
	require.NoError(t, err)
	assert.Equal(t, []int32{1, 2}, contents(t, clone, s))
	require.NoError(t, clone.Free())

	assert.ErrorIs(t, b.Resize(ctx, -1, s), mr.ErrInvalidLayout)
	for _, call := range []sim.Call{sim.CallAlloc, sim.CallCopy, sim.CallFree} {
		gpu.Inject(sim.Fault{Call: call})
		require.Error(t, b.Resize(ctx, 1000, s), call)
		assert.Equal(t, []int32{1, 2}, contents(t, b, s))
		assert.Equal(t, 1, gpu.Live().Allocations)
	}
}

func TestFreeIsOrderedAfterEveryUseAndStallsNoStream(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	theirs := mrtest.Stream(t, dev)
	volatile, err := dev.WrapStream(theirs.Handle(), mr.WrapOptions{})
	require.NoError(t, err)
	type buf = *mr.Buffer[byte, device.Ptr]
	source := buffer[byte](t, device.New(dev), 8, nil)
	for name, use := range map[string]func(b buf, s *mr.Stream) error{
		"fill":          func(b buf, s *mr.Stream) error { return b.Fill(1, s) },
		"copy to":       func(b buf, s *mr.Stream) error { return mr.Copy(b, source, s) },
		"copy from":     func(b buf, s *mr.Stream) error { return mr.Copy(source, b, s) },
		"declared":      func(b buf, s *mr.Stream) error { return b.UseOn(s) },
		"closed stream": func(b buf, s *mr.Stream) error { return errors.Join(b.Fill(1, s), s.Close()) },
		"volatile":      func(b buf, s *mr.Stream) error { return errors.Join(theirs.WaitStream(s), b.Fill(1, volatile)) },
	} {
		for _, home := range []*mr.Stream{nil, mrtest.Stream(t, dev)} {
			r, other := newLazy(t, device.New(dev)), mrtest.Stream(t, dev)
			b := buffer[byte](t, r, 8, home)
			release := gpu.Hold(other.Handle())
			require.NoError(t, use(b, other))
			require.NoError(t, errors.Join(b.Free(), b.Free()))
			require.Len(t, r.fences, 1)
			assert.False(t, done(t, r.fences[0]), name)
			require.NoError(t, home.Synchronize(t.Context()))
			release()
			require.NoError(t, errors.Join(r.fences[0].Wait(t.Context()), dev.Synchronize(t.Context())))
		}
	}
}

func TestFreeOnAnotherStreamFollowsTheFirst(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	a, b, r := mrtest.Stream(t, dev), mrtest.Stream(t, dev), newLazy(t, device.New(dev))
	require.NoError(t, buffer[byte](t, r, 8, a).FreeOn(b))
	assert.Equal(t, []*mr.Stream{b}, r.streams, "a is idle")

	defer gpu.Hold(a.Handle())()
	require.NoError(t, buffer[byte](t, r, 8, a).FreeOn(b))
	assert.False(t, done(t, r.fences[1]))
}

func TestAFailedFreeCanBeRepeated(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	a, other, r := mrtest.Stream(t, dev), mrtest.Stream(t, dev), newLazy(t, device.New(dev))
	b := buffer[byte](t, r, 8, a)
	defer gpu.Hold(other.Handle())()
	require.NoError(t, b.Fill(1, other))
	for _, fault := range []sim.Fault{{Call: sim.CallRecord}, {Call: sim.CallRecord, Nth: 2}} {
		gpu.Inject(fault)
		require.Error(t, b.Free(), fault.Call)
		assert.NotZero(t, b.Ptr())
	}
	require.NoError(t, b.Free())
	assert.Len(t, r.fences, 1)
}

func TestABufferUsedOnTwoStreamsCanBeFreedAfterItsDeviceCloses(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	other := mrtest.Stream(t, dev)
	b := buffer[byte](t, device.New(dev), 8, mrtest.Stream(t, dev))
	release := gpu.Hold(other.Handle())
	require.NoError(t, errors.Join(b.Fill(1, other), dev.Close()))
	go func() {
		until(func() bool { return gpu.CallsTo(sim.CallNotify) > 0 })
		release()
	}()
	require.NoError(t, b.Free())
	assert.Zero(t, gpu.Live())
}

func TestALongLivedBufferForgetsFinishedStreams(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	b := buffer[byte](t, device.New(dev), 8, nil)
	collected := make(chan struct{})
	for i := range 100 {
		s, err := dev.NewStream()
		require.NoError(t, errors.Join(err, b.UseOn(s), s.Close()))
		if i == 0 {
			runtime.AddCleanup(s, func(c chan struct{}) { close(c) }, collected)
		}
	}
	collectUntil(collected)
	assert.Less(t, gpu.Live().Events, 5)
}

func collectUntil[T any](c <-chan T) T {
	for {
		runtime.GC()
		select {
		case value := <-c:
			return value
		default:
		}
	}
}

func TestADroppedBufferIsReportedAndNotFreed(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, r := mrtest.Stream(t, dev), device.New(dev)
	leaks := make(chan mr.Leak, 2)
	mr.ReportLeaks(func(leak mr.Leak) { leaks <- leak })
	defer mr.ReportLeaks(nil)

	proper, err := mr.Make[byte](r, 2*mib, s)
	require.NoError(t, errors.Join(err, proper.Free()))
	dropped, err := mr.Make[byte](r, mib, s)
	require.NoError(t, err)
	p := dropped.Ptr()
	release := gpu.Hold(s.Handle())
	require.NoError(t, dropped.Fill(1, s))

	leak := collectUntil(leaks)
	assert.Equal(t, mib, leak.Size)
	assert.Contains(t, leak.Stack.String(), t.Name())
	next := buffer[byte](t, r, mib, s)
	assert.GreaterOrEqual(t, max(next.Ptr(), p)-min(next.Ptr(), p), device.Ptr(mib))
	release()
	require.NoError(t, mr.Free(r, p, s))
	runtime.GC()
	assert.Empty(t, leaks)
}

func TestANilBufferIsEmpty(t *testing.T) {
	var b *mr.Buffer[byte, device.Ptr]
	ctx := t.Context()
	assert.Zero(t, b.Ptr())
	assert.Zero(t, b.Len()+b.Size()+b.Cap())
	assert.NoError(t, errors.Join(b.Fill(1, nil), b.UseOn(nil), b.Upload(ctx, nil, nil), b.Download(ctx, nil, nil)))
	_, at := b.At(ctx, 0, nil)
	_, slice := b.Slice(0, 1)
	_, clone := b.Clone(ctx, nil)
	for _, err := range []error{at, slice, clone, b.Resize(ctx, 0, nil), b.Reserve(ctx, 1, nil), b.ShrinkToFit(ctx, nil)} {
		assert.Error(t, err)
	}
}

func TestCloningHostMemoryWaitsOnlyUntilItsContextEnds(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, b := mrtest.Stream(t, dev), buffer[byte](t, host.New(), 64, nil)
	defer gpu.Hold(s.Handle())()
	ctx, cancel := context.WithCancel(t.Context())
	calls := gpu.Calls()
	go func() {
		until(func() bool { return gpu.Calls() > calls })
		cancel()
	}()
	_, err := b.Clone(ctx, s)
	assert.ErrorIs(t, err, context.Canceled)
}

func TestAFreeThatWaitsForAnotherUserStillFollowsItsOwnStream(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	own, other, r := mrtest.Stream(t, dev), mrtest.Stream(t, dev), newLazy(t, device.New(dev))
	b := buffer[byte](t, r, 8, own)
	defer gpu.Hold(own.Handle())()
	release := gpu.Hold(other.Handle())
	defer release()
	require.NoError(t, errors.Join(b.UseOn(other), b.Free()))
	release()
	require.NoError(t, other.Synchronize(t.Context()))
	assert.Zero(t, gpu.CallsTo(sim.CallWait), "no stream waits")
	assert.Equal(t, 2, gpu.CallsTo(sim.CallNewStream), "and none is made for the free")
	assert.False(t, done(t, r.fences[0]))
}

func TestHostMemoryOfNoDeviceIsFreedBehindTheStreamsThatUseIt(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, r := mrtest.Stream(t, dev), newLazy(t, host.New())
	b := buffer[byte](t, r, 8, nil)
	defer gpu.Hold(s.Handle())()
	require.NoError(t, errors.Join(b.UseOn(s), b.Free()))
	assert.False(t, done(t, r.fences[0]))
}

func TestAFillThatFailsHalfWaySaysSoAndCanBeRepeated(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, pattern := mrtest.Stream(t, dev), [3]byte{1, 2, 3}
	for _, call := range []sim.Call{sim.CallFill, sim.CallCopy} {
		b := buffer[[3]byte](t, device.New(dev), 5, s)
		gpu.Inject(sim.Fault{Call: call, Nth: 2})
		require.Error(t, b.Fill(pattern, s), call)
		require.NoError(t, b.Fill(pattern, s))
		assert.Equal(t, slices.Repeat([][3]byte{pattern}, 5), contents(t, b, s))
	}
}

func TestMakingAndFreeingABufferTakesOneGoAllocationAndNoDriverCall(t *testing.T) {
	gpu := testgpu.Polled(t, sim.Config{})
	s, cache := gpu.Stream(0), must.Get(caching.New(gpu.Device(0), caching.Options{}))
	defer cache.Close()
	for _, r := range []mr.MemoryResource[device.Ptr]{cache, adapt.Cast[device.Ptr](adapt.Limit(cache, mib))} {
		round := func() { must.Do(must.Get(mr.Make[float32](r, 100, s)).Free()) }
		round()
		calls := gpu.Calls()
		assert.Equal(t, 1.0, testing.AllocsPerRun(100, round))
		assert.Equal(t, calls, gpu.Calls())
	}
}

func TestADroppedBufferOfAPrivatePoolIsReportedAndStillEndsWithARestore(t *testing.T) {
	dev, _ := mrtest.Device(t)
	s, private := mrtest.Stream(t, dev), must.Get(pool.NewPrivate(device.New(dev), pool.PrivateOptions{}))
	defer private.Close()
	r, empty, leaks := adapt.Count(private), must.Get(private.Checkpoint()), make(chan mr.Leak, 1)
	mr.ReportLeaks(func(leak mr.Leak) { leaks <- leak })
	defer mr.ReportLeaks(nil)
	must.Get(mr.Make[byte](r, 100, s))
	for len(leaks) == 0 {
		runtime.GC()
	}
	_, _, err := private.Restore(empty, s)
	require.NoError(t, err)
	assert.Zero(t, r.Stats().Live.Current)
}
