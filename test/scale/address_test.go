package scale

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

// unlisted is a pool that fails the test if its segments are listed, which takes a walk over all its blocks.
type unlisted struct {
	*pool.Pool[device.Ptr]
	t *testing.T
}

func (u unlisted) Segments() []mr.Segment {
	u.t.Error("the segments were listed")
	return nil
}

func TestAFreeByAddressThroughARouterListsNoSegments(t *testing.T) {
	dev := testgpu.Polled(t, sim.Config{}).Device(0)
	rest := unlisted{must.Get(pool.NewPaged(dev, pool.Options{})), t}
	apart := unlisted{must.Get(pool.New(device.New(dev), pool.Options{})), t}
	nested := unlisted{must.Get(pool.New[device.Ptr](rest, pool.Options{})), t}
	r := must.Get(pool.Route[device.Ptr](rest,
		pool.Bin[device.Ptr]{MaxSize: kib, Resource: adapt.Limit[device.Ptr](nested, 1<<30)},
		pool.Bin[device.Ptr]{MaxSize: 2 * kib, Resource: apart}))
	var blocks []device.Ptr
	for i := range 300 {
		blocks = append(blocks, must.Get(r.Allocate(mr.Layout{Size: (1 + i%3) * kib}, nil)))
	}
	for _, p := range blocks {
		require.ErrorIs(t, mr.Free(r, p+1, nil), mr.ErrInvalidPointer)
		require.NoError(t, mr.Free(r, p, nil))
		require.ErrorIs(t, mr.Free(r, p, nil), mr.ErrInvalidPointer, "nor is it taken for the nested pool's chunk")
	}
}

// listOnly hides all of a pool's abilities but the list of its segments.
type listOnly struct {
	onDevice
	mr.SegmentLister
}

func TestInSegmentAgreesWithTheListOfSegments(t *testing.T) {
	dev := testgpu.Polled(t, sim.Config{}).Device(0)
	chunks := must.Get(pool.New(device.New(dev), pool.Options{}))
	for name, r := range map[string]onDevice{
		"pages":     must.Get(pool.NewPaged(dev, pool.Options{})),
		"chunks":    chunks,
		"arena":     must.Get(pool.NewArena(device.New(dev), mib)),
		"list only": listOnly{chunks, chunks},
	} {
		must.Get(r.Allocate(mr.Layout{Size: kib}, nil))
		segments := mr.SegmentsOf(r)
		require.Len(t, segments, 1, name)
		lo, hi := device.Ptr(segments[0].Addr), device.Ptr(segments[0].Addr)+device.Ptr(segments[0].Size)
		for p, within := range map[device.Ptr]bool{0: false, lo - 1: false, lo: true, hi - 1: true, hi: false} {
			assert.Equal(t, within, mr.InSegment(r, p), "%s: %#x", name, p)
		}
	}
}
