// Package units reads and writes byte sizes as people do.
package units

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"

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

var (
	sizePattern = regexp.MustCompile(`^\s*(\d+(?:\.\d+)?)\s*([A-Za-z]*)\s*$`)
	multipliers = map[string]int64{
		"": 1, "b": 1,
		"kib": KiB, "mib": MiB, "gib": GiB, "tib": TiB,
		"k": KiB, "m": MiB, "g": GiB, "t": TiB,
		"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
	}
)

// Parse reads a size such as "4096", "1.5GiB" or "2 GB". A bare K, M, G or T is binary.
// A fraction of a byte is dropped, unless that would leave 0, which often means no limit.
func Parse(text string) (int, error) {
	parts := sizePattern.FindStringSubmatch(text)
	if parts == nil {
		return 0, fmt.Errorf("bad size %q: want a number and a unit, such as 512MiB or 1.5GiB", text)
	}
	multiplier, ok := multipliers[strings.ToLower(parts[2])]
	if !ok {
		return 0, fmt.Errorf("bad size %q: unknown unit %q; use B, KiB, MiB, GiB or TiB", text, parts[2])
	}
	exact, ok := new(big.Rat).SetString(parts[1])
	if !ok {
		return 0, fmt.Errorf("bad size %q: too many digits", text)
	}
	exact.Mul(exact, big.NewRat(multiplier, 1))
	whole := new(big.Int).Quo(exact.Num(), exact.Denom())
	switch {
	case !whole.IsInt64():
		return 0, fmt.Errorf("bad size %q: too large", text)
	case whole.Sign() == 0 && exact.Sign() != 0:
		return 0, fmt.Errorf("bad size %q: less than a byte", text)
	}
	return int(whole.Int64()), nil
}

// RoundUp returns the least multiple of unit, a power of two, that is n or more.
func RoundUp[N constraints.Integer](n N, unit int) N {
	return (n + N(unit) - 1) &^ (N(unit) - 1)
}
