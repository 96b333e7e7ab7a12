package mr_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
)

// layer is an adaptor with every ability that is called on all layers.
type layer struct {
	mr.MemoryResource[device.Ptr]
	name  string
	calls *[]string
	err   error
}

func (l layer) Upstream() mr.MemoryResource[device.Ptr] { return l.MemoryResource }
func (l layer) Segments() []mr.Segment                  { return []mr.Segment{{Size: len(l.name)}} }

func (l layer) Trim(_ context.Context, keep int) error {
	*l.calls = append(*l.calls, fmt.Sprint(l.name, " keeps ", keep))
	return l.err
}

func (l layer) GrantPeer(peer *mr.Device) error {
	*l.calls = append(*l.calls, fmt.Sprint(l.name, " admits ", peer))
	return l.err
}

func TestAbilitiesShowThroughAdaptors(t *testing.T) {
	dev, _ := mrtest.Device(t)
	var calls []string
	failure := errors.New("the top layer failed")
	r := layer{layer{device.New(dev), "bottom", &calls, nil}, "top", &calls, failure}

	assert.Same(t, dev, mr.DeviceOf(r))
	assert.Equal(t, []mr.Segment{{Size: 3}}, mr.SegmentsOf(r))
	assert.ErrorIs(t, mr.Trim(t.Context(), r, 7), failure)
	assert.Equal(t, []string{"top keeps 7", "bottom keeps 7"}, calls, "one layer's failure stops no other")
	assert.ErrorIs(t, mr.Trim(t.Context(), r, -1), mr.ErrInvalidLayout)

	require.NoError(t, buffer[byte](t, r, 300, nil).Free())
	buffer[byte](t, r, 100, nil)
	live := func() mr.Gauge { stats, _ := mr.StatsOf(r); return stats.Live }
	assert.Equal(t, mr.Gauge{Current: 100, Peak: 300, Added: 400, Removed: 300}, live())
	mr.ResetStats(r, mr.Peaks)
	assert.Equal(t, mr.Gauge{Current: 100, Peak: 100, Added: 400, Removed: 300}, live())
	mr.ResetStats(r, mr.Totals)
	assert.Equal(t, mr.Gauge{Current: 100, Peak: 100}, live())
}

func TestAResourceWithNoAbilitiesSaysSo(t *testing.T) {
	bare := struct{ mr.MemoryResource[host.Ptr] }{host.New()}
	_, hasStats := mr.StatsOf(bare)
	_, found := mr.Lookup(bare, 1)
	assert.False(t, hasStats)
	assert.False(t, found)
	assert.Nil(t, mr.DeviceOf(bare))
	assert.Nil(t, mr.SegmentsOf(bare))
	assert.NoError(t, mr.Trim(t.Context(), bare, 0))
}

func TestGrantPeerSwitchesTheDriverAndTellsEveryLayer(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	var calls []string
	r := layer{layer{device.New(devs[0]), "bottom", &calls, nil}, "top", &calls, nil}
	require.NoError(t, mr.GrantPeer(r, devs[0]))
	require.NoError(t, mr.GrantPeer(r, devs[1]))
	assert.Equal(t, []string{"top admits sim:1", "bottom admits sim:1"}, calls)
	assert.Equal(t, 1, gpu.CallsTo(sim.CallEnablePeer))

	stranger, _ := mrtest.Device(t)
	assert.ErrorIs(t, mr.GrantPeer(r, stranger), mr.ErrWrongDevice)
	assert.ErrorIs(t, mr.GrantPeer(r, nil), mr.ErrNoDevice)
	r.err = errors.New("no access")
	assert.ErrorIs(t, mr.GrantPeer(r, devs[1]), r.err)
}

func TestStatsOfTwoResourcesAddUp(t *testing.T) {
	a := mr.Stats{Live: mr.Gauge{Current: 1, Peak: 2, Added: 3, Removed: 2}, Cached: 5, LargestFree: 5, Moved: 1}
	b := mr.Stats{Live: mr.Gauge{Current: 10, Peak: 10, Added: 10}, Cached: 4, LargestFree: 3, Failures: 2}
	assert.Equal(t, mr.Stats{
		Live: mr.Gauge{Current: 11, Peak: 12, Added: 13, Removed: 2}, Cached: 9, LargestFree: 5, Moved: 1, Failures: 2,
	}, a.Plus(b))
}

// refusing fails with each of its errors in turn, and then succeeds.
type refusing struct {
	mr.MemoryResource[device.Ptr]
	errs []error
}

func (r *refusing) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) {
	if len(r.errs) == 0 {
		return 256, nil
	}
	err := r.errs[0]
	r.errs = r.errs[1:]
	return 0, err
}

func TestAllocateContextWaitsOnlyWhereThatHelps(t *testing.T) {
	waits, l := 0, mr.Layout{Size: mib}
	patient := fmt.Errorf("wrapped: %w", &mr.OutOfMemoryError{Wait: func(context.Context) error { waits++; return nil }})
	p, err := mr.AllocateContext(t.Context(), &refusing{errs: []error{patient, patient}}, l, nil)
	require.NoError(t, err)
	assert.Equal(t, device.Ptr(256), p)
	assert.Equal(t, 2, waits)

	final := &mr.OutOfMemoryError{}
	_, err = mr.AllocateContext(t.Context(), &refusing{errs: []error{patient, final}}, l, nil)
	assert.Same(t, final, err)

	ctx, cancel := context.WithCancel(t.Context())
	cancelling := &mr.OutOfMemoryError{Layer: "pool", Wait: func(context.Context) error { cancel(); return nil }}
	_, err = mr.AllocateContext(ctx, &refusing{errs: []error{cancelling}}, l, nil)
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "waiting for 1 MiB from the pool")

	_, err = mr.AllocateContext(ctx, &refusing{}, l, nil)
	assert.ErrorIs(t, err, context.Canceled)
	_, err = mr.AllocateContext[device.Ptr](t.Context(), nil, l, nil)
	assert.ErrorContains(t, err, "the resource is nil")
}

func TestOutOfMemoryErrorExplainsItself(t *testing.T) {
	err := &mr.OutOfMemoryError{
		Layer: "pool", Requested: 32 * mib, Limit: 64 * mib, Live: 24 * mib, Pending: 8 * mib, Cached: 32 * mib,
		LargestFree: 8 * mib, Holders: []mr.Holder{{Name: "weights", Bytes: 16 * mib}, {Name: "a\nb", Bytes: 1536}},
		Wait: func(context.Context) error { return nil }, TrimmingHelps: true, PagingHelps: true, Err: errors.New("cause"),
	}
	assert.EqualError(t, err, "out of memory: pool refused 32 MiB with 0 B of 64 MiB free; 24 MiB live, 8 MiB pending, "+
		`32 MiB cached, largest free block 8 MiB; largest holders: "weights" (16 MiB), "a\nb" (1.50 KiB); `+
		"waiting would help (use mr.AllocateContext), trimming would help (use mr.Trim), "+
		"paging would help (use pool.NewPaged): cause")
	assert.ErrorIs(t, err, err.Err)
}
