// Package host gives plain host memory, outside Go's heap. It needs no GPU.
package host

import (
	"sync"
	"unsafe"

	"github.com/gpumr/gpumr/internal/hostmem"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// Ptr is an address in plain host memory.
type Ptr uintptr

// Kind returns [mr.HostMemory].
func (Ptr) Kind() mr.Kind { return mr.HostMemory }

// Host returns the address for the CPU.
func (p Ptr) Host() unsafe.Pointer { return mr.UnsafePointer(p) }

// smallestPage is the least alignment that any operating system gives a mapping.
const smallestPage = 4096

// New returns a resource that maps every block from the operating system. Put a pool on it for small blocks.
func New() mr.MemoryResource[Ptr] {
	var sizes sync.Map // Ptr to int, since unmapping needs the size
	return mr.FromFuncs(mr.Funcs[Ptr]{
		Align: smallestPage,
		Alloc: func(size int) (Ptr, error) {
			addr, err := hostmem.Map(size)
			if err != nil {
				return 0, &mr.OutOfMemoryError{Layer: "host", Requested: size, Err: err}
			}
			sizes.Store(Ptr(addr), size)
			return Ptr(addr), nil
		},
		Free: func(p Ptr) error {
			size, _ := sizes.LoadAndDelete(p) // first, as the address can come back at once
			err := hostmem.Unmap(driver.Addr(p), size.(int))
			if err != nil {
				sizes.Store(p, size)
			}
			return err
		},
	})
}
