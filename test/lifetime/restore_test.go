package lifetime

// A private pool's restore ends its blocks behind their streams and graphs, as the other owners do.

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestASecondRestoreStillKeepsABlockForItsGraph(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.private(r.pool())
	empty := must.Get(private.Checkpoint())
	old := newBuffer(t, private, kib, r.s)
	withOld := must.Get(private.Checkpoint())
	g := r.capture(func() error { return old.Fill(9, r.s) })
	r.restore(private, withOld)
	r.restore(private, empty)

	fresh := newBuffer(t, private, kib, r.s)
	must.Do(errors.Join(fresh.Fill(1, r.s), g.Launch(r.s)))
	require.EqualValues(t, 1, firstByte(t, fresh, r.s))
}

// The tree has two branches: one graph, and a producer with its consumer. Their blocks overlap, and differ in size.
func TestRestoreGoesBackToAnotherBranchOfATreeOfGraphs(t *testing.T) {
	for name, bare := range map[string]bool{"buffer": false, "bare block": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			private, l := r.private(r.pool()), mr.Layout{Size: 2 * kib}
			result := newBuffer(t, device.New(r.dev), l.Size, r.s)
			root := must.Get(private.Checkpoint())
			r.capture(func() error { return newBuffer(t, private, kib, r.s).Fill(1, r.s) })
			want, firstBranch := private.Live(), must.Get(private.Checkpoint())
			r.restore(private, root)
			var out mr.View[byte, device.Ptr]
			r.capture(func() error {
				if bare {
					out = r.view(must.Get(private.Allocate(l, r.s)), l.Size)
				} else {
					out = must.Get(newBuffer(t, private, l.Size, r.s).Slice(0, l.Size))
				}
				return out.Fill(2, r.s)
			})
			r.capture(func() error {
				if bare {
					return errors.Join(mr.Copy(result, out, r.s), private.Deallocate(out.Ptr(), l, r.s))
				}
				return mr.Copy(result, out, r.s)
			})

			require.Equal(t, want, r.restore(private, firstBranch))
			require.Empty(t, r.restore(private, root))
		})
	}
}

func TestRestoreFollowsTheStreamThatABareBlockWasAllocatedOn(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		private, l := r.private(r.pool()), mr.Layout{Size: 2 * mib}
		empty := must.Get(private.Checkpoint())
		old := must.Get(private.Allocate(l, r.other))
		release := r.gpu.Hold(r.other.Handle())
		must.Do(r.view(old, l.Size).Fill(9, r.other))
		r.restore(private, empty)

		fresh := newBuffer(t, private, l.Size, r.s)
		must.Do(fresh.Fill(1, r.s))
		synctest.Wait() // The second fill runs now, unless it has been ordered after the first.
		release()
		must.Do(r.other.Synchronize(t.Context()))
		require.EqualValues(t, 1, firstByte(t, fresh, r.s))
	})
}

func TestRestoreInHostOrderWaitsForTheStreamThatABareBlockWasAllocatedOn(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		private, l := r.private(r.pool()), mr.Layout{Size: 2 * mib}
		empty := must.Get(private.Checkpoint())
		old := must.Get(private.Allocate(l, r.other))
		release := r.gpu.Hold(r.other.Handle())
		must.Do(r.view(old, l.Size).Fill(9, r.other))
		filled := must.Get(r.other.Fence())

		whenIdle(release)
		_, _, err := private.Restore(empty, nil)
		require.NoError(t, err)
		assert.True(t, must.Get(filled.Done()), "any stream may now have the block")
	})
}

func TestARestoredBlockFollowsTheQueuedWorkOfABufferThatAGraphHolds(t *testing.T) {
	for name, byLaunch := range map[string]bool{"fill": false, "launch": true} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r rig) {
				private := r.private(r.pool())
				empty := must.Get(private.Checkpoint())
				defer r.restore(private, empty)
				old := newBuffer(t, private, kib, r.s)
				withOld := must.Get(private.Checkpoint())
				g := r.capture(func() error { return old.Fill(9, r.s) })
				release := r.gpu.Hold(r.other.Handle())
				if byLaunch {
					must.Do(g.Launch(r.other))
				} else {
					must.Do(old.Fill(9, r.other))
				}

				restored := r.view(r.restore(private, withOld)[0].Ptr, kib)
				must.Do(restored.Fill(1, r.s))
				synctest.Wait() // The fill runs now, unless it has been ordered after the other stream's.
				release()
				must.Do(r.other.Synchronize(t.Context()))
				require.EqualValues(t, 1, firstByte(t, restored, r.s))
			})
		})
	}
}

func TestABlockThatARestoreKeepsForAGraphAlsoWaitsForItsStream(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		private := r.private(r.pool())
		empty := must.Get(private.Checkpoint())
		old := newBuffer(t, private, 2*mib, r.s)
		withOld := must.Get(private.Checkpoint())
		g := r.capture(func() error { return old.Fill(9, r.s) })
		restored := r.view(r.restore(private, withOld)[0].Ptr, 2*mib)
		release := r.gpu.Hold(r.s.Handle())
		must.Do(restored.Fill(9, r.s))
		r.restore(private, empty)
		must.Do(g.Close())

		fresh := newBuffer(t, private, 2*mib, r.other)
		must.Do(fresh.Fill(1, r.other))
		synctest.Wait()
		release()
		must.Do(r.s.Synchronize(t.Context()))
		require.EqualValues(t, 1, firstByte(t, fresh, r.other))
	})
}
