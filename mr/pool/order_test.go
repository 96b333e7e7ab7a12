package pool_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestDependenciesFollowABlockThroughAThirdStream(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		for _, passesThroughB := range []bool{false, true} {
			r := capped(t, build, 8*mib)
			release := r.freeBusy(r.take(8*mib, r.a), r.a)
			if passesThroughB {
				r.free(r.take(mib, r.b), r.b)
			} else {
				assert.Nil(t, r.refused(16*mib, r.b).Wait)
			}
			y := r.take(8*mib, r.c)
			r.fill(y, 0xCC, r.c)
			assert.True(t, r.busy(r.c))
			assert.Positive(t, r.pool.Stats().StreamWaits)
			release()
			r.requireFilled(y, 0xCC)
		}
	})
}

func hostVisibleMemoryIsReusedOnlyWhenDone[P mr.HostPointer](t *testing.T, build maker[P]) {
	r := capped(t, build, 2*mib)
	x := r.take(mib, r.a)
	release := r.freeBusy(x, r.a)
	y := r.take(mib, r.a)
	assert.NotEqual(t, x, y)
	written := bytes.Repeat([]byte{0x11}, mib)
	copy(unsafe.Slice((*byte)(y.Host()), mib), written)
	assert.ErrorContains(t, r.refused(mib, r.a), "waiting would help")
	release()
	r.sync()
	assert.Equal(t, x, r.take(mib, r.a))
	assert.True(t, bytes.Equal(written, unsafe.Slice((*byte)(y.Host()), mib)))
}

func TestHostVisibleMemoryIsReusedOnlyWhenDone(t *testing.T) {
	hostVisibleMemoryIsReusedOnlyWhenDone(t, over(pinned.New))
	hostVisibleMemoryIsReusedOnlyWhenDone(t, over(managed.New))
}

func TestScratchIsReusedAtOnceOnItsStream(t *testing.T) {
	r := newRig(t, over(managed.New), sim.Config{}, pool.Options{Scratch: true, MaxSize: 2 * mib})
	x := r.take(2*mib, r.a)
	r.freeBusy(x, r.a)
	assert.Equal(t, x, r.take(2*mib, r.a))
}

func TestNilStreamWaitsOnlyInAllocateContext(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		for _, stacked := range []bool{false, true} {
			r := capped(t, build, 4*mib)
			if stacked {
				r.watched = adapt.Log(adapt.Limit(r.watched, 4*mib), slog.New(slog.DiscardHandler))
			}
			release := r.freeBusy(r.take(4*mib, r.a), r.a)
			require.ErrorIs(t, r.refused(4*mib, nil).Wait(cancelled()), context.Canceled)
			go func() {
				for r.pool.Stats().HostWaits < 2 {
					runtime.Gosched()
				}
				release()
			}()
			y := r.await(4*mib, nil)
			assert.False(t, r.busy(r.a))
			r.fill(y, 0xBB, r.b)
			r.requireFilled(y, 0xBB)
		}
	})
}

func TestOneUnfinishedFreeHoldsUpNoOthers(t *testing.T) {
	r := capped(t, over(pinned.New), 4*mib)
	r.freeBusy(r.take(mib, r.a), r.a)
	for range 1000 {
		p := r.take(mib, r.b)
		require.NoError(t, r.devs[0].Driver().Fill(driver.Addr(p), 1, 64, r.b.Handle()))
		r.free(p, r.b)
		require.NoError(t, r.b.Synchronize(t.Context()))
	}
	assert.Less(t, r.gpu.Live().Events, 20)

	release := r.freeBusy(r.takeMany(3, mib, r.b)[0], r.b)
	wait := r.refused(mib, r.c).Wait
	release()
	assert.NoError(t, wait(t.Context()), "the wait ends with the first stream to finish")
}

func TestAReusedHandleIsNotTakenForTheClosedStream(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 4*mib)
		release := r.freeBusy(r.take(4*mib, r.a), r.a)
		require.NoError(t, r.a.Close())
		d := r.stream(0)
		require.Equal(t, r.a.Handle(), d.Handle())
		y := r.take(4*mib, d)
		r.fill(y, 0xDD, d)
		assert.True(t, r.busy(d))
		release()
		r.requireFilled(y, 0xDD)
	})
}

func TestBelowItsCapThePoolGrowsRatherThanWait(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		x := r.take(4*mib, r.a)
		release := r.freeBusy(x, r.a)
		assert.NotEqual(t, x, r.take(4*mib, r.b))
		assert.False(t, r.busy(r.b))
		release()
		r.sync()
		assert.Equal(t, x, r.take(4*mib, r.b))
	})
}

func TestAStreamThatIsNeverIdleGivesUpItsMemory(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		release := r.hold(r.b)
		for range 200 {
			p := r.take(2*mib, r.a)
			require.NoError(t, r.b.WaitStream(r.a))
			r.free(p, r.b)
			earlier, _ := r.b.Fence()
			next := r.hold(r.b)
			release()
			release = next
			require.NoError(t, earlier.Wait(t.Context()))
		}
		assert.LessOrEqual(t, r.reserved(), 12*mib)
		assert.Zero(t, r.pool.Stats().StreamWaits)
	})
}

