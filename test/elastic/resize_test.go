package elastic

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestAnOrdinaryBufferGrowsInPlaceWhenItCan(t *testing.T) {
	eachStack(t, func(r *rig, below resource) {
		budget := must.Get(adapt.NewBudget(40*mib, adapt.BudgetOptions{}))
		b := r.filled(adapt.Charge(below, budget), 2*mib, 5)
		start := b.Ptr()
		for _, size := range []int{2*mib + 1, 3 * mib, 18 * mib} {
			r.resize(b, size, r.a)
			assert.Equal(r, size, b.Cap())
			assert.Equal(r, (size+255)&^255, budget.Stats().Used)
			require.NoError(r, part(b, 2*mib, size).Fill(6, r.a))
		}
		r.requireFilled(b, 0, 2*mib, 5)
		if !strings.HasSuffix(r.Name(), "guard") {
			r.resize(b, 40*mib, r.a) // which leaves no room under the limit for a move
			assert.Equal(r, start, b.Ptr())
			assert.Zero(r, r.gpu.CallsTo(sim.CallCopy))
		}
	})
}

func TestAnOrdinaryBufferMovesWhenItMust(t *testing.T) {
	r := plainRig(t)
	binned := must.Get(pool.Route(device.New(r.dev), pool.Bin[device.Ptr]{MaxSize: kib, Resource: r.pool}))
	for _, from := range []resource{unaware{r.pool}, embedding{r.pool}, binned, adapt.Align(r.pool, mib, 2*kib)} {
		b := r.filled(from, kib, 5)
		start := b.Ptr()
		r.resize(b, 2*kib, r.a)
		assert.NotEqual(t, start, b.Ptr(), "%T", from)
		r.requireFilled(b, 0, kib, 5)
		require.NoError(t, b.Free())
	}

	b, neighbour := r.filled(r.pool, mib, 1), r.filled(r.pool, mib, 2)
	r.resize(b, 2*mib, r.a)
	require.NoError(t, part(b, mib, 2*mib).Fill(3, r.a))
	r.requireFilled(b, 0, mib, 1)
	r.requireFilled(neighbour, 0, mib, 2)
}

func TestGrowingInPlaceNeverTakesWhatAnotherStreamStillUses(t *testing.T) {
	r := plainRig(t)
	b, neighbour := r.make(r.pool, mib/2, r.a), r.make(r.pool, mib/2, r.a)
	require.Equal(t, b.Ptr()+mib/2, neighbour.Ptr())
	start, release := b.Ptr(), r.hold(r.b)
	require.NoError(t, errors.Join(neighbour.Fill(1, r.b), neighbour.FreeOn(r.b)))
	r.resize(b, mib, r.a)
	assert.NotEqual(t, start, b.Ptr())
	release()
}

func TestGrowingInPlaceOrdersTheStreamAsAMoveDoes(t *testing.T) {
	r := plainRig(t)
	b, out := r.make(r.pool, kib, r.b), r.make(device.New(r.dev), kib, r.b)
	start, release := b.Ptr(), r.hold(r.a)
	require.NoError(t, b.Fill(8, r.a))
	r.resize(b, mib, r.b)
	require.Equal(t, start, b.Ptr())
	require.NoError(t, mr.Copy(out, part(b, 0, kib), r.b))
	release()
	r.requireFilled(out, 0, kib, 8)
}

func TestResizeRefusesBadArgumentsAndLosesNothing(t *testing.T) {
	eachStack(t, func(r *rig, below resource) {
		tracker := new(adapt.Tracker)
		top, l := adapt.Observe(below, tracker), mr.Layout{Size: 4 * kib, Room: mib}
		p := must.Get(top.Allocate(l, r.a))
		for _, size := range []int{kib, 8 * kib} {
			require.ErrorIs(r, mr.Resize(top, p+256, l, size, r.a), mr.ErrInvalidPointer)
			require.ErrorIs(r, mr.Resize(top, p, mr.Layout{Size: 2 * kib, Room: mib}, size, r.a), mr.ErrInvalidLayout)
		}
		require.ErrorIs(r, mr.Resize(top, p, l, 2*mib, r.a), mr.ErrInvalidLayout)
		require.ErrorIs(r, mr.Resize(top, p, l, -1, r.a), mr.ErrInvalidLayout)
		require.ErrorIs(r, mr.Resize(top, 0, mr.Layout{}, kib, r.a), mr.ErrUnsupported)
		require.Error(r, below.Deallocate(p, mr.Layout{Size: l.Size}, r.a))
		require.Len(r, tracker.Live(), 1)
		require.NoError(r, mr.Free(top, p, r.a))
		require.Error(r, top.Deallocate(p, l, r.a))
	})
}

