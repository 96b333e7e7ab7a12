//go:build cgo

package dlpack_test

import (
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/dlpack"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

var float32Type = dlpack.Type{Code: dlpack.Float, Bits: 32, Lanes: 1}

func TestAProducersTensorBecomesAView(t *testing.T) {
	c := newPeer(t)
	r := floats(counting(t, 24).Ptr(), 0)
	r.byteOffset, r.ndim, r.shape, r.flags = 10*4, 2, [4]int{2, 3}, 1
	r.hasStrides, r.strides = 1, [4]int{-6, 2}
	tensor, err := dlpack.Import[float32, host.Ptr](nil, c.produce(r), nil)
	require.NoError(t, err)
	assert.Equal(t, []float32{4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14}, mr.Elements(tensor.View))

	require.Zero(t, c.deletions())
	require.NoError(t, tensor.Close())
	require.NoError(t, tensor.Close())
	assert.Equal(t, 1, c.deletions())
	assert.ErrorIs(t, tensor.View.Fill(0, nil), mr.ErrClosed)
	want := dlpack.Layout{Type: float32Type, Shape: []int{2, 3}, Strides: []int{-6, 2}, Offset: 6, ReadOnly: true}
	assert.Equal(t, want, tensor.Layout)
}

func TestAnUnversionedTensorWithoutStridesIsRowMajor(t *testing.T) {
	c := newPeer(t)
	r := floats(counting(t, 24).Ptr(), 0)
	r.ndim, r.shape = 3, [4]int{2, 3, 4}
	theirs := (*dlpack.Unversioned)(raw.Pointer(c.Call("produce_unversioned", uintptr(unsafe.Pointer(&r)))))
	tensor, err := dlpack.ImportUnversioned[byte, host.Ptr](nil, theirs, nil)
	require.NoError(t, err)
	assert.Equal(t, []int{12, 4, 1}, tensor.Layout.Strides)
	assert.Equal(t, 24*4, tensor.View.Len())
	require.NoError(t, tensor.Close())
	assert.Equal(t, 1, c.deletions())
}

func TestScalarsAndEmptyTensorsAreImported(t *testing.T) {
	c := newPeer(t)
	scalar := floats(counting(t, 1).Ptr(), 0)
	scalar.ndim = 0
	for length, r := range []request{floats(host.Ptr(0), 0), scalar} {
		tensor, err := dlpack.Import[float32, host.Ptr](nil, c.produce(r), nil)
		require.NoError(t, err)
		assert.Equal(t, length, tensor.View.Len())
		assert.NotNil(t, tensor.Layout.Shape)
		require.NoError(t, tensor.Close())
		assert.Equal(t, length+1, c.deletions())
	}
}

func TestATensorThatIsRefusedStaysTheCallers(t *testing.T) {
	c := newPeer(t)
	data := counting(t, 4).Ptr()
	for want, spoil := range map[string]func(*request){
		"DLPack 2.3":                        func(r *request) { r.major = 2 },
		"int32 cannot be viewed as float32": func(r *request) { r.code = int(dlpack.Int) },
		"float64 cannot be viewed":          func(r *request) { r.bits = 64 },
		"float32x0 is no whole number":      func(r *request) { r.lanes = 0 },
		"padded":                            func(r *request) { r.flags = 4 },
		"not -1":                            func(r *request) { r.ndim = -1 },
		"not 1000000":                       func(r *request) { r.ndim = 1_000_000 },
		"negative length":                   func(r *request) { r.shape[0] = -4 },
		"larger than any memory":            func(r *request) { r.shape[0] = 1 << 62 },
		"below address 0":                   func(r *request) { r.hasStrides, r.strides[0] = 1, -1<<50 },
		"0x0 cannot hold":                   func(r *request) { r.data, r.byteOffset = 0, 16 },
		"1 cannot hold a float32":           func(r *request) { r.byteOffset = 1 },
		"on CUDA (device 0) is not host":    func(r *request) { r.deviceType = onCUDA },
		"device type 8":                     func(r *request) { r.deviceType = onMetal },
	} {
		r := floats(data, 4)
		spoil(&r)
		theirs, before := c.produce(r), c.deletions()
		_, err := dlpack.Import[float32, host.Ptr](nil, theirs, nil)
		assert.ErrorContains(t, err, want)
		assert.Equal(t, before, c.deletions())
		theirs.Delete()
		assert.Equal(t, before+1, c.deletions())
	}
	_, err := dlpack.Import[float32, host.Ptr](nil, nil, nil)
	assert.ErrorIs(t, err, mr.ErrInvalidPointer)
	_, err = dlpack.ImportUnversioned[float32, host.Ptr](nil, nil, nil)
	assert.ErrorIs(t, err, mr.ErrInvalidPointer)
}

func importsAs[P mr.Pointer](t *testing.T, c peer, dev *mr.Device, deviceType, id int) bool {
	r := floats(P(4096), 1)
	r.deviceType, r.deviceID = deviceType, id
	theirs := c.produce(r)
	tensor, err := dlpack.Import[float32, P](dev, theirs, nil)
	if err != nil {
		assert.ErrorIs(t, err, mr.ErrWrongDevice)
		theirs.Delete()
		return false
	}
	return assert.NoError(t, tensor.Close())
}

func TestATensorIsImportedOnlyAsMemoryThatItIs(t *testing.T) {
	c := newPeer(t)
	cuda := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{}).Device(1)
	hip := testgpu.Fake(t, fakegpu.HIP, fakegpu.Config{}).Device(1)
	for _, test := range []struct {
		dev            *mr.Device
		deviceType, id int
		want           [4]bool // as device, managed, pinned and host memory
	}{
		{cuda, onCUDA, 1, [4]bool{true, false, false, false}},
		{cuda, onCUDA, 0, [4]bool{}},
		{cuda, onROCm, 1, [4]bool{}},
		{cuda, onCUDAManaged, 0, [4]bool{true, true, false, false}},
		{cuda, onCUDAHost, 0, [4]bool{false, false, true, true}},
		{cuda, onCPU, 0, [4]bool{false, false, false, true}},
		{hip, onROCm, 1, [4]bool{true, false, false, false}},
		{hip, onROCmHost, 0, [4]bool{false, false, true, true}},
		{nil, onCUDA, 0, [4]bool{}},
		{hip, onCUDAManaged, 0, [4]bool{}},
	} {
		assert.Equal(t, test.want, [4]bool{
			importsAs[device.Ptr](t, c, test.dev, test.deviceType, test.id),
			importsAs[managed.Ptr](t, c, test.dev, test.deviceType, test.id),
			importsAs[pinned.Ptr](t, c, test.dev, test.deviceType, test.id),
			importsAs[host.Ptr](t, c, test.dev, test.deviceType, test.id),
		}, "%v, type %d, id %d", test.dev, test.deviceType, test.id)
	}
}

