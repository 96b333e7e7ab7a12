//go:build !linux

package sim

import "github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"

// tiles save memory only on Linux.
type tiles struct{}

func (*tiles) fill(pattern sparse.Pattern, dst []byte) { pattern.Fill(dst) }

func (*tiles) forget() {}
