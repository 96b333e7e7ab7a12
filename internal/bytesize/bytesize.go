// Package bytesize parses sizes as people write them. It is apart from package units, which package mr imports, so that
// not every program links regexp and math/big.
package bytesize

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"

	"github.com/gpumr/gpumr/internal/units"
)

var (
	sizePattern = regexp.MustCompile(`^\s*(\d+(?:\.\d+)?)\s*([A-Za-z]*)\s*$`)
	multipliers = map[string]int64{
		"": 1, "b": 1,
		"kib": units.KiB, "mib": units.MiB, "gib": units.GiB, "tib": units.TiB,
		"k": units.KiB, "m": units.MiB, "g": units.GiB, "t": units.TiB,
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
