package lifetime

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	hostmemory "github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pool"
)

// A library has retained some device memory, and knows it only by its address.
type library struct {
	memory  mr.View[byte, device.Ptr]
	release func() error
}

func (r rig) retain(v mr.View[byte, device.Ptr], s *mr.Stream) library {
	r.t.Helper()
	release, err := v.Retain(r.t.Context(), s)
	require.NoError(r.t, err)
	return library{r.view(v.Ptr(), v.Len()), release}
}

func all(b deviceBuffer) mr.View[byte, device.Ptr] { return must.Get(b.Slice(0, b.Len())) }

func TestARetainedBufferOutlastsItsOwnerAndTheLibrarysLastWork(t *testing.T) {
	for _, kind := range []string{"arena", "scope"} {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			p := r.pool()
			o := r.owner(kind, p)
			stack := adapt.Count(o.resource)
			b, result := newBuffer(t, stack, kib, r.s), newBuffer(t, device.New(r.dev), kib, r.other)
			releaseOurs := r.gpu.Hold(r.s.Handle())
			require.NoError(t, b.Fill(7, r.s))
			theirs := r.retain(all(b), r.other)
			require.NoError(t, o.end())
			require.NoError(t, useScratch(p, kib, r.s))

			releaseTheirs := r.gpu.Hold(r.other.Handle())
			require.NoError(t, mr.Copy(result, theirs.memory, r.other))
			require.NoError(t, theirs.release())
			require.NoError(t, theirs.release())
			assert.Zero(t, stack.Stats().Blocks.Current)
			if kind == "arena" {
				require.NoError(t, useScratch(stack, kib, r.s))
			}
			require.NoError(t, useScratch(p, kib, r.s))
			releaseOurs()
			releaseTheirs()
			assert.EqualValues(t, 7, firstByte(t, result, r.other))
		})
	}
}

func TestAFreeAfterTheReleaseFollowsAVolatileStreamsLastWork(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	b := newBuffer(t, p, kib, r.other)
	theirs := r.retain(all(b), r.volatile())
	defer r.gpu.Hold(r.s.Handle())()
	require.NoError(t, theirs.memory.Fill(1, r.s))
	require.NoError(t, theirs.release())
	require.NoError(t, b.Free())
	assert.NotEqual(t, theirs.memory.Ptr(), newBuffer(t, p, kib, r.other).Ptr())
}

func TestRetainingForTheHostWaitsForQueuedWork(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		p := r.pool()
		b := newBuffer(t, p, kib, r.s)
		release := r.gpu.Hold(r.other.Handle())
		require.NoError(t, b.Fill(7, r.other))
		ctx, cancel := context.WithCancel(t.Context())
		whenIdle(cancel)
		_, err := b.Retain(ctx, nil)
		require.ErrorIs(t, err, context.Canceled)
		onHost := newBuffer(t, hostmemory.New(), kib, nil)
		require.NoError(t, onHost.UseOn(r.other))
		_, err = onHost.Retain(ctx, r.s)
		require.ErrorIs(t, err, context.Canceled, "no stream can order the CPU's use")

		synctest.Wait()
		whenIdle(release)
		theirs := r.retain(all(b), nil)
		assert.EqualValues(t, 7, firstByte(t, theirs.memory, nil))
		require.NoError(t, theirs.release())
		require.NoError(t, b.Free())
		assert.Zero(t, p.Stats().Blocks.Current, "the call that failed holds nothing")
	})
}

func TestARetainedBufferNeitherMovesNorLosesItsBytes(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pagedPool()
	b := newBuffer(t, p, kib, r.s)
	theirs := r.retain(all(b), r.other)
	assert.ErrorContains(t, b.Resize(t.Context(), mib, r.other), "exported to another library")
	require.NoError(t, theirs.release())
	assert.NoError(t, b.Resize(t.Context(), mib, r.other))

	growable := must.Get(mr.MakeGrowable[byte](t.Context(), p, 32*mib, 64*mib, r.s))
	defer growable.Free()
	require.NoError(t, growable.Fill(7, r.s))
	theirs = r.retain(all(growable), r.other)
	assert.ErrorContains(t, growable.Resize(t.Context(), 0, r.s), "cannot shrink")
	r.gpu.Inject(sim.Fault{Call: sim.CallWrite})
	assert.Error(t, growable.Append(t.Context(), make([]byte, kib), r.s))
	assert.NoError(t, growable.Append(t.Context(), []byte{1}, r.s), "the bytes of the first could not be given back")
	assert.NoError(t, growable.Resize(t.Context(), 40*mib, r.s))
	assert.EqualValues(t, 7, firstByte(t, theirs.memory, r.other))
	require.NoError(t, theirs.release())
	assert.NoError(t, growable.Resize(t.Context(), 0, r.s))
}

