package lifetime

// Budgets that share a resource are kept apart from each other.

import (
	"bytes"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func newBudget(t *testing.T, limit int, opts adapt.BudgetOptions) *adapt.Budget {
	return closing(t, must.Get(adapt.NewBudget(limit, opts)))
}

func TestTenantsBlocksComeCleared(t *testing.T) {
	r := newRig(t, sim.Config{})
	cache := closing(t, must.Get(caching.New(r.dev, caching.Options{})))
	tenant := adapt.BudgetOptions{Parent: newBudget(t, 8*mib, adapt.BudgetOptions{})}
	first := newBuffer(t, adapt.Charge(cache, newBudget(t, mib, tenant)), 6, r.s)
	must.Do(errors.Join(first.Upload(t.Context(), []byte("secret"), r.s), first.Free()))

	second, got := newBuffer(t, adapt.Charge(cache, newBudget(t, mib, tenant)), 6, r.s), make([]byte, 6)
	must.Do(second.Download(t.Context(), got, r.s))
	require.Equal(t, make([]byte, 6), got)
}

func TestBudgetRefusesABlockThatWasNotChargedToIt(t *testing.T) {
	r := newRig(t, sim.Config{})
	p, l := r.pool(), mr.Layout{Size: mib}
	budgetA, budgetB := newBudget(t, mib, adapt.BudgetOptions{}), newBudget(t, mib, adapt.BudgetOptions{})
	a, b := adapt.Charge(p, budgetA), adapt.Charge(p, budgetB)
	blockA, blockB := must.Get(a.Allocate(l, nil)), must.Get(b.Allocate(l, nil))

	require.ErrorIs(t, b.Deallocate(blockA, l, nil), mr.ErrInvalidPointer)
	require.Equal(t, mib, budgetA.Stats().Live)
	require.Equal(t, mib, budgetB.Stats().Live)
	require.NoError(t, errors.Join(a.Deallocate(blockA, l, nil), b.Deallocate(blockB, l, nil)))
}

// One tenant's cancelled requests still run. Another tenant, within its floor, is not queued behind them.
func TestFloorHoldsAgainstPendingFrees(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 64 * mib})
	cache := closing(t, must.Get(caching.New(r.dev, caching.Options{})))
	all, l := newBudget(t, 32*mib, adapt.BudgetOptions{}), mr.Layout{Size: 16 * mib}
	busy := adapt.Charge(cache, newBudget(t, l.Size, adapt.BudgetOptions{Parent: all}))
	assured := adapt.Charge(cache, newBudget(t, l.Size, adapt.BudgetOptions{Parent: all, Floor: l.Size}))
	for request := range 4 {
		s := mrtest.Stream(t, r.dev)
		r.gpu.Hold(s.Handle())
		p, err := busy.Allocate(l, s)
		if request > 0 {
			require.ErrorIs(t, err, mr.ErrOutOfMemory, "the first request's bytes are still charged")
			continue
		}
		require.NoError(t, err)
		must.Do(busy.Deallocate(p, l, s))
	}

	p, err := assured.Allocate(l, r.s)
	require.NoError(t, err)
	require.NoError(t, assured.Deallocate(p, l, r.s))
	require.Zero(t, cache.Stats().StreamWaits)
}

func TestUnderAFloorAStreamReusesItsOwnPendingBytesAndNoOtherDoes(t *testing.T) {
	r := newRig(t, sim.Config{})
	all := must.Get(adapt.NewBudget(2*mib, adapt.BudgetOptions{}))
	tenant := closing(t, must.Get(adapt.NewBudget(mib, adapt.BudgetOptions{Parent: all, Floor: mib})))
	p := r.pool()
	refuse := false
	charged, l := adapt.Charge(adapt.Inject(p, adapt.Faults{Allocate: func(int, mr.Layout) error {
		return map[bool]error{true: mr.ErrOutOfMemory}[refuse]
	}}), tenant), mr.Layout{Size: mib}
	release := r.gpu.Hold(r.s.Handle())
	for range 10 {
		require.NoError(t, charged.Deallocate(must.Get(charged.Allocate(l, r.s)), l, r.s))
	}
	assert.Equal(t, 2*mib, p.Stats().Reserved.Peak)
	refuse = true
	_, err := charged.Allocate(l, r.s)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.Equal(t, mib, tenant.Stats().Pending, "a refusal from below leaves the bytes pending")
	refuse = false
	_, err = charged.Allocate(l, r.other)
	require.ErrorContains(t, err, "waiting would help")

	release()
	require.NoError(t, r.s.Synchronize(t.Context()))
	assert.Zero(t, tenant.Stats().Used)
}

func TestAReservationIsClearedUnlessItsBudgetOptsOut(t *testing.T) {
	for uncleared, want := range map[bool]byte{false: 0, true: 1} {
		r := newRig(t, sim.Config{})
		p, budget := r.pool(), must.Get(adapt.NewBudget(mib, adapt.BudgetOptions{Uncleared: uncleared}))
		require.NoError(t, useScratch(p, kib, r.s))
		request := closing(t, must.Get(budget.Reserve(t.Context(), kib)))
		assert.Equal(t, want, firstByte(t, newBuffer(t, adapt.Charge(p, request), kib, r.s), r.s))
	}
}

