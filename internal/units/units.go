// Package units names, formats and rounds byte sizes.
package units

import (
	"fmt"

	"golang.org/x/exp/constraints"
)

// Binary sizes.
const (
	KiB = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// Format writes a size with about three figures, such as "1.50 GiB".
func Format(bytes int) string {
	value, unit := float64(bytes), ""
	for _, larger := range []string{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"} {
		if value < 1024 && value > -1024 {
			break
		}
		value, unit = value/1024, larger
	}
	switch {
	case unit == "":
		return fmt.Sprintf("%d B", bytes)
	case value == float64(int(value)) || value >= 100:
		return fmt.Sprintf("%.0f %s", value, unit)
	case value >= 10:
		return fmt.Sprintf("%.1f %s", value, unit)
	}
	return fmt.Sprintf("%.2f %s", value, unit)
}

// RoundUp returns the least multiple of unit, a power of two, that is n or more.
func RoundUp[N constraints.Integer](n N, unit int) N {
	return (n + N(unit) - 1) &^ (N(unit) - 1)
}