func TestVolatileStreamIsFencedAtTheFree(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 4*mib)
		theirs, err := r.devs[0].WrapStream(r.a.Handle(), mr.WrapOptions{})
		require.NoError(t, err)
		x := r.take(4*mib, theirs)
		release := r.freeBusy(x, theirs)
		assert.Equal(t, x, r.take(4*mib, theirs))
		r.free(x, theirs)
		require.NoError(t, theirs.Close())

		records := r.gpu.CallsTo(sim.CallRecord)
		y := r.take(4*mib, r.b)
		assert.Equal(t, records, r.gpu.CallsTo(sim.CallRecord))
		r.fill(y, 0xBB, r.b)
		release()
		r.requireFilled(y, 0xBB)
		assert.ErrorIs(t, r.pool.Deallocate(y, r.live[y], theirs), mr.ErrClosed)
	})
}

func TestAProducerStallsAtTheCapUntilCancelled(t *testing.T) {
	r := capped(t, over(pinned.New), 8*mib)
	produce := func(ctx context.Context) (rounds int, err error) {
		for l := (mr.Layout{Size: mib}); rounds < 100; rounds++ {
			p, err := mr.AllocateContext(ctx, r.watched, l, r.a)
			if err != nil {
				return rounds, err
			}
			require.NoError(t, r.watched.Deallocate(p, l, r.a))
		}
		return rounds, nil
	}
	release := r.hold(r.a)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		for r.gpu.CallsTo(sim.CallNotify) == 0 { // it sleeps on an event, and does not poll
			runtime.Gosched()
		}
		cancel()
	}()
	rounds, err := produce(ctx)
	require.ErrorIs(t, err, context.Canceled)
	stats := r.pool.Stats()
	assert.Equal(t, []int{8, 0, 8 * mib, 1}, []int{rounds, stats.Live.Current, stats.Pending, stats.HostWaits})

	release()
	_, err = produce(t.Context())
	require.NoError(t, err)
	assert.Equal(t, 8*mib, r.pool.Stats().Reserved.Peak)
}

func TestPoolWorksOnItsOwnDeviceFromAnyThread(t *testing.T) {
	const invalidValue = 1 // which is neither retried nor fatal
	testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) {
		eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
			p, err := build(g.Device(1), pool.Options{MaxSize: 8 * mib, Shareable: true}) // so no plain page is tried
			require.NoError(t, err)
			s, l := g.Stream(1), mr.Layout{Size: 4 * mib}
			work := func() error {
				before, _ := g.Driver.(driver.Adopter).Current()
				keepsContext := func(err error) error {
					after, _ := g.Driver.(driver.Adopter).Current()
					assert.Equal(t, before, after)
					return err
				}
				g.Fake.Fail(fakegpu.Fault{Code: invalidValue})
				_, err := p.Allocate(l, s)
				require.Error(t, keepsContext(err))
				block, err := p.Allocate(l, s)
				require.NoError(t, keepsContext(err))
				assert.Equal(t, []int{0, 4 * mib}, []int{g.Used(0), g.Used(1)})
				_, err = p.Allocate(mr.Layout{Size: 8 * mib}, s)
				require.ErrorIs(t, keepsContext(err), mr.ErrOutOfMemory)
				var other sync.WaitGroup // this thread is locked, so that is another
				other.Go(func() { assert.NoError(t, p.Deallocate(block, l, s)) })
				other.Wait()
				g.Fake.Fail(fakegpu.Fault{Code: invalidValue})
				require.Error(t, keepsContext(p.Trim(t.Context(), 0)))
				require.NoError(t, keepsContext(p.Trim(t.Context(), 0)))
				assert.Zero(t, g.Used(1))
				return nil
			}
			require.NoError(t, g.Device(0).Do(work))
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			require.NoError(t, errors.Join(work(), p.Close()))
		})
	})
}

func TestOnlyHostVisibleMemoryServesAnotherDevice(t *testing.T) {
	d := newRig(t, chunked, sim.Config{Devices: 2}, pool.Options{})
	block, far := d.take(mib, d.a), d.stream(1)
	_, err := d.try(mib, far)
	require.ErrorIs(t, err, mr.ErrWrongDevice)
	require.ErrorIs(t, d.pool.Deallocate(block, d.live[block], far), mr.ErrWrongDevice)
	d.free(block, d.a)

	r := newRig(t, over(pinned.New), sim.Config{Devices: 2}, pool.Options{MaxSize: 2 * mib})
	x, far := r.take(mib, r.a), r.stream(1)
	r.take(mib, far)
	release := r.freeBusy(x, far)
	require.NotNil(t, r.refused(mib, r.a).Wait)
	release()
	assert.Equal(t, x, r.await(mib, r.a))
}

