package mr_test

// What happens when a close meets a capture, a fault or another call.

import (
	"errors"
	"runtime"
	"sync"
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

func TestClosingADeviceAbandonsItsCaptureAndLosesNothing(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev, s, joined := g.Device(0), g.Stream(0), g.Stream(0)
		b, err := mr.Make[byte](device.New(dev), mib, s)
		require.NoError(t, errors.Join(err, b.Fill(1, s)))
		graph, err := s.Capture(func() error {
			require.NoError(t, errors.Join(joined.WaitStream(s), b.Fill(2, joined), s.WaitStream(joined), dev.Close()))
			assert.ErrorIs(t, b.Fill(3, joined), mr.ErrClosed)
			return nil
		})
		assert.Nil(t, graph)
		assert.ErrorIs(t, err, mr.ErrClosed)
		assert.NoError(t, b.Free())
	})
}

func TestAWrapperCannotLeaveItsOwnersStreamCapturing(t *testing.T) {
	dev, _ := mrtest.Device(t)
	owner := mrtest.Stream(t, dev)
	other, err := mr.OpenDriver(dev.Backend(), 0)
	require.NoError(t, err)
	s, err := other.WrapStream(owner.Handle(), mr.WrapOptions{})
	require.NoError(t, err)
	_, err = s.Capture(func() error {
		assert.ErrorIs(t, s.Close(), mr.ErrCapturing)
		return other.Close()
	})
	assert.ErrorIs(t, err, mr.ErrClosed)
	assert.NoError(t, owner.Synchronize(t.Context()))
}

func TestAPassingFaultInADevicesCloseLeavesItsBlocksFreeable(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	b, err := mr.Make[byte](device.New(dev), 64, mrtest.Stream(t, dev))
	require.NoError(t, err)
	gpu.Inject(sim.Fault{Call: sim.CallRecord})
	assert.NoError(t, dev.Close())
	assert.NoError(t, b.Free())
}

// meddling is a back end whose events are destroyed only after a hook has run and agreed.
type meddling struct {
	driver.Driver
	hook func() error
}

type meddlingDevice struct {
	driver.Device
	*meddling
}

func (m *meddling) Open(ordinal int) (driver.Device, error) {
	d, err := m.Driver.Open(ordinal)
	return meddlingDevice{d, m}, err
}

func (d meddlingDevice) DestroyEvent(e driver.Event) error {
	if err := d.hook(); err != nil {
		return err
	}
	return d.Device.DestroyEvent(e)
}

// giveWay lets other goroutines run until they block, as a rule. No test needs that in order to pass.
func giveWay() {
	for range 1000 {
		runtime.Gosched()
	}
}

func TestAFailedCleanUpDoesNotDeadlockWithSynchronize(t *testing.T) {
	gpu := sim.New(sim.Config{})
	backend := &meddling{gpu, func() error { return nil }}
	dev, err := mr.OpenDriver(backend, 0)
	require.NoError(t, err)
	s := mrtest.Stream(t, dev)
	release := gpu.Hold(s.Handle())
	require.NoError(t, s.Close())

	var others sync.WaitGroup
	backend.hook = func() error {
		others.Go(func() { assert.NoError(t, dev.Synchronize(t.Context())) })
		giveWay()
		return errors.New("not now")
	}
	release()
	require.NoError(t, s.Synchronize(t.Context()))
	others.Wait()
	backend.hook = func() error { return nil }
	assert.NoError(t, errors.Join(dev.Close(), gpu.Leaks()))
}
