package lifetime

// A driver call that fails once costs no memory and no bytes, if the program repeats what failed.

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestAFreeThatFailsAsItsGraphIsClosedIsTriedAgain(t *testing.T) {
	r := newRig(t, sim.Config{})
	base := device.New(r.dev)
	b := newBuffer(t, base, 4, r.s)
	g := r.capture(func() error { return b.Fill(1, r.s) })
	must.Do(b.Free())
	r.gpu.Inject(sim.Fault{Call: sim.CallFree})

	require.Error(t, g.Close())
	require.Zero(t, b.Ptr(), "the buffer is live again, though its Free succeeded")
	require.NoError(t, r.dev.Synchronize(t.Context()))
	stats, _ := mr.StatsOf(base)
	require.Zero(t, stats.Live.Current)
}

func TestAnEndingSurvivesAFaultInAnyDriverCall(t *testing.T) {
	for _, kind := range ownerKinds {
		t.Run(kind, func(t *testing.T) {
			for nth := 1; endWithFault(t, nth, func(r rig) owner { return r.owner(kind, r.pool()) }); nth++ {
			}
		})
	}
	t.Run("scope with no pool", func(t *testing.T) {
		for nth := 1; endWithFault(t, nth, func(r rig) owner { return r.owner("scope", device.New(r.dev)) }); nth++ {
		}
	})
}

// endWithFault moves one buffer, gives another to a graph, and ends both, while the nth driver call fails. It reports
// whether there were so many calls. The rig finds any leak.
func endWithFault(t *testing.T, nth int, newOwner func(rig) owner) (reached bool) {
	withRig(t, func(t *testing.T, r rig) {
		parent := newBudget(t, 8*mib, adapt.BudgetOptions{})
		budget, below := newBudget(t, 4*mib, adapt.BudgetOptions{Parent: parent, Floor: mib}), newOwner(r)
		tenant := adapt.Charge(below.resource, budget)
		var moved, captured deviceBuffer
		var g *mr.Graph
		var got byte
		calls, clearFault := r.gpu.Calls(), r.gpu.Inject(sim.Fault{Nth: nth})
		for i, step := range []func() error{
			func() (err error) { moved, err = mr.Make[byte](tenant, kib, r.s); return err },
			func() (err error) { captured, err = mr.Make[byte](tenant, kib, r.s); return err },
			func() error { return r.other.WaitStream(r.s) },
			func() error { return moved.Fill(1, r.other) },
			func() error { return moved.Resize(t.Context(), 2*kib, r.s) },
			func() (err error) { got, err = moved.At(t.Context(), 0, nil); return err },
			func() (err error) { g, err = r.s.Capture(func() error { return captured.Fill(2, r.s) }); return err },
			func() error { return g.Launch(r.other) },
			below.end,
			func() error { return g.Close() },
			func() error { return r.dev.Synchronize(t.Context()) },
		} {
			if step() != nil {
				require.NoError(t, step(), "step %d, after a fault in call %d", i, nth)
			}
		}
		reached = r.gpu.Calls()-calls >= nth
		clearFault()
		require.EqualValues(t, 1, got, "after a fault in call %d", nth)
		require.NoError(t, errors.Join(below.end(), below.close(), budget.Close()), "after a fault in call %d", nth)
	})
	return reached && !t.Failed()
}
