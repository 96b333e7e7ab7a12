package lifetime

// The reset of an arena and the end of a scope end every buffer above them.

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestResetFollowsEveryStreamThatUsesABuffer(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		compute, transfer := r.s, r.other
		arena, out := r.arena(device.New(r.dev)), newBuffer(t, device.New(r.dev), kib, transfer)
		old := newBuffer(t, arena, kib, compute)
		must.Do(old.Fill(1, compute))
		release := r.gpu.Hold(transfer.Handle())
		must.Do(transfer.WaitStream(compute))
		must.Do(mr.Copy(out, old, transfer))
		must.Do(old.UseOn(transfer))
		must.Do(arena.Reset(compute))

		must.Do(newBuffer(t, arena, kib, compute).Fill(9, compute))
		synctest.Wait() // The fill runs now, unless it has been ordered after the copy.
		release()
		require.EqualValues(t, 1, firstByte(t, out, transfer))
	})
}

func TestResetKeepsABufferThatAnOpenGraphUses(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena := r.arena(device.New(r.dev))
	old := newBuffer(t, arena, kib, r.s)
	g := r.capture(func() error { return errors.Join(old.Fill(9, r.s), old.Free()) })
	must.Do(arena.Reset(r.s))

	// The arena either skips the graph's block or refuses.
	fresh, err := mr.Make[byte](arena, kib, r.s)
	if err != nil {
		require.ErrorIs(t, err, mr.ErrOutOfMemory)
		return
	}
	defer fresh.Free()
	must.Do(fresh.Fill(1, r.s))
	must.Do(g.Launch(r.s))
	require.EqualValues(t, 1, firstByte(t, fresh, r.s))

	// Closing the graph frees the old block only.
	must.Do(g.Close())
	require.Error(t, arena.Close(), "a block is still live")
	require.EqualValues(t, 1, firstByte(t, fresh, r.s))
}

func TestFreeAfterResetLeavesLiveBuffersAlone(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	arena := r.arena(p)
	old := newBuffer(t, arena, kib, r.s)
	must.Do(arena.Reset(r.s))
	live := newBuffer(t, arena, kib, r.s)
	must.Do(live.Fill(1, r.s))

	require.NoError(t, old.Free())
	require.Error(t, arena.Close(), "a block is still live")
	must.Do(newBuffer(t, p, mib, r.s).Fill(9, r.s)) // This would take the arena's chunk if it had gone back.
	require.EqualValues(t, 1, firstByte(t, live, r.s))
}

func TestResetClosesBuffers(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena := r.arena(device.New(r.dev))
	old := newBuffer(t, arena, 4, r.s)
	must.Do(arena.Reset(r.s))
	fresh := newBuffer(t, arena, 4, r.s)
	must.Do(fresh.Fill(1, r.s))

	require.ErrorIs(t, old.Fill(9, r.s), mr.ErrClosed)
	require.EqualValues(t, 1, firstByte(t, fresh, r.s))
}

func TestResetRefundsALimitAboveTheArena(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena := r.arena(device.New(r.dev))
	limited := adapt.Limit(arena, mib)
	for round := range 3 {
		_, err := mr.Make[byte](limited, 800_000, r.s)
		require.NoError(t, err, "round %d", round)
		must.Do(arena.Reset(r.s))
	}
}

func TestScopeEndsBuffersThroughACast(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	scope := adapt.NewScope(p, r.s)
	old := newBuffer(t, adapt.Cast[device.Ptr](scope), 4, r.s)

	require.Equal(t, adapt.Leftovers{Blocks: 1, Bytes: 4}, must.Get(scope.End()))
	require.ErrorIs(t, old.Fill(9, r.s), mr.ErrClosed)
	require.Zero(t, p.Stats().Live.Current)
}
