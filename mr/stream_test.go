package mr_test

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestAFenceCoversOnlyTheWorkBeforeIt(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	releaseFirst := gpu.Hold(s.Handle())
	first := fence(t, s)
	releaseSecond := gpu.Hold(s.Handle())
	second := fence(t, s)
	assert.False(t, done(t, first))

	releaseFirst()
	require.NoError(t, first.Wait(t.Context()))
	assert.False(t, done(t, second))
	assert.ErrorIs(t, s.Synchronize(cancelled()), context.Canceled)
	assert.ErrorIs(t, dev.Synchronize(cancelled()), context.Canceled)

	releaseSecond()
	require.NoError(t, dev.Synchronize(t.Context()))
	calls := gpu.Calls()
	assert.True(t, done(t, second))
	assert.Equal(t, calls, gpu.Calls(), "a later fence answers for it")
}

func TestWaitingPollsADriverThatCannotNotify(t *testing.T) {
	devs, gpu := openBasic(t, 1)
	s := mrtest.Stream(t, devs[0])
	release := gpu.Hold(s.Handle())
	go func() {
		until(func() bool { return gpu.CallsTo(sim.CallDone) > 3 })
		release()
	}()
	require.NoError(t, s.Synchronize(t.Context()))
	assert.Greater(t, gpu.CallsTo(sim.CallDone), 3)
}

func TestOneStreamWaitsForAnother(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	a, b := mrtest.Stream(t, devs[0]), mrtest.Stream(t, devs[1])
	release := gpu.Hold(a.Handle())
	require.NoError(t, b.WaitStream(a))
	require.NoError(t, b.WaitStream(b))
	require.NoError(t, b.WaitStream(nil))
	require.NoError(t, a.WaitFor(fence(t, a)))
	waiting := fence(t, b)
	assert.False(t, done(t, waiting))

	stranger, _ := mrtest.Device(t)
	assert.ErrorIs(t, mrtest.Stream(t, stranger).WaitStream(a), mr.ErrWrongDevice)
	var host *mr.Stream
	assert.ErrorContains(t, host.WaitStream(a), "nil stream")
	assert.ErrorContains(t, host.WaitFor(waiting), "nil stream")
	release()
	assert.NoError(t, waiting.Wait(t.Context()))
}

func TestAClosedStreamStillAnswersForItsWork(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	release := gpu.Hold(s.Handle())
	require.NoError(t, s.Close())
	require.NoError(t, s.Close())
	next, err := dev.NewPriorityStream(-1)
	require.NoError(t, err)
	assert.Equal(t, s.Handle(), next.Handle())
	assert.NotEqual(t, s.ID(), next.ID())

	assert.False(t, done(t, fence(t, s)))
	assert.ErrorIs(t, dev.Synchronize(cancelled()), context.Canceled)
	assert.ErrorIs(t, s.WaitStream(next), mr.ErrClosed)
	require.NoError(t, next.WaitStream(s))
	assert.False(t, done(t, fence(t, next)))
	release()
	assert.NoError(t, s.Synchronize(t.Context()))
}

func TestEventsStayBounded(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	stuck, busy := mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	defer gpu.Hold(stuck.Handle())()
	require.NoError(t, stuck.Close())
	for range 1000 {
		fence(t, busy)
		request := mrtest.Stream(t, dev)
		fence(t, request)
		require.NoError(t, request.Close())
	}
	assert.Less(t, gpu.Live().Events, 20)

	release := gpu.Hold(busy.Handle())
	for range 100 {
		fence(t, busy)
	}
	release()
	require.NoError(t, busy.Synchronize(t.Context()))
	assert.Less(t, gpu.Live().Events, 20, "a burst is given back")
}

func TestAFailedCloseLeavesTheStreamOpenUnlessTheDeviceIsLost(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	gpu.Inject(sim.Fault{Call: sim.CallRecord})
	require.Error(t, s.Close())
	assert.False(t, s.Closed())

	gpu.Inject(sim.Fault{Call: sim.CallRecord, Lost: true})
	assert.ErrorIs(t, s.Close(), mr.ErrDeviceLost)
	assert.True(t, s.Closed())
	_, err := s.Fence()
	assert.ErrorIs(t, err, mr.ErrDeviceLost)
	_ = dev.Close()
}

func TestAFenceOfALostDeviceNeverCompletes(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	defer gpu.Hold(s.Handle())()
	f := fence(t, s)
	gpu.Inject(sim.Fault{Lost: true})
	assert.ErrorIs(t, f.Wait(t.Context()), mr.ErrDeviceLost)
	assert.ErrorIs(t, dev.Close(), mr.ErrDeviceLost)

	calls := gpu.Calls()
	finished, err := f.Done()
	assert.False(t, finished)
	assert.ErrorIs(t, err, mr.ErrDeviceLost)
	assert.Equal(t, calls, gpu.Calls(), "the context is gone")
}

