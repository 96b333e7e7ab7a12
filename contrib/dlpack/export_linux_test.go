//go:build cgo

package dlpack_test

import (
	"log/slog"
	"math"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/dlpack"
	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

var whole dlpack.Layout

func TestEachKindOfMemoryHasItsDeviceType(t *testing.T) {
	c := newPeer(t)
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev := g.Device(1)
		places := []string{
			c.consume(export(t, buffer[int8](t, device.New(dev), 3, nil), whole, nil)),
			c.consume(export(t, buffer[int8](t, managed.New(dev), 3, nil), whole, nil)),
			c.consume(export(t, buffer[int8](t, pinned.New(dev), 3, nil), whole, nil)),
			c.consume(export(t, buffer[int8](t, host.New(), 3, nil), whole, nil)),
		}
		assert.Equal(t, map[string]string{
			"sim":  "kDLExtDev:1 kDLCPU:0 kDLCPU:0 kDLCPU:0",
			"cuda": "kDLCUDA:1 kDLCUDAManaged:0 kDLCUDAHost:0 kDLCPU:0",
			"hip":  "kDLROCM:1 kDLROCM:1 kDLROCMHost:0 kDLCPU:0",
		}[g.Driver.Name()], strings.ReplaceAll(strings.Join(places, " "), " kDLInt 8x1 3/1", ""))
	})
}

func described[T any](t *testing.T, c peer, l dlpack.Layout) string {
	return strings.TrimPrefix(c.consume(export(t, buffer[T](t, host.New(), 24, nil), l, nil)), "kDLCPU:0 ")
}

func TestTypesShapesAndStridesReachTheConsumer(t *testing.T) {
	c := newPeer(t)
	type celsius float64
	assert.Equal(t, "kDLFloat 64x1 24/1", described[celsius](t, c, whole))
	assert.Equal(t, "kDLUInt 16x1 24/1", described[uint16](t, c, whole))
	assert.Equal(t, "kDLInt 64x1 24/1", described[int](t, c, whole))
	assert.Equal(t, "kDLBool 8x1 24/1", described[bool](t, c, whole))
	assert.Equal(t, "kDLComplex 128x1 24/1", described[complex128](t, c, whole))
	assert.Equal(t, "kDLFloat 32x4 24/1", described[[4]float32](t, c, whole))
	of := func(code dlpack.Code, bits uint8) dlpack.Layout {
		return dlpack.Layout{Type: dlpack.Type{Code: code, Bits: bits, Lanes: 1}}
	}
	assert.Equal(t, "kDLBfloat 16x1 24/1", described[uint16](t, c, of(dlpack.Bfloat, 16)))
	assert.Equal(t, "kDLFloat 16x1 24/1", described[struct{ bits uint16 }](t, c, of(dlpack.Float, 16)))
	assert.Equal(t, "kDLFloat8_e4m3fn 8x1 24/1", described[byte](t, c, of(10, 8)))
	assert.Equal(t, "kDLFloat 32x1 6/1", described[byte](t, c, of(dlpack.Float, 32)))

	for want, l := range map[string]dlpack.Layout{
		"2/12 3/4 4/1":   {Shape: []int{2, 3, 4}},
		"20/1 read-only": {Offset: 4, ReadOnly: true},
		"":               {Shape: []int{}, Offset: 23},
		"5/1 0/1 NULL":   {Shape: []int{5, 0}},
		"1000/0 24/1":    {Shape: []int{1000, 24}, Strides: []int{0, 1}},
	} {
		assert.Equal(t, strings.TrimSpace("kDLInt 32x1 "+want), described[int32](t, c, l))
	}
	assert.Equal(t, "kDLCPU:0 kDLFloat 32x1 0/1 NULL", c.consume(export(t, counting(t, 0), whole, nil)))
}

func TestTheConsumerReadsTheElementsThatTheLayoutNames(t *testing.T) {
	c := newPeer(t)
	view, err := counting(t, 20).Slice(10, 16)
	require.NoError(t, err)
	for _, test := range []struct {
		dlpack.Layout
		want [6]float32
	}{
		{dlpack.Layout{Shape: []int{2, 3}}, [6]float32{10, 11, 12, 13, 14, 15}},
		{dlpack.Layout{Shape: []int{3, 2}, Strides: []int{1, 3}}, [6]float32{10, 13, 11, 14, 12, 15}},
		{dlpack.Layout{Shape: []int{2, 3}, Strides: []int{-3, 1}, Offset: 3}, [6]float32{13, 14, 15, 10, 11, 12}},
	} {
		tensor := export(t, view, test.Layout, nil)
		var got [6]float32
		c.Call("gather", uintptr(unsafe.Pointer(tensor)), uintptr(unsafe.Pointer(&got)))
		assert.Equal(t, test.want, got)
		tensor.Delete()
	}
}

