package mr_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func capture(t *testing.T, s *mr.Stream, record func() error) *mr.Graph {
	t.Helper()
	g, err := s.Capture(record)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, g.Close()) })
	return g
}

func TestCapturedWorkRunsAtEachLaunchAndSpreadsToStreamsThatWait(t *testing.T) {
	dev, _ := mrtest.Device(t)
	a, b, r := mrtest.Stream(t, dev), mrtest.Stream(t, dev), device.New(dev)
	x, y := buffer[byte](t, r, 2, a), buffer[byte](t, r, 2, a)
	require.NoError(t, y.Fill(0, a))
	g := capture(t, a, func() error {
		require.NoError(t, b.WaitStream(a))
		assert.True(t, b.Capturing())
		require.NoError(t, mr.Copy(y, x, b))
		return a.WaitStream(b)
	})
	assert.False(t, b.Capturing())
	assert.Equal(t, []byte{0, 0}, contents(t, y, a))
	for value := range byte(3) {
		require.NoError(t, x.Fill(value, a))
		require.NoError(t, g.Launch(a))
		assert.Equal(t, []byte{value, value}, contents(t, y, a))
	}
	require.NoError(t, g.Close())
	assert.ErrorIs(t, g.Launch(a), mr.ErrClosed)
}

func TestWhatWouldSpoilACaptureIsRefused(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, busy, other := mrtest.Stream(t, dev), mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	e, err := dev.NewEvent()
	require.NoError(t, err)
	defer e.Close()
	earlier := capture(t, s, func() error { return nil })
	defer gpu.Hold(busy.Handle())()
	require.NoError(t, e.Record(busy))

	capture(t, s, func() error {
		_, allocate := device.New(dev).Allocate(mr.Layout{Size: 1}, s)
		_, nested := s.Capture(func() error { return nil })
		_, merge := other.Capture(func() error { return other.WaitStream(s) })
		for i, err := range []error{
			allocate, nested, merge, s.Synchronize(t.Context()), s.WaitStream(busy), s.WaitEvent(e), e.Record(s),
			s.Close(), earlier.Launch(s), fence(t, s).Wait(t.Context()), other.WaitFor(fence(t, s)),
		} {
			assert.ErrorIs(t, err, mr.ErrCapturing, i)
		}
		return s.WaitStream(other) // whose work is done
	})
}

func TestACapturingStreamsFenceWaitsForCloseAndEveryLaunch(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, b, c := mrtest.Stream(t, dev), mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	var f mr.Fence
	releaseBefore := gpu.Hold(s.Handle())
	g := capture(t, s, func() error { f = fence(t, s); return nil })
	releaseB := gpu.Hold(b.Handle())
	require.NoError(t, g.Launch(b))
	require.NoError(t, g.Launch(c))
	assert.True(t, f.Held())
	assert.False(t, done(t, f))

	require.NoError(t, g.Close())
	assert.False(t, f.Held())
	require.NoError(t, c.WaitFor(f))
	releaseBefore()
	require.NoError(t, s.Synchronize(t.Context()))
	assert.False(t, done(t, f))
	assert.False(t, done(t, fence(t, c)))
	releaseB()
	require.NoError(t, f.Wait(t.Context()))
	assert.True(t, done(t, f))
}

func TestACapturingStreamsFenceCoversItsEarlierWork(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	defer gpu.Hold(s.Handle())()
	var f mr.Fence
	require.NoError(t, capture(t, s, func() error { f = fence(t, s); return nil }).Close())
	assert.False(t, done(t, f))
}

func TestAnAbandonedCaptureLeavesTheStreamUsable(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, failure := mrtest.Stream(t, dev), errors.New("gave up")
	var f mr.Fence
	for name, abandon := range map[string]func() error{
		"error":      func() error { return failure },
		"panic":      func() error { panic(failure) },
		"failed end": func() error { gpu.Inject(sim.Fault{Call: sim.CallEndCapture, Err: failure}); return nil },
	} {
		func() {
			defer func() { assert.Equal(t, name == "panic", recover() != nil) }()
			g, err := s.Capture(func() error { f = fence(t, s); return abandon() })
			assert.Nil(t, g)
			assert.ErrorIs(t, err, failure)
		}()
		assert.NoError(t, s.Ready(), name)
		assert.NoError(t, f.Wait(t.Context()), name)
		assert.Zero(t, gpu.Live().Graphs, name)
	}
}

func TestAForeignCaptureIsNoticedBeforeAnEventIsRecorded(t *testing.T) {
	dev, _ := mrtest.Device(t)
	s, capturer := mrtest.Stream(t, dev), dev.Driver().(driver.Capturer)
	require.NoError(t, capturer.BeginCapture(s.Handle()))
	_, err := s.Fence()
	assert.ErrorIs(t, err, mr.ErrCapturing)
	g, err := capturer.EndCapture(s.Handle())
	require.NoError(t, err)
	assert.NoError(t, capturer.DestroyGraph(g))
}

