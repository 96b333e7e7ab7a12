package pinned_test

import (
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

func TestKeepsTheContract(t *testing.T) {
	for name, resource := range map[string]func(*mr.Device) mr.MemoryResource[pinned.Ptr]{
		"plain": pinned.New, "write combined": pinned.NewWriteCombined,
	} {
		t.Run(name, func(t *testing.T) {
			mrtest.Check(t, resource, nil, mrtest.Options{})
			testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) { mrtest.Check(t, resource, nil, g.CheckOptions()) })
		})
	}
}

func TestRegisteredMemoryIsCopiedWithoutWaiting(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev, s := g.Device(0), g.Stream(0)
		mapped, err := mr.Make[byte](host.New(), 4096, nil)
		require.NoError(t, errors.Join(err, mapped.Fill(7, nil)))
		defer mapped.Free()
		registration, err := pinned.Register(dev, mr.Elements(mapped), pinned.RegisterOptions{})
		require.NoError(t, err)
		addr, err := pinned.DeviceAddr(dev, registration.Ptr())
		require.NoError(t, err)
		assert.NotZero(t, addr)

		source, err := mr.ViewOf[byte](dev, registration.Ptr(), 4096)
		require.NoError(t, err)
		target, err := mr.Make[byte](device.New(dev), 4096, s)
		require.NoError(t, err)
		defer target.Free()
		release := g.Hold(s.Handle())
		require.NoError(t, mr.Copy(target, source, s))
		release()
		last, err := target.At(t.Context(), 4095, s)
		require.NoError(t, err)
		assert.Equal(t, byte(7), last)
		assert.NoError(t, errors.Join(registration.Close(), registration.Close()))
	})
}

func TestBadRegistrationsAreRefused(t *testing.T) {
	dev, _ := mrtest.Device(t)
	b, err := mr.Make[byte](pinned.New(dev), 64, nil)
	require.NoError(t, err)
	defer b.Free()
	_, err = pinned.Register(dev, mr.Elements(b), pinned.RegisterOptions{})
	assert.ErrorIs(t, err, mr.ErrInvalidPointer, "it is pinned already")
	_, err = pinned.Register(dev, nil, pinned.RegisterOptions{})
	assert.ErrorIs(t, err, mr.ErrInvalidLayout)
	_, err = pinned.Register(nil, mr.Elements(b), pinned.RegisterOptions{})
	assert.ErrorIs(t, err, mr.ErrNoDevice)
}

func TestARegistrationWhoseCloseFailsCanBeClosedAgain(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	mapped, err := mr.Make[byte](host.New(), 4096, nil)
	require.NoError(t, err)
	defer mapped.Free()
	registration, err := pinned.Register(dev, mr.Elements(mapped), pinned.RegisterOptions{})
	require.NoError(t, err)
	gpu.Inject(sim.Fault{Call: sim.CallUnregister})
	require.Error(t, registration.Close())
	require.NoError(t, errors.Join(registration.Close(), dev.Close()))
	assert.Zero(t, gpu.Live())
}

func TestClosingARegistrationWaitsForTheWorkOnIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, gpu := mrtest.Device(t)
		mapped := must.Get(mr.Make[byte](host.New(), 4096, nil))
		defer mapped.Free()
		s, memory := mrtest.Stream(t, dev), mr.Elements(mapped)
		r := must.Get(pinned.Register(dev, memory, pinned.RegisterOptions{}))
		release := gpu.Hold(s.Handle())
		require.NoError(t, must.Get(mr.ViewOf[byte](dev, r.Ptr(), len(memory))).Fill(7, s))
		go func() {
			synctest.Wait()
			release()
		}()
		require.NoError(t, r.Close())
		assert.EqualValues(t, 7, memory[4095])
	})
}

func TestARegistrationKeepsMemoryOnGosHeapAlive(t *testing.T) {
	testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) {
		memory := make([]byte, 1<<20)
		alive := weak.Make(&memory[0])
		r := must.Get(pinned.Register(g.Device(0), memory, pinned.RegisterOptions{}))
		runtime.GC()
		assert.NotNil(t, alive.Value())
		require.NoError(t, r.Close())
		runtime.GC()
		assert.Nil(t, alive.Value())
	})
}
