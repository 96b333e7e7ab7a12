package mr

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"sync"
	"unsafe"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

// A View is a run of elements in memory that it does not own. Once its buffer is freed, moved or ended, its operations
// fail with [ErrClosed]. The zero View is empty.
type View[T any, P Pointer] struct {
	ptr   P
	len   int
	dev   *Device
	owner *allocation // nil if from ViewOf
}

// A Range is a [View] or a *[Buffer].
type Range[T any, P Pointer] interface{ asView() View[T, P] }

func (v View[T, P]) asView() View[T, P] { return v }

func viewOf[T any, P Pointer](r Range[T, P]) View[T, P] {
	if r == nil {
		return View[T, P]{}
	}
	return r.asView()
}

// ViewOf returns a view of n elements at p, in memory of dev that did not come from [Make]. The caller vouches for the
// bounds, and orders the free after the view's work.
//
// With a nil device, the CPU itself copies and fills memory that it can touch. Where [driver.Info.ExclusiveManaged]
// holds, managed memory goes through the driver even so, provided that a stream or the other side of a copy names the
// device.
func ViewOf[T any, P Pointer](dev *Device, p P, n int) (View[T, P], error) {
	l, err := layoutOf[T](n)
	if err != nil {
		return View[T, P]{}, err
	}
	var element T
	if l.Size > 0 && (p == 0 || uintptr(p)%unsafe.Alignof(element) != 0) {
		return View[T, P]{}, fmt.Errorf("%w: %#x cannot hold a %T", ErrInvalidPointer, uintptr(p), element)
	}
	return View[T, P]{ptr: p, len: n, dev: dev}, nil
}

// Ptr returns the address of the first element, or 0 once the memory is freed. While the buffer's own stream is being
// captured, it is taken to be for a kernel of that graph, as with [View.UseOn].
func (v View[T, P]) Ptr() P {
	if v.owner.check() != nil || v.owner.resizable() != nil && v.region().check() != nil {
		return 0
	}
	if v.owner != nil && v.owner.home.Capturing() {
		v.region().noteKernel()
		_ = v.region().addUse(v.owner.home, true) // the fence of a capture cannot fail
	}
	return v.ptr
}

// Len returns the number of elements.
func (v View[T, P]) Len() int { return v.len }

// Size returns the number of bytes.
func (v View[T, P]) Size() int { return v.len * sizeOf[T]() }

// Slice returns the elements from low up to, but not including, high.
func (v View[T, P]) Slice(low, high int) (View[T, P], error) {
	if low < 0 || high < low || high > v.len {
		return View[T, P]{}, fmt.Errorf("%w: [%d:%d] is outside %d elements", ErrInvalidLayout, low, high, v.len)
	}
	v.ptr, v.len = v.ptr+P(low*sizeOf[T]()), high-low
	return v, v.region().check()
}

// UseOn declares that the caller's own work on s uses the memory, so that freeing the buffer is ordered after it.
// Copies and fills declare themselves. For a volatile stream, call it after queueing the work. In a capture, it keeps
// the buffer in place for the graph.
//
// The work is taken to read the memory: if a graph has overwritten that, the use is recorded, and the error matches
// [ErrOverwritten]. The same goes for [ErrAsleep].
func (v View[T, P]) UseOn(s *Stream) error {
	x := access{src: v.region()}
	x.lock()
	defer x.unlock()
	if err := x.check(); err != nil || s == nil {
		return err
	}
	x.src.noteKernel()
	residencies := x.residencies(s)
	asleep := enterAll(residencies[:])
	if asleep == nil {
		defer leaveAll(residencies[:])
	}
	return errors.Join(asleep, x.src.addUse(s, true), x.src.noteResidentUse(residencies[1], s),
		x.src.followLastWrite(s), x.src.checkReadable(s))
}

// Elements returns host-visible memory as a slice, valid until it is freed; after that it returns nil.
// The CPU is on no stream: synchronize before touching what queued work uses. Where [driver.Info.ExclusiveManaged]
// holds, any work on the device bars the CPU from managed memory, unless that is attached elsewhere; see package
// managed.
func Elements[T any, P HostPointer](r Range[T, P]) []T {
	v := viewOf(r)
	if v.region().check() != nil {
		return nil
	}
	if sizeOf[T]() == 0 {
		return make([]T, v.len)
	}
	return raw.Slice[T](v.ptr, v.len)
}

func (v View[T, P]) region() region {
	return region{addr: driver.Addr(v.ptr), size: v.Size(), kind: v.ptr.Kind(), dev: v.dev, owner: v.owner}
}

func sizeOf[T any]() int {
	var element T
	return int(unsafe.Sizeof(element))
}

func layoutOf[T any](n int) (Layout, error) {
	if t := reflect.TypeFor[T](); !pointerFree(t) {
		return Layout{}, fmt.Errorf("%w: %v holds Go pointers, which the collector cannot see there", ErrInvalidLayout, t)
	}
	size := sizeOf[T]()
	if n < 0 || size > 0 && n > math.MaxInt/size {
		return Layout{}, fmt.Errorf("%w: cannot hold %d elements of %d bytes", ErrInvalidLayout, n, size)
	}
	l := Layout{Size: n * size}
	return l, l.Check()
}

// pointerFreeStructs caches answers, as walking fields allocates.
var pointerFreeStructs sync.Map // reflect.Type to bool

func pointerFree(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Array:
		return t.Len() == 0 || pointerFree(t.Elem())
	case reflect.Struct:
		if known, ok := pointerFreeStructs.Load(t); ok {
			return known.(bool)
		}
		free := true
		for i := range t.NumField() {
			free = free && pointerFree(t.Field(i).Type)
		}
		pointerFreeStructs.Store(t, free)
		return free
	}
	return t.Kind() >= reflect.Bool && t.Kind() <= reflect.Complex128
}
