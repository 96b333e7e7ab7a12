package device_test

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

const mib = 1 << 20

func async(opts device.AsyncOptions) func(testing.TB, mr.MemoryResource[device.Ptr]) mr.MemoryResource[device.Ptr] {
	return func(t testing.TB, upstream mr.MemoryResource[device.Ptr]) mr.MemoryResource[device.Ptr] {
		return newAsync(t, mr.DeviceOf(upstream), opts)
	}
}

func newAsync(t testing.TB, dev *mr.Device, opts device.AsyncOptions) *device.Async {
	t.Helper()
	a, err := device.NewAsync(dev, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

func TestAsyncKeepsTheContract(t *testing.T) {
	quiet := async(device.AsyncOptions{Logger: slog.New(slog.DiscardHandler)})
	t.Run("own pool", func(t *testing.T) { mrtest.Check(t, device.New, quiet, mrtest.Options{}) })
	t.Run("shared pool", func(t *testing.T) {
		mrtest.Check(t, device.New, async(device.AsyncOptions{Shared: true}), mrtest.Options{})
	})
	t.Run("no pool", func(t *testing.T) {
		mrtest.Check(t, device.New, quiet, mrtest.Options{Sim: sim.Config{NoAsyncPools: true}})
	})
	testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) { mrtest.Check(t, device.New, quiet, g.CheckOptions()) })
}

func TestAsyncFallsBackWithOneWarning(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{NoAsyncPools: true})
	var log bytes.Buffer
	a := newAsync(t, devs[0], device.AsyncOptions{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for range 2 {
		b, err := mr.Make[byte](a, 8, mrtest.Stream(t, devs[0]))
		require.NoError(t, errors.Join(err, b.Free()))
	}
	assert.Equal(t, 2, gpu.CallsTo(sim.CallAlloc))
	assert.Equal(t, 1, strings.Count(log.String(), "level=WARN"))
}

func TestAsyncIsPrimedAndTrimmed(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	a := newAsync(t, dev, device.AsyncOptions{InitialSize: 8 * mib})
	assert.Equal(t, 8*mib, gpu.Used(0))
	assert.Equal(t, 8*mib, a.Stats().Cached)
	require.NoError(t, mr.Trim(t.Context(), a, 0))
	assert.Zero(t, gpu.Used(0))
	assert.Equal(t, mr.Gauge{Peak: 8 * mib, Added: 8 * mib, Removed: 8 * mib}, a.Stats().Reserved)
	mr.ResetStats(a, mr.Peaks|mr.Totals)
	assert.Zero(t, a.Stats())
}

func TestAsyncSaysThatWaitingHelpsWhileAFreeIsQueued(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Capacity: 4 * mib})
	a, s, other := newAsync(t, devs[0], device.AsyncOptions{}), mrtest.Stream(t, devs[0]), mrtest.Stream(t, devs[0])
	b, err := mr.Make[byte](a, 4*mib, s)
	require.NoError(t, err)
	release := gpu.Hold(s.Handle())
	require.NoError(t, errors.Join(b.Fill(1, s), s.Close(), b.Free()))

	_, err = a.Allocate(mr.Layout{Size: mib}, nil)
	assert.ErrorContains(t, err, "waiting would help")
	release()
	b, err = mr.Make[byte](a, 4*mib, nil)
	require.NoError(t, err)
	_, err = mr.Make[byte](a, mib, other)
	assert.ErrorContains(t, err, "something must be freed first")
	assert.NoError(t, b.Free())
}

func TestAsyncHoldsWhatIsFreedInACapture(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	a, s, l := newAsync(t, dev, device.AsyncOptions{}), mrtest.Stream(t, dev), mr.Layout{Size: 2 * mib}
	p, err := a.Allocate(l, s)
	require.NoError(t, err)
	g, err := s.Capture(func() error { return a.Deallocate(p, l, s) })
	require.NoError(t, errors.Join(err, a.Trim(t.Context(), 0)))
	assert.Equal(t, 2*mib, gpu.Used(0))
	require.NoError(t, errors.Join(g.Close(), a.Trim(t.Context(), 0)))
	assert.Zero(t, gpu.Used(0))
}

func TestAsyncOutlivesItsCloseWhileABlockIsLive(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	a := newAsync(t, dev, device.AsyncOptions{})
	b, err := mr.Make[byte](a, 1000, mrtest.Stream(t, dev))
	require.NoError(t, err)
	block, _ := a.Lookup(b.Ptr() + 999)
	assert.Equal(t, b.Ptr(), block.Ptr)
	assert.ErrorContains(t, a.Close(), "1 live blocks of 1000 B")
	require.NoError(t, dev.Close())
	assert.Equal(t, 1, gpu.Live().Pools)
	require.NoError(t, b.Free())
	assert.Zero(t, gpu.Live())
}

func TestNewAsyncLeavesNothingBehindWhenItFails(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	for _, call := range []sim.Call{sim.CallNewPool, sim.CallNewStream, sim.CallAllocAsync, sim.CallNewEvent} {
		gpu.Inject(sim.Fault{Call: call})
		_, err := device.NewAsync(dev, device.AsyncOptions{InitialSize: mib})
		require.Error(t, err, call)
		assert.Equal(t, sim.Objects{Contexts: 1}, gpu.Live(), call)
	}
	_, err := device.NewAsync(dev, device.AsyncOptions{MaxIdle: -1})
	assert.ErrorIs(t, err, mr.ErrInvalidLayout)
	_, err = device.NewAsync(nil, device.AsyncOptions{})
	assert.ErrorIs(t, err, mr.ErrNoDevice)
	_, err = new(device.Async).Allocate(mr.Layout{Size: 1}, nil)
	assert.ErrorIs(t, err, mr.ErrClosed)
}
