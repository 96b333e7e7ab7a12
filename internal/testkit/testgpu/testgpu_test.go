package testgpu_test

import (
	"errors"
	"os"
	"path"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/managed"
)

func exercise(t *testing.T, g testgpu.GPU) {
	s := g.Stream(0)
	release := g.Hold(s.Handle())
	fence, err := s.Fence()
	require.NoError(t, err)
	for range 3 {
		done, err := fence.Done()
		require.NoError(t, err)
		require.False(t, done)
	}
	release()
	require.NoError(t, fence.Wait(t.Context()))

	calls, used := g.Calls(), g.Used(1)
	buffer, err := mr.Make[byte](device.New(g.Device(1)), 2<<20, nil)
	require.NoError(t, err)
	assert.Greater(t, g.Calls(), calls)
	assert.Equal(t, used+2<<20, g.Used(1))
	require.NoError(t, buffer.Free())

	g.Hold(s.Handle()) // and left for the end of the test to release
}

func TestEveryGPUCanBeHeldAndMeasured(t *testing.T) { testgpu.Each(t, exercise) }

func refusesOversubscription(t *testing.T, dev *mr.Device) {
	free, err := dev.FreeMemory()
	require.NoError(t, err)
	_, err = mr.Make[byte](managed.New(dev), free+1, nil)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.ErrorContains(t, err, "more than is free", "the driver must not be asked")
	small, err := mr.Make[byte](managed.New(dev), 64, nil)
	assert.NoError(t, errors.Join(err, small.Free()))
}

// registeredFake outlasts a test, as does the library that a registered back end has loaded.
var registeredFake string

func TestTheEnvironmentNamesTheOnlyGPU(t *testing.T) {
	specs := map[string]string{"sim": "sim"}
	if os.Getenv("GPUMR_DEVICE") == "" { // or the registered back end may have loaded another library
		if library := path.Join(t.TempDir(), "fake.so"); registeredFake == "" && fakegpu.HIP.WriteFile(library) == nil {
			registeredFake = library
		}
		if registeredFake != "" {
			t.Setenv(fakegpu.HIP.Env(), registeredFake)
			specs["hip:1"] = "hip"
		}
	}
	for spec, backend := range specs {
		t.Setenv("GPUMR_DEVICE", spec)
		var ran []string
		testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
			ran = append(ran, g.Driver.Name())
			exercise(t, g)
			if g.Sim == nil {
				refusesOversubscription(t, g.Device(0))
			}
		})
		assert.Equal(t, []string{backend}, ran)
	}
}
