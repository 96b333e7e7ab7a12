package pitched_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/pitched"
	"github.com/gpumr/gpumr/mr/driver"
)

func TestExtent(t *testing.T) {
	const refused = -1
	for shape, want := range map[[3]int]int{ // width, height and pitch
		{3, 2, 5}: 8, {3, 1, math.MaxInt}: 3, {0, 9, 5}: 0, {3, 0, 5}: 0, {0, 0, 0}: 0,
		{1, 2, math.MaxInt - 1}: math.MaxInt, {2, 2, math.MaxInt - 1}: refused, {1, 1<<32 + 1, 1 << 32}: refused,
		{3, 2, 2}: refused, {-1, 2, 5}: refused, {3, -1, 5}: refused,
	} {
		got, ok := pitched.Extent(shape[0], shape[1], shape[2])
		if !ok {
			got = refused
		}
		require.Equal(t, want, got, shape)
	}
}

func TestOverlapAgreesWithMarkingEachByte(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		width, dst, src := random.IntN(4), random.IntN(30), random.IntN(30)
		shape := driver.Rows{
			Width: width, Height: random.IntN(5), DstPitch: width + random.IntN(9), SrcPitch: width + random.IntN(9),
		}
		var written [100]bool
		want := false
		for i := range shape.Height * width {
			written[dst+i/width*shape.DstPitch+i%width] = true
		}
		for i := range shape.Height * width {
			want = want || written[src+i/width*shape.SrcPitch+i%width]
		}
		require.Equal(t, want, pitched.Overlap(driver.Addr(dst), driver.Addr(src), shape), "%d %d %+v", dst, src, shape)
	}
}
