// Package pitched is the arithmetic of two-dimensional copies, for package mr and the back ends.
package pitched

import (
	"fmt"
	"math"

	"github.com/gpumr/gpumr/mr/driver"
)

// Extent returns the distance from the start of the first row to the end of the last, which has no padding. It reports
// false if a number is negative, the pitch is less than the width, or the distance overflows.
func Extent(width, height, pitch int) (int, bool) {
	switch {
	case width < 0 || height < 0 || pitch < width:
		return 0, false
	case width == 0 || height == 0:
		return 0, true
	case height-1 > (math.MaxInt-width)/pitch:
		return 0, false
	}
	return (height-1)*pitch + width, true
}

// Extents returns the [Extent] of each side of a copy, or says why its shape is impossible.
func Extents(shape driver.Rows) (dst, src int, err error) {
	dst, dstOK := Extent(shape.Width, shape.Height, shape.DstPitch)
	src, srcOK := Extent(shape.Width, shape.Height, shape.SrcPitch)
	if !dstOK || !srcOK {
		return 0, 0, fmt.Errorf("%d rows of %d bytes cannot go from pitch %d to pitch %d",
			shape.Height, shape.Width, shape.SrcPitch, shape.DstPitch)
	}
	return dst, src, nil
}

// CheckSlice returns an error unless a Go slice of some length holds the extent of its side of a copy.
func CheckSlice(length, extent int) error {
	if length < extent {
		return fmt.Errorf("the rows reach over %d bytes, and the slice has %d", extent, length)
	}
	return nil
}

// Overlap reports whether a row of the destination shares a byte with a row of the source. The shape is valid.
func Overlap(dst, src driver.Addr, shape driver.Rows) bool {
	dstExtent, srcExtent, _ := Extents(shape)
	dstEnd, srcEnd := dst+driver.Addr(dstExtent), src+driver.Addr(srcExtent)
	// The rows of both sides ascend, so a row that ends before the other side's next one begins can be passed over.
	for width := driver.Addr(shape.Width); dst < srcEnd && src < dstEnd && dst < dstEnd && src < srcEnd; {
		switch {
		case dst+width <= src:
			dst += driver.Addr(shape.DstPitch)
		case src+width <= dst:
			src += driver.Addr(shape.SrcPitch)
		default:
			return true
		}
	}
	return false
}

// EachRow calls visit with the offsets of each row in the destination and in the source, until it fails.
func EachRow(shape driver.Rows, visit func(dst, src int) error) error {
	for row := range shape.Height {
		if err := visit(row*shape.DstPitch, row*shape.SrcPitch); err != nil {
			return err
		}
	}
	return nil
}

// Copy has the CPU copy rows between slices that hold them.
func Copy(dst, src []byte, shape driver.Rows) {
	for row := range shape.Height {
		copy(dst[row*shape.DstPitch:][:shape.Width], src[row*shape.SrcPitch:])
	}
}
