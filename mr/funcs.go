package mr

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/internal/units"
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
func FromFuncs[P Pointer](f Funcs[P]) MemoryResource[P] {
	return &funcResource[P]{funcs: f, live: map[P]*funcBlock[P]{}}
}

type funcResource[P Pointer] struct {
	funcs Funcs[P]

	mu    sync.Mutex // guards the fields below
	live  map[P]*funcBlock[P]
	stats Stats
}

type funcBlock[P Pointer] struct {
	layout Layout
	base   P   // as Alloc returned it
	padded int // as Alloc was asked
	loans  int
}

func (r *funcResource[P]) Allocate(l Layout, s *Stream) (P, error) {
	if err := l.Check(); err != nil || l.Size == 0 {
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
	block := &funcBlock[P]{layout: l, padded: l.Size + max(0, l.Alignment()-guaranteed.Alignment())}
	p, err := r.alloc(block)
	if err != nil {
		return 0, errors.Join(err, dev.release())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.live[p] = block
	r.count(block, (*Gauge).Add)
	return p, nil
}

// alloc fills in the block's base, and returns the aligned address within it.
func (r *funcResource[P]) alloc(block *funcBlock[P]) (P, error) {
	err := r.funcs.Device.do(func() (err error) {
		block.base, err = r.funcs.Alloc(block.padded)
		return err
	})
	if errors.Is(err, ErrOutOfMemory) || err == nil && block.base == 0 {
		return 0, r.refusal(block.layout, err)
	}
	if err != nil {
		return 0, err
	}
	p := units.RoundUp(block.base, block.layout.Alignment())
	if int(p-block.base) > block.padded-block.layout.Size {
		err = fmt.Errorf("%w: Alloc returned %#x, which is not aligned as Funcs.Align promises",
			ErrInvalidPointer, uintptr(block.base))
		return 0, errors.Join(err, r.free(block))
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

func (r *funcResource[P]) free(block *funcBlock[P]) error {
	return r.funcs.Device.do(func() error { return r.funcs.Free(block.base) })
}

func (r *funcResource[P]) Deallocate(p P, l Layout, s *Stream) error {
	if err := l.Check(); err != nil || p == 0 && l.Size == 0 {
		return err
	}
	if err := r.funcs.Device.Accepts(p.Kind(), s); err != nil {
		return err
	}
	// The block leaves the table first: Alloc may hand out its address before Free returns.
	block, err := r.take(p, l)
	if err != nil {
		return err
	}
	if err = s.Synchronize(context.Background()); err == nil {
		err = r.free(block)
	}
	r.mu.Lock()
	if err != nil {
		r.live[p] = block
		r.mu.Unlock()
		return err
	}
	r.count(block, (*Gauge).Remove)
	r.mu.Unlock()
	r.funcs.Device.releaseQuietly()
	return nil
}

func (r *funcResource[P]) take(p P, l Layout) (*funcBlock[P], error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	block := r.live[p]
	switch {
	case block == nil:
		return nil, fmt.Errorf("%w: %#x is not the start of a live block", ErrInvalidPointer, uintptr(p))
	case !block.layout.Matches(l):
		return nil, fmt.Errorf("%w: %#x was allocated as %+v, not %+v", ErrInvalidLayout, uintptr(p), block.layout, l)
	case block.loans > 0:
		return nil, fmt.Errorf("%w: %#x is still exported to another process", ErrInvalidPointer, uintptr(p))
	}
	delete(r.live, p)
	return block, nil
}

func (r *funcResource[P]) count(block *funcBlock[P], change func(*Gauge, int)) {
	change(&r.stats.Blocks, 1)
	change(&r.stats.Segments, 1)
	change(&r.stats.Live, block.layout.Size)
	change(&r.stats.Allocated, block.padded)
	change(&r.stats.Reserved, block.padded)
}

// holding returns the block that p points into. The caller holds mu.
func (r *funcResource[P]) holding(p P) (P, *funcBlock[P]) {
	if block := r.live[p]; block != nil {
		return p, block
	}
	for start, block := range r.live {
		if p-start < P(block.layout.Size) {
			return start, block
		}
	}
	return 0, nil
}

func (r *funcResource[P]) Lookup(p P) (Block[P], bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if start, block := r.holding(p); block != nil {
		return Block[P]{start, block.layout}, true
	}
	return Block[P]{}, false
}

func (r *funcResource[P]) Lend(p P) (Loan, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, block := r.holding(p)
	if block == nil {
		return Loan{}, fmt.Errorf("%w: %#x is in no live block", ErrInvalidPointer, uintptr(p))
	}
	block.loans++
	return Loan{End: sync.OnceValue(func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		block.loans--
		return nil
	})}, nil
}

func (r *funcResource[P]) Device() *Device { return r.funcs.Device }

func (r *funcResource[P]) Stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stats
}

func (r *funcResource[P]) ResetStats(which Reset) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats.Reset(which)
}
