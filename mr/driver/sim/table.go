package sim

import (
	"iter"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr/driver"
)

// firstHandle is clear of the small numbers that drivers give a special meaning.
const firstHandle = 0x100

type owned interface {
	comparable
	owner() *physicalDevice
}

// A table gives handles to objects. The handle last given up is the next one given out.
type table[H ~uintptr, T owned] struct {
	slots []T
	free  []H
}

func (t *table[H, T]) add(object T) H {
	if n := len(t.free); n > 0 {
		h := t.free[n-1]
		t.free, t.slots[h-firstHandle] = t.free[:n-1], object
		return h
	}
	t.slots = append(t.slots, object)
	return H(len(t.slots)-1) + firstHandle
}

func (t *table[H, T]) remove(h H) {
	var none T
	t.slots[h-firstHandle] = none
	t.free = append(t.free, h)
}

// lookup returns the object behind a handle, or the zero value.
func (t *table[H, T]) lookup(h H) (object T) {
	if i := h - firstHandle; i < H(len(t.slots)) {
		return t.slots[i]
	}
	return object
}

// get returns the object behind a handle, which must be alive and, unless pd is nil, belong to pd.
func (t *table[H, T]) get(g *GPU, pd *physicalDevice, h H) (none T, err error) {
	object := t.lookup(h)
	if object == none {
		return none, g.misuse(driver.ErrClosed, "%T %#x is destroyed, or was never made", h, h)
	}
	if owner := object.owner(); pd != nil && owner != pd {
		return none, g.misuse(driver.ErrWrongDevice, "%T %#x is of device %d, not %d",
			h, h, owner.info.Ordinal, pd.info.Ordinal)
	}
	return object, nil
}

// onObject serves a call that names a live object of the device, by its handle in t.
func onObject[H ~uintptr, T owned](d *device, c Call, size int, t *table[H, T], h H, serve func(T) error) error {
	return d.serve(c, size, func() error {
		object, err := t.get(d.gpu, d.physical, h)
		if err != nil {
			return err
		}
		return serve(object)
	})
}

func (t *table[H, T]) all() iter.Seq[T] {
	return func(yield func(T) bool) {
		var none T
		for _, object := range t.slots {
			if object != none && !yield(object) {
				return
			}
		}
	}
}

// contexts numbers the devices of all simulators, since equal contexts mean shared memory.
var contexts atomic.Uintptr

func newContextHandle() driver.Context { return driver.Context(contexts.Add(1) + firstHandle) }
