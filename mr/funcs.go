package mr

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr/driver"
)

// Funcs is an alloc/free pair. Both run with the device's context current, and may be called concurrently.
type Funcs[P Pointer] struct {
	Device *Device                   // nil for memory tied to no device
	Alloc  func(size int) (P, error) // when it runs out, its error should match [ErrOutOfMemory]
	Free   func(p P) error
	Align  int // what Alloc guarantees, 0 meaning 256; FromFuncs pads to reach more
}

// FromFuncs makes a resource that calls Alloc and Free for every block. Its Deallocate waits for the stream, since a
// plain free is no fence; a pool or adapt.StreamOrdered on top makes that non-blocking.
//
// An Alloc that calls the driver should do so within [Device.Admit]. FromFuncs cannot do that for it, since Alloc may
// as well serve from another library's pool while the device has no free bytes.
func FromFuncs[P Pointer](f Funcs[P]) MemoryResource[P] {
	return &funcResource[P]{funcs: f}
}

type funcResource[P Pointer] struct {
	funcs Funcs[P]

	blocks BlockTable[P, funcBlock[P]]

	mu    sync.Mutex // guards stats
	stats Stats      // what the table does not count
}

type funcBlock[P Pointer] struct {
	base   P   // as Alloc returned it
	padded int // as Alloc was asked
}

func (r *funcResource[P]) Allocate(l Layout, s *Stream) (P, error) {
	if err := l.CheckFixed(); err != nil || l.Size == 0 {
		return 0, err
	}
	dev, guaranteed := r.funcs.Device, Layout{Align: r.funcs.Align}
	if r.funcs.Alloc == nil || r.funcs.Free == nil {
		return 0, errors.New("mr.Funcs needs both Alloc and Free")
	}
	if err := errors.Join(guaranteed.Check(), dev.Accepts(P(0).Kind(), s), s.Ready()); err != nil {
		return 0, err
	}
	if err := dev.retain(); err != nil {
		return 0, err
	}
	block := &funcBlock[P]{padded: l.Size + max(0, l.Alignment()-guaranteed.Alignment())}
	p, err := r.alloc(block, l)
	if err != nil {
		return 0, errors.Join(err, dev.release())
	}
	r.blocks.Add(p, l, *block)
	r.count(*block, (*Gauge).Add)
	return p, nil
}

// alloc fills in the block's base, and returns the aligned address within it.
func (r *funcResource[P]) alloc(block *funcBlock[P], l Layout) (P, error) {
	err := r.funcs.Device.do(func() (err error) {
		block.base, err = r.funcs.Alloc(block.padded)
		return err
	})
	if errors.Is(err, ErrOutOfMemory) || err == nil && block.base == 0 {
		return 0, r.refusal(l, err)
	}
	if err != nil {
		return 0, err
	}
	p := units.RoundUp(block.base, l.Alignment())
	if int(p-block.base) > block.padded-l.Size {
		err = fmt.Errorf("%w: Alloc returned %#x, which is not aligned as Funcs.Align promises",
			ErrInvalidPointer, uintptr(block.base))
		return 0, errors.Join(err, r.free(*block))
	}
	return p, nil
}

func (r *funcResource[P]) refusal(l Layout, cause error) error {
	r.mu.Lock()
	r.stats.Failures++
	r.mu.Unlock()
	if _, explained := errors.AsType[*OutOfMemoryError](cause); explained {
		return cause
	}
	if kind := P(0).Kind(); kind == PinnedMemory || kind == HostMemory {
		return &OutOfMemoryError{Layer: "host", Requested: l.Size, Err: cause}
	}
	return r.funcs.Device.Refusal(l.Size, cause)
}

func (r *funcResource[P]) free(block funcBlock[P]) error {
	return r.funcs.Device.do(func() error { return r.funcs.Free(block.base) })
}

func (r *funcResource[P]) Deallocate(p P, l Layout, s *Stream) error {
	return r.blocks.Free(p, l, func(block funcBlock[P], exports Uses) error {
		if _, held := joinFences(exports.fences).holder(); held != nil {
			return fmt.Errorf("%#x cannot be freed: %w", uintptr(p), held)
		}
		if err := r.funcs.Device.Accepts(p.Kind(), s); err != nil {
			return err
		}
		err := s.Synchronize(context.Background())
		if errors.Is(err, ErrDeviceLost) { // the stream may be another device's
			err = joinFences(s.dev.survivingWork()).Wait(context.Background())
		}
		if err != nil {
			return err
		}
		if err := r.free(block); err != nil {
			return err
		}
		r.count(block, (*Gauge).Remove)
		r.funcs.Device.releaseQuietly()
		return nil
	})
}

func (r *funcResource[P]) count(block funcBlock[P], change func(*Gauge, int)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.stats.Segments, 1)
	change(&r.stats.Allocated, block.padded)
	change(&r.stats.Reserved, block.padded)
}

func (r *funcResource[P]) Lookup(p P) (Block[P], bool) {
	block, _, found := r.blocks.Lookup(p)
	return block, found
}

func (r *funcResource[P]) Export(addr driver.Addr, until Fence) ([]Mapping, error) {
	return r.blocks.Export(addr, until)
}

func (r *funcResource[P]) Uses(addr driver.Addr) (Fence, error) { return r.blocks.Uses(addr) }

func (r *funcResource[P]) Device() *Device { return r.funcs.Device }

func (r *funcResource[P]) Stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stats.Plus(r.blocks.Stats())
}

func (r *funcResource[P]) ResetStats(which Reset) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats.Reset(which)
	r.blocks.ResetStats(which)
}
