// Package hip is the back end for AMD GPUs. Importing it registers the name "hip" for mr.Open:
//
//	import _ "github.com/gpumr/gpumr/mr/driver/hip"
//
// It needs the HIP runtime 6.0 or later, and no cgo. The runtime is loaded on first use: the library that
// GPUMR_HIP_LIBRARY names, or else libamdhip64 from the loader's path, $ROCM_PATH/lib or /opt/rocm/lib (amdhip64 from
// the system folder on Windows). Without it, and on systems other than Linux and Windows, the back end answers
// [driver.ErrNoDevice].
//
// HIP's virtual memory and its stream-ordered pool have lost data in some releases, so both are [driver.OptIn].
// HIP has no contexts: a [driver.Context] here is the device's ordinal plus one.
package hip

import (
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/internal/gpuapi"
)

func init() { driver.Register(New(Options{})) }

// Options configure [New].
type Options struct {
	// Library is the path of the runtime's library. If it is empty, the usual one is loaded.
	Library string
}

// New returns a back end apart from the registered one, for mr.OpenDriver. It loads nothing until first use.
func New(o Options) driver.Driver { return gpuapi.New(gpuapi.HIP, o.Library) }
