//go:build cgo

package cmr_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestMain(m *testing.M) { testgpu.Main(m) }

func servesBlocks[P mr.Pointer](t *testing.T, r mr.MemoryResource[P]) {
	counted := adapt.Count(r)
	_, c := open(t, counted, cmr.Options{})
	assert.EqualValues(t, P(0).Kind(), c.kind)

	first, second := c.get(t, 1000, 0), c.get(t, 1, noStream)
	aligned, status := c.allocateAligned(24, 1<<16)
	require.EqualValues(t, ok, status)
	assert.Zero(t, first%256+second%256+aligned%(1<<16))
	assert.Equal(t, 1025, counted.Stats().Live.Current)

	assert.EqualValues(t, ok, c.free(first, 1000, 0))
	assert.EqualValues(t, ok, c.free(second, 0, 0))
	assert.EqualValues(t, ok, c.free(aligned, 0, noStream))
	assert.Zero(t, c.get(t, 0, 0))
	c.put(t, 0, 0)
	assert.Zero(t, counted.Stats().Blocks.Current)
}

func TestAnyResourceServesC(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev := g.Device(0)
		servesBlocks(t, device.New(dev))
		servesBlocks(t, newPool(t, device.New(dev), pool.Options{}))
		servesBlocks(t, adapt.Guard(newPool(t, managed.New(dev), pool.Options{})))
		servesBlocks(t, adapt.Zero(newPool(t, pinned.New(dev), pool.Options{})))
	})
	servesBlocks(t, host.New())
}

func TestBadCallsAreRefusedAndLoseNothing(t *testing.T) {
	p := newPool(t, host.New(), pool.Options{})
	a, c := openUnchecked(t, p, cmr.Options{})
	require.NoError(t, a.Err())
	goBlock, err := mr.Make[byte](p, 100, nil)
	require.NoError(t, err)
	defer goBlock.Free()
	block := c.get(t, 1000, 0)

	assert.EqualValues(t, invalidLayout, c.free(block, 999, 0))
	assert.EqualValues(t, invalidLayout, c.free(block, -1, 0))
	assert.EqualValues(t, invalidPointer, c.free(block+256, 0, 0))
	assert.EqualValues(t, invalidPointer, c.free(uintptr(goBlock.Ptr()), 100, 0), "it is the pool's, but not C's")
	assert.EqualValues(t, invalidPointer, int32(ctest.Call(c.allocateFunc, c.ctx, 0, 100, 0)))
	bad := []mr.Layout{{Size: -1}, {Size: math.MaxInt}, {Size: 8, Align: 24}, {Size: 8, Align: math.MinInt}}
	for _, l := range bad {
		refused, status := c.allocateAligned(l.Size, l.Align)
		assert.EqualValues(t, invalidLayout, status, l)
		assert.Zero(t, refused)
		assert.ErrorIs(t, a.Err(), mr.ErrInvalidLayout)
	}
	c.put(t, block, 0)
	assert.EqualValues(t, invalidPointer, c.free(block, 0, 0))
	assert.Equal(t, 1, p.Stats().Blocks.Current)
	assert.ErrorContains(t, a.Close(), "a free from C failed: invalid layout")
}

func TestBadOptionsAreRefused(t *testing.T) {
	_, err := cmr.New[host.Ptr](nil, cmr.Options{})
	assert.ErrorContains(t, err, "no resource")
	for _, opts := range []cmr.Options{{Name: strings.Repeat("n", 64)}, {Name: "a\x00b"}, {WaitForRoom: -1}} {
		_, err := cmr.New(host.New(), opts)
		assert.Error(t, err, opts)
	}
	_, err = cmr.New(mr.FromFuncs(mr.Funcs[pinned.Ptr]{}), cmr.Options{})
	assert.ErrorContains(t, err, "set Options.Device")
	a, c := open(t, host.New(), cmr.Options{Name: strings.Repeat("n", 63)})
	assert.Equal(t, strings.Repeat("n", 63)+"\x00", string(c.name[:]))
	_, err = cmr.Struct[[3]uintptr](a)
	assert.ErrorContains(t, err, "has 24 bytes")
}

