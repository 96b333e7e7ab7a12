package mr_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// either is a user's resource with two upstreams.
type either struct {
	small, large mr.MemoryResource[device.Ptr]
}

func (r either) choose(l mr.Layout) mr.MemoryResource[device.Ptr] {
	return map[bool]mr.MemoryResource[device.Ptr]{true: r.small, false: r.large}[l.Size < 1024]
}

func (r either) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	return r.choose(l).Allocate(l, s)
}

func (r either) Deallocate(p device.Ptr, l mr.Layout, s *mr.Stream) error {
	return r.choose(l).Deallocate(p, l, s)
}

func (r either) Upstreams() []mr.Link { return []mr.Link{mr.LinkTo(r.small), mr.LinkTo(r.large)} }

func (r either) Source(addr driver.Addr) mr.Link {
	if _, found := mr.Lookup(r.small, device.Ptr(addr)); found {
		return mr.LinkTo(r.small)
	}
	return mr.LinkTo(r.large)
}

func TestAbilitiesAndEndingsPassThroughAUsersJunction(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	arena, p := must.Get(pool.NewArena(device.New(dev), 4096)), must.Get(pool.New(device.New(dev), pool.Options{}))
	r := either{arena, p}
	small, large := must.Get(mr.Make[byte](r, 100, nil)), must.Get(mr.Make[byte](r, 5000, nil))
	stats, _ := mr.StatsOf[device.Ptr](r)
	require.Equal(t, 5100, stats.Live.Current)
	require.Same(t, dev, mr.DeviceOf[device.Ptr](r))
	require.Len(t, mr.SegmentsOf[device.Ptr](r), 2)
	found, _ := mr.Lookup[device.Ptr](r, large.Ptr()+4999)
	require.Equal(t, large.Ptr(), found.Ptr)

	require.NoError(t, arena.Reset(nil))
	require.ErrorIs(t, small.Fill(1, nil), mr.ErrClosed)
	require.NoError(t, errors.Join(large.Fill(1, nil), large.Free(), arena.Close()))
	require.NoError(t, mr.Trim[device.Ptr](t.Context(), r, 0))
	require.Zero(t, gpu.Used(0))
}

func TestEqualResourcesMayFreeEachOthersBlocks(t *testing.T) {
	type resource = mr.MemoryResource[device.Ptr]
	dev, _ := mrtest.Device(t)
	base, other := device.New(dev), device.New(dev)
	budget, observer := must.Get(adapt.NewBudget(mib, adapt.BudgetOptions{})), adapt.Observe(base)
	for name, pair := range map[string][2]resource{
		"itself":         {base, base},
		"no record":      {adapt.Zero(base), adapt.Retry(adapt.Inject(base, adapt.Faults{}), 1, nil)},
		"cast":           {base, adapt.Cast[device.Ptr](base)},
		"two casts":      {adapt.Cast[device.Ptr](base), adapt.Cast[device.Ptr](adapt.Zero(base))},
		"one budget":     {adapt.Charge(base, budget), adapt.Charge(adapt.Zero(base), budget)},
		"labelled views": {observer, observer.Label("a")},
	} {
		require.True(t, mr.Equal(pair[0], pair[1]) && mr.Equal(pair[1], pair[0]), name)
		l := mr.Layout{Size: 8}
		require.NoError(t, pair[1].Deallocate(must.Get(pair[0].Allocate(l, nil)), l, nil), name)
	}
	for name, pair := range map[string][2]resource{
		"two bases":     {base, other},
		"two limits":    {adapt.Limit(base, mib), adapt.Limit(base, mib)},
		"two upstreams": {adapt.Charge(base, budget), adapt.Charge(other, budget)},
		"a record":      {base, observer},
		"nil":           {nil, nil},
	} {
		require.False(t, mr.Equal(pair[0], pair[1]) || mr.Equal(pair[1], pair[0]), name)
	}
}
