package lifetime

import (
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

// writeAndRead makes buffers that an owner may end at any moment, and requires the right bytes or ErrClosed.
func writeAndRead(t *testing.T, r mr.MemoryResource[device.Ptr], value byte, rounds int, s *mr.Stream) {
	for range rounds {
		b, err := mr.Make[byte](r, 256, s)
		if err == nil {
			err = b.Fill(value, s)
		}
		got := value
		if err == nil {
			got, err = b.At(t.Context(), 0, s)
		}
		if err == nil {
			assert.Equal(t, value, got)
		} else {
			assert.ErrorIs(t, err, mr.ErrClosed)
		}
	}
}

func TestResetsOnAnotherGoroutineNeverGiveWrongBytes(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena, budget := r.arena(r.pool()), must.Get(adapt.NewBudget(mib, adapt.BudgetOptions{}))
	counter := adapt.Count(adapt.Charge(arena, budget))
	var users sync.WaitGroup
	for i := range 4 {
		s := mrtest.Stream(t, r.dev)
		users.Go(func() { writeAndRead(t, counter, byte(i+1), 200, s) })
	}
	done := make(chan struct{})
	go func() {
		users.Wait()
		close(done)
	}()
	for !isClosed(done) {
		assert.NoError(t, arena.Reset(r.s))
	}
	require.NoError(t, arena.Reset(r.s))
	assert.Zero(t, budget.Stats().Used)
	assert.Zero(t, counter.Stats().Live.Current)
}

func TestAScopeThatEndsUnderItsUsersLeavesNothing(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	for range 100 {
		scope, budget := adapt.NewScope(p, r.s), must.Get(adapt.NewBudget(mib, adapt.BudgetOptions{}))
		var users sync.WaitGroup
		for i, s := range []*mr.Stream{r.s, r.other} {
			users.Go(func() { writeAndRead(t, adapt.Charge(scope, budget), byte(i+1), 5, s) })
		}
		writeAndRead(t, scope, 3, 1, r.s)
		_, err := scope.End()
		users.Wait()
		require.NoError(t, errors.Join(err, budget.Close()))
		require.Zero(t, p.Stats().Live.Current)
	}
}