func TestAReleaseFollowsTheStreamOfAWrapperThatHasBeenClosed(t *testing.T) {
	for _, opts := range []mr.WrapOptions{{}, {Stable: true}} {
		r := newRig(t, sim.Config{})
		p, wrapper := r.pool(), must.Get(r.dev.WrapStream(r.other.Handle(), opts))
		b := newBuffer(t, p, 2*mib, r.s)
		theirs := r.retain(all(b), wrapper)
		require.NoError(t, errors.Join(b.Free(), wrapper.Close(), r.dev.Synchronize(t.Context())))
		release := r.gpu.Hold(r.other.Handle())
		require.NoError(t, theirs.memory.Fill(1, r.other))
		require.NoError(t, theirs.release())
		assert.NotEqual(t, theirs.memory.Ptr(), newBuffer(t, p, 2*mib, r.s).Ptr())
		release()
	}
}

func TestAReleaseWorksAfterTheDeviceIsClosed(t *testing.T) {
	r := newRig(t, sim.Config{})
	counted := adapt.Count(device.New(r.dev))
	b := newBuffer(t, counted, kib, nil)
	theirs := r.retain(all(b), must.Get(r.dev.WrapStream(0, mr.WrapOptions{})))
	require.NoError(t, errors.Join(b.Free(), r.dev.Close(), theirs.release()))
	assert.Zero(t, counted.Stats().Blocks.Current)
}

func TestAReleaseSurvivesAFault(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	for _, s := range []*mr.Stream{r.other, r.volatile()} {
		b := newBuffer(t, p, kib, nil)
		theirs := r.retain(all(b), s)
		require.NoError(t, b.Free())
		r.gpu.Inject(sim.Fault{Call: sim.CallRecord, Nth: 1})
		assert.Equal(t, s.Volatile(), theirs.release() == nil, "only a wrapper's stream cannot be tried later")
		require.NoError(t, r.dev.Synchronize(t.Context()))
		assert.Zero(t, p.Stats().Blocks.Current)
	}
}

func TestAReleaseInACaptureFollowsEarlierWorkAndLeavesTheBufferUsable(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	kept, freed := newBuffer(t, p, kib, r.other), newBuffer(t, p, 2*mib, r.other)
	first, second := r.retain(all(kept), r.s), r.retain(all(freed), r.s)
	require.NoError(t, errors.Join(freed.Free(), r.dev.Synchronize(t.Context())))
	release := r.gpu.Hold(r.s.Handle())
	require.NoError(t, second.memory.Fill(1, r.s))
	require.NoError(t, r.capture(second.release).Close())
	assert.NotEqual(t, second.memory.Ptr(), newBuffer(t, p, 2*mib, r.other).Ptr())
	release()

	r.capture(first.release)
	assert.NoError(t, kept.Fill(1, nil))
}

func TestAGraphThatCapturesAReleaseKeepsItsMemory(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pagedPool()
	growable := must.Get(mr.MakeGrowable[byte](t.Context(), p, 32*mib, 64*mib, r.other))
	defer growable.Free()
	theirs := r.retain(all(growable), r.s)
	graph := r.capture(func() error {
		kernel := r.dev.Driver().Fill(driver.Addr(theirs.memory.Ptr()), 1, 32*mib, r.s.Handle())
		return errors.Join(kernel, theirs.release())
	})
	require.NoError(t, p.Sleep(t.Context(), nil))
	require.ErrorIs(t, graph.Launch(r.s), mr.ErrAsleep)
	require.NoError(t, p.Wake(t.Context()))

	require.NoError(t, errors.Join(growable.Resize(t.Context(), 0, r.other), mr.Trim(t.Context(), p, 0)))
	require.NoError(t, errors.Join(graph.Launch(r.s), r.s.Synchronize(t.Context())))
}

