//go:build linux

package fakegpu

import (
	"debug/elf"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAgreesWithTheRealHeader(t *testing.T) {
	include := os.Getenv("GPUMR_TEST_CUDA_INCLUDE")
	if include == "" {
		t.Skip("GPUMR_TEST_CUDA_INCLUDE does not name the folder of cuda.h 12.9")
	}
	strict := CUDA.library("-O0", "-Wall", "-Werror", "-Wmissing-prototypes", "-DFAKE_REAL_HEADER", "-I"+include)
	_, err := strict.Compile()
	assert.NoError(t, err)
}

func TestExportsOnlyItsVendorsNames(t *testing.T) {
	for f, prefix := range map[Flavour]string{CUDA: "cu", HIP: "hip"} {
		file, err := elf.Open(Load(t, f).Path())
		require.NoError(t, err)
		defer file.Close()
		symbols, err := file.DynamicSymbols()
		require.NoError(t, err)
		exported := 0
		for _, symbol := range symbols {
			if symbol.Section != elf.SHN_UNDEF && !strings.HasPrefix(symbol.Name, "fake_") {
				assert.True(t, strings.HasPrefix(symbol.Name, prefix), symbol.Name)
				exported++
			}
		}
		assert.Greater(t, exported, 80)
		assert.Equal(t, "GPUMR_"+strings.ToUpper(string(f))+"_LIBRARY", f.Env())
	}
}

func TestSettings(t *testing.T) {
	r := start(t, CUDA, Config{
		Devices: 3, Capacity: 1 << 20, Granularity: 1 << 16, Version: 11080, NoPeers: true,
		Attributes: map[int]int{115: 0}, Hidden: []string{"cuStreamGetId"},
	})
	assert.EqualValues(t, 3, r.get("cuDeviceGetCount"))
	assert.EqualValues(t, 1<<20, r.get("cuDeviceTotalMem_v2", 2))
	assert.EqualValues(t, 1<<16, r.get("cuMemGetAllocationGranularity", r.properties(0), 0))
	assert.EqualValues(t, 11080, r.get("cuDriverGetVersion"))
	assert.Zero(t, r.get("cuDeviceCanAccessPeer", 0, 1))
	r.gives(801, "cuMemAllocAsync", r.words(), 1, 0)
	assert.Panics(t, func() { r.Call("cuStreamGetId") })

	for why, c := range map[string]Config{
		"bad settings": {Devices: 9},
		"to hide":      {Hidden: []string{"hipInit"}},
		"attribute":    {Attributes: map[int]int{1: 1}},
	} {
		_, err := New(filepath.Join(t.TempDir(), "fake.so"), CUDA, c)
		assert.ErrorContains(t, err, why)
	}
	_, err := New(filepath.Join(t.TempDir(), "fake.so"), "metal", Config{})
	assert.ErrorContains(t, err, "no flavour")
	_, err = Attach("libc.so.6")
	assert.ErrorContains(t, err, "not a fake")
}

func TestImitatesMachinesWithNoDevice(t *testing.T) {
	for _, want := range []struct {
		flavour              Flavour
		init, count, version int
	}{{CUDA, 34, 34, 34}, {CUDA, 100, 3, 0}, {HIP, 100, 100, 0}} {
		r := bare(t, want.flavour, Config{InitResult: want.init})
		r.gives(want.version, "cuDriverGetVersion", r.words())
		r.gives(want.init, "cuInit", 0)
		r.gives(want.count, "cuDeviceGetCount", r.words())
		name := r.words(1)
		r.gives(want.version, "cuGetErrorName", 2, name)
		assert.Equal(t, want.version == 0, wordAt(name) != 0)
	}
}

func TestFaults(t *testing.T) {
	r, other := start(t, CUDA, Config{}), start(t, CUDA, Config{})
	calls := r.Calls()
	r.Fail(Fault{Nth: 2})
	r.alloc(1)
	r.get("cuCtxGetCurrent")
	other.alloc(1)
	r.gives(2, "cuMemAlloc_v2", r.words(), 1)
	assert.False(t, r.Disarm())
	assert.Equal(t, 1, r.Used(0))
	assert.Equal(t, calls+3, r.Calls())
	assert.Equal(t, 2, r.CallsTo("cuMemAlloc_v2"))

	r.Fail(Fault{Call: "cuEventCreate", Code: 999})
	r.alloc(1)
	assert.True(t, r.Disarm())
	r.event()

	r.Fail(Fault{Call: "cuEventCreate", Sticky: true})
	r.gives(700, "cuEventCreate", r.words(), 0)
	r.gives(700, "cuCtxSynchronize")
	assert.NoError(t, r.Check(), "nothing can be given back")
}

func TestCheckReportsViolationsAndLeaks(t *testing.T) {
	r := start(t, CUDA, Config{})
	r.alloc(1)
	r.pinned(1)
	r.mapAt(r.reserve(1), r.page())
	r.get("cuMemAllocAsync", 1, 0)
	r.get("cuMemPoolCreate", r.properties(0))
	s := r.stream()
	r.capture(s, func() { r.mark(s) })
	r.ok("cuStreamBeginCapture_v2", s, relaxed)
	r.kernel()
	assert.Equal(t, map[string]int{
		"device memory": 1, "pinned memory": 1, "reservation": 1, "page": 1, "mapping": 1, "async block": 1, "pool": 1,
		"stream": 1, "event": 1, "graph": 1, "executable graph": 1, "capture": 1, "module": 1, "context": 1,
		"thread state": 1,
	}, r.Leaks())

	r.Call("cuInit", 1)
	err := r.Close()
	assert.ErrorContains(t, err, "cuInit: flags are 1")
	assert.ErrorContains(t, err, "device memory:1")
	assert.NoError(t, r.Close())
	r.gives(4, "cuCtxSynchronize")
}
