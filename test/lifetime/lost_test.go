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
	gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
	_, err := devices[1].FreeMemory()
	require.ErrorIs(t, err, mr.ErrDeviceLost)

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
	gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
	_, err := devices[1].FreeMemory()
	require.ErrorIs(t, err, mr.ErrDeviceLost)

	assert.EqualValues(t, 1, firstByte(t, read, nil))
	_, err = written.At(t.Context(), 0, nil)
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
		gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
		_, err := devices[1].FreeMemory()
		require.ErrorIs(t, err, mr.ErrDeviceLost)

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
				gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
				_, err := devices[1].FreeMemory()
				require.ErrorIs(t, err, mr.ErrDeviceLost)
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