func TestALostDeviceDoesNotBreakASharedPinnedPool(t *testing.T) {
	r := newRig(t, over(pinned.New), sim.Config{Devices: 2}, pool.Options{MaxSize: 2 * mib})
	far, l := r.stream(1), mr.Layout{Size: mib}
	before, err := r.pool.Allocate(l, far)
	require.NoError(t, err)
	after, err := r.pool.Allocate(l, far)
	require.NoError(t, err)
	require.NoError(t, r.pool.Deallocate(before, l, far))
	revive := r.gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
	defer revive()
	_, err = r.devs[1].FreeMemory()
	require.ErrorIs(t, err, mr.ErrDeviceLost)

	require.NoError(t, r.pool.Deallocate(after, l, far))
	r.take(2*mib, r.a)
}

func TestAStreamForEachRequestLeavesNothingBehind(t *testing.T) {
	r := capped(t, chunked, 0)
	for range 500 {
		s := r.stream(0)
		r.free(r.take(1000, s), s)
		require.NoError(t, s.Close())
	}
	assert.Less(t, r.pool.StreamCaches(), 16)
	assert.Less(t, r.gpu.Live().Events, 16)
	assert.Equal(t, 2*mib, r.reserved())
}

func TestWarmPoolCallsNeitherTheDriverNorGosAllocator(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		for _, shape := range []struct{ streams, size int }{{1, 50 * mib}, {2, 8 * mib}, {100, 4 * mib}, {1100, 4096}} {
			gpu := testgpu.Polled(t, sim.Config{Capacity: 8 << 30})
			p := closedAtEnd(build(gpu.Device(0), pool.Options{}))(t)
			streams := make([]*mr.Stream, shape.streams)
			for i := range streams {
				streams[i] = gpu.Stream(0)
			}
			round := func() {
				large, small := mr.Layout{Size: shape.size}, mr.Layout{Size: 1000, Align: 64}
				for _, s := range streams {
					x, errX := p.Allocate(large, s)
					y, errY := p.Allocate(small, s)
					err := errors.Join(errX, errY, p.Deallocate(x, large, s), p.Deallocate(y, small, s))
					require.NoError(t, err)
				}
			}
			for range 8 {
				round()
			}
			calls := gpu.Calls()
			assert.Zero(t, testing.AllocsPerRun(20, round), "%+v", shape)
			assert.Equal(t, calls, gpu.Calls(), "%+v", shape)
		}
	})
}

func TestAStreamThatAllocatesAgainStopsBeingFencedAtItsFrees(t *testing.T) {
	r := capped(t, paged, 0)
	for size := 4 * mib; size <= 32*mib; size *= 2 {
		r.free(r.take(size, r.a), r.b)
	}
	r.free(r.take(64*mib, r.a), nil)
	use := func() { r.free(r.take(4*mib, r.b), r.b) }
	use()
	calls := r.gpu.Calls()
	use()
	assert.Equal(t, calls, r.gpu.Calls())
}

func TestManyStreamsWithBlocksOfAnySizeSettleDown(t *testing.T) {
	r := newRig(t, paged, sim.Config{Capacity: 4 << 30}, pool.Options{})
	streams, random := make([]*mr.Stream, 40), rand.New(rand.NewPCG(1, 2))
	for i := range streams {
		streams[i] = r.stream(0)
	}
	const rounds = 100
	callsOfAPass := func() int {
		before := r.gpu.CallsTo(sim.CallRecord)
		for i := range rounds * len(streams) {
			l, s := mr.Layout{Size: 1 + random.IntN(4*mib)}, streams[i%len(streams)]
			p, err := r.pool.Allocate(l, s)
			require.NoError(t, errors.Join(err, r.pool.Deallocate(p, l, s)))
		}
		return r.gpu.CallsTo(sim.CallRecord) - before
	}
	callsOfAPass()
	assert.Less(t, callsOfAPass(), rounds)
	assert.LessOrEqual(t, r.reserved(), len(streams)*8*mib)
}

func TestManyStreamsPassOneLargeBlockAround(t *testing.T) {
	r := capped(t, paged, 0)
	for range 100 {
		s := r.stream(0)
		p := r.take(200*mib, s)
		r.free(p, s)
	}
	assert.Equal(t, 200*mib, r.reserved())
}

func TestAnotherLibrarysCaptureIsNoFaultOfARequest(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 4*mib)
		x := r.take(4*mib, r.a)
		r.free(x, r.a)
		capturer := r.devs[0].Driver().(driver.Capturer)
		require.NoError(t, capturer.BeginCapture(r.a.Handle()))
		_, refusal := r.try(4*mib, r.b)
		graph, err := capturer.EndCapture(r.a.Handle())
		require.NoError(t, errors.Join(err, capturer.DestroyGraph(graph)))
		assert.ErrorIs(t, refusal, mr.ErrOutOfMemory)
		assert.NotErrorIs(t, refusal, mr.ErrCapturing)
		assert.Equal(t, x, r.take(4*mib, r.b))
	})
}
