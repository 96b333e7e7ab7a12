// Package all registers every back end: cuda, hip, metal and sim. None loads a library until it is used.
//
//	import _ "github.com/gpumr/gpumr/mr/driver/all"
//
// On Linux the real back ends link the program to glibc. For a static binary, import only package sim.
package all

import (
	_ "github.com/gpumr/gpumr/mr/driver/cuda"  // NVIDIA
	_ "github.com/gpumr/gpumr/mr/driver/hip"   // AMD
	_ "github.com/gpumr/gpumr/mr/driver/metal" // Apple
	_ "github.com/gpumr/gpumr/mr/driver/sim"   // no GPU
)
