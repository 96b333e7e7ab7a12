package dlpack

// The two structs in which a tensor changes hands. This is the only file that knows their fields.

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime/cgo"
	"unsafe"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Versioned is a DLManagedTensorVersioned, in C's memory. Convert its pointer to or from that of the caller's own cgo
// through [unsafe.Pointer].
type Versioned struct{ c C.gpumr_dl_versioned }

// An Unversioned is a DLManagedTensor, the form from before DLPack 1.0 that some libraries still want.
type Unversioned struct{ c C.gpumr_dl_unversioned }

// Delete calls the tensor's deleter, for an owner who has not handed it on. The tensor is then gone.
func (t *Versioned) Delete() { C.gpumr_dl_delete_versioned((*C.gpumr_dl_versioned)(unsafe.Pointer(t))) }

// Delete is [Versioned.Delete].
func (t *Unversioned) Delete() {
	C.gpumr_dl_delete_unversioned((*C.gpumr_dl_unversioned)(unsafe.Pointer(t)))
}

// A description is a DLTensor in Go's terms, with the flag that stands beside it.
type description struct {
	first  driver.Addr // of the element whose indexes are all 0
	device location
	Layout // its Offset is unused
}

var errNoHostMemory = errors.New("the host has no memory left to describe the tensor")

func newVersioned(d description, deleted func()) (*Versioned, error) {
	manager := cgo.NewHandle(deleted)
	t := C.gpumr_dl_new_versioned(C.int32_t(len(d.Shape)), C.uintptr_t(manager))
	if t == nil {
		manager.Delete()
		return nil, errNoHostMemory
	}
	if d.ReadOnly {
		t.flags = C.GPUMR_DL_READ_ONLY
	}
	d.writeTo(&t.tensor)
	return (*Versioned)(unsafe.Pointer(t)), nil
}

func newUnversioned(d description, deleted func()) (*Unversioned, error) {
	if d.ReadOnly {
		return nil, fmt.Errorf("%w: the unversioned form cannot say that a tensor is read-only", mr.ErrUnsupported)
	}
	manager := cgo.NewHandle(deleted)
	t := C.gpumr_dl_new_unversioned(C.int32_t(len(d.Shape)), C.uintptr_t(manager))
	if t == nil {
		manager.Delete()
		return nil, errNoHostMemory
	}
	d.writeTo(&t.tensor)
	return (*Unversioned)(unsafe.Pointer(t)), nil
}

//export gpumrReleaseTensor
func gpumrReleaseTensor(manager C.uintptr_t) {
	deleted := cgo.Handle(manager).Value().(func())
	cgo.Handle(manager).Delete()
	deleted()
}

// writeTo leaves the byte offset at 0, which is all that many consumers understand.
func (d description) writeTo(t *C.gpumr_dl_tensor) {
	t.data, t.byte_offset = C.uintptr_t(d.first), 0
	t.device_type, t.device_id = C.int32_t(d.device.kind), C.int32_t(d.device.ordinal)
	t.code, t.bits, t.lanes = C.uint8_t(d.Type.Code), C.uint8_t(d.Type.Bits), C.uint16_t(d.Type.Lanes)
	copy(dimensions(t.shape, t.ndim), d.Shape)
	copy(dimensions(t.strides, t.ndim), d.Strides)
}

// dimensions returns nil for NULL. An int has 64 bits wherever gpumr runs.
func dimensions(first *C.int64_t, n C.int32_t) []int {
	if first == nil {
		return nil
	}
	return unsafe.Slice((*int)(unsafe.Pointer(first)), n)
}

var errNilTensor = fmt.Errorf("%w: the tensor is NULL", mr.ErrInvalidPointer)

func (t *Versioned) describe() (description, error) {
	if t == nil {
		return description{}, errNilTensor
	}
	if t.c.major != C.GPUMR_DL_MAJOR { // only the deleter is sure to be where it was
		return description{}, fmt.Errorf("%w: the tensor is of DLPack %d.%d, not %d", mr.ErrUnsupported,
			t.c.major, t.c.minor, C.GPUMR_DL_MAJOR)
	}
	if t.c.flags&C.GPUMR_DL_PADDED != 0 {
		return description{}, fmt.Errorf("%w: the tensor's elements are padded to whole bytes", mr.ErrUnsupported)
	}
	d, err := describe(&t.c.tensor)
	d.ReadOnly = t.c.flags&C.GPUMR_DL_READ_ONLY != 0
	return d, err
}

func (t *Unversioned) describe() (description, error) {
	if t == nil {
		return description{}, errNilTensor
	}
	return describe(&t.c.tensor)
}

func describe(t *C.gpumr_dl_tensor) (description, error) {
	if t.ndim < 0 || t.ndim > maxDimensions {
		return description{}, errDimensions(int(t.ndim))
	}
	if t.ndim > 0 && t.shape == nil {
		return description{}, fmt.Errorf("%w: the tensor has %d dimensions and no shape", mr.ErrInvalidLayout, t.ndim)
	}
	d := description{device: location{deviceType(t.device_type), int(t.device_id)}}
	if t.data != 0 {
		d.first = driver.Addr(t.data) + driver.Addr(t.byte_offset)
	}
	d.Type = Type{Code(t.code), uint8(t.bits), uint16(t.lanes)}
	d.Shape = append([]int{}, dimensions(t.shape, t.ndim)...)
	d.Strides = append([]int(nil), dimensions(t.strides, t.ndim)...) // before DLPack 1.2, NULL means row-major
	return d, nil
}
