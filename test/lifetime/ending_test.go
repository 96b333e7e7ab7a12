package lifetime

// The reset of an arena and the end of a scope end every buffer above them.

import (
	"errors"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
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

// The bin knows the owner's memory too, as one of its own blocks.
func TestAnOwnerThatIsBuiltOnABinEndsTheBuffersOfItsRoute(t *testing.T) {
	for _, kind := range ownerKinds {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			p := r.pool()
			rest := r.owner(kind, p)
			route := must.Get(pool.Route(rest.resource, pool.Bin[device.Ptr]{MaxSize: 256, Resource: p}))
			old := newBuffer(t, route, kib, r.s)

			require.NoError(t, rest.end())
			require.ErrorIs(t, old.Fill(9, r.s), mr.ErrClosed)
		})
	}
}

// The buffer's block is pending in the pool by the time that its chunk ends.
func TestAnOwnerTakesBackAPoolsChunkWhileASecondStreamUsesABuffer(t *testing.T) {
	for _, kind := range ownerKinds {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			below := r.owner(kind, r.pool())
			p := closing(t, must.Get(pool.New(below.resource, pool.Options{ChunkSize: 8 * kib})))
			b := newBuffer(t, p, kib, r.s)
			r.gpu.Hold(r.other.Handle())
			must.Do(b.Fill(1, r.other))

			require.NoError(t, below.end())
			require.Zero(t, p.Stats().Reserved.Current)
		})
	}
}

func TestResetEndsABufferWhoseVolatileStreamIsClosed(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena, volatile := r.arena(device.New(r.dev)), r.volatile()
	b := newBuffer(t, arena, mib, volatile)
	must.Do(errors.Join(b.Fill(1, volatile), volatile.Synchronize(t.Context()), volatile.Close()))

	require.NoError(t, arena.Reset(nil))
	require.ErrorIs(t, b.Fill(1, nil), mr.ErrClosed)
}

func TestADroppedBufferIsReportedIfItFellBackFromAnArena(t *testing.T) {
	r := newRig(t, sim.Config{})
	leaks := make(chan mr.Leak, 1)
	mr.ReportLeaks(func(leak mr.Leak) { leaks <- leak })
	defer mr.ReportLeaks(nil)
	fallback := adapt.Fallback[device.Ptr](r.arena(device.New(r.dev)), r.pool())
	dropped := must.Get(mr.Make[byte](fallback, 2*mib, nil)).Ptr()
	defer func() { assert.NoError(t, mr.Free(fallback, dropped, nil)) }()

	for collections := 0; collections < 1000 && len(leaks) == 0; collections++ {
		runtime.GC()
		runtime.Gosched()
	}
	require.Len(t, leaks, 1, "no owner will end the buffer")
	require.Equal(t, 2*mib, (<-leaks).Size)
}