func TestATenantsClearComesBeforeAnUploadOnAnotherStream(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		release := r.gpu.Hold(r.s.Handle())
		b := newBuffer(t, asTenant(device.New(r.dev), mib, 0), 1, r.s)

		whenIdle(release)
		must.Do(errors.Join(b.Upload(t.Context(), []byte{7}, r.other), r.s.Synchronize(t.Context())))
		require.EqualValues(t, 7, firstByte(t, b, r.other))
	})
}

func TestAHostReadFollowsATenantsClearOnAVolatileStream(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		p, volatile := r.pool(), r.volatile()
		must.Do(errors.Join(useScratch(asTenant(p, mib, 0), kib, volatile), r.s.Synchronize(t.Context())))
		release := r.gpu.Hold(r.s.Handle())
		b := newBuffer(t, asTenant(p, mib, 0), kib, volatile)

		whenIdle(release)
		require.Zero(t, firstByte(t, b, nil))
		must.Do(b.Upload(t.Context(), bytes.Repeat([]byte{7}, kib), nil))
		require.EqualValues(t, 7, firstByte(t, b, volatile))
	})
}

func TestATenantsBufferFromACaptureCannotBeReadUntilALaunchHasClearedIt(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	must.Do(useScratch(asTenant(p, mib, 0), kib, nil))
	tenant := asTenant(r.private(p), mib, 0)
	var b deviceBuffer
	g := r.capture(func() error {
		b = newBuffer(t, tenant, kib, r.s)
		return nil
	})

	_, err := b.At(t.Context(), 0, r.s)
	require.ErrorIs(t, err, mr.ErrOverwritten)
	must.Do(g.Launch(r.s))
	require.Zero(t, firstByte(t, b, r.s))
}

// The pool cannot serve a request from a smaller pending block, so each would take more memory.
func TestFloorHoldsAgainstGrowingRequestsOnOneStream(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 64 * mib})
	p, all := r.pool(), newBudget(t, 32*mib, adapt.BudgetOptions{})
	busy := adapt.Charge(p, newBudget(t, 16*mib, adapt.BudgetOptions{Parent: all, Uncleared: true}))
	assured := adapt.Charge(p, newBudget(t, 16*mib, adapt.BudgetOptions{Parent: all, Floor: 16 * mib, Uncleared: true}))
	r.gpu.Hold(r.s.Handle())
	must.Do(r.gpu.Launch(r.s.Handle(), sim.Kernel{}))
	for _, size := range []int{10 * mib, 12 * mib, 14 * mib, 16 * mib} {
		if block, err := busy.Allocate(mr.Layout{Size: size}, r.s); err == nil {
			must.Do(busy.Deallocate(block, mr.Layout{Size: size}, r.s))
		}
	}
	assert.LessOrEqual(t, p.Stats().Reserved.Current, 16*mib)

	newBuffer(t, assured, 16*mib, r.other)
	assert.Zero(t, p.Stats().StreamWaits)
}

func TestUnderAFloorScratchThatGraphsShareIsNotChargedForEach(t *testing.T) {
	r := newRig(t, sim.Config{})
	tenant := asTenant(r.private(r.pool()), 4*mib, mib)
	for range 3 {
		r.capture(func() error { return useScratch(tenant, 2*mib, r.s) })
	}
}

func TestUnderAFloorAStreamReusesItsPendingBytesOnlyInTheSamePool(t *testing.T) {
	r := newRig(t, sim.Config{})
	all := newBudget(t, 32*mib, adapt.BudgetOptions{})
	tenant := newBudget(t, 4*mib, adapt.BudgetOptions{Parent: all, Floor: mib})
	p, l := r.pool(), mr.Layout{Size: 4 * mib}
	defer r.gpu.Hold(r.s.Handle())()
	must.Do(useScratch(adapt.Charge(p, tenant), l.Size, r.s))

	_, err := adapt.Charge(r.pool(), tenant).Allocate(l, r.s)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	samePool := adapt.Charge(adapt.Count(p), tenant)
	block, err := samePool.Allocate(l, r.s)
	require.NoError(t, err)
	require.NoError(t, samePool.Deallocate(block, l, r.s))
}

func TestTheClearOfAPoolsChunkComesBeforeAnUploadOnAnotherStream(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		release := r.gpu.Hold(r.s.Handle())
		p := closing(t, must.Get(pool.New(asTenant(device.New(r.dev), 4*mib, 0), pool.Options{})))
		b := newBuffer(t, p, 1, r.s)
		whenIdle(release)
		must.Do(errors.Join(b.Upload(t.Context(), []byte{7}, r.other), r.s.Synchronize(t.Context())))

		require.EqualValues(t, 7, firstByte(t, b, r.other))
	})
}