func TestCaptureNeedsABackEndThatHasIt(t *testing.T) {
	devs, _ := openBasic(t, 1)
	_, err := mrtest.Stream(t, devs[0]).Capture(func() error { return nil })
	assert.ErrorIs(t, err, mr.ErrUnsupported)
}

func TestAnOpenGraphHoldsTheBuffersThatItUses(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, r := mrtest.Stream(t, dev), device.New(dev)
	during, after := buffer[byte](t, r, mib, s), buffer[byte](t, r, mib, s)
	g := capture(t, s, func() error { return errors.Join(during.Fill(1, s), after.Fill(2, s), during.Free()) })
	require.NoError(t, after.Free())
	assert.Zero(t, after.Ptr())
	assert.Equal(t, 2*mib, gpu.Used(0))

	require.NoError(t, g.Launch(mrtest.Stream(t, dev)))
	require.NoError(t, g.Close())
	assert.Zero(t, gpu.Used(0))
}

func TestABufferMadeInACaptureGoesStraightBackToItsPool(t *testing.T) {
	dev, _ := mrtest.Device(t)
	a, b, r := mrtest.Stream(t, dev), mrtest.Stream(t, dev), newLazy(t, device.New(dev))
	var output *mr.Buffer[byte, device.Ptr]
	g, err := a.Capture(func() error {
		scratch, err := mr.Make[byte](r, 8, a)
		require.NoError(t, err)
		output, err = mr.Make[byte](r, 8, a)
		require.NoError(t, err)
		// The free joins b back into a.
		return errors.Join(b.WaitStream(a), scratch.Fill(1, b), scratch.Free(), mr.Copy(output, scratch, a))
	})
	require.ErrorIs(t, err, mr.ErrClosed, "only the copy from the freed buffer fails")
	assert.Nil(t, g)
	require.NoError(t, output.Free())
	assert.Equal(t, []*mr.Stream{a, a}, r.streams)

	g = capture(t, a, func() (err error) {
		output, err = mr.Make[byte](r, 8, a)
		return errors.Join(err, output.Fill(1, a))
	})
	require.NoError(t, output.Free())
	assert.Len(t, r.streams, 3, "while the graph is open")
	require.NoError(t, g.Close())
}

func TestADevicesSynchronizeCoversTheWorkBeforeACapture(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev, s := g.Device(0), g.Stream(0)
		release := g.Hold(s.Handle())
		capture(t, s, func() error {
			assert.ErrorIs(t, dev.Synchronize(cancelled()), context.Canceled)
			release()
			return dev.Synchronize(t.Context())
		})
	})
}

func TestABufferUsedByTwoGraphsIsFreedWithTheSecond(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	b := buffer[byte](t, device.New(dev), mib, s)
	fill := func() error { return b.Fill(1, s) }
	first, second := capture(t, s, fill), capture(t, s, fill)
	require.NoError(t, errors.Join(b.Free(), first.Close(), second.Launch(s)))
	assert.Equal(t, mib, gpu.Used(0))
	require.NoError(t, second.Close())
	assert.Zero(t, gpu.Used(0))
}

func TestAFreeInACaptureThatOutsideWorkPrecedesWaitsForTheGraph(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, outside, r := mrtest.Stream(t, dev), mrtest.Stream(t, dev), newLazy(t, device.New(dev))
	defer gpu.Hold(outside.Handle())()
	g := capture(t, s, func() error {
		b, err := mr.Make[byte](r, 8, s)
		return errors.Join(err, b.UseOn(outside), b.Free())
	})
	assert.Empty(t, r.fences)
	require.NoError(t, g.Close())
	require.Len(t, r.fences, 1)
	assert.False(t, done(t, r.fences[0]))
}

func TestACaptureRefusesNilsAndAStreamOfAnotherBackEnd(t *testing.T) {
	dev, _ := mrtest.Device(t)
	stranger, _ := mrtest.Device(t)
	s, far := mrtest.Stream(t, dev), mrtest.Stream(t, stranger)
	_, err := s.Capture(nil)
	assert.ErrorContains(t, err, "nil")
	_, err = (*mr.Stream)(nil).Capture(func() error { return nil })
	assert.ErrorContains(t, err, "nil stream")

	g := capture(t, s, func() error {
		assert.ErrorIs(t, far.WaitStream(s), mr.ErrWrongDevice)
		return nil
	})
	assert.False(t, far.Capturing())
	assert.ErrorContains(t, g.Launch(nil), "nil stream")
	assert.NoError(t, errors.Join(g.Launch(s), g.Close()))
}
