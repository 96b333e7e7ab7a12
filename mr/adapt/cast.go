package adapt

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/internal/fanout"
	"github.com/gpumr/gpumr/mr"
)

// Cast changes a resource's pointer type and nothing else: to another library's type, or from managed or pinned to
// device, for code that only kernels touch. Device memory cannot be cast to a kind that the CPU can touch, nor plain
// host memory to one that a GPU can.
func Cast[To, From mr.Pointer](r mr.MemoryResource[From]) mr.MemoryResource[To] {
	from, to := From(0).Kind(), To(0).Kind()
	if from != to && (from == mr.DeviceMemory || from == mr.HostMemory) {
		return unusable[To]{fmt.Errorf("%w: %v memory cannot be used as %v memory", mr.ErrUnsupported, from, to)}
	}
	// The chain of upstreams ends here, as the type changes. Abilities whose absence shows are added if r has them.
	var result mr.MemoryResource[To] = &cast[To, From]{source: orMissing(r), dev: mr.DeviceOf(r)}
	if reporter, ok := mr.As[mr.StatsReporter](r); ok {
		result = &castReporter[To]{passThrough[To]{result}, reporter}
	}
	if finder, ok := mr.As[mr.Finder[From]](r); ok {
		result = &castFinder[To, From]{passThrough[To]{result}, finder}
	}
	return result
}

type cast[To, From mr.Pointer] struct {
	source mr.MemoryResource[From]
	dev    *mr.Device
}

func (c *cast[To, From]) Allocate(l mr.Layout, s *mr.Stream) (To, error) {
	if err := c.dev.Accepts(To(0).Kind(), s); err != nil && l.Size > 0 {
		return 0, err
	}
	p, err := c.source.Allocate(l, s)
	return To(p), err
}

func (c *cast[To, From]) Deallocate(p To, l mr.Layout, s *mr.Stream) error {
	if err := c.dev.Accepts(p.Kind(), s); err != nil && p != 0 {
		return err
	}
	return c.source.Deallocate(From(p), l, s)
}

func (c *cast[To, From]) Device() *mr.Device              { return c.dev }
func (c *cast[To, From]) ResetStats(which mr.Reset)       { mr.ResetStats(c.source, which) }
func (c *cast[To, From]) Segments() []mr.Segment          { return mr.SegmentsOf(c.source) }
func (c *cast[To, From]) GrantPeer(peer *mr.Device) error { return mr.GrantPeer(c.source, peer) }
func (c *cast[To, From]) Lend(p To) (mr.Loan, error)      { return fanout.Lend(c.source, From(p)) }

func (c *cast[To, From]) Trim(ctx context.Context, keep int) error {
	return mr.Trim(ctx, c.source, keep)
}

type castReporter[P mr.Pointer] struct {
	passThrough[P]
	mr.StatsReporter
}

type castFinder[To, From mr.Pointer] struct {
	passThrough[To]
	finder mr.Finder[From]
}

func (c *castFinder[To, From]) Lookup(p To) (mr.Block[To], bool) {
	block, ok := c.finder.Lookup(From(p))
	return mr.Block[To]{Ptr: To(block.Ptr), Layout: block.Layout}, ok
}
