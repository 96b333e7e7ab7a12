//go:build cgo

package cmr_test

import (
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// chunk fills a pool's chunk, so that a block is reused whole or not at all.
const chunk = 2 * mib

// handsOut reports whether a block is among the next few that a stream is given. The fake's first answer about any
// event is "not ready", so one allocation would prove nothing.
func handsOut(t *testing.T, c *cAllocator, block uintptr, s driver.Stream) (found bool) {
	for range 5 {
		next := c.get(t, chunk, s)
		defer c.put(t, next, s)
		found = found || next == block
	}
	return found
}

func TestAKnownStreamReusesItsOwnFreesAtOnce(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		a, c := open(t, newPool(t, device.New(g.Device(0)), pool.Options{}), cmr.Options{})
		s := g.Stream(0)
		require.NoError(t, a.UseStream(s))
		for _, handle := range []driver.Stream{s.Handle(), 0} {
			release := g.Hold(handle)
			block := c.get(t, chunk, handle)
			calls := g.Calls()
			c.put(t, block, handle)
			assert.Equal(t, block, c.get(t, chunk, handle))
			c.put(t, block, handle)
			assert.Equal(t, calls, g.Calls())
			assert.False(t, handsOut(t, c, block, noStream))
			release()
		}
	})
}

func TestTheLegacyHandleIsTheDefaultStream(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		_, c := open(t, newPool(t, device.New(g.Device(0)), pool.Options{}), cmr.Options{})
		defer g.Hold(0)()
		block := c.get(t, chunk, legacyStream)
		c.put(t, block, legacyStream)
		assert.False(t, handsOut(t, c, block, noStream))
		assert.True(t, handsOut(t, c, block, 0))
	})
}

func TestAFreeOnAForeignStreamFollowsItsWork(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev := g.Device(0)
		p := newPool(t, device.New(dev), pool.Options{})
		_, c := open(t, p, cmr.Options{})
		busy, destroyBusy := foreignStream(t, dev)
		idle, destroyIdle := foreignStream(t, dev)
		defer destroyIdle()
		release := g.Hold(busy)
		held, free := c.get(t, chunk, busy), c.get(t, chunk, idle)
		require.NoError(t, dev.Driver().Fill(driver.Addr(held), 1, chunk, busy))
		c.put(t, held, busy)
		c.put(t, free, idle)
		assert.False(t, handsOut(t, c, held, busy))
		assert.False(t, handsOut(t, c, held, idle))

		release()
		destroyBusy() // nothing uses the handle after the free
		require.NoError(t, mr.Trim(t.Context(), p, 0))
		assert.Zero(t, p.Stats().Reserved.Current)
	})
}

func TestABusyForeignStreamDoesNotHoldUpAnothersFrees(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	_, c := open(t, newPool(t, device.New(dev), pool.Options{MaxSize: 2 * chunk}), cmr.Options{})
	busy, destroyBusy := foreignStream(t, dev)
	defer destroyBusy()
	idle, destroyIdle := foreignStream(t, dev)
	defer destroyIdle()
	defer gpu.Hold(busy)()
	held, free := c.get(t, chunk, busy), c.get(t, chunk, idle)
	c.put(t, held, busy)
	c.put(t, free, idle)
	assert.Equal(t, free, c.get(t, chunk, idle))
	c.put(t, free, idle)
}

func TestAHandleThatComesBackDoesNotSpeakForTheOldStream(t *testing.T) {
	g := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{})
	dev := g.Device(0)
	_, c := open(t, newPool(t, device.New(dev), pool.Options{}), cmr.Options{})
	old, destroy := foreignStream(t, dev)
	defer g.Hold(old)()
	first, second := c.get(t, chunk, old), c.get(t, chunk, old)
	c.put(t, first, old)
	destroy()

	reborn, destroy := foreignStream(t, dev)
	defer destroy()
	require.Equal(t, old, reborn)
	c.put(t, second, reborn)
	require.NoError(t, testgpu.CallVendor(dev, "cuStreamSynchronize", uintptr(reborn)), "it was not made to wait")
	assert.False(t, handsOut(t, c, first, reborn))
}

func TestThePerThreadStreamIsServed(t *testing.T) {
	testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		p := newPool(t, device.New(g.Device(0)), pool.Options{})
		_, c := open(t, p, cmr.Options{})
		release := g.Hold(0) // the fake has one stream for both handles
		block := c.get(t, chunk, perThreadStream)
		c.put(t, block, perThreadStream)
		assert.False(t, handsOut(t, c, block, perThreadStream), "on another thread, the handle is another stream")
		release()
		require.NoError(t, mr.Trim(t.Context(), p, 0))
		assert.Zero(t, p.Stats().Reserved.Current)
	})
}

