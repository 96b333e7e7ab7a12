package pool

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/gpumr/gpumr/internal/fanout"
	"github.com/gpumr/gpumr/mr"
)

// A Bin is where requests of up to MaxSize bytes go.
type Bin[P mr.Pointer] struct {
	MaxSize  int
	Resource mr.MemoryResource[P]
}

// Route sends each request to the smallest bin that it fits, or else to rest. It owns none of the resources.
//
// Its statistics are the sum of theirs, so a bin that takes its chunks from rest is counted in both.
func Route[P mr.Pointer](rest mr.MemoryResource[P], bins ...Bin[P]) (mr.MemoryResource[P], error) {
	r := &router[P]{rest: rest, bins: slices.Clone(bins)}
	slices.SortFunc(r.bins, func(a, b Bin[P]) int { return cmp.Compare(a.MaxSize, b.MaxSize) })
	below := 0
	for _, bin := range r.bins {
		if bin.MaxSize <= below {
			return nil, fmt.Errorf("%w: the bin size %d is not positive, or is repeated", mr.ErrInvalidLayout, bin.MaxSize)
		}
		below = bin.MaxSize
		if err := r.add(bin.Resource); err != nil {
			return nil, err
		}
	}
	if err := r.add(rest); err != nil {
		return nil, err
	}
	return r, nil
}

type router[P mr.Pointer] struct {
	fanout.Set[P]
	bins []Bin[P] // smallest first
	rest mr.MemoryResource[P]
}

func (r *router[P]) add(target mr.MemoryResource[P]) error {
	if target == nil {
		return errors.New("a resource to route to is nil")
	}
	if ours, theirs := r.Device(), mr.DeviceOf(target); P(0).Kind() == mr.DeviceMemory &&
		ours != nil && theirs != nil && !ours.Same(theirs) {
		return fmt.Errorf("%w: cannot route between %v and %v", mr.ErrWrongDevice, ours, theirs)
	}
	if !reflect.ValueOf(target).Comparable() || !slices.Contains(r.Set, target) {
		r.Set = append(r.Set, target)
	}
	return nil
}

func (r *router[P]) target(size int) mr.MemoryResource[P] {
	for _, bin := range r.bins {
		if size <= bin.MaxSize {
			return bin.Resource
		}
	}
	return r.rest
}

func (r *router[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	return r.target(l.Size).Allocate(l, s)
}

func (r *router[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return r.target(l.Size).Deallocate(p, l, s)
}

// owner returns the resource that handed out the block holding p.
func (r *router[P]) owner(p P) (mr.MemoryResource[P], mr.Block[P]) {
	for _, candidate := range r.Set {
		if block, ok := mr.Lookup(candidate, p); ok {
			return candidate, block
		}
		// A bin's idle memory may lie in a live block of rest, which a free without a size would then take from it.
		if slices.ContainsFunc(mr.SegmentsOf(candidate), func(s mr.Segment) bool { return p-P(s.Addr) < P(s.Size) }) {
			break
		}
	}
	return nil, mr.Block[P]{}
}

func (r *router[P]) Lookup(p P) (mr.Block[P], bool) {
	owner, block := r.owner(p)
	return block, owner != nil
}

func (r *router[P]) Lend(p P) (mr.Loan, error) {
	owner, _ := r.owner(p)
	if owner == nil {
		return mr.Loan{}, fmt.Errorf("%w: %#x is in no live block", mr.ErrInvalidPointer, uintptr(p))
	}
	return fanout.Lend(owner, p)
}
