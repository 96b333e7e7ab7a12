package mr

// Each ability is a small interface that a resource may have, and a function that finds it among the layers below.
// None of them allocates: that would slip past a limit.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// A DeviceBinder is a resource whose memory belongs to a device.
type DeviceBinder interface{ Device() *Device }

// DeviceOf returns the device of r's memory, or nil if it is tied to none.
func DeviceOf[P Pointer](r MemoryResource[P]) *Device { return LinkTo(r).device() }

func (l Link) device() (dev *Device) {
	if binder, ok := l.layer.(DeviceBinder); ok { // every buffer asks, and a pool answers at once
		return binder.Device()
	}
	topmost(l, func(binder DeviceBinder) { dev = cmp.Or(dev, binder.Device()) })
	return dev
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
	return LinkTo(r).trim(ctx, keep)
}

// trim shares keep among the upstreams of a junction: the earlier ones keep their memory before the later ones.
func (l Link) trim(ctx context.Context, keep int) (err error) {
	l.walk(func(l Link) bool {
		if trimmer, ok := l.layer.(Trimmer); ok {
			err = errors.Join(err, trimmer.Trim(ctx, keep))
		}
		junction, ok := l.layer.(Junction)
		if ok {
			for _, upstream := range junction.Upstreams() {
				err = errors.Join(err, upstream.trim(ctx, keep))
				kept, _ := upstream.stats()
				keep = max(0, keep-kept.Reserved.Current)
			}
		}
		return !ok
	})
	return err
}

// A StatsReporter is a resource that keeps statistics.
type StatsReporter interface{ Stats() Stats }

// StatsOf returns the figures of the first layer of r that keeps any; below a [Junction], the sum of those.
func StatsOf[P Pointer](r MemoryResource[P]) (Stats, bool) { return LinkTo(r).stats() }

func (l Link) stats() (sum Stats, found bool) {
	topmost(l, func(reporter StatsReporter) { sum, found = sum.Plus(reporter.Stats()), true })
	return sum, found
}

// A StatsResetter is a resource whose statistics can start afresh.
type StatsResetter interface{ ResetStats(which Reset) }

// ResetStats starts figures afresh in every layer of r.
func ResetStats[P Pointer](r MemoryResource[P], which Reset) {
	every(LinkTo(r), func(resetter StatsResetter) { resetter.ResetStats(which) })
}

// A Block is a live allocation.
type Block[P Pointer] struct {
	Ptr    P
	Layout Layout
}

// A Finder is a resource that knows its live blocks.
type Finder[P Pointer] interface {
	// Lookup returns the live block that holds p.
	Lookup(p P) (Block[P], bool)
}

// Lookup returns the live block of r that holds p, which may point into its middle.
func Lookup[P Pointer](r MemoryResource[P], p P) (block Block[P], found bool) {
	LinkTo(r).follow(driver.Addr(p), func(l Link) bool {
		start, layout, live, isFinder := l.typed.lookup(l.layer, driver.Addr(p))
		block, found = Block[P]{P(start), layout}, live
		return !isFinder
	})
	return block, found
}

// CanLookup reports whether [Lookup] knows every live block of r, so that a block which it does not find is not live.
func CanLookup[P Pointer](r MemoryResource[P]) bool {
	all := r != nil
	LinkTo(r).walk(func(l Link) bool {
		_, _, _, isFinder := l.typed.lookup(l.layer, 0)
		_, isJunction := l.layer.(Junction)
		all = all && (isFinder || isJunction || l.next().layer != nil)
		return !isFinder
	})
	return all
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

// SegmentsOf returns the segments of the first layer of r that lists them, in address order; below a [Junction], of all
// those. The result is nil only if there is no such layer.
func SegmentsOf[P Pointer](r MemoryResource[P]) (segments []Segment) {
	topmost(LinkTo(r), func(lister SegmentLister) {
		if segments = append(segments, lister.Segments()...); segments == nil {
			segments = []Segment{}
		}
	})
	slices.SortStableFunc(segments, func(a, b Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return segments
}

// A SegmentFinder is a [SegmentLister] that can answer for one address without listing its segments.
type SegmentFinder interface {
	// InSegment reports whether addr lies in this layer's memory, live or not.
	InSegment(addr driver.Addr) bool
}

// InSegment reports whether p lies in one of [SegmentsOf] r. It lists the segments only of a layer that is no
// [SegmentFinder].
func InSegment[P Pointer](r MemoryResource[P], p P) (found bool) {
	topmost(LinkTo(r), func(lister SegmentLister) {
		if finder, ok := lister.(SegmentFinder); ok {
			found = found || finder.InSegment(driver.Addr(p))
		} else {
			found = found || slices.ContainsFunc(lister.Segments(), func(s Segment) bool { return p-P(s.Addr) < P(s.Size) })
		}
	})
	return found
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
	err := peer.reach(owner)
	every(LinkTo(r), func(granter PeerGranter) {
		if err == nil {
			err = granter.GrantPeer(peer)
		}
	})
	return err
}

// An Equaler is a resource that can free the blocks of others than itself, as an adaptor that keeps no record can.
type Equaler[P Pointer] interface {
	// IsEqual reports whether this resource and another may free each other's blocks.
	IsEqual(other MemoryResource[P]) bool
}

// Equal reports whether two resources may free each other's blocks, as Thrust's is_equal does. A resource is equal to
// itself, and to others only if one of the two is an [Equaler] that says so.
func Equal[P Pointer](a, b MemoryResource[P]) bool {
	says := func(r, other MemoryResource[P]) bool {
		equaler, ok := r.(Equaler[P])
		return ok && equaler.IsEqual(other)
	}
	return a != nil && b != nil && (reflect.ValueOf(a).Comparable() && a == b || says(a, b) || says(b, a))
}
