package lifetime

// What the library does for its own ends neither hides a race from the simulator's detector nor looks like one.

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
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestTheLibrarysOwnWaitsDoNotHideAMissingOne(t *testing.T) {
	// Each case has the library learn that the work on r.s is done.
	for name, housekeep := range map[string]func(r rig, finished func(deviceResource) deviceBuffer){
		"free on another stream": func(r rig, finished func(deviceResource) deviceBuffer) {
			must.Do(finished(r.pool()).FreeOn(r.other))
		},
		"reset": func(r rig, finished func(deviceResource) deviceBuffer) {
			arena := r.arena(r.pool())
			finished(arena)
			must.Do(arena.Reset(r.other))
			newBuffer(r.t, arena, kib, r.other)
		},
		"end of a scope": func(r rig, finished func(deviceResource) deviceBuffer) {
			scope := adapt.NewScope(r.pool(), r.other)
			finished(scope)
			must.Get(scope.End())
		},
		"restore": func(r rig, finished func(deviceResource) deviceBuffer) {
			private := r.private(r.pool())
			empty := must.Get(private.Checkpoint())
			finished(private)
			_, _, err := private.Restore(empty, r.other)
			must.Do(err)
		},
		"floor": func(r rig, finished func(deviceResource) deviceBuffer) {
			tenant := asTenant(r.pool(), kib, kib)
			must.Do(finished(tenant).Free())
			newBuffer(r.t, tenant, kib, r.other)
		},
		"guard": func(r rig, finished func(deviceResource) deviceBuffer) {
			must.Do(finished(adapt.Guard(r.pool())).Free())
		},
		"clear in host order": func(r rig, _ func(deviceResource) deviceBuffer) {
			newBuffer(r.t, adapt.Zero(r.pool()), kib, nil)
		},
		"trim": func(r rig, finished func(deviceResource) deviceBuffer) {
			p := r.pool()
			must.Do(errors.Join(finished(p).Free(), p.Trim(r.t.Context(), 0)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r rig) {
				racy := newBuffer(t, device.New(r.dev), kib, nil)
				must.Do(racy.Fill(1, r.s))
				housekeep(r, func(from deviceResource) deviceBuffer {
					b := newBuffer(t, from, kib, r.s)
					must.Do(b.Fill(1, r.s))
					synctest.Wait()
					return b
				})
				require.NoError(t, r.gpu.TakeErr())

				must.Do(errors.Join(racy.Fill(2, r.other), r.dev.Synchronize(t.Context())))
				require.ErrorContains(t, r.gpu.TakeErr(), "race")
			})
		})
	}
}

func TestWatchLetsAGraphsOutputBeFreedBehindALaunch(t *testing.T) {
	for launched, name := range []string{"of the graph whose scratch it lies in", "of its own graph"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			watched := mrtest.Watch[device.Ptr](r.private(r.pool()))
			var out deviceBuffer
			graphs := []*mr.Graph{
				r.capture(func() error { return useScratch(watched, kib, r.s) }),
				r.capture(func() error {
					out = newBuffer(t, watched, kib, r.s)
					return out.Fill(1, r.s)
				}),
			}
			r.gpu.Hold(r.other.Handle())

			must.Do(errors.Join(graphs[launched].Launch(r.other), graphs[launched].Close(), out.Free()))
			require.NoError(t, r.gpu.TakeErr())
		})
	}
}

func TestWorkThatAnAdaptorQueuesInAFreeBehindTwoStreamsIsNoRace(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		b := newBuffer[device.Ptr](t, scrubber{passThrough[device.Ptr]{device.New(r.dev)}}, kib, r.s)
		release := r.gpu.Hold(r.other.Handle())
		must.Do(b.Fill(1, r.other))

		whenIdle(release)
		require.NoError(t, errors.Join(b.Free(), r.gpu.TakeErr()))
	})
}

func TestTheDetectorReportsAnUndeclaredUseInAFreeThatFollowsTwoStreams(t *testing.T) {
	r := newRig(t, sim.Config{})
	b, undeclared := newBuffer(t, r.pool(), kib, nil), r.stream()
	r.gpu.Hold(r.other.Handle())
	release := r.gpu.Hold(undeclared.Handle())
	must.Do(errors.Join(must.Get(b.Slice(0, 8)).Fill(1, r.other), r.view(b.Ptr()+512, 8).Fill(2, undeclared)))

	must.Do(b.FreeOn(r.s))
	require.ErrorContains(t, r.gpu.TakeErr(), "free under queued work")
	release()
	must.Do(undeclared.Synchronize(t.Context()))
}
