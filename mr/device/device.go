// Package device gives memory that lives on one GPU, out of the CPU's reach.
package device

import (
	"github.com/gpumr/gpumr/internal/base"
	"github.com/gpumr/gpumr/mr"
)

// Ptr is an address in device memory. It is no [mr.HostPointer], so reading it on the host does not compile.
type Ptr uintptr

// Kind returns [mr.DeviceMemory].
func (Ptr) Kind() mr.Kind { return mr.DeviceMemory }

// New returns a resource that calls the driver for every block. See [mr.FromFuncs] for how it frees.
func New(dev *mr.Device) mr.MemoryResource[Ptr] { return base.New[Ptr](dev, 0) }
