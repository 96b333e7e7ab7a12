// Package cuda is the back end for NVIDIA GPUs. Importing it registers the name "cuda" for mr.Open:
//
//	import _ "github.com/gpumr/gpumr/mr/driver/cuda"
//
// It needs a driver for CUDA 11.8 or later, and neither cgo nor the toolkit. The driver's library is loaded on first
// use: the one that GPUMR_CUDA_LIBRARY names, or else libcuda.so.1 (nvcuda.dll on Windows). Without it, and on systems
// other than Linux and Windows, the back end answers [driver.ErrNoDevice].
//
// Devices work in their primary context, which they share with the CUDA runtime and other libraries.
package cuda

import (
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/internal/gpuapi"
)

func init() { driver.Register(New(Options{})) }

// Options configure [New].
type Options struct {
	// Library is the path of the driver's library. If it is empty, the usual one is loaded.
	Library string
}

// New returns a back end apart from the registered one, for mr.OpenDriver. It loads nothing until first use.
func New(o Options) driver.Driver { return gpuapi.New(gpuapi.CUDA, o.Library) }