func TestTheStructIsAMemoryHandlerOfCuDSS(t *testing.T) {
	solver := ctest.Build(t, "testdata/cudss", ctest.Include(t, "."),
		"-isystem", ctest.Packaged(t, "cudss", "include"),
		"-isystem", ctest.Packaged(t, "cuda", "targets/x86_64-linux/include"))
	dev, _ := mrtest.Device(t)
	counted := adapt.Count(device.New(dev))
	a, _ := open(t, counted, cmr.Options{Name: "solver"})
	handler, err := cmr.Struct[memoryHandler](a)
	require.NoError(t, err)
	assert.Zero(t, int32(solver.Call("solve", uintptr(unsafe.Pointer(&handler)), 0)))
	assert.Equal(t, 1000, counted.Stats().Live.Peak)
}

func TestARefusalIsAStatusWhoseErrorGoCanFind(t *testing.T) {
	a, c := open(t, adapt.Limit(host.New(), mib), cmr.Options{})
	block, status := c.allocate(2*mib, 0)
	assert.EqualValues(t, outOfMemory, status)
	assert.Zero(t, block)
	assert.ErrorIs(t, a.Err(), mr.ErrOutOfMemory)

	first, second := c.refusal(t, 3*mib), c.refusal(t, 4*mib)
	for size, theirs := range map[int]error{3 * mib: first, 4 * mib: second} {
		explained := a.Explain(theirs)
		refusal, found := errors.AsType[*mr.OutOfMemoryError](explained)
		require.True(t, found, explained)
		assert.Equal(t, size, refusal.Requested)
		assert.ErrorIs(t, explained, theirs)
		assert.Equal(t, theirs.Error(), explained.Error())
	}

	for i := range 300 {
		_, _ = c.allocate((5+i)*mib, 0)
	}
	assert.ErrorIs(t, a.Explain(first), mr.ErrOutOfMemory, "its kind outlasts its record")
	assert.NotErrorAs(t, a.Explain(first), new(*mr.OutOfMemoryError))
	unrelated := errors.New("out of memory in another allocator")
	assert.Same(t, unrelated, a.Explain(unrelated))
	assert.NoError(t, a.Explain(nil))
}

func TestALongErrorIsCutForCAndWholeForGo(t *testing.T) {
	long := errors.New("a\x00" + strings.Repeat("long ", 1000))
	faults := adapt.Faults{Allocate: func(int, mr.Layout) error { return long }}
	a, c := open(t, adapt.Inject(host.New(), faults), cmr.Options{})
	theirs := c.refusal(t, 1)
	assert.Less(t, len(theirs.Error()), 2100)
	assert.ErrorIs(t, a.Explain(theirs), long)
}

func TestAPanicInTheStackIsAFailure(t *testing.T) {
	faults := adapt.Faults{Allocate: func(int, mr.Layout) error { panic("a faulty adaptor") }}
	a, c := open(t, adapt.Inject(host.New(), faults), cmr.Options{})
	_, status := c.allocate(1, 0)
	assert.EqualValues(t, failed, status)
	assert.ErrorContains(t, a.Err(), "a faulty adaptor")
}

// refusals returns a resource with a limit of 1 MiB, and a channel that has a value once that has refused.
func refusals() (mr.MemoryResource[host.Ptr], <-chan struct{}) {
	refused := make(chan struct{}, 1)
	return adapt.Observe(adapt.Limit(host.New(), mib), adapt.OnOutOfMemory(func(*mr.OutOfMemoryError) {
		select {
		case refused <- struct{}{}:
		default:
		}
	})), refused
}

func TestAnAllocationCanWaitForRoom(t *testing.T) {
	r, refused := refusals()
	_, c := open(t, r, cmr.Options{WaitForRoom: time.Hour})
	_, status := c.allocate(2*mib, 0)
	require.EqualValues(t, outOfMemory, status, "what can never fit does not wait")
	<-refused

	fromC := c.get(t, mib, 0)
	var none uintptr
	status = int32(ctest.Call(c.tryAllocateFunc, c.ctx, uintptr(unsafe.Pointer(&none)), 1, 0))
	require.EqualValues(t, outOfMemory, status)
	<-refused
	go func() {
		<-refused
		assert.EqualValues(t, ok, c.free(fromC, 0, 0))
	}()
	c.put(t, c.get(t, mib, 0), 0)
}

func TestAWaitNoticesAFreeByGo(t *testing.T) {
	r, refused := refusals()
	_, c := open(t, r, cmr.Options{WaitForRoom: time.Hour})
	fromGo, err := mr.Make[byte](r, mib, nil)
	require.NoError(t, err)
	go func() {
		<-refused
		<-refused // by now the waiter has tried again
		assert.NoError(t, fromGo.Free())
	}()
	c.put(t, c.get(t, mib, 0), 0)
}

