package pool

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Bin is where requests of up to MaxSize bytes go.
type Bin[P mr.Pointer] struct {
	MaxSize  int
	Resource mr.MemoryResource[P]
}

// Route sends each request to the smallest bin that it fits, or else to rest, as it does all growable blocks.
// It owns none of the resources.
//
// Its statistics are the sum of theirs, so a bin that takes its chunks from rest is counted in both.
func Route[P mr.Pointer](rest mr.MemoryResource[P], bins ...Bin[P]) (mr.MemoryResource[P], error) {
	r := &router[P]{rest: rest, bins: slices.Clone(bins)}
	slices.SortFunc(r.bins, func(a, b Bin[P]) int { return cmp.Compare(a.MaxSize, b.MaxSize) })
	below := 0
	for _, bin := range r.bins {
		if bin.MaxSize <= below {
			return nil, fmt.Errorf("%w: the bin size %d is not positive, or is repeated",
				mr.ErrInvalidLayout, bin.MaxSize)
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

// A router is an [mr.Junction].
type router[P mr.Pointer] struct {
	targets []mr.MemoryResource[P] // the distinct resources of the bins, and then rest
	links   []mr.Link              // to the same
	bins    []Bin[P]               // smallest first
	rest    mr.MemoryResource[P]
}

func (r *router[P]) add(target mr.MemoryResource[P]) error {
	if target == nil {
		return errors.New("a resource to route to is nil")
	}
	if ours, theirs := mr.DeviceOf[P](r), mr.DeviceOf(target); P(0).Kind() == mr.DeviceMemory &&
		ours != nil && theirs != nil && !ours.Same(theirs) {
		return fmt.Errorf("%w: cannot route between %v and %v", mr.ErrWrongDevice, ours, theirs)
	}
	if !reflect.ValueOf(target).Comparable() || !slices.Contains(r.targets, target) {
		r.targets, r.links = append(r.targets, target), append(r.links, mr.LinkTo(target))
	}
	return nil
}

// binOf returns the index of the bin for a layout, or the number of bins for the rest.
func (r *router[P]) binOf(l mr.Layout) int {
	for i, bin := range r.bins {
		if l.Size <= bin.MaxSize && l.Room == 0 {
			return i
		}
	}
	return len(r.bins)
}

func (r *router[P]) target(l mr.Layout) mr.MemoryResource[P] {
	if i := r.binOf(l); i < len(r.bins) {
		return r.bins[i].Resource
	}
	return r.rest
}

func (r *router[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	return r.target(l).Allocate(l, s)
}

func (r *router[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return r.target(l).Deallocate(p, l, s)
}

var errLeavesBin = fmt.Errorf("%w: the block's new size belongs in another bin", mr.ErrUnsupported)

func (r *router[P]) Resize(c mr.Resizing[P]) error {
	if r.binOf(c.Layout) != r.binOf(c.Resized()) {
		return errLeavesBin
	}
	return c.PassTo(r.target(c.Layout))
}

func (r *router[P]) Upstreams() []mr.Link { return r.links }

// find returns the block of the router that holds p. One target may take its chunks from another, which then knows the
// whole chunk as a block, so the smallest answer is the right one.
func (r *router[P]) find(p P) (smallest mr.Block[P], found bool) {
	for _, target := range r.targets {
		if block, live := mr.Lookup(target, p); live && (!found || block.Layout.Size < smallest.Layout.Size) {
			smallest, found = block, true
		}
	}
	return smallest, found
}

func (r *router[P]) Source(addr driver.Addr) mr.Link {
	if block, found := r.find(P(addr)); found {
		return mr.LinkTo(r.target(block.Layout))
	}
	return mr.Link{}
}

func (r *router[P]) Lookup(p P) (mr.Block[P], bool) {
	// A target's idle memory may lie in a live block of another, which a free without a size would then take from it.
	for _, target := range r.targets {
		if _, live := mr.Lookup(target, p); !live && mr.InSegment(target, p) {
			return mr.Block[P]{}, false
		}
	}
	return r.find(p)
}
