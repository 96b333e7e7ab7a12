//go:build cgo

package dlpack

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// maxDimensions is NumPy's limit. It keeps a damaged tensor from being read far past its end.
const maxDimensions = 64

// A Layout says how a tensor lies in a view. The zero Layout is all of the view, as one dimension of its own type.
// Shape, Strides and Offset count elements of Type.
type Layout struct {
	// Type is needed only if Go has none for the elements, such as float16 in a view of uint16, or for a view of bytes.
	Type Type
	// Shape has the length of each dimension. One that is empty but not nil is a scalar's.
	Shape []int
	// Strides are the steps between neighbours in each dimension, and may be negative or 0. Nil means row-major.
	Strides []int
	// Offset is the place in the view of the element whose indexes are all 0.
	Offset int
	// ReadOnly asks the consumer not to write. Nothing enforces it.
	ReadOnly bool
}

func errDimensions(n int) error {
	return fmt.Errorf("%w: a tensor has 0 to %d dimensions, not %d", mr.ErrInvalidLayout, maxDimensions, n)
}

// maxReach is more elements than any memory has. Sums of that many for every dimension cannot overflow.
const maxReach = 1 << 56

// resolve checks the shape and fills in the strides. It returns the elements that the tensor reaches, from low up to
// but not including high, counted from the one whose indexes are all 0. Both are 0 for a tensor with no elements.
func (l *Layout) resolve() (low, high int, err error) {
	switch {
	case len(l.Shape) > maxDimensions:
		return 0, 0, errDimensions(len(l.Shape))
	case l.Strides != nil && len(l.Strides) != len(l.Shape):
		return 0, 0, fmt.Errorf("%w: shape %v has %d strides", mr.ErrInvalidLayout, l.Shape, len(l.Strides))
	case slices.ContainsFunc(l.Shape, func(n int) bool { return n < 0 }):
		return 0, 0, fmt.Errorf("%w: shape %v has a negative length", mr.ErrInvalidLayout, l.Shape)
	}
	if l.Strides == nil {
		l.Strides = make([]int, len(l.Shape))
		stride := 1
		for i, n := range slices.Backward(l.Shape) {
			l.Strides[i], stride = stride, boundedProduct(stride, max(n, 1))
		}
	}
	if slices.Contains(l.Shape, 0) {
		return 0, 0, nil
	}
	for i, n := range l.Shape {
		if stride := l.Strides[i]; stride < 0 {
			low -= boundedProduct(-stride, n-1)
		} else {
			high += boundedProduct(stride, n-1)
		}
	}
	if boundedProduct(high+1-low, l.Type.bits()/8) >= maxReach {
		return 0, 0, fmt.Errorf("%w: shape %v with strides %v is larger than any memory", mr.ErrInvalidLayout,
			l.Shape, l.Strides)
	}
	return low, high + 1, nil
}

// boundedProduct multiplies two numbers as unsigned, and returns maxReach if the product is more.
func boundedProduct(a, b int) int {
	overflow, product := bits.Mul64(uint64(a), uint64(b))
	if overflow != 0 {
		return maxReach
	}
	return int(min(product, maxReach))
}
