package sim_test

import (
	"bytes"
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// privateMemory returns the bytes of real memory that the process has written to.
func privateMemory() int {
	found := regexp.MustCompile(`RssAnon:\s*(\d+) kB`).FindSubmatch(must(os.ReadFile("/proc/self/status")))
	return must(strconv.Atoi(string(found[1]))) << 10
}

func TestAKernelWithNoRunLeavesManagedMemoryUntouched(t *testing.T) {
	const size = 256 * mib
	r := racing(t)
	x, before := must(r.Alloc(driver.ManagedMemory, size, 0)), privateMemory()
	for range 100 {
		r.ok(r.gpu.Launch(r.a, sim.Kernel{Writes: []sim.Range{sim.RangeOf(x, size)}}))
	}
	r.sync(r.a)
	require.Less(t, privateMemory()-before, size/8)
	r.ok(r.Free(driver.ManagedMemory, x))
}

func TestUniformMemoryGoesToPinnedAndBackAtLittleCost(t *testing.T) {
	const size = 1024 * mib
	r := racing(t)
	x, y, host := r.alloc(size), r.alloc(size), must(r.Alloc(driver.PinnedMemory, size+1, 0))
	before := privateMemory()
	r.ok(r.FillWords(x, 0x04030201, size/8, r.a), r.Copy(host+1, x, size, r.a))
	r.sync(r.a)
	const stored = 5 * mib
	raw.Slice[byte](host+1, size)[stored] = 9
	r.ok(r.Copy(y, host+1, size, r.a))
	r.sync(r.a)
	require.Less(t, privateMemory()-before, size/8)

	for _, at := range []int{0, 4090, mib + 4090, stored + mib - 8, size/2 - 8, size - 16} {
		want := r.read(x+driver.Addr(at), 16)
		require.Equal(t, want, bytes.Clone(raw.Slice[byte](host+1, size)[at:at+16]), at)
		require.Equal(t, want, r.read(y+driver.Addr(at), 16), at)
	}
	require.Equal(t, []byte{4, 9, 2}, r.read(y+stored-1, 3))
	r.ok(r.Free(driver.PinnedMemory, host))
}
