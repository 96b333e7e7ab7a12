package lifetime

// These tests follow a buffer that lies in the scratch memory of another graph.

import (
	"errors"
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

// sharedOutput returns a graph with scratch, and a second whose output lies there and is written by produce.
func (r rig) sharedOutput(produce func(deviceBuffer) error) (first, second *mr.Graph, out deviceBuffer) {
	private := r.private(r.pool())
	first = r.capture(func() error { return useScratch(private, kib, r.s) })
	second = r.capture(func() error {
		out = newBuffer(r.t, private, kib, r.s)
		return produce(out)
	})
	require.Equal(r.t, kib, private.Stats().Allocated.Peak, "the graphs share their memory")
	return first, second, out
}

func TestGraphsThatRunInTheOrderOfTheirCapturesCanBeRepeated(t *testing.T) {
	for name, byKernel := range map[string]bool{"fill": false, "kernel": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			first, second, out := r.sharedOutput(func(out deviceBuffer) error {
				if byKernel {
					return r.view(out.Ptr(), kib).Fill(2, r.s)
				}
				return out.Fill(2, r.s)
			})
			for range 3 {
				require.NoError(t, errors.Join(first.Launch(r.s), second.Launch(r.other)))
				assert.EqualValues(t, 2, firstByte(t, out, r.s))
			}
		})
	}
}

func TestOnlyTheBytesThatAreWrittenAgainCanBeRead(t *testing.T) {
	r := newRig(t, sim.Config{})
	first, _, out := r.sharedOutput(func(out deviceBuffer) error { return out.Fill(2, r.s) })
	require.NoError(t, first.Launch(r.s))
	front := must.Get(out.Slice(0, 8))
	require.NoError(t, front.Fill(3, r.other))
	assert.EqualValues(t, 3, firstByte(t, front, r.other))
	assert.ErrorIs(t, out.Download(t.Context(), make([]byte, kib), r.other), mr.ErrOverwritten)
	assert.ErrorIs(t, out.UseOn(r.s), mr.ErrOverwritten)
	_, err := out.Clone(t.Context(), r.other)
	assert.ErrorIs(t, err, mr.ErrOverwritten)
}

func TestAGraphDoesNotRunOnAnInputThatAnotherHasOverwritten(t *testing.T) {
	r := newRig(t, sim.Config{})
	result := newBuffer(t, device.New(r.dev), kib, r.s)
	first, second, in := r.sharedOutput(func(in deviceBuffer) error { return mr.Copy(result, in, r.s) })
	require.NoError(t, errors.Join(in.Fill(5, r.s), first.Launch(r.s)))
	require.ErrorIs(t, second.Launch(r.s), mr.ErrOverwritten)
	require.NoError(t, errors.Join(in.Fill(6, r.s), second.Launch(r.s), second.Launch(r.s)))
	assert.EqualValues(t, 6, firstByte(t, result, r.s))
}

func TestABlockThatAnotherGraphMayOverwriteIsNotExported(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.private(r.pool())
	var own, shared deviceBuffer
	r.capture(func() error {
		own = newBuffer(t, private, kib, r.s)
		return useScratch(private, kib, r.s)
	})
	r.capture(func() error {
		shared = newBuffer(t, private, kib, r.s)
		return nil
	})
	_, _, err := mr.Export(private, shared.Ptr())
	assert.ErrorIs(t, err, mr.ErrUnsupported)
	_, end, err := mr.Export(private, own.Ptr())
	require.NoError(t, err)
	assert.NoError(t, end())
}

func TestABlockIsReusedAtOnceIfItsSideStreamWasJoinedBeforeTheFree(t *testing.T) {
	for declared, wantWaits := range map[bool]int{false: 2, true: 3} {
		r := newRig(t, sim.Config{})
		private := r.private(r.pool())
		r.capture(func() error {
			waits := r.gpu.CallsTo(sim.CallWait)
			b := newBuffer(t, private, kib, r.s)
			p := b.Ptr()
			require.NoError(t, errors.Join(r.other.WaitStream(r.s), b.Fill(1, r.other)))
			if declared { // A kernel may follow the join unseen, so the free joins again.
				require.NoError(t, b.UseOn(r.other))
			}
			require.NoError(t, errors.Join(r.s.WaitStream(r.other), b.Free()))
			assert.Equal(t, p, newBuffer(t, private, kib, r.s).Ptr())
			assert.Equal(t, wantWaits+1, r.gpu.CallsTo(sim.CallWait)-waits, "one of them is the side stream's relay")
			return nil
		})
	}
}

