package cmr

// The calls from C. Each has a buffer for the text of its failure, which belongs to the calling thread.

// #include "entry.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

const (
	maxNameLength = len(C.gpumr_allocator{}.name) - 1
	maxTextLength = C.GPUMR_MESSAGE_SIZE - 1
)

// An allocatorID is the ctx of a gpumr_allocator. None is used twice, so a copy of the struct that outlives its
// allocator finds nothing.
type allocatorID uintptr

// firstID is no address on any machine, so Go's collector ignores an ID that it finds in a pointer.
const firstID allocatorID = 1 << 62

var (
	allocators sync.Map // allocatorID to *Allocator, while that is open or has blocks
	idsUsed    atomic.Uintptr
)

func newID() allocatorID { return firstID + allocatorID(idsUsed.Add(1)) }

// Struct returns the allocator as a C struct, in the type that the caller's own cgo has for it. That is
// C.gpumr_allocator, or the memory handler of cuDSS, cuStateVec or cuTensorNet. Only the size of T can be checked.
func Struct[T any](a *Allocator) (T, error) {
	var theirs T
	ours := C.gpumr_make_allocator(C.uintptr_t(a.id), C.int(a.streams.kind))
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&ours.name)), maxNameLength), a.name)
	whole, handler := unsafe.Sizeof(ours), unsafe.Offsetof(ours.allocate_aligned)
	if size := unsafe.Sizeof(theirs); size != whole && size != handler {
		return theirs, fmt.Errorf("cmr: a %T has %d bytes, but a gpumr_allocator has %d, and a memory handler %d",
			theirs, size, whole, handler)
	}
	return *(*T)(unsafe.Pointer(&ours)), nil
}

//export gpumrAllocate
func gpumrAllocate(
	id C.uintptr_t, block *C.uintptr_t, size, align C.size_t, stream C.uintptr_t, mayWait C.int, text *C.char,
) C.int {
	return serve(id, text, func(a *Allocator) error {
		if size > math.MaxInt || align > math.MaxInt {
			return fmt.Errorf("%w: %d bytes aligned to %d", mr.ErrInvalidLayout, size, align)
		}
		addr, err := a.allocate(mr.Layout{Size: int(size), Align: int(align)}, driver.Stream(stream), mayWait != 0)
		*block = C.uintptr_t(addr)
		return err
	})
}

//export gpumrRefuseNullResult
func gpumrRefuseNullResult(id C.uintptr_t, text *C.char) C.int {
	return serve(id, text, func(*Allocator) error {
		return fmt.Errorf("%w: the place for the new block's address is NULL", mr.ErrInvalidPointer)
	})
}

//export gpumrDeallocate
func gpumrDeallocate(id, block C.uintptr_t, size C.size_t, stream C.uintptr_t, text *C.char) C.int {
	thread := threadID(unsafe.Pointer(text))
	return serve(id, text, func(a *Allocator) error {
		return a.deallocate(driver.Addr(block), int(size), driver.Stream(stream), thread)
	})
}

//export gpumrTrim
func gpumrTrim(id C.uintptr_t, text *C.char) C.int { return serve(id, text, (*Allocator).trim) }

// serve makes a call on an allocator, and returns its status. It turns a panic in the user's adaptors or sinks into a
// failure, since a panic that crossed C's frames would skip their clean-up.
func serve(id C.uintptr_t, text *C.char, call func(*Allocator) error) (code C.int) {
	found, ok := allocators.Load(allocatorID(id))
	if !ok {
		return report(errClosed, describe(errClosed), text)
	}
	a := found.(*Allocator)
	var err error
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the resource panicked: %v", cause)
		}
		if err != nil {
			code = report(err, a.failures.add(err), text)
		}
	}()
	err = call(a)
	return C.GPUMR_OK
}

// report puts a failure's description in the thread's buffer, and returns its status.
func report(err error, description string, text *C.char) C.int {
	copy(unsafe.Slice((*byte)(unsafe.Pointer(text)), C.GPUMR_MESSAGE_SIZE), description+"\x00")
	return statusOf(err).code
}

// A status is a kind of error that C can tell from the others.
type status struct {
	kind error // nil for all the rest
	code C.int
}

var statuses = []status{
	{mr.ErrClosed, C.GPUMR_CLOSED},
	{mr.ErrOutOfMemory, C.GPUMR_OUT_OF_MEMORY},
	{mr.ErrInvalidLayout, C.GPUMR_INVALID_LAYOUT},
	{mr.ErrInvalidPointer, C.GPUMR_INVALID_POINTER},
	{mr.ErrWrongDevice, C.GPUMR_WRONG_DEVICE},
	{mr.ErrCapturing, C.GPUMR_CAPTURING},
}

func statusOf(err error) status {
	for _, known := range statuses {
		if errors.Is(err, known.kind) {
			return known
		}
	}
	return status{code: C.GPUMR_FAILED}
}
