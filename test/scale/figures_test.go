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
)

func TestOneReadingCountsNoFinishedFreeAsPending(t *testing.T) {
	const n = 100
	g := testgpu.Polled(t, sim.Config{})
	budget := must.Get(adapt.NewBudget(n*block.Size, adapt.BudgetOptions{CountPending: true}))
	ordered := adapt.StreamOrdered(device.New(g.Device(0)))
	r := adapt.Charge(ordered, budget)
	streams, release := g.BusyStreams(n)
	for _, s := range streams {
		require.NoError(t, r.Deallocate(must.Get(r.Allocate(block, s)), block, s))
	}
	for i := 0; i < n; i += 2 { // nobody synchronizes these streams
		release[i]()
	}
	assert.Equal(t, n/2*block.Size, budget.Stats().Pending)
	assert.Equal(t, n/2*block.Size, ordered.Stats().Pending)
	for _, end := range release {
		end()
	}
	require.NoError(t, mr.Trim(t.Context(), r, 0))
}