func TestAWaitForRoomEnds(t *testing.T) {
	r, refused := refusals()
	held, err := mr.Make[byte](r, mib, nil)
	require.NoError(t, err)
	defer held.Free()

	patient, c := open(t, r, cmr.Options{WaitForRoom: time.Hour})
	go func() {
		<-refused
		assert.NoError(t, patient.Close())
	}()
	_, status := c.allocate(1, 0)
	assert.EqualValues(t, closed, status)

	hasty, c := open(t, r, cmr.Options{WaitForRoom: time.Nanosecond})
	_, status = c.allocate(1, 0)
	assert.EqualValues(t, outOfMemory, status)
	assert.ErrorIs(t, hasty.Err(), context.DeadlineExceeded)
}

func TestAnAllocationWaitsForQueuedWorkHoweverShortItsWaitForRoom(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	release := gpu.Hold(s.Handle())
	releaseAtRefusal := adapt.SinkFunc(func(r mr.Record) {
		if r.Action == mr.AllocateFailed {
			release()
		}
	})
	p := newPool(t, pinned.New(dev), pool.Options{MaxSize: 2 * mib})
	a, c := open(t, adapt.Observe(p, releaseAtRefusal), cmr.Options{WaitForRoom: time.Nanosecond})
	require.NoError(t, a.UseStream(s))
	c.put(t, c.get(t, 2*mib, s.Handle()), s.Handle())
	c.put(t, c.get(t, 2*mib, s.Handle()), s.Handle())
	assert.Positive(t, p.Stats().Failures)
}

func TestClosingUnderLiveBlocksIsReportedAndHarmless(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		p := newPool(t, device.New(g.Device(0)), pool.Options{})
		a, c := openUnchecked(t, p, cmr.Options{})
		foreign, destroy := foreignStream(t, g.Device(0))
		defer destroy()
		first, second := c.get(t, 1000, 0), c.get(t, 24, foreign)

		err := a.Close()
		require.ErrorIs(t, err, mr.ErrLiveBlocks)
		assert.ErrorContains(t, err, "2 live block(s)")
		_, status := c.allocate(1, 0)
		assert.EqualValues(t, closed, status)
		assert.EqualValues(t, closed, int32(ctest.Call(c.trimFunc, c.ctx)))
		c.put(t, first, 0)
		c.put(t, second, foreign)
		assert.NoError(t, a.Close())
		assert.Zero(t, p.Stats().Blocks.Current)

		// The struct outlives all that Go had for it, and does not come to mean a later allocator.
		runtime.GC()
		open(t, p, cmr.Options{})
		assert.ErrorIs(t, a.Explain(c.refusal(t, 1)), mr.ErrClosed)
		assert.EqualValues(t, closed, c.free(first, 0, 0))
	})
}

func TestAnOwnerLeavesTheBlocksThatCHolds(t *testing.T) {
	p := newPool(t, host.New(), pool.Options{})
	scope := adapt.NewScope(p, nil)
	arena, err := pool.NewArena(p, mib)
	require.NoError(t, err)
	defer arena.Close()
	_, fromScope := open(t, adapt.Limit(scope, mib), cmr.Options{})
	_, fromArena := open(t, adapt.Limit(arena, mib), cmr.Options{})
	first, second := fromScope.get(t, 1000, 0), fromArena.get(t, 1000, 0)

	_, err = scope.End()
	assert.ErrorContains(t, err, "C still holds")
	assert.ErrorIs(t, arena.Reset(nil), mr.ErrLiveBlocks)
	third := fromArena.get(t, 1000, 0)
	assert.NotEqual(t, second, third)
	assert.Equal(t, 2, p.Stats().Blocks.Current)

	fromScope.put(t, first, 0)
	fromArena.put(t, second, 0)
	fromArena.put(t, third, 0)
	assert.NoError(t, arena.Reset(nil))
	assert.Equal(t, 1, p.Stats().Blocks.Current)
}

