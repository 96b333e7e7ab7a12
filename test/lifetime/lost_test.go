package lifetime

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// For the memory of a healthy device, the streams of a lost one count as finished.
func TestBufferThatALostDeviceUsedCanBeFreed(t *testing.T) {
	devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	p := closing(t, must.Get(pool.New(pinned.New(devices[0]), pool.Options{})))
	b, lost := newBuffer(t, p, 16, mrtest.Stream(t, devices[0])), mrtest.Stream(t, devices[1])
	must.Do(b.UseOn(lost))
	lose(t, gpu, devices[1])

	require.NoError(t, b.Free())
	require.Zero(t, p.Stats().Live.Current)
	require.NoError(t, mr.Trim(t.Context(), p, 0))
	require.Zero(t, p.Stats().Reserved.Current)
}

func TestAHostReadFailsOnlyIfTheLostDeviceWasWritingTheBuffer(t *testing.T) {
	devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	lost, r := mrtest.Stream(t, devices[1]), pinned.New(devices[0])
	read, written := newBuffer(t, r, 8, nil), newBuffer(t, r, 8, nil)
	require.NoError(t, errors.Join(read.Fill(1, lost), lost.Synchronize(t.Context()), mr.Copy(written, read, lost)))
	ran := make(chan struct{}) // A kernel says so, since the library must not learn that the copy is done.
	require.NoError(t, gpu.Launch(lost.Handle(), sim.Kernel{Run: func(_, _ [][]byte) { close(ran) }}))
	<-ran
	lose(t, gpu, devices[1])

	assert.EqualValues(t, 1, firstByte(t, read, nil))
	_, err := written.At(t.Context(), 0, nil)
	require.ErrorIs(t, err, mr.ErrDeviceLost)
	require.NoError(t, written.Fill(2, nil))
	assert.EqualValues(t, 2, firstByte(t, written, nil))
}

func TestALostDeviceDoesNotHoldUpTheLaunchesOfAHealthyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
		healthy, lost := mrtest.Stream(t, devices[0]), mrtest.Stream(t, devices[1])
		private := closing(t, must.Get(pool.NewPrivate(pinned.New(devices[0]), pool.PrivateOptions{})))
		graphOn := func(s *mr.Stream) *mr.Graph {
			return closing(t, must.Get(s.Capture(func() error { return newBuffer(t, private, 16, s).Fill(1, s) })))
		}
		near, far := graphOn(healthy), graphOn(lost)
		release := gpu.Hold(lost.Handle())
		must.Do(far.Launch(lost))
		lose(t, gpu, devices[1])

		require.NoError(t, near.Launch(healthy))
		launched := must.Get(healthy.Fence())
		synctest.Wait()
		assert.True(t, must.Get(launched.Done()))
		release() // The simulator drops the lost device's work only now, and the chunk cannot go before that.
		synctest.Wait()
	})
}

func TestAFreeOnALostDeviceStillFollowsTheHealthyWorkThatItWaitedFor(t *testing.T) {
	for _, lostFirst := range []bool{false, true} {
		for _, scratch := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
				writer, next := mrtest.Stream(t, devices[0]), mrtest.Stream(t, devices[0])
				lost, l := mrtest.Stream(t, devices[1]), mr.Layout{Size: mr.DefaultAlign}
				p := closing(t, must.Get(pool.New(pinned.New(devices[0]), pool.Options{MaxSize: l.Size, Scratch: scratch})))
				block, release := must.Get(p.Allocate(l, writer)), gpu.Hold(writer.Handle())
				view := must.Get(mr.ViewOf[byte](devices[0], block, l.Size))
				must.Do(errors.Join(view.Fill(1, writer), lost.WaitStream(writer)))
				if !lostFirst {
					must.Do(p.Deallocate(block, l, lost))
				}
				lose(t, gpu, devices[1])
				if lostFirst {
					must.Do(p.Deallocate(block, l, lost))
				}

				go func() { time.Sleep(time.Second); release() }() // The bubble's clock moves once all else waits.
				require.Equal(t, block, must.Get(mr.AllocateContext(t.Context(), p, l, next)))
				must.Do(view.Fill(2, next))
				time.Sleep(2 * time.Second)
				assert.EqualValues(t, 2, firstByte(t, view, next))
				must.Do(p.Deallocate(block, l, next))
			})
		}
	}
}

