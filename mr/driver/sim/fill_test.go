package sim_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestAFillOfAnyWidthTakesNoHostMemoryPerByte(t *testing.T) {
	dev, _ := mrtest.Device(t)
	paged := must(pool.NewPaged(dev, pool.Options{}))
	defer paged.Close()
	for _, r := range []mr.MemoryResource[device.Ptr]{device.New(dev), paged} {
		checkWideFill(t, r, 1<<27, 1.5)
		checkWideFill(t, r, 1<<27, [3]float32{1, 2, 3})
		checkWideFill(t, r, 1<<20, [1001]byte{7: 1, 1000: 2})
	}
}

func checkWideFill[T any](t *testing.T, r mr.MemoryResource[device.Ptr], count int, value T) {
	s := mrtest.Stream(t, mr.DeviceOf(r))
	b := must(mr.Make[T](r, count, s))
	defer b.Free()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	require.NoError(t, errors.Join(b.Fill(value, s), s.Synchronize(t.Context())))
	runtime.ReadMemStats(&after)
	require.Less(t, int(after.TotalAlloc-before.TotalAlloc), 1<<20, "for %d bytes of %T", b.Size(), value)
	for _, i := range []int{0, 1, count / 3, count - 1} {
		require.Equal(t, value, must(b.At(t.Context(), i, s)))
	}
}