func TestTheProducersDeleterWaitsForOurStreams(t *testing.T) {
	c := newPeer(t)
	dev, gpu := mrtest.Device(t)
	agreed, second := mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	r := floats(buffer[float32](t, device.New(dev), 4, nil).Ptr(), 4)
	r.deviceType = onExtension
	tensor, err := dlpack.Import[float32, device.Ptr](dev, c.produce(r), agreed)
	require.NoError(t, err)

	release := gpu.Hold(second.Handle())
	require.NoError(t, tensor.View.Fill(1, second))
	require.NoError(t, tensor.Close())
	require.NoError(t, agreed.Synchronize(t.Context()))
	assert.Zero(t, c.deletions())
	release()
	require.NoError(t, second.Synchronize(t.Context()))
	require.NoError(t, dev.Close())
	assert.Equal(t, 1, c.deletions())
}

// wrapped returns the default wrapper of another library's stream.
func wrapped(t *testing.T, theirs *mr.Stream) *mr.Stream {
	s, err := theirs.Device().WrapStream(theirs.Handle(), mr.WrapOptions{})
	require.NoError(t, err)
	return s
}

func TestAnImportFollowsTheProducersStreamFromStartToEnd(t *testing.T) {
	c := newPeer(t)
	synctest.Test(t, func(t *testing.T) {
		dev, gpu := mrtest.Device(t)
		theirs := mrtest.Stream(t, dev)
		memory, s := buffer[float32](t, device.New(dev), 4, theirs), wrapped(t, theirs)
		r := floats(memory.Ptr(), 4)
		r.deviceType = onExtension
		release := gpu.Hold(theirs.Handle())
		require.NoError(t, memory.Fill(2, theirs))
		tensor, err := dlpack.Import[float32, device.Ptr](dev, c.produce(r), s)
		require.NoError(t, err)
		go func() {
			synctest.Wait()
			release()
		}()
		assert.EqualValues(t, 2, must.Get(tensor.View.At(t.Context(), 0, nil)))

		require.NoError(t, s.Close())
		release = gpu.Hold(theirs.Handle())
		require.NoError(t, tensor.Close())
		synctest.Wait()
		assert.Zero(t, c.deletions())
		release()
		require.NoError(t, dev.Close())
		assert.Equal(t, 1, c.deletions())
	})
}

