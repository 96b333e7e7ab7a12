//go:build cgo

package onnxmr_test

import (
	"strconv"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/contrib/onnxmr"
	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestAProviderComputesInTheHooksMemory(t *testing.T) {
	g := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{})
	provider := ctest.Build(t, "testdata/provider", g.Fake.Path(),
		"-isystem", ctest.Packaged(t, "cuda", "targets/x86_64-linux/include"))
	for ordinal := range 2 {
		dev := g.Device(ordinal)
		p, err := pool.New(device.New(dev), pool.Options{})
		require.NoError(t, err)
		defer p.Close()
		hooks, err := onnxmr.NewCUDAHooks(adapt.Limit(p, 3*mib), cmr.Options{})
		require.NoError(t, err)
		defer func() { assert.NoError(t, hooks.Close()) }()

		options := hooks.ProviderOptions()
		assert.Equal(t, strconv.Itoa(ordinal), options["device_id"])
		text := func(name string) *byte { return unsafe.StringData(options[name] + "\x00") }
		run := func(size uintptr) int32 {
			return int32(provider.Call("run_model", uintptr(unsafe.Pointer(text("gpu_external_alloc"))),
				uintptr(unsafe.Pointer(text("gpu_external_free"))),
				uintptr(unsafe.Pointer(text("gpu_external_empty_cache"))), uintptr(dev.Info().Context), size))
		}
		assert.EqualValues(t, 42, run(mib))
		assert.NoError(t, hooks.Err())
		assert.Equal(t, 11, p.Stats().Blocks.Added)
		assert.Equal(t, 2*mib, p.Stats().Reserved.Peak, "the stream reuses its frees at once")
		assert.Zero(t, p.Stats().Reserved.Current)

		assert.EqualValues(t, -1, run(2*mib))
		assert.ErrorAs(t, hooks.Err(), new(*mr.OutOfMemoryError))
		assert.EqualValues(t, 42, run(mib))
	}
}

func hook(t *testing.T, hooks *onnxmr.CUDAHooks, name string) uintptr {
	address, err := strconv.ParseUint(hooks.ProviderOptions()[name], 10, 64)
	require.NoError(t, err)
	return uintptr(address)
}

func TestTheHooksFreeBehindTheDefaultStream(t *testing.T) {
	g := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{})
	p, err := pool.New(device.New(g.Device(0)), pool.Options{})
	require.NoError(t, err)
	defer p.Close()
	hooks, err := onnxmr.NewCUDAHooks(p, cmr.Options{})
	require.NoError(t, err)
	defer hooks.Close()
	defer g.Hold(0)()
	block := ctest.Call(hook(t, hooks, "gpu_external_alloc"), 2*mib)
	ctest.Call(hook(t, hooks, "gpu_external_free"), block)
	next, err := mr.Make[byte](p, 2*mib, g.Stream(0))
	require.NoError(t, err)
	defer next.Free()
	assert.NotEqual(t, block, uintptr(next.Ptr()))
}

func TestEachSetOfHooksServesOneResourceUntilItsLastFree(t *testing.T) {
	g := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{})
	r := device.New(g.Device(0))
	var all []*onnxmr.CUDAHooks
	var counters []*adapt.Counter[device.Ptr]
	for range 16 {
		counter := adapt.Count(r)
		hooks, err := onnxmr.NewCUDAHooks(counter, cmr.Options{})
		require.NoError(t, err)
		defer hooks.Close()
		all, counters = append(all, hooks), append(counters, counter)
	}
	for i, hooks := range all {
		ctest.Call(hook(t, hooks, "gpu_external_free"), ctest.Call(hook(t, hooks, "gpu_external_alloc"), uintptr(1+i)))
		assert.Equal(t, mr.Gauge{Peak: 1 + i, Added: 1 + i, Removed: 1 + i}, counters[i].Stats().Live)
	}

	block := ctest.Call(hook(t, all[3], "gpu_external_alloc"), 100)
	require.ErrorIs(t, all[3].Close(), mr.ErrLiveBlocks)
	assert.Zero(t, ctest.Call(hook(t, all[3], "gpu_external_alloc"), 100))
	_, err := onnxmr.NewCUDAHooks(r, cmr.Options{})
	assert.ErrorContains(t, err, "all 16 sets")

	ctest.Call(hook(t, all[3], "gpu_external_free"), block)
	require.NoError(t, all[3].Close())
	next, err := onnxmr.NewCUDAHooks(r, cmr.Options{})
	require.NoError(t, err)
	assert.NoError(t, next.Close())
}

func TestHooksNeedCUDAsMemory(t *testing.T) {
	dev, _ := mrtest.Device(t)
	_, err := onnxmr.NewCUDAHooks(device.New(dev), cmr.Options{})
	assert.ErrorIs(t, err, mr.ErrWrongDevice)
}
