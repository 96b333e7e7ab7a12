// Package pinned gives page-locked host memory, which GPUs copy asynchronously and kernels can address.
package pinned

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/gpumr/gpumr/internal/base"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// Ptr is an address in pinned memory.
type Ptr uintptr

// Kind returns [mr.PinnedMemory].
func (Ptr) Kind() mr.Kind { return mr.PinnedMemory }

// Host returns the address for the CPU.
func (p Ptr) Host() unsafe.Pointer { return mr.UnsafePointer(p) }

// New returns a resource that calls the driver for every block. Its memory is mapped and portable: kernels on every
// device of the back end see it at the same address as the host.
func New(dev *mr.Device) mr.MemoryResource[Ptr] { return base.New[Ptr](dev, 0) }

// NewWriteCombined is [New] for memory that is faster to send and very slow for the CPU to read.
// Kernels find it through [DeviceAddr].
func NewWriteCombined(dev *mr.Device) mr.MemoryResource[Ptr] {
	return base.New[Ptr](dev, driver.WriteCombined)
}

// DeviceAddr returns where dev's kernels see p. It can differ from p for registered and write-combined memory.
func DeviceAddr(dev *mr.Device, p Ptr) (addr driver.Addr, err error) {
	err = base.With(dev, "device addresses for host memory", func(r driver.Registrar) error {
		addr, err = r.DeviceAddr(driver.Addr(p))
		return err
	})
	return addr, err
}

// RegisterOptions are the options of [Register].
type RegisterOptions struct {
	// ReadOnly says that the mapping cannot be written, as for a file opened to read.
	ReadOnly bool
}

// A Registration keeps memory pinned until it is closed.
type Registration struct {
	ptr Ptr
	dev *mr.Device

	mu        sync.Mutex // guards the fields below
	registrar driver.Registrar
	release   func() error // of the device; nil once closed
}

// registered keeps the memory of each open registration from the collector, in case it is on Go's heap.
var registered sync.Map // *Registration to []byte

// Register pins memory that the caller has, such as a mapped file.
func Register(dev *mr.Device, memory []byte, opts RegisterOptions) (*Registration, error) {
	if len(memory) == 0 {
		return nil, fmt.Errorf("%w: there are no bytes to register", mr.ErrInvalidLayout)
	}
	release, err := dev.Retain()
	if err != nil {
		return nil, err
	}
	r := &Registration{ptr: Ptr(unsafe.Pointer(&memory[0])), dev: dev, release: release}
	err = base.With(dev, "registration of host memory", func(registrar driver.Registrar) error {
		r.registrar = registrar
		return registrar.Register(driver.Addr(r.ptr), len(memory), opts.ReadOnly)
	})
	if err != nil {
		return nil, errors.Join(err, release())
	}
	registered.Store(r, memory)
	return r, nil
}

// Ptr returns the start of the memory. [mr.ViewOf] makes it something to copy.
func (r *Registration) Ptr() Ptr {
	return r.ptr
}

// Close waits for the work on the device, as [mr.Device.Synchronize] does, and unpins the memory. Work that this does
// not cover, such as on another device, must have completed. Close is repeatable.
func (r *Registration) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.release == nil {
		return nil
	}
	if err := r.dev.Synchronize(context.Background()); err != nil {
		return err
	}
	if err := r.registrar.Unregister(driver.Addr(r.ptr)); err != nil {
		return err
	}
	registered.Delete(r)
	release := r.release
	r.release = nil
	return release()
}