func TestAVolatileWrapperTouchesItsHandleOnlyWhenAsked(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	handle, err := dev.Driver().NewStream(0)
	require.NoError(t, err)
	s, err := dev.WrapStream(handle, mr.WrapOptions{})
	require.NoError(t, err)
	assert.True(t, s.Volatile())
	b := buffer[byte](t, device.New(dev), 64, s)
	require.NoError(t, b.Fill(7, s))

	require.NoError(t, dev.Driver().DestroyStream(handle))
	require.NoError(t, dev.Synchronize(t.Context()))
	require.NoError(t, s.Close())
	assert.ErrorContains(t, b.Free(), "free on nil")
	require.NoError(t, b.FreeOn(nil))
	assert.NoError(t, gpu.Err())
}

func TestHandleZeroIsARealStream(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, err := dev.WrapStream(0, mr.WrapOptions{Stable: true})
	require.NoError(t, err)
	assert.False(t, s.Volatile())
	release := gpu.Hold(0)
	require.NoError(t, s.Close())
	assert.False(t, done(t, fence(t, s)))
	assert.Zero(t, gpu.CallsTo(sim.CallDestroyStream))
	release()
}

func TestAnotherDevicesHandleCannotBeWrapped(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	_, err := devs[0].WrapStream(mrtest.Stream(t, devs[1]).Handle(), mr.WrapOptions{})
	assert.ErrorIs(t, err, mr.ErrWrongDevice)
	_ = gpu.TakeErr()
}

func TestStreamsComeAndGoWhileTheDeviceCloses(t *testing.T) {
	dev, _ := mrtest.Device(t)
	shared := mrtest.Stream(t, dev)
	var running, finished sync.WaitGroup
	for range 4 {
		running.Add(1)
		finished.Go(func() {
			started := sync.OnceFunc(running.Done)
			for {
				s, err := dev.NewStream()
				if err != nil {
					assert.ErrorIs(t, err, mr.ErrClosed)
					return
				}
				for _, err := range []error{s.WaitStream(shared), shared.WaitStream(s), s.Close()} {
					if err != nil {
						assert.ErrorIs(t, err, mr.ErrClosed)
					}
				}
				started()
			}
		})
	}
	running.Wait()
	require.NoError(t, dev.Close())
	finished.Wait()
}

func TestEventsOrderAndTimeWork(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	a, b := mrtest.Stream(t, devs[0]), mrtest.Stream(t, devs[1])
	event := func(dev *mr.Device) *mr.Event {
		e, err := dev.NewEvent()
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, e.Close()) })
		return e
	}
	start, end := event(devs[0]), event(devs[0])
	assert.True(t, done(t, end), "until it is recorded")

	require.NoError(t, start.Record(a))
	release := gpu.Hold(a.Handle())
	require.NoError(t, end.Record(a))
	require.NoError(t, b.WaitEvent(end))
	assert.False(t, done(t, fence(t, b)))
	assert.ErrorIs(t, end.Wait(cancelled()), context.Canceled)
	release()
	require.NoError(t, end.Wait(t.Context()))
	elapsed, err := end.Since(start)
	require.NoError(t, err)
	backwards, err := start.Since(end)
	require.NoError(t, err)
	assert.Positive(t, elapsed)
	assert.Equal(t, -elapsed, backwards)

	assert.ErrorIs(t, end.Record(b), mr.ErrWrongDevice)
	assert.ErrorContains(t, end.Record(nil), "nil stream")
	_, err = end.Since(event(devs[1]))
	assert.ErrorIs(t, err, mr.ErrWrongDevice)
	require.NoError(t, end.Close())
	for _, other := range []*mr.Event{start, end, nil} {
		_, err = end.Since(other)
		assert.ErrorIs(t, err, mr.ErrClosed)
	}
}

func TestEnqueueLendsTheHandleOnlyWhileWorkCanRun(t *testing.T) {
	dev, _ := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	wrapper, err := dev.WrapStream(s.Handle(), mr.WrapOptions{})
	require.NoError(t, err)
	var lent []driver.Stream
	borrow := func(handle driver.Stream) error { lent = append(lent, handle); return nil }
	require.NoError(t, s.Enqueue(borrow))
	capture(t, s, func() error {
		assert.ErrorIs(t, s.Enqueue(borrow), mr.ErrCapturing)
		assert.ErrorIs(t, wrapper.Enqueue(borrow), mr.ErrCapturing)
		return nil
	})
	assert.Error(t, s.Enqueue(nil))
	assert.Error(t, (*mr.Stream)(nil).Enqueue(borrow))
	require.NoError(t, s.Close())
	assert.ErrorIs(t, s.Enqueue(borrow), mr.ErrClosed)
	assert.Equal(t, []driver.Stream{s.Handle()}, lent)
}

func TestAnEventThatCannotBeMadeKeepsNoContext(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	gpu.Inject(sim.Fault{Call: sim.CallNewEvent})
	_, err := dev.NewEvent()
	require.Error(t, err)
	require.NoError(t, dev.Close())
	assert.Zero(t, gpu.Live())
}

func TestAWaitForAnEventSleepsUntilItsWorkIsDone(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	e, err := dev.NewEvent()
	require.NoError(t, err)
	defer e.Close()
	release := gpu.Hold(s.Handle())
	require.NoError(t, e.Record(s))
	go func() {
		until(func() bool { return gpu.CallsTo(sim.CallNotify) > 0 })
		release()
	}()
	require.NoError(t, e.Wait(t.Context()))
	assert.True(t, done(t, e))
}
