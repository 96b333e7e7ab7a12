package metal_test

import (
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/metal"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/fakemetal"
)

func TestEachKindGetsItsStorageMode(t *testing.T) {
	r := newRig(t, nil)
	for _, test := range []struct {
		kind    driver.Kind
		flags   driver.AllocFlags
		options int
	}{
		{driver.DeviceMemory, 0, 512 + 32},
		{driver.ManagedMemory, driver.AttachHost, 512},
		{driver.PinnedMemory, 0, 512},
		{driver.PinnedMemory, driver.WriteCombined, 512 + 1},
	} {
		addr, err := r.Alloc(test.kind, 1000, test.flags)
		r.ok(err)
		assert.Zero(t, addr%256)
		base, err := metal.Locate(r.Device, addr)
		r.ok(err)
		at, err := metal.Locate(r.Device, addr+999)
		r.ok(err)
		buffer := r.object(base.Buffer)
		assert.Equal(t, test.options, buffer.Int("resourceOptions"))
		onGPU := uint64(buffer.Int("gpuAddress"))
		assert.Equal(t, metal.Location{Buffer: base.Buffer, Offset: 999, GPUAddress: onGPU + 999}, at)
		assert.Equal(t, test.kind == driver.PinnedMemory, r.backend.(driver.Prober).Pinned(addr+999))

		r.ok(r.Free(test.kind, addr))
		assert.False(t, r.backend.(driver.Prober).Pinned(addr))
		assert.ErrorIs(t, errorOf(metal.Locate(r.Device, addr)), driver.ErrInvalidPointer)
		assert.Zero(t, r.usage().Driver)
	}
}

func TestOlderMacsLackGPUAddressesAndManagedMemory(t *testing.T) {
	r := newRig(t, settings{fakemetal.OSMajor: 12, fakemetal.Unified: 0})
	at, err := metal.Locate(r.Device, r.alloc(driver.DeviceMemory, 8)+4)
	r.ok(err)
	assert.Equal(t, 4, at.Offset)
	assert.Zero(t, at.GPUAddress)
	assert.ErrorIs(t, errorOf(r.Alloc(driver.ManagedMemory, 8, 0)), driver.ErrUnsupported)
}

func TestBadAllocationsAndFreesLoseNothing(t *testing.T) {
	r := newRig(t, nil)
	addr := r.alloc(driver.DeviceMemory, 512)
	assert.ErrorIs(t, errorOf(r.Alloc(driver.DeviceMemory, 0, 0)), driver.ErrInvalidLayout)
	assert.ErrorIs(t, errorOf(r.Alloc(driver.HostMemory, 1, 0)), driver.ErrUnsupported)
	for _, size := range []int{1 << 30, math.MaxInt} {
		_, err := r.Alloc(driver.DeviceMemory, size, 0)
		assert.ErrorIs(t, err, driver.ErrOutOfMemory)
		assert.ErrorContains(t, err, "too many for one buffer")
	}
	r.fake.Fail("newBufferWithLength:options:", 1)
	assert.ErrorIs(t, errorOf(r.Alloc(driver.PinnedMemory, 1, 0)), driver.ErrOutOfMemory)
	r.fake.Set(fakemetal.ContentsSkew, 16)
	assert.ErrorContains(t, errorOf(r.Alloc(driver.PinnedMemory, 1, 0)), "not aligned")

	assert.ErrorIs(t, r.Free(driver.DeviceMemory, addr+256), driver.ErrInvalidPointer)
	assert.ErrorIs(t, r.Free(driver.DeviceMemory, addr+512), driver.ErrInvalidPointer)
	assert.ErrorIs(t, r.Free(driver.PinnedMemory, addr), driver.ErrInvalidPointer)
	assert.Equal(t, 512, r.usage().Driver)
	r.ok(r.Free(driver.DeviceMemory, addr))
	assert.ErrorIs(t, r.Free(driver.DeviceMemory, addr), driver.ErrInvalidPointer)
}

