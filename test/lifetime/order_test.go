package lifetime

// These tests say which calls wait for queued work, and which do not.

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestResizeHeedsItsContextWhereAFreeWaits(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		b := newBuffer(t, adapt.Guard(r.pagedPool()), kib, r.s)
		must.Do(b.Fill(1, r.s))
		release := r.gpu.Hold(r.s.Handle())
		ctx, cancel := context.WithCancel(t.Context())
		result := make(chan error, 1)
		go func() { result <- b.Resize(ctx, 2*kib, r.s) }()

		synctest.Wait()
		cancel()
		synctest.Wait()
		returned := len(result) == 1
		release()
		err := <-result
		require.True(t, returned, "Resize waited for the stream after its context had ended")
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, kib, b.Len())
		require.EqualValues(t, 1, firstByte(t, b, r.s))
	})
}

func TestHostOrderReadFollowsAQueuedFill(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		b := newBuffer(t, device.New(r.dev), 4, r.s)
		must.Do(b.Fill(1, nil))
		release := r.gpu.Hold(r.s.Handle())
		must.Do(b.Fill(2, r.s))

		whenIdle(release)
		require.EqualValues(t, 2, firstByte(t, b, nil))
	})
}

func TestZeroClearsBehindTheWorkOfAScratchPool(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		zero := adapt.Zero(closing(t, must.Get(pool.New(managed.New(r.dev), pool.Options{Scratch: true}))))
		old := newBuffer(t, zero, 4, r.s)
		release := r.gpu.Hold(r.s.Handle())
		must.Do(errors.Join(old.Fill(9, r.s), old.Free()))

		whenIdle(release)
		require.Zero(t, firstByte(t, newBuffer(t, zero, 4, r.s), r.s))
	})
}

// A pool's free never waits, even on a device whose own free does.
func TestStreamOrderedOverAPoolPutsNothingOff(t *testing.T) {
	r := newRig(t, sim.Config{FreeWaits: true})
	p, l := r.pool(), mr.Layout{Size: mib}
	ordered := closing(t, adapt.StreamOrdered(p))
	for pair := range 3000 {
		block, err := ordered.Allocate(l, r.s)
		require.NoError(t, err, "pair %d", pair)
		must.Do(ordered.Deallocate(block, l, r.s))
		require.Zero(t, p.Stats().Live.Current, "pair %d", pair)
		must.Do(r.s.Synchronize(t.Context()))
	}
}

// A scrubber is a user's adaptor that wipes each block on the stream of its free.
type scrubber struct{ passThrough[device.Ptr] }

func (a scrubber) Deallocate(p device.Ptr, l mr.Layout, s *mr.Stream) error {
	if err := must.Get(mr.ViewOf[byte](mr.DeviceOf(a.upstream), p, l.Size)).Fill(0, s); err != nil {
		return err
	}
	return a.upstream.Deallocate(p, l, s)
}

func TestAnAdaptorCanQueueWorkInAFreeThatFollowsTwoStreams(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		p := r.pool()
		b := newBuffer[device.Ptr](t, scrubber{passThrough[device.Ptr]{p}}, kib, r.s)
		address, release := b.Ptr(), r.gpu.Hold(r.other.Handle())
		must.Do(b.Fill(1, r.other))

		require.NoError(t, b.Free())
		synctest.Wait() // The scrub runs now, unless it has been ordered after the fill.
		release()
		must.Do(r.dev.Synchronize(t.Context()))
		require.NoError(t, r.gpu.Err())
		require.Zero(t, firstByte(t, r.view(address, kib), r.s))
		require.ErrorContains(t, r.gpu.TakeErr(), "use after free")
	})
}