// A deleter may come from any thread, and so at any point of a shrink. Each round tries another.
func TestAGraphThatCapturesAReleaseDuringAShrinkKeepsItsMemory(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pagedPool()
	for range 100 {
		growable := must.Get(mr.MakeGrowable[byte](t.Context(), p, 4*mib, 8*mib, r.other))
		theirs := r.retain(all(growable), r.s)
		graph := r.capture(func() error {
			kernel := r.dev.Driver().Fill(driver.Addr(theirs.memory.Ptr())+3*mib, 1, 1, r.s.Handle())
			var shrinking sync.WaitGroup
			defer shrinking.Wait()
			started := make(chan struct{})
			shrinking.Go(func() {
				close(started)
				for retained := true; retained; {
					retained = errors.Is(growable.Resize(t.Context(), 0, r.other), mr.ErrInvalidPointer)
				}
			})
			<-started
			return errors.Join(kernel, theirs.release())
		})
		require.Zero(t, growable.Len())
		require.NoError(t, errors.Join(mr.Trim(t.Context(), p, 0), graph.Launch(r.s), r.s.Synchronize(t.Context())))
		require.NoError(t, errors.Join(graph.Close(), growable.Free()))
	}
}

func TestAGraphThatCapturesAReleaseDoesNotReadAnothersScratch(t *testing.T) {
	for _, freedFirst := range []bool{false, true} {
		r := newRig(t, sim.Config{})
		private := r.private(r.pool())
		overwriter := r.capture(func() error { return useScratch(private, kib, r.s) })
		var output deviceBuffer
		producer := r.capture(func() error {
			output = newBuffer(t, private, kib, r.s)
			return output.Fill(7, r.s)
		})
		require.NoError(t, producer.Launch(r.s))
		theirs := r.retain(all(output), r.s)
		if freedFirst {
			require.NoError(t, output.Free())
		}
		reader := r.capture(theirs.release)
		require.NoError(t, errors.Join(reader.Launch(r.s), overwriter.Launch(r.s)))
		assert.ErrorIs(t, reader.Launch(r.s), mr.ErrOverwritten)
	}
}

func TestRetainingExcludesCapturesAndSleep(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := closing(t, must.Get(pool.NewPaged(r.dev, pool.Options{})))
	b := newBuffer(t, p, kib, r.other)
	r.capture(func() error {
		_, err := b.Retain(t.Context(), r.s)
		assert.ErrorIs(t, err, mr.ErrCapturing)
		return nil
	})
	theirs := r.retain(all(b), r.other)
	require.ErrorIs(t, p.Sleep(t.Context(), nil), mr.ErrUnsupported)
	require.NoError(t, b.Fill(1, r.other), "the pool is still awake")
	require.NoError(t, theirs.release())
	require.NoError(t, p.Sleep(t.Context(), nil))
	for _, s := range []*mr.Stream{nil, r.other} {
		_, err := b.Retain(t.Context(), s)
		assert.ErrorIs(t, err, mr.ErrAsleep)
	}
	require.NoError(t, b.Free())
	assert.Zero(t, p.Stats().Blocks.Current)
	_, err := b.Retain(t.Context(), nil)
	assert.ErrorIs(t, err, mr.ErrClosed)
}

func TestACheckpointIsNotRestoredOverARetainedBuffer(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.private(r.pool())
	b := newBuffer(t, private, kib, r.s)
	checkpoint := must.Get(private.Checkpoint())
	theirs := r.retain(all(b), r.other)
	_, _, err := private.Restore(checkpoint, r.s)
	require.ErrorContains(t, err, "still holds one of its blocks")
	require.NoError(t, theirs.release())
	created := r.restore(private, checkpoint)
	require.Len(t, created, 1)
	assert.NoError(t, private.Deallocate(created[0].Ptr, created[0].Layout, r.s))
}

func TestAGraphIsNotLaunchedOverARetainedOutputOfAnother(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.private(r.pool())
	first := r.capture(func() error { return useScratch(private, kib, r.s) })
	var output deviceBuffer
	second := r.capture(func() error {
		require.NoError(t, useScratch(private, kib, r.s))
		output = newBuffer(t, private, kib, r.s)
		return output.Fill(7, r.s)
	})
	require.NoError(t, second.Launch(r.s))
	theirs := r.retain(all(output), r.other)
	require.ErrorIs(t, first.Launch(r.s), mr.ErrOverwritten)
	assert.EqualValues(t, 7, firstByte(t, theirs.memory, r.other))
	assert.NoError(t, second.Launch(r.s), "its own graph gives it new contents")
	require.NoError(t, theirs.release())
	assert.NoError(t, first.Launch(r.s))
}
