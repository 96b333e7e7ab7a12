//go:build cgo

package cmr_test

import (
	"errors"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool"
)

const mib = 1 << 20

// The constants of gpumr.h.
const (
	ok = iota
	outOfMemory
	invalidLayout
	invalidPointer
	wrongDevice
	capturing
	closed
	failed

	legacyStream    = driver.Stream(1)
	perThreadStream = driver.Stream(2)
	noStream        = ^driver.Stream(0)
)

// A memoryHandler is the part of a gpumr_allocator that cuDSS knows.
type memoryHandler struct {
	ctx, allocateFunc, deallocateFunc uintptr
	name                              [64]byte
}

// A cAllocator is a gpumr_allocator, whose methods call it as C does.
type cAllocator struct {
	memoryHandler
	allocateAlignedFunc, tryAllocateFunc, trimFunc, lastErrorFunc uintptr
	kind                                                          int32
}

func (c *cAllocator) allocate(size int, s driver.Stream) (block uintptr, status int32) {
	status = int32(ctest.Call(c.allocateFunc, c.ctx, uintptr(unsafe.Pointer(&block)), uintptr(size), uintptr(s)))
	return block, status
}

func (c *cAllocator) allocateAligned(size, align int) (block uintptr, status int32) {
	status = int32(ctest.Call(c.allocateAlignedFunc, c.ctx, uintptr(unsafe.Pointer(&block)), uintptr(size),
		uintptr(align), uintptr(noStream)))
	return block, status
}

func (c *cAllocator) free(block uintptr, size int, s driver.Stream) int32 {
	return int32(ctest.Call(c.deallocateFunc, c.ctx, block, uintptr(size), uintptr(s)))
}

func (c *cAllocator) get(t testing.TB, size int, s driver.Stream) uintptr {
	t.Helper()
	block, status := c.allocate(size, s)
	require.EqualValues(t, ok, status)
	return block
}

func (c *cAllocator) put(t testing.TB, block uintptr, s driver.Stream) {
	t.Helper()
	require.EqualValues(t, ok, c.free(block, 0, s))
}

// refusal returns what a library would make of a failed allocation: an error with nothing but the text.
func (c *cAllocator) refusal(t testing.TB, size int) error {
	t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_, status := c.allocate(size, noStream)
	require.NotZero(t, status)
	return errors.New("the library failed: " + ctest.Text(ctest.Call(c.lastErrorFunc)) + " (in its solver)")
}

// openUnchecked is for a test whose allocator has something to report when it is closed.
func openUnchecked[P mr.Pointer](t testing.TB, r mr.MemoryResource[P], opts cmr.Options) (*cmr.Allocator, *cAllocator) {
	t.Helper()
	a, err := cmr.New(r, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NotErrorIs(t, a.Close(), mr.ErrLiveBlocks) })
	c, err := cmr.Struct[cAllocator](a)
	require.NoError(t, err)
	return a, &c
}

func open[P mr.Pointer](t testing.TB, r mr.MemoryResource[P], opts cmr.Options) (*cmr.Allocator, *cAllocator) {
	t.Helper()
	a, c := openUnchecked(t, r, opts)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a, c
}

func newPool[P mr.Pointer](t testing.TB, upstream mr.MemoryResource[P], opts pool.Options) *pool.Pool[P] {
	t.Helper()
	p, err := pool.New(upstream, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

func client(t testing.TB) ctest.Library {
	return ctest.Build(t, "testdata/client", "-O2", ctest.Include(t, "."))
}

// foreignStream makes a stream as another library would, and returns a function that destroys it.
func foreignStream(t testing.TB, dev *mr.Device) (handle driver.Stream, destroy func()) {
	t.Helper()
	handle, err := dev.Driver().NewStream(0)
	require.NoError(t, err)
	return handle, func() { require.NoError(t, dev.Driver().DestroyStream(handle)) }
}