func TestEachThreadsOwnStreamHasARelayOfItsOwn(t *testing.T) {
	g := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{})
	_, c := open(t, newPool(t, device.New(g.Device(0)), pool.Options{}), cmr.Options{})
	first, second := c.get(t, 256, noStream), c.get(t, 256, noStream)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c.put(t, first, perThreadStream)
	var other sync.WaitGroup
	other.Go(func() { assert.EqualValues(t, ok, c.free(second, 0, perThreadStream)) })
	other.Wait()
	assert.Equal(t, 2, g.Fake.CallsTo("cuStreamCreateWithPriority"))
	assert.Equal(t, 2*2, g.Fake.CallsTo("cuEventRecord"), "the event must not stay on a thread's stream")
}

func TestForeignStreamsLeaveNothingToPileUp(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	dev := g.Device(0)
	p := newPool(t, device.New(dev), pool.Options{})
	a, c := open(t, p, cmr.Options{})
	var streams []*mr.Stream // made beforehand, or the simulator would give out the same few handles
	for range 2000 {
		streams = append(streams, g.Stream(0))
	}
	for pair := range slices.Chunk(streams, 2) {
		foreign, ours := pair[0], pair[1] // the allocator is not told of the first
		c.put(t, c.get(t, 64<<10, foreign.Handle()), foreign.Handle())
		require.NoError(t, foreign.Close())
		require.NoError(t, a.UseStream(ours))
		c.put(t, c.get(t, 64<<10, ours.Handle()), ours.Handle())
		require.NoError(t, ours.Synchronize(t.Context()))
		require.NoError(t, ours.Close())
	}
	assert.LessOrEqual(t, g.Sim.Live().Streams, 64)
	assert.Less(t, g.Sim.Live().Events, 300)
	assert.Less(t, cmr.KnownStreams(a), 10)
	assert.LessOrEqual(t, p.Stats().Reserved.Peak, 16*mib)

	require.NoError(t, a.Close())
	assert.Zero(t, g.Sim.Live().Streams)
}

func TestAFreeOnAForeignStreamTakesThreeDriverCalls(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	_, c := open(t, newPool(t, device.New(g.Device(0)), pool.Options{}), cmr.Options{})
	foreign, destroy := foreignStream(t, g.Device(0))
	defer destroy()
	c.put(t, c.get(t, 256, foreign), foreign)
	block, calls := c.get(t, 256, foreign), g.Calls()
	c.put(t, block, foreign)
	assert.Equal(t, 3, g.Calls()-calls)
}

func TestAForeignHandleIsCheckedOnlyUntilItsFirstFree(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	_, c := open(t, newPool(t, device.New(dev), pool.Options{}), cmr.Options{})
	foreign := mrtest.Stream(t, dev).Handle()
	for range 10 {
		c.put(t, c.get(t, 256, foreign), foreign)
	}
	assert.Equal(t, 2, gpu.CallsTo(sim.CallCheckStream))
}

func TestAStreamOfAnotherDeviceIsRefused(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		a, c := openUnchecked(t, newPool(t, device.New(g.Device(0)), pool.Options{}), cmr.Options{})
		other := g.Stream(1)
		assert.ErrorIs(t, a.UseStream(other), mr.ErrWrongDevice)
		_, status := c.allocate(256, other.Handle())
		assert.EqualValues(t, wrongDevice, status, "a destructor could neither free the block nor say so")
		block := c.get(t, 256, noStream)
		assert.EqualValues(t, wrongDevice, c.free(block, 0, other.Handle()))
		c.put(t, block, noStream)
	})
}

func TestPinnedMemoryServesTheStreamsOfTheDeviceThatIsNamed(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		_, err := cmr.New(device.New(g.Device(0)), cmr.Options{Device: g.Device(1)})
		require.ErrorIs(t, err, mr.ErrWrongDevice)
		_, c := open(t, newPool(t, pinned.New(g.Device(0)), pool.Options{}), cmr.Options{Device: g.Device(1)})
		foreign := g.Stream(1).Handle()
		defer g.Hold(foreign)()
		block := c.get(t, chunk, foreign)
		c.put(t, block, foreign)
		assert.False(t, handsOut(t, c, block, noStream))
	})
}

