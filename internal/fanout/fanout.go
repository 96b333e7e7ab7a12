// Package fanout gives a resource with several upstreams the abilities of all of them.
package fanout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// Set is the distinct upstreams of a resource, the preferred first. The resource embeds it.
type Set[P mr.Pointer] []mr.MemoryResource[P]

// Device implements [mr.DeviceBinder].
func (set Set[P]) Device() (dev *mr.Device) {
	for _, r := range set {
		dev = cmp.Or(dev, mr.DeviceOf(r))
	}
	return dev
}

// Trim implements [mr.Trimmer]. Earlier upstreams keep their memory before later ones.
func (set Set[P]) Trim(ctx context.Context, keep int) (err error) {
	for _, r := range set {
		err = errors.Join(err, mr.Trim(ctx, r, keep))
		kept, _ := mr.StatsOf(r)
		keep = max(0, keep-kept.Reserved.Current)
	}
	return err
}

// Stats implements [mr.StatsReporter].
func (set Set[P]) Stats() (sum mr.Stats) {
	for _, r := range set {
		stats, _ := mr.StatsOf(r)
		sum = sum.Plus(stats)
	}
	return sum
}

// ResetStats implements [mr.StatsResetter].
func (set Set[P]) ResetStats(which mr.Reset) {
	for _, r := range set {
		mr.ResetStats(r, which)
	}
}

// Segments implements [mr.SegmentLister].
func (set Set[P]) Segments() (segments []mr.Segment) {
	for _, r := range set {
		segments = append(segments, mr.SegmentsOf(r)...)
	}
	slices.SortFunc(segments, func(a, b mr.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return segments
}

// GrantPeer implements [mr.PeerGranter].
func (set Set[P]) GrantPeer(peer *mr.Device) (err error) {
	for _, r := range set {
		err = errors.Join(err, mr.GrantPeer(r, peer))
	}
	return err
}

// Lend passes a loan on to an upstream, which may be unable to make one.
func Lend[P mr.Pointer](upstream mr.MemoryResource[P], p P) (mr.Loan, error) {
	lender, ok := mr.As[mr.Lender[P]](upstream)
	if !ok {
		return mr.Loan{}, fmt.Errorf("%w: the upstream cannot lend its blocks", mr.ErrUnsupported)
	}
	return lender.Lend(p)
}