func TestRestoreBringsBackAnOutputThatALaterGraphHasConsumed(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.private(r.pool())
	var a, b deviceBuffer
	first := r.capture(func() error {
		a = newBuffer(t, private, kib, r.s)
		return a.Fill(1, r.s)
	})
	want, checkpoint := private.Live(), must.Get(private.Checkpoint())
	second := r.capture(func() error {
		b = newBuffer(t, private, kib, r.s)
		return errors.Join(mr.Copy(b, a, r.s), a.Free())
	})
	_, created, err := private.Restore(checkpoint, r.s)
	require.NoError(t, err)
	require.Equal(t, want, created)
	assert.ErrorIs(t, b.Fill(0, r.s), mr.ErrClosed)

	require.NoError(t, private.Deallocate(created[0].Ptr, created[0].Layout, r.s))
	assert.Equal(t, kib, private.Stats().Pending, "the second graph still reads it")
	assert.NoError(t, errors.Join(first.Close(), second.Close()))
}

func TestYieldAndNoSplitCanBeSwitchedOnLater(t *testing.T) {
	r := newRig(t, sim.Config{})
	parent := closing(t, must.Get(pool.New(device.New(r.dev), pool.Options{MaxSize: 2 * mib})))
	private, all := r.private(parent), mr.Layout{Size: 2 * mib}
	require.NoError(t, useScratch(private, kib, nil))
	assert.Equal(t, kib, private.Stats().Allocated.Peak)
	private.SetNoSplit()
	require.NoError(t, useScratch(private, kib, nil))
	assert.Equal(t, 2*mib, private.Stats().Allocated.Peak)

	_, err := parent.Allocate(all, nil)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	private.SetYield(true)
	assert.NoError(t, parent.Deallocate(must.Get(parent.Allocate(all, nil)), all, nil))
}

// inOwnScratch returns a graph, and a buffer that lies in that graph's scratch and is given to use in its capture.
func (r rig) inOwnScratch(use func(deviceBuffer) error) (g *mr.Graph, b deviceBuffer) {
	private := r.private(r.pool())
	g = r.capture(func() error {
		must.Do(useScratch(private, kib, r.s))
		b = newBuffer(r.t, private, kib, r.s)
		return use(b)
	})
	return g, b
}

func TestAGraphDoesNotRunOnAnInputThatLiesInItsOwnScratch(t *testing.T) {
	for name, byGraph := range map[string]bool{"written by a fill": false, "written by another graph": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			result := newBuffer(t, device.New(r.dev), kib, r.s)
			g, in := r.inOwnScratch(func(in deviceBuffer) error { return mr.Copy(result, in, r.s) })
			if byGraph {
				must.Do(r.capture(func() error { return in.Fill(5, r.s) }).Launch(r.s))
			} else {
				must.Do(in.Fill(5, r.s))
			}

			require.ErrorIs(t, g.Launch(r.s), mr.ErrOverwritten)
			require.EqualValues(t, 5, firstByte(t, in, r.s))
		})
	}
}

func TestALaunchFollowsAQueuedReadOfABufferInItsOwnScratch(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		result := newBuffer(t, device.New(r.dev), kib, r.other)
		g, b := r.inOwnScratch(func(deviceBuffer) error { return nil })
		must.Do(b.Fill(5, nil))
		release := r.gpu.Hold(r.other.Handle())
		must.Do(errors.Join(mr.Copy(result, b, r.other), g.Launch(r.s)))

		synctest.Wait() // The graph runs now, unless it has been ordered after the copy.
		release()
		require.EqualValues(t, 5, firstByte(t, result, r.other))
	})
}

func TestAGraphMayReadABufferThatItHasClearedItself(t *testing.T) {
	r := newRig(t, sim.Config{})
	private, result := r.private(r.pool()), newBuffer(t, device.New(r.dev), kib, r.s)
	first := r.capture(func() error { return useScratch(private, kib, r.s) })
	second := r.capture(func() error { return mr.Copy(result, newBuffer(t, adapt.Zero(private), kib, r.s), r.s) })

	require.NoError(t, errors.Join(first.Launch(r.s), second.Launch(r.s)))
	require.Zero(t, firstByte(t, result, r.s))
}