func TestHintsAreCheckedAndDoNothing(t *testing.T) {
	r := newRig(t, nil)
	advisor := r.Device.(driver.Advisor)
	managed := r.alloc(driver.ManagedMemory, 64)
	r.ok(advisor.Advise(managed, 64, driver.ReadMostly, driver.CPU))
	r.ok(advisor.Prefetch(managed, 64, 0, 0))
	assert.ErrorIs(t, advisor.Prefetch(managed, 64, 1, 0), driver.ErrNoDevice)
	assert.ErrorIs(t, advisor.Prefetch(managed, mib, 0, 0), driver.ErrInvalidPointer)
	assert.ErrorIs(t, advisor.Prefetch(r.alloc(driver.PinnedMemory, 64), 64, 0, 0), driver.ErrInvalidPointer)
}

func TestUsageSeparatesOursFromTheProcess(t *testing.T) {
	r := newRig(t, settings{fakemetal.Recommended: 10 * mib, fakemetal.ForeignBytes: mib})
	r.alloc(driver.DeviceMemory, 1)
	r.alloc(driver.PinnedMemory, 1)
	ours := 256 + os.Getpagesize()
	assert.Equal(t, metal.Usage{
		Allocated: ours, Driver: mib + ours, Recommended: 10 * mib, Limit: 17 * mib, LowWatermark: 14 * mib,
	}, r.usage())
	free, err := r.FreeMemory()
	r.ok(err)
	assert.Equal(t, 9*mib-ours, free)
}

func TestTheFractionCapsTheWholeProcess(t *testing.T) {
	r := newRig(t, settings{fakemetal.Recommended: 10 * mib, fakemetal.ForeignBytes: mib})
	assert.ErrorIs(t, errorOf(r.Alloc(driver.DeviceMemory, 16*mib+1, 0)), driver.ErrOutOfMemory)

	r.ok(metal.SetMemoryFraction(r.Device, 0.5))
	addr := r.alloc(driver.DeviceMemory, 4*mib)
	_, err := r.Alloc(driver.PinnedMemory, 1, 0)
	assert.ErrorIs(t, err, driver.ErrOutOfMemory)
	assert.ErrorContains(t, err, "4194304 bytes allocated, 1048576 by others, limit 5242880")
	free, err := r.FreeMemory()
	r.ok(err)
	assert.Zero(t, free)
	assert.Equal(t, []byte{0xcd}, r.read(addr, 1), "a full device can still be read")

	for _, bad := range []float64{-0.1, 2.01, math.NaN(), math.Inf(1)} {
		assert.ErrorContains(t, metal.SetMemoryFraction(r.Device, bad), "not from 0 to 2")
	}
	assert.Equal(t, 5*mib, r.usage().Limit)
	assert.Equal(t, 5*mib, r.usage().LowWatermark, "it is never above the limit")
	r.ok(metal.SetMemoryFraction(r.Device, 1e-30))
	assert.Equal(t, 1, r.usage().Limit, "a tiny fraction is still a limit")

	r.ok(metal.SetMemoryFraction(r.Device, 0))
	r.alloc(driver.DeviceMemory, 100*mib)
	assert.Contains(t, r.usage().String(), "no limit")
}

func TestWatermarksComeFromTheEnvironment(t *testing.T) {
	fake, backend := newBackend(t)
	t.Setenv("GPUMR_METAL_HIGH_WATERMARK_RATIO", "half")
	assert.EqualError(t, errorOf(backend.Open(0)), `metal: GPUMR_METAL_HIGH_WATERMARK_RATIO: "half" is not a number`)
	t.Setenv("GPUMR_METAL_HIGH_WATERMARK_RATIO", "0.5")
	t.Setenv("GPUMR_METAL_LOW_WATERMARK_RATIO", "3")
	assert.ErrorContains(t, errorOf(backend.Open(0)), "GPUMR_METAL_LOW_WATERMARK_RATIO")
	t.Setenv("GPUMR_METAL_LOW_WATERMARK_RATIO", "0.25")
	dev, err := backend.Open(0)
	require.NoError(t, err)
	defer dev.Close()
	r := &rig{dev, t, fake, backend}
	assert.Equal(t, metal.Usage{Recommended: 1 << 30, Limit: 1 << 29, LowWatermark: 1 << 28}, r.usage())
}