func TestPinnedBytesThatWereCutOffOnAStreamDoNotComeBackUnderItsWork(t *testing.T) {
	r := plainRig(t)
	p := must.Get(pool.New(r.pinned, pool.Options{}))
	r.atEnd(p.Close)
	block := must.Get(p.Allocate(mr.Layout{Size: 200}, r.a))
	r.hold(r.a)
	require.NoError(t, mr.Resize(p, block, mr.Layout{Size: 200}, 100, r.a))
	require.ErrorIs(t, mr.Resize(p, block, mr.Layout{Size: 100}, 200, r.a), mr.ErrUnsupported)
	require.NoError(t, p.Deallocate(block, mr.Layout{Size: 100}, r.a))
}

func TestAFailedClearTakesTheGrowthBack(t *testing.T) {
	r := plainRig(t)
	budget := must.Get(adapt.NewBudget(gib, adapt.BudgetOptions{}))
	top := adapt.Zero(adapt.Charge(r.pool, budget))
	for _, l := range []mr.Layout{{Size: kib}, {Size: kib, Room: gib}} {
		p := must.Get(top.Allocate(l, r.a))
		r.gpu.Inject(sim.Fault{Call: sim.CallFill})
		require.Error(t, mr.Resize(top, p, l, 5*mib, r.a))
		assert.Equal(t, kib, budget.Stats().Used)
		assert.Equal(t, kib, r.pool.Stats().Allocated.Current)
		require.NoError(t, top.Deallocate(p, l, r.a))
	}
}

func TestAFailedFillOfAGuardedBlockTakesTheGrowthBack(t *testing.T) {
	r := plainRig(t)
	top, l := adapt.Guard(r.pool), mr.Layout{Size: kib, Room: gib}
	p, before := must.Get(top.Allocate(l, r.a)), r.pool.Stats().Allocated.Current
	require.NoError(t, r.a.Synchronize(t.Context()))
	r.gpu.Inject(sim.Fault{Call: sim.CallFill})
	require.Error(t, mr.Resize(top, p, l, 5*mib, nil))
	assert.Equal(t, before, r.pool.Stats().Allocated.Current)
	require.NoError(t, top.Deallocate(p, l, r.a))
}

func TestAppendIsAmortised(t *testing.T) {
	r := plainRig(t)
	all := []*buffer{r.make(unaware{r.pool}, 0, r.a), r.make(r.pool, 0, r.a), r.growable(r.pool, 0, mib, r.a)}
	for _, b := range all {
		var want []byte
		before := r.gpu.CallsTo(sim.CallCopy)
		for i := range 1000 {
			values := []byte{byte(i), byte(i >> 8), 1}
			want = append(want, values...)
			require.NoError(t, b.Append(t.Context(), values, r.a))
		}
		assert.LessOrEqual(t, r.gpu.CallsTo(sim.CallCopy)-before, 10)
		got := make([]byte, b.Len())
		require.NoError(t, b.Download(t.Context(), got, r.a))
		assert.Equal(t, want, got)
	}
}

func TestAppendUsesAllOfALimitAndFailsCleanly(t *testing.T) {
	r := plainRig(t)
	for _, build := range []func(resource) *buffer{
		func(from resource) *buffer { return r.make(from, 3*kib, r.a) },
		func(from resource) *buffer { return r.growable(from, 3*kib, mib, r.a) },
	} {
		b := build(adapt.Limit(r.pool, 4*kib))
		release := r.hold(r.a)
		r.requireWaits(func(ctx context.Context) error { return b.Append(ctx, make([]byte, kib), r.a) })
		assert.Equal(t, 3*kib, b.Len())
		release()
		require.NoError(t, b.Append(t.Context(), make([]byte, kib), r.a))
		require.ErrorIs(t, b.Append(t.Context(), []byte{1}, r.a), mr.ErrOutOfMemory)
		assert.Equal(t, 4*kib, b.Len())
		require.NoError(t, b.Free())
		require.ErrorIs(t, b.Append(t.Context(), []byte{1}, r.a), mr.ErrClosed)
	}
}