func TestAWaitForRoomOutlastsAReset(t *testing.T) {
	arena, err := pool.NewArena(host.New(), mib)
	require.NoError(t, err)
	defer arena.Close()
	_, err = arena.Allocate(mr.Layout{Size: mib / 2}, nil)
	require.NoError(t, err)
	meanwhile := adapt.OnOutOfMemory(func(*mr.OutOfMemoryError) {
		_, err := arena.Allocate(mr.Layout{Size: 256}, nil)
		assert.NoError(t, errors.Join(err, arena.Reset(nil)))
	})
	_, c := open(t, adapt.Observe(arena, meanwhile), cmr.Options{WaitForRoom: time.Hour})
	c.put(t, c.get(t, 3*mib/4, 0), 0)
}

func TestTrimGivesBackIdleMemory(t *testing.T) {
	p := newPool(t, host.New(), pool.Options{})
	_, c := open(t, p, cmr.Options{})
	c.put(t, c.get(t, 1000, 0), 0)
	require.Positive(t, p.Stats().Reserved.Current)
	assert.Zero(t, int32(ctest.Call(c.trimFunc, c.ctx)))
	assert.Zero(t, p.Stats().Reserved.Current)
}

func TestThreadsOfCsOwnAllocateDuringCollections(t *testing.T) {
	library := client(t)
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev := g.Device(0)
		p := newPool(t, pinned.New(dev), pool.Options{})
		a, c := open(t, p, cmr.Options{})
		ours := g.Stream(0)
		require.NoError(t, a.UseStream(ours))
		foreign, destroy := foreignStream(t, dev)
		defer destroy()
		streams := [8]driver.Stream{0, 0, noStream, ours.Handle(), ours.Handle(), foreign, foreign, noStream}
		if g.Fake != nil {
			streams[1], streams[7] = perThreadStream, perThreadStream
		}

		collecting, stop := context.WithCancel(t.Context())
		defer stop()
		go func() {
			for collecting.Err() == nil {
				runtime.GC()
			}
		}()
		faults := library.Call("churn_on_threads", uintptr(unsafe.Pointer(c)), 300, uintptr(unsafe.Pointer(&streams)))
		assert.Zero(t, faults, a.Err())
		assert.Equal(t, 8*300, p.Stats().Blocks.Added)
		assert.Zero(t, p.Stats().Blocks.Current)
	})
}

func TestAWarmPairMakesNoGoAllocation(t *testing.T) {
	library := client(t)
	g := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{})
	dev, ours := g.Device(0), g.Stream(0)
	a, c := open(t, adapt.Limit(newPool(t, device.New(dev), pool.Options{}), 64*mib), cmr.Options{})
	require.NoError(t, a.UseStream(ours))
	for _, handle := range []driver.Stream{noStream, 0, ours.Handle()} {
		var sums [2]int64
		count := func(pairs uintptr) float64 {
			return testing.AllocsPerRun(5, func() {
				require.Zero(t, library.Call("time_pairs", uintptr(unsafe.Pointer(c)), pairs, uintptr(handle), 0,
					uintptr(unsafe.Pointer(&sums))))
			})
		}
		count(1000)
		calls := g.Calls()
		// The call into C allocates, and under the race detector not always as often.
		assert.InDelta(t, count(0), count(1000), 3, "stream %#x", handle)
		assert.Equal(t, calls, g.Calls())
	}
}

func TestAWarmAllocationForThePerThreadStreamMakesNoGoAllocation(t *testing.T) {
	dev, _ := mrtest.Device(t)
	_, c := open(t, newPool(t, device.New(dev), pool.Options{}), cmr.Options{})
	count := func(handle driver.Stream) float64 {
		return testing.AllocsPerRun(200, func() { c.put(t, c.get(t, 256, handle), noStream) })
	}
	// The calls into C allocate, and under the race detector not always as often.
	assert.InDelta(t, count(noStream), count(perThreadStream), 1)
}

func TestRecordsNameTheGoCodeThatCalledC(t *testing.T) {
	var tracker adapt.Tracker
	_, c := open(t, adapt.Observe(host.New(), &tracker), cmr.Options{})
	onGoThread := c.get(t, 2000, 0)
	onCThread := client(t).Call("allocate_on_new_thread", uintptr(unsafe.Pointer(c)))
	holders := tracker.Holders()
	require.Len(t, holders, 2)
	assert.Contains(t, holders[0].Name, "purego")
	assert.Equal(t, "unknown call site", holders[1].Name)
	assert.Contains(t, fmt.Sprint(tracker.Live()[0].Stack.Frames(), tracker.Live()[1].Stack.Frames()), t.Name())
	c.put(t, onGoThread, 0)
	c.put(t, onCThread, 0)
}
