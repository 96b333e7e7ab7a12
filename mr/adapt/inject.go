package adapt

import (
	"errors"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
)

// Faults choose calls to fail. Each function, if set, is given the number of the call, from 1, and its layout, and
// returns the error to fail it with, or nil. It may be called concurrently. Empty and invalid layouts are not counted.
// A resizing in place counts as the allocation or the free of the difference.
type Faults struct {
	Allocate   func(call int, l mr.Layout) error
	Deallocate func(call int, l mr.Layout) error
}

// Inject returns r with failures on demand, to test the error paths of code that uses it, on any device. A failed call
// does not reach r. An allocation failed with [mr.ErrOutOfMemory] gives an [mr.OutOfMemoryError], as a real one does.
func Inject[P mr.Pointer](r mr.MemoryResource[P], faults Faults) mr.MemoryResource[P] {
	return &injector[P]{decorator: decorator[P]{orMissing(r)}, faults: faults}
}

type injector[P mr.Pointer] struct {
	decorator[P]
	faults             Faults
	allocations, frees atomic.Int64
}

func (r *injector[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := chooseFault(r.faults.Allocate, &r.allocations, l); err != nil {
		return 0, asRefusal(err, l.Size)
	}
	return r.upstream.Allocate(l, s)
}

func (r *injector[P]) Resize(c mr.Resizing[P]) (err error) {
	if change := c.Change(); change > 0 {
		gained := mr.Layout{Size: change, Align: c.Layout.Align}
		err = asRefusal(chooseFault(r.faults.Allocate, &r.allocations, gained), change)
	} else {
		err = chooseFault(r.faults.Deallocate, &r.frees, mr.Layout{Size: -change, Align: c.Layout.Align})
	}
	if err != nil {
		return err
	}
	return c.PassTo(r.upstream)
}

// asRefusal gives a bare lack of memory the figures that a real refusal has.
func asRefusal(err error, size int) error {
	if _, explained := errors.AsType[*mr.OutOfMemoryError](err); !explained && errors.Is(err, mr.ErrOutOfMemory) {
		err = &mr.OutOfMemoryError{Layer: "injected fault", Requested: size, Err: err}
	}
	return err
}

func (r *injector[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if err := chooseFault(r.faults.Deallocate, &r.frees, l); err != nil {
		return err
	}
	return r.upstream.Deallocate(p, l, s)
}

func (r *injector[P]) IsEqual(other mr.MemoryResource[P]) bool { return mr.Equal(r.upstream, other) }

func chooseFault(choose func(int, mr.Layout) error, calls *atomic.Int64, l mr.Layout) error {
	if choose != nil && !l.Empty() && l.Check() == nil {
		return choose(int(calls.Add(1)), l)
	}
	return nil
}