func TestClosingAHostTensorDoesNotWait(t *testing.T) {
	c := newPeer(t)
	synctest.Test(t, func(t *testing.T) {
		dev, gpu := mrtest.Device(t)
		s := mrtest.Stream(t, dev)
		tensor, err := dlpack.Import[float32, host.Ptr](nil, c.produce(floats(counting(t, 4).Ptr(), 4)), nil)
		require.NoError(t, err)
		release := gpu.Hold(s.Handle())
		require.NoError(t, tensor.View.UseOn(s))
		require.NoError(t, tensor.Close())
		assert.Zero(t, c.deletions())
		release()
		time.Sleep(time.Minute) // on the bubble's clock, for the poller
		assert.Equal(t, 1, c.deletions())
	})
}

func TestAnImportOnAStreamThatDoesNotSuitItIsRefused(t *testing.T) {
	c := newPeer(t)
	devices, _ := mrtest.Devices(t, sim.Config{Devices: 2})
	r := floats(buffer[float32](t, device.New(devices[0]), 4, nil).Ptr(), 4)
	r.deviceType = onExtension
	theirs, closed := c.produce(r), mrtest.Stream(t, devices[0])
	defer theirs.Delete()
	require.NoError(t, closed.Close())
	for s, want := range map[*mr.Stream]error{closed: mr.ErrClosed, mrtest.Stream(t, devices[1]): mr.ErrWrongDevice} {
		_, err := dlpack.Import[float32, device.Ptr](devices[0], theirs, s)
		assert.ErrorIs(t, err, want)
	}
	assert.Zero(t, c.deletions())
}

func TestAnImportCanBeExportedAgain(t *testing.T) {
	r := adapt.Count(host.New())
	b := buffer[float32](t, r, 6, nil)
	copy(mr.Elements(b), []float32{0, 1, 2, 3, 4, 5})
	backwards := dlpack.Layout{Type: float32Type, Shape: []int{3}, Strides: []int{-2}, Offset: 4}
	first, err := dlpack.Import[float32, host.Ptr](nil, export(t, b, backwards, nil), nil)
	require.NoError(t, err)
	second, err := dlpack.Import[float32, host.Ptr](nil, export(t, first.View, first.Layout, nil), nil)
	require.NoError(t, err)
	require.NoError(t, b.Free())
	require.NoError(t, first.Close())

	assert.Equal(t, backwards, second.Layout)
	assert.Equal(t, []float32{0, 1, 2, 3, 4}, mr.Elements(second.View))
	require.NoError(t, second.Close())
	assert.Zero(t, r.Stats().Blocks.Current)
}