func TestALayoutThatDoesNotFitIsRefusedAndHoldsNothing(t *testing.T) {
	r := adapt.Count(host.New())
	b := buffer[float32](t, r, 24, nil)
	for want, l := range map[string]dlpack.Layout{
		"reaches [0:25]":           {Shape: []int{5, 5}},
		"reaches [-1:1]":           {Shape: []int{2}, Strides: []int{-1}},
		"reaches [24:25]":          {Shape: []int{}, Offset: 24},
		"offset -1":                {Offset: -1},
		"offset 25":                {Offset: 25},
		"negative length":          {Shape: []int{-2, -3}},
		"has 1 strides":            {Shape: []int{2, 3}, Strides: []int{1}},
		"not 65":                   {Shape: make([]int, 65)},
		"larger than any memory":   {Shape: []int{1 << 32, 1 << 32, 4}},
		"-9223372036854775808] is": {Shape: []int{3}, Strides: []int{math.MinInt}},
		"int32 cannot be viewed":   {Type: dlpack.Type{Code: dlpack.Int, Bits: 32, Lanes: 1}},
		"no whole number of byte":  {Type: dlpack.Type{Code: dlpack.Int, Bits: 4, Lanes: 1}},
	} {
		_, err := dlpack.Export(t.Context(), b, l, nil)
		assert.ErrorContains(t, err, want)
	}
	_, err := dlpack.ExportUnversioned(t.Context(), b, dlpack.Layout{ReadOnly: true}, nil)
	assert.ErrorIs(t, err, mr.ErrUnsupported)
	_, err = dlpack.Export(t.Context(), buffer[struct{ x, y int8 }](t, host.New(), 1, nil), whole, nil)
	assert.ErrorContains(t, err, "must give one")
	odd, err := buffer[byte](t, host.New(), 33, nil).Slice(1, 33)
	require.NoError(t, err)
	_, err = dlpack.Export(t.Context(), odd, dlpack.Layout{Type: float32Type}, nil)
	assert.ErrorContains(t, err, "cannot hold a float32")
	_, err = dlpack.Export[byte, host.Ptr](t.Context(), nil, whole, nil)
	assert.ErrorContains(t, err, "no buffer")

	require.NoError(t, b.Free())
	assert.Zero(t, r.Stats().Blocks.Current)
	_, err = dlpack.Export(t.Context(), b, whole, nil)
	assert.ErrorIs(t, err, mr.ErrClosed)
}

func TestTheLastDeleterFreesABufferThatGoHasLetGo(t *testing.T) {
	c := newPeer(t)
	r := adapt.Count(host.New())
	b := buffer[float32](t, r, 6, nil)
	first := export(t, b, whole, nil)
	second, err := dlpack.ExportUnversioned(t.Context(), b, dlpack.Layout{Shape: []int{2, 3}}, nil)
	require.NoError(t, err)
	require.NoError(t, b.Free())

	c.consume(first)
	assert.Equal(t, 1, r.Stats().Blocks.Current)
	assert.Equal(t, "kDLCPU:0 kDLFloat 32x1 2/3 3/1",
		ctest.Text(c.Call("describe_unversioned", uintptr(unsafe.Pointer(second)))))
	c.Call("delete_unversioned", uintptr(unsafe.Pointer(second)))
	assert.Zero(t, r.Stats().Blocks.Current)
}

// The simulator and the fakes fail the test if the consumer's copy races with the fill before it or the one after it.
func TestTheDeleterFreesBehindTheConsumersStream(t *testing.T) {
	c := newPeer(t)
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev, ours := g.Device(0), g.Stream(0)
		handle, err := dev.Driver().NewStream(0)
		require.NoError(t, err)
		defer dev.Driver().DestroyStream(handle)
		theirs, err := dev.WrapStream(handle, mr.WrapOptions{})
		require.NoError(t, err)
		const size = 2 << 20 // a whole chunk, so that the pool looks for a free block before it grows
		p, result := newPool(t, device.New(dev)), buffer[byte](t, pinned.New(dev), 256, nil)

		releaseOurs := g.Hold(ours.Handle())
		b := buffer[byte](t, p, size, ours)
		require.NoError(t, b.Fill(7, ours))
		tensor := export(t, b, whole, theirs)
		require.NoError(t, b.Free())

		beforeTheirWork, err := theirs.Fence()
		require.NoError(t, err)
		releaseTheirs := g.Hold(handle)
		source := driver.Addr(c.Call("first_element", uintptr(unsafe.Pointer(tensor))))
		require.NoError(t, dev.Driver().Copy(driver.Addr(result.Ptr()), source, 256, handle))
		c.consume(tensor)
		assert.Zero(t, p.Stats().Blocks.Current)

		releaseOurs()
		require.NoError(t, ours.Synchronize(t.Context()))
		require.NoError(t, beforeTheirWork.Wait(t.Context()))
		next := buffer[byte](t, p, size, ours)
		assert.NotEqual(t, source, driver.Addr(next.Ptr()))
		require.NoError(t, next.Fill(9, ours))
		releaseTheirs()
		require.NoError(t, theirs.Synchronize(t.Context()))
		assert.EqualValues(t, 7, mr.Elements(result)[255])
	})
}

func TestADeleterThatFailsSaysSoAndIsTriedAgain(t *testing.T) {
	var log strings.Builder
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	dev, _ := mrtest.Device(t)
	r := adapt.Count(device.New(dev))
	faulty := adapt.Inject(r, adapt.Faults{Deallocate: func(call int, _ mr.Layout) error {
		switch call {
		case 1:
			return assert.AnError
		case 3:
			panic("a faulty adaptor")
		}
		return nil
	}})
	b := buffer[byte](t, faulty, 8, nil)
	tensor := export(t, b, whole, nil)
	require.NoError(t, b.Free())
	tensor.Delete()
	assert.Contains(t, log.String(), assert.AnError.Error())
	require.NoError(t, dev.Synchronize(t.Context()))
	assert.Zero(t, r.Stats().Blocks.Current)

	b = buffer[byte](t, faulty, 8, nil)
	tensor, block := export(t, b, whole, nil), b.Ptr()
	require.NoError(t, b.Free())
	tensor.Delete()
	assert.Contains(t, log.String(), "a faulty adaptor")
	require.NoError(t, mr.Free(r, block, nil))
}
