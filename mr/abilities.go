package mr

// Each ability is a small interface that a resource may have, and a function that finds it along the upstream chain.
// None of them allocates: that would slip past a limit.

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/gpumr/gpumr/mr/driver"
)

// An Adaptor is a resource built on one other, whose abilities show through it.
type Adaptor[P Pointer] interface {
	// Upstream returns the resource below, or nil if there is none.
	Upstream() MemoryResource[P]
}

// layers yields the resources from r downwards that are a T.
func layers[T any, P Pointer](r MemoryResource[P]) iter.Seq[T] {
	return func(yield func(T) bool) {
		for layer := r; layer != nil; {
			if t, ok := layer.(T); ok && !yield(t) {
				return
			}
			adaptor, ok := layer.(Adaptor[P])
			if !ok {
				return
			}
			layer = adaptor.Upstream()
		}
	}
}

// As returns the first resource from r downwards that is a T, as [errors.AsType] does for errors.
func As[T any, P Pointer](r MemoryResource[P]) (T, bool) {
	for t := range layers[T](r) {
		return t, true
	}
	var none T
	return none, false
}

// A DeviceBinder is a resource whose memory belongs to a device.
type DeviceBinder interface{ Device() *Device }

// DeviceOf returns the device of r's memory, or nil if it is tied to none.
func DeviceOf[P Pointer](r MemoryResource[P]) *Device {
	if b, ok := As[DeviceBinder](r); ok {
		return b.Device()
	}
	return nil
}

// A Trimmer is a resource that holds idle memory.
type Trimmer interface {
	// Trim gives this layer's idle memory to its upstream until it reserves at most keep bytes, or has none idle.
	// It may wait for queued work.
	Trim(ctx context.Context, keep int) error
}

// Trim has every layer of r, from the top down, give back idle memory until it reserves at most keep bytes.
func Trim[P Pointer](ctx context.Context, r MemoryResource[P], keep int) error {
	if keep < 0 {
		return fmt.Errorf("%w: cannot keep %d bytes", ErrInvalidLayout, keep)
	}
	var err error
	for t := range layers[Trimmer](r) {
		err = errors.Join(err, t.Trim(ctx, keep))
	}
	return err
}

// A StatsReporter is a resource that keeps statistics.
type StatsReporter interface{ Stats() Stats }

// StatsOf returns the figures of the first layer of r that keeps any.
func StatsOf[P Pointer](r MemoryResource[P]) (Stats, bool) {
	if reporter, ok := As[StatsReporter](r); ok {
		return reporter.Stats(), true
	}
	return Stats{}, false
}

// A StatsResetter is a resource whose statistics can start afresh.
type StatsResetter interface{ ResetStats(which Reset) }

// ResetStats starts figures afresh in every layer of r.
func ResetStats[P Pointer](r MemoryResource[P], which Reset) {
	for resetter := range layers[StatsResetter](r) {
		resetter.ResetStats(which)
	}
}

// A Block is a live allocation.
type Block[P Pointer] struct {
	Ptr    P
	Layout Layout
}

// A Finder is a resource that knows its live blocks.
type Finder[P Pointer] interface {
	// Lookup returns the live block that holds p. It is fastest when p is the block's start.
	Lookup(p P) (Block[P], bool)
}

// Lookup returns the live block of r that holds p, which may point into its middle.
func Lookup[P Pointer](r MemoryResource[P], p P) (Block[P], bool) {
	if finder, ok := As[Finder[P]](r); ok {
		return finder.Lookup(p)
	}
	return Block[P]{}, false
}

// Free deallocates the block that starts at p, for callers that do not know its layout.
func Free[P Pointer](r MemoryResource[P], p P, s *Stream) error {
	if p == 0 {
		return nil
	}
	block, ok := Lookup(r, p)
	if !ok || block.Ptr != p {
		return fmt.Errorf("%w: the resource knows no live block that starts at %#x", ErrInvalidPointer, uintptr(p))
	}
	return r.Deallocate(p, block.Layout, s)
}

// A SegmentLister is a resource that can show how its memory is laid out.
type SegmentLister interface{ Segments() []Segment }

// SegmentsOf returns the segments of the first layer of r that lists any, in address order.
func SegmentsOf[P Pointer](r MemoryResource[P]) []Segment {
	if lister, ok := As[SegmentLister](r); ok {
		return lister.Segments()
	}
	return nil
}

// A PeerGranter is a resource whose memory the driver's peer switch does not cover.
type PeerGranter interface {
	// GrantPeer lets peer read and write this layer's present and future memory.
	GrantPeer(peer *Device) error
}

// GrantPeer lets work on peer read and write r's device memory, present and future. It is one way, and repeatable.
// [Copy] works without it.
func GrantPeer[P Pointer](r MemoryResource[P], peer *Device) error {
	owner := DeviceOf(r)
	if owner.Same(peer) && owner != nil {
		return nil
	}
	if err := peer.reach(owner); err != nil {
		return err
	}
	for granter := range layers[PeerGranter](r) {
		if err := granter.GrantPeer(peer); err != nil {
			return err
		}
	}
	return nil
}

// A Lender is a resource that can keep a block in place while another process uses it. Package ipc relies on it.
type Lender[P Pointer] interface {
	// Lend holds the live block that p points into. Until the loan ends its memory is not moved, reused or given back:
	// a free is put off or refused.
	Lend(p P) (Loan, error)
}

// A Loan is a block held in place by a [Lender].
type Loan struct {
	// Pages are the mappings under the block, in address order, or nil if it lies in a plain allocation.
	Pages []Mapping
	// End ends the loan. It is repeatable.
	End func() error
}

// A Mapping is a physical page at an address.
type Mapping struct {
	Addr driver.Addr
	Size int
	Page driver.Page
}
