//go:build cgo

package dlpack_test

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/dlpack"
	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestMain(m *testing.M) { testgpu.Main(m) }

// A peer is the C library on the other side. That it compiles shows that our structs are laid out as DLPack's are.
type peer struct{ ctest.Library }

func newPeer(t *testing.T) peer {
	headers := ctest.Packaged(t, "dlpack", "include")
	return peer{ctest.Build(t, "testdata/peer", ctest.Include(t, "."), "-isystem", headers)}
}

// consume deletes a tensor on a thread of C's own, and returns what C made of it.
func (p peer) consume(t *dlpack.Versioned) string {
	defer p.Call("delete_on_new_thread", uintptr(unsafe.Pointer(t)))
	return ctest.Text(p.Call("describe", uintptr(unsafe.Pointer(t))))
}

// A request describes the tensor that the peer is to produce.
type request struct {
	data                                   uintptr
	byteOffset, deviceType, deviceID, code int
	bits, lanes, ndim                      int
	hasStrides, major, flags               int
	shape, strides                         [4]int
}

// Values of DLDeviceType.
const (
	onCPU, onCUDA, onCUDAHost, onMetal, onROCm = 1, 2, 3, 8, 10
	onROCmHost, onExtension, onCUDAManaged     = 11, 12, 13
)

// floats asks for one dimension of float32 on the CPU.
func floats[P mr.Pointer](data P, n int) request {
	return request{
		data: uintptr(data), deviceType: onCPU, code: int(dlpack.Float), bits: 32, lanes: 1, ndim: 1, shape: [4]int{n},
	}
}

func (p peer) produce(r request) *dlpack.Versioned {
	return (*dlpack.Versioned)(raw.Pointer(p.Call("produce", uintptr(unsafe.Pointer(&r)))))
}

func (p peer) deletions() int { return int(p.Call("deleted")) }

func buffer[T any, P mr.Pointer](t *testing.T, r mr.MemoryResource[P], n int, s *mr.Stream) *mr.Buffer[T, P] {
	t.Helper()
	b, err := mr.Make[T](r, n, s)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, b.Free()) })
	return b
}

// counting returns a buffer of 0, 1, 2 and so on.
func counting(t *testing.T, n int) *mr.Buffer[float32, host.Ptr] {
	b := buffer[float32](t, host.New(), n, nil)
	for i := range n {
		mr.Elements(b)[i] = float32(i)
	}
	return b
}

func newPool[P mr.Pointer](t *testing.T, upstream mr.MemoryResource[P]) *pool.Pool[P] {
	t.Helper()
	p, err := pool.New(upstream, pool.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

func export[T any, P mr.Pointer](
	t *testing.T, src dlpack.Source[T, P], l dlpack.Layout, s *mr.Stream,
) *dlpack.Versioned {
	t.Helper()
	tensor, err := dlpack.Export(t.Context(), src, l, s)
	require.NoError(t, err)
	return tensor
}
