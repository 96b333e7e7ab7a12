package lifetime

// A graph's addresses are fixed, and graphs that share a private pool share its memory.

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// useBareScratch allocates a block on r.s, fills it with 9 and frees it.
func (r rig) useBareScratch(from mr.MemoryResource[device.Ptr], l mr.Layout) error {
	p, err := from.Allocate(l, r.s)
	if err != nil {
		return err
	}
	return errors.Join(r.view(p, l.Size).Fill(9, r.s), from.Deallocate(p, l, r.s))
}

func TestCaptureDoesNotReuseABlockUnderQueuedWork(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		private, l := r.private(r.pagedPool()), mr.Layout{Size: 2 * mib}
		out := newBuffer(t, device.New(r.dev), l.Size, r.s)
		input := must.Get(private.Allocate(l, r.s))
		must.Do(r.view(input, l.Size).Fill(1, r.s))
		must.Do(r.s.Synchronize(t.Context()))
		release := r.gpu.Hold(r.s.Handle())
		must.Do(mr.Copy(out, r.view(input, l.Size), r.s))

		g := r.capture(func() error {
			return errors.Join(private.Deallocate(input, l, r.s), r.useBareScratch(private, l))
		})
		must.Do(g.Launch(r.other))
		synctest.Wait() // The graph runs before the copy.
		release()
		require.EqualValues(t, 1, firstByte(t, out, r.s))
	})
}

func TestInputFreedInACaptureLastsForEveryLaunch(t *testing.T) {
	r := newRig(t, sim.Config{})
	private, l := r.private(r.pagedPool()), mr.Layout{Size: 2 * mib}
	out := newBuffer(t, device.New(r.dev), l.Size, r.s)
	input := must.Get(private.Allocate(l, r.s))
	must.Do(r.view(input, l.Size).Fill(1, r.s))
	g := r.capture(func() error {
		return errors.Join(
			mr.Copy(out, r.view(input, l.Size), r.s), private.Deallocate(input, l, r.s), r.useBareScratch(private, l))
	})

	for launch := range 2 {
		must.Do(g.Launch(r.s))
		require.EqualValues(t, 1, firstByte(t, out, r.s), "launch %d", launch)
	}
}

func TestOutputThatAnotherGraphOverwroteCannotBeRead(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.private(r.pool())
	first := r.capture(func() error { return useScratch(private, 4, r.s) })
	var out *mr.Buffer[byte, device.Ptr]
	second := r.capture(func() error {
		out = newBuffer(t, private, 4, r.s) // This takes the first graph's scratch.
		return out.Fill(2, r.s)
	})
	must.Do(second.Launch(r.s))
	require.EqualValues(t, 2, firstByte(t, out, r.s))

	must.Do(first.Launch(r.s))
	got, err := out.At(t.Context(), 0, r.s)
	require.True(t, errors.Is(err, mr.ErrOverwritten), "the read gave %d, %v", got, err)

	// A launch of the buffer's own graph makes it readable again, and so does a write.
	must.Do(second.Launch(r.s))
	require.EqualValues(t, 2, firstByte(t, out, r.s))
	must.Do(first.Launch(r.s))
	must.Do(out.Fill(3, r.s))
	require.EqualValues(t, 3, firstByte(t, out, r.s))
}

func TestGraphsOfOnePoolRunOneAfterAnother(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		private := r.private(r.pool())
		first := r.capture(func() error { return useScratch(private, 4, r.s) })
		second := r.capture(func() error { return useScratch(private, 4, r.s) })
		release := r.gpu.Hold(r.s.Handle())
		must.Do(first.Launch(r.s))
		must.Do(second.Launch(r.other))
		launched := must.Get(r.other.Fence())

		synctest.Wait()
		require.False(t, must.Get(launched.Done()), "the second launch overtook the first")
		release()
		require.NoError(t, launched.Wait(t.Context()))
		require.NoError(t, r.gpu.TakeErr())
	})
}

func TestBufferDoesNotMoveUnderAnOpenGraph(t *testing.T) {
	r := newRig(t, sim.Config{})
	b := newBuffer(t, closing(t, must.Get(caching.New(r.dev, caching.Options{}))), 4, r.s)
	must.Do(b.Fill(1, r.s))
	g := r.capture(func() error { return b.Fill(7, r.s) })

	require.ErrorIs(t, b.Resize(t.Context(), 8*mib, r.s), mr.ErrCapturing)
	require.Equal(t, 4, b.Len())
	must.Do(g.Launch(r.s))
	require.EqualValues(t, 7, firstByte(t, b, r.s))

	must.Do(g.Close())
	require.NoError(t, b.Resize(t.Context(), 8*mib, r.s))
	require.EqualValues(t, 7, firstByte(t, b, r.s))
}

// As in PyTorch, the free of a buffer that a side stream used makes no stream wait.
func TestCaptureReusesABufferOnceItsSideStreamHasJoined(t *testing.T) {
	r := newRig(t, sim.Config{})
	private, l, side := r.private(device.New(r.dev)), mr.Layout{Size: 64}, r.other
	var freed, beforeJoin, afterJoin device.Ptr
	r.capture(func() error {
		b := newBuffer(t, private, l.Size, r.s)
		freed = b.Ptr()
		must.Do(errors.Join(side.WaitStream(r.s), b.Fill(1, side), b.Free()))
		beforeJoin = must.Get(private.Allocate(l, r.s))
		must.Do(r.s.WaitStream(side))
		afterJoin = must.Get(private.Allocate(l, r.s))
		return errors.Join(private.Deallocate(beforeJoin, l, r.s), private.Deallocate(afterJoin, l, r.s))
	})

	require.NotEqual(t, freed, beforeJoin)
	require.Equal(t, freed, afterJoin)
}

func TestAMoveInACaptureFollowsTheSideStreamThatWroteTheBuffer(t *testing.T) {
	r := newRig(t, sim.Config{})
	private, side := r.private(r.pool()), r.other
	var b deviceBuffer
	g := r.capture(func() error {
		b = newBuffer(t, private, kib, r.s)
		return errors.Join(
			side.WaitStream(r.s), b.Fill(1, side), b.Resize(t.Context(), 2*kib, r.s), r.s.WaitStream(side))
	})

	must.Do(g.Launch(r.s))
	require.EqualValues(t, 1, firstByte(t, b, r.s))
	require.NoError(t, r.gpu.TakeErr())
}

func TestResetKeepsABufferWhoseAddressACapturedKernelHas(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena := r.arena(device.New(r.dev))
	old := newBuffer(t, arena, 4, r.s)
	g := r.capture(func() error {
		return r.gpu.Launch(r.s.Handle(), sim.Kernel{
			Writes: []sim.Range{{Addr: driver.Addr(old.Ptr()), Size: 4}},
			Run:    func(_, writes [][]byte) { writes[0][0] = 9 },
		})
	})
	must.Do(arena.Reset(r.s))

	fresh := newBuffer(t, arena, 4, r.s)
	must.Do(errors.Join(fresh.Fill(1, r.s), g.Launch(r.s)))
	require.EqualValues(t, 1, firstByte(t, fresh, r.s))
}
