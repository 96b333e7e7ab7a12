package allocconf

import (
	"errors"
	"math/bits"
	"strings"

	"github.com/gpumr/gpumr/internal/units"
)

// divisions gives the number of equal steps between neighbouring powers of two, for each range of sizes. Range i is
// from 2^i to 2^(i+1) MiB; smaller sizes use the first, and larger ones the last. Fewer than two steps is off.
type divisions [16]int

func rangeOf(mebibytes int) int { return min(max(bits.Len(uint(mebibytes))-1, 0), len(divisions{})-1) }

func (d *divisions) fill(from, to, steps int) {
	for i := from; i < to; i++ {
		d[i] = steps
	}
}

// parseDivisions reads one number for every range, or a list such as [256:1,512:2,>:8].
func parseDivisions(text string) (d divisions, err error) {
	if !strings.HasPrefix(text, "[") {
		steps, err := powerOfTwo(text)
		d.fill(0, len(d), steps)
		return d, err
	}
	next := 0 // the range after the previous key's
	err = eachInList(text, func(key, value string) error {
		steps, err := powerOfTwo(value)
		switch start, _ := powerOfTwo(key); {
		case key == ">":
			d.fill(next, len(d), steps)
		case start == 0:
			return errors.New("want a power of two or > as the key")
		case next == 0: // the first key covers all below it
			next = rangeOf(start) + 1
			d.fill(0, next, steps)
		default:
			next = rangeOf(start) + 1
			d[next-1] = steps
		}
		return err
	})
	return d, err
}

func (d divisions) round(size int) int {
	const smallestStep = 512
	steps := d[rangeOf(size/units.MiB)]
	if steps < 2 || (size-1)/smallestStep < steps {
		return size
	}
	return units.RoundUp(size, 1<<(bits.Len(uint(size))-1)/steps)
}