// lose loses a device, and returns a function that brings it back.
func lose(t *testing.T, gpu *sim.GPU, dev *mr.Device) (revive func()) {
	revive = gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
	_, err := dev.FreeMemory()
	require.ErrorIs(t, err, mr.ErrDeviceLost)
	return revive
}

func TestALostDevicesFenceStandsForEveryWaitOfItsStreams(t *testing.T) {
	for name, wait := range map[string]func(t *testing.T, lost, healthy *mr.Stream, earlier mr.Fence) error{
		"an event": func(t *testing.T, lost, healthy *mr.Stream, _ mr.Fence) error {
			event := closing(t, must.Get(healthy.Device().NewEvent()))
			return errors.Join(event.Record(healthy), lost.WaitEvent(event))
		},
		"an older fence after a newer": func(_ *testing.T, lost, healthy *mr.Stream, earlier mr.Fence) error {
			return errors.Join(lost.WaitStream(healthy), lost.WaitFor(earlier))
		},
	} {
		t.Run(name, func(t *testing.T) {
			devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
			healthy, lost := mrtest.Stream(t, devices[0]), mrtest.Stream(t, devices[1])
			releaseEarlier, earlier := gpu.Hold(healthy.Handle()), must.Get(healthy.Fence())
			release := gpu.Hold(healthy.Handle())
			must.Do(wait(t, lost, healthy, earlier))
			idle := must.Get(lost.ReuseFence())
			lose(t, gpu, devices[1])

			releaseEarlier()
			require.False(t, must.Get(idle.Done()))
			release()
			require.True(t, must.Get(idle.Done()))
		})
	}
}

func TestALostDevicesFenceFailsIfTheWorkThatItWaitedForCannotBeRead(t *testing.T) {
	devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	healthy, lost := mrtest.Stream(t, devices[0]), mrtest.Stream(t, devices[1])
	gpu.Hold(healthy.Handle())
	must.Do(lost.WaitStream(healthy))
	idle, unreadable := must.Get(lost.ReuseFence()), errors.New("unreadable")
	lose(t, gpu, devices[1])
	defer gpu.Inject(sim.Fault{Call: sim.CallDone, Sticky: true, Err: unreadable})()
	_, err := idle.Done()
	require.ErrorIs(t, err, unreadable) // or a wait for it would never end
}

func TestADeviceThatIsBroughtBackIsWaitedForAgain(t *testing.T) {
	devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	healthy, revived := mrtest.Stream(t, devices[0]), mrtest.Stream(t, devices[1])
	gpu.Hold(revived.Handle())
	idle := must.Get(revived.ReuseFence())
	revive := lose(t, gpu, devices[1])
	require.True(t, must.Get(idle.Done()))
	revive()
	must.Do(healthy.WaitFor(idle))
	require.False(t, must.Get(must.Get(healthy.Fence()).Done()))
}

func TestAWaitForAnotherDeviceAllocatesNoMoreThanOneForTheSame(t *testing.T) {
	gpu := sim.New(sim.Config{Devices: 2})
	near, far := closing(t, must.Get(mr.OpenDriver(gpu, 0))), closing(t, must.Get(mr.OpenDriver(gpu, 1)))
	defer gpu.ReleaseAll()
	allocations := func(dev *mr.Device) float64 {
		busy, waiter := mrtest.Stream(t, near), mrtest.Stream(t, dev)
		gpu.Hold(busy.Handle())
		f := must.Get(busy.Fence())
		return testing.AllocsPerRun(100, func() { must.Do(waiter.WaitFor(f)) })
	}
	require.Equal(t, allocations(near), allocations(far))
}

func TestAnotherDeviceCanWaitForAnEventWhoseStreamALibraryIsCapturing(t *testing.T) {
	devices, _ := mrtest.Devices(t, sim.Config{Devices: 2})
	s, event := mrtest.Stream(t, devices[0]), closing(t, must.Get(devices[0].NewEvent()))
	capturer := devices[0].Driver().(driver.Capturer)
	must.Do(errors.Join(event.Record(s), capturer.BeginCapture(s.Handle())))
	assert.NoError(t, mrtest.Stream(t, devices[1]).WaitEvent(event))
	must.Do(capturer.DestroyGraph(must.Get(capturer.EndCapture(s.Handle()))))
}