func TestAPoolCannotSleepUnderAForeignStream(t *testing.T) {
	dev, _ := mrtest.Device(t)
	p, err := pool.NewPaged(dev, pool.Options{})
	require.NoError(t, err)
	defer p.Close()
	a, c := open(t, p, cmr.Options{})
	foreign, known := mrtest.Stream(t, dev).Handle(), mrtest.Stream(t, dev)
	require.NoError(t, a.UseStream(known))
	first, second := c.get(t, 256, foreign), c.get(t, 256, known.Handle())
	require.ErrorIs(t, p.Sleep(t.Context(), nil), mr.ErrUnsupported)
	c.put(t, first, foreign)
	require.NoError(t, p.Sleep(t.Context(), nil))
	c.put(t, second, known.Handle())

	require.NoError(t, p.Wake(t.Context()))
	sleepAtOnce := adapt.SinkFunc(func(mr.Record) { assert.NoError(t, p.Sleep(t.Context(), nil)) })
	a, c = open(t, adapt.Observe(p, sleepAtOnce), cmr.Options{})
	_, status := c.allocate(256, foreign)
	assert.EqualValues(t, failed, status)
	assert.ErrorIs(t, a.Err(), mr.ErrAsleep)
}

func TestOnlyAStreamThatOutlivesItsHandleCanBeKnown(t *testing.T) {
	dev, _ := mrtest.Device(t)
	a, _ := open(t, device.New(dev), cmr.Options{})
	volatile, err := dev.WrapStream(0, mr.WrapOptions{})
	require.NoError(t, err)
	assert.ErrorContains(t, a.UseStream(volatile), "not stable")
	assert.ErrorContains(t, a.UseStream(nil), "GPUMR_NO_STREAM")
	s := mrtest.Stream(t, dev)
	require.NoError(t, s.Close())
	assert.ErrorIs(t, a.UseStream(s), mr.ErrClosed)
}

func TestABlockStaysLiveIfAnotherLibraryIsCapturingItsStream(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev := g.Device(0)
		_, c := openUnchecked(t, newPool(t, device.New(dev), pool.Options{}), cmr.Options{})
		foreign, destroy := foreignStream(t, dev)
		defer destroy()
		capturer := dev.Driver().(driver.Capturer)
		require.NoError(t, capturer.BeginCapture(foreign))
		block := c.get(t, 256, foreign)
		assert.EqualValues(t, capturing, c.free(block, 0, foreign))
		graph, err := capturer.EndCapture(foreign)
		require.NoError(t, err, "the capture is unharmed")
		require.NoError(t, capturer.DestroyGraph(graph))
		c.put(t, block, foreign)
	})
}

func TestCAllocatesInOurCaptureFromAPrivatePool(t *testing.T) {
	dev, _ := mrtest.Device(t)
	private, err := pool.NewPrivate(newPool(t, device.New(dev), pool.Options{}), pool.PrivateOptions{})
	require.NoError(t, err)
	defer private.Close()
	a, c := open(t, private, cmr.Options{})
	s := mrtest.Stream(t, dev)
	require.NoError(t, a.UseStream(s))
	graph, err := s.Capture(func() error {
		scratch := c.get(t, 256, s.Handle())
		defer c.put(t, scratch, s.Handle())
		return dev.Driver().Fill(driver.Addr(scratch), 1, 256, s.Handle())
	})
	require.NoError(t, err)
	assert.NoError(t, graph.Launch(s))
	assert.NoError(t, graph.Close())
}

func TestAFailedDriverCallLeavesTheBlockToBeFreedAgain(t *testing.T) {
	for _, flavour := range fakegpu.Flavours() {
		for nth, struck := 1, true; struck; nth++ {
			t.Run(string(flavour), func(t *testing.T) {
				g := testgpu.Fake(t, flavour, fakegpu.Config{})
				p := newPool(t, device.New(g.Device(0)), pool.Options{})
				_, c := openUnchecked(t, p, cmr.Options{})
				foreign, destroy := foreignStream(t, g.Device(0))
				defer destroy()
				block := c.get(t, 256, foreign)
				g.Fake.Fail(fakegpu.Fault{Nth: nth})
				status := c.free(block, 0, foreign)
				if struck = !g.Fake.Disarm(); status != ok {
					require.Equal(t, 1, p.Stats().Blocks.Current)
					c.put(t, block, foreign)
				}
				assert.Zero(t, p.Stats().Blocks.Current)
			})
		}
	}
}
