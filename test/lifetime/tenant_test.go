package lifetime

// Budgets that share a resource are kept apart from each other.

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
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
