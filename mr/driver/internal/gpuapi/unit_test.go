package gpuapi

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
)

func TestAMisalignedAnswerIsTradedForAPaddedOne(t *testing.T) {
	var sizes []uintptr
	var returned []extent
	var failure error
	take := func(size uintptr) (uintptr, error) { sizes = append(sizes, size); return 0x1010, nil }
	giveBack := func(e extent) error { returned = append(returned, e); return failure }

	table := addressTable{entries: map[addressKey]extent{}}
	addr, err := table.takeAligned(pooled(0), 1000, 256, take, giveBack)
	e := table.entries[pooled(addr)]
	require.NoError(t, err)
	assert.Equal(t, driver.Addr(0x1100), addr)
	assert.Equal(t, extent{0x1010, 1256}, e)
	assert.Equal(t, []uintptr{1000, 1256}, sizes)
	assert.Equal(t, []extent{{0x1010, 1000}}, returned)

	failure = errors.New("refused")
	_, err = table.takeAligned(pooled(0), 1000, 256, take, giveBack)
	assert.ErrorIs(t, err, failure)
}

func TestACallWithTheWrongArgumentsIsNotMade(t *testing.T) {
	err := (&library{Vendor: CUDA}).run(func(t *thread) error { return t.call(memFree) })
	assert.EqualError(t, err, "cuda: cuMemFree_v2: takes 1 arguments, not 0")
}

func TestWhereLibrariesAreLookedFor(t *testing.T) {
	t.Setenv("ROCM_PATH", "/rocm")
	if runtime.GOOS == "windows" {
		assert.Equal(t, []string{"nvcuda.dll"}, CUDA.libraries())
		return
	}
	assert.Equal(t, []string{"libcuda.so.1"}, CUDA.libraries())
	assert.Equal(t, []string{
		"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
		"/rocm/lib/libamdhip64.so.7", "/rocm/lib/libamdhip64.so.6", "/rocm/lib/libamdhip64.so",
		"/opt/rocm/lib/libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so",
	}, HIP.libraries())

	absent := Vendor{variable: "GPUMR_UNSET", libraries: func() []string { return []string{"libabsent.so"} }}
	_, err := absent.open("")
	assert.ErrorIs(t, err, driver.ErrNoDevice)
	assert.ErrorContains(t, err, "install the driver or set GPUMR_UNSET")
}
