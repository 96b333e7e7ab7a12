package lifetime

// An owner may end its blocks while another goroutine is halfway through making a buffer. These tests fix the moment.

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// interrupted is an adaptor that runs a function just before its first request, or just after it.
type interrupted struct {
	passThrough[device.Ptr]
	before, after func()
}

func interruptBefore(upstream deviceResource, f func()) deviceResource {
	return &interrupted{passThrough: passThrough[device.Ptr]{upstream}, before: f}
}

func interruptAfter(upstream deviceResource, f func()) deviceResource {
	return &interrupted{passThrough: passThrough[device.Ptr]{upstream}, after: f}
}

func (a *interrupted) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	runOnce(&a.before)
	defer runOnce(&a.after)
	return a.upstream.Allocate(l, s)
}

func runOnce(f *func()) {
	if run := *f; run != nil {
		*f = nil
		run()
	}
}

func TestATenantDoesNotClearABlockThatHasJustEnded(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	scope := adapt.NewScope(p, r.s)
	var next deviceBuffer
	tenant := asTenant(interruptAfter(scope, func() {
		must.Get(scope.End())
		next = newBuffer(t, p, kib, r.s) // This takes the same address.
		must.Do(next.Fill(1, r.s))
	}), mib, 0)

	_, err := mr.Make[byte](tenant, kib, r.s)
	require.ErrorIs(t, err, mr.ErrClosed)
	require.EqualValues(t, 1, firstByte(t, next, r.s))
}

func TestARestoreJustBeforeTheAllocationLeavesMakeAlone(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.owner("private pool", r.pool())
	b := newBuffer(t, interruptBefore(private.resource, func() {
		newBuffer(t, private.resource, kib, r.s)
		must.Do(private.end())
	}), kib, r.s)

	require.NoError(t, b.Fill(1, r.s))
}

// A recordHook is a simulator whose devices call a function before they record an event.
type recordHook struct {
	driver.Driver
	beforeRecord func()
}

type hookedDevice struct {
	driver.Device
	hook *recordHook
}

func (h *recordHook) Open(ordinal int) (driver.Device, error) {
	dev, err := h.Driver.Open(ordinal)
	return hookedDevice{dev, h}, err
}

func (d hookedDevice) Record(e driver.Event, s driver.Stream) error {
	if d.hook.beforeRecord != nil {
		d.hook.beforeRecord()
	}
	return d.Device.Record(e, s)
}

// Make pauses between its allocation and its claim, and goes on at one of the fences that Restore takes. The last of
// those lies between the search for claimed blocks and the rebuilding of the chunks.
func TestAClaimDoesNotLandOnABlockThatARestoreIsFreeing(t *testing.T) {
	for nth := 1; ; nth++ {
		hook := &recordHook{Driver: sim.New(sim.Config{})}
		dev := closing(t, must.Get(mr.OpenDriver(hook, 0)))
		r := rig{t: t, dev: dev, s: mrtest.Stream(t, dev)}
		private := r.owner("private pool", device.New(dev))
		allocated, resume, made := make(chan struct{}), make(chan struct{}), make(chan struct{})
		var b deviceBuffer
		var err error
		go func() {
			defer close(made)
			b, err = mr.Make[byte](interruptAfter(private.resource, func() { close(allocated); <-resume }), kib, r.s)
		}()
		<-allocated
		records := 0
		hook.beforeRecord = func() {
			if records++; records == nth {
				close(resume)
				// Make finishes now, or waits for a mutex, which not even a synctest bubble can tell.
				for yields := 0; yields < 10_000 && !isClosed(made); yields++ {
					runtime.Gosched()
				}
			}
		}
		restoreErr := private.end()
		if hook.beforeRecord = nil; records < nth {
			close(resume)
		}
		<-made

		if restoreErr == nil && err == nil {
			require.ErrorIs(t, b.Fill(1, r.s), mr.ErrClosed, "the buffer outlived its block, at fence %d", nth)
		} else if err != nil {
			require.ErrorIs(t, err, mr.ErrClosed)
		}
		require.NoError(t, b.Free())
		if records < nth {
			require.NotZero(t, records, "Restore took no fence")
			return
		}
	}
}

// A junction cannot say which upstream a block came from once that block has ended.
func TestMakeFailsIfItsBlockHasJustEndedBehindAJunction(t *testing.T) {
	for name, junction := range map[string]func(owned, other deviceResource) deviceResource{
		"fallback": adapt.Fallback[device.Ptr],
		"route": func(owned, other deviceResource) deviceResource {
			return must.Get(pool.Route(owned, pool.Bin[device.Ptr]{MaxSize: 256, Resource: other}))
		},
	} {
		for _, kind := range ownerKinds {
			t.Run(kind+" behind a "+name, func(t *testing.T) {
				r := newRig(t, sim.Config{})
				below := r.owner(kind, r.pool())
				top := interruptAfter(junction(below.resource, r.pool()), func() { must.Do(below.end()) })

				_, err := mr.Make[byte](top, kib, r.s)
				require.ErrorIs(t, err, mr.ErrClosed)
			})
		}
	}
}

func TestARouteDoesNotTakeABlockThatItsBinCannotLookUpForEnded(t *testing.T) {
	r := newRig(t, sim.Config{})
	bin := pool.Bin[device.Ptr]{MaxSize: 256, Resource: struct{ deviceResource }{r.pool()}}

	require.NoError(t, useScratch(must.Get(pool.Route(r.arena(r.pool()), bin)), 256, r.s))
}

func TestMakeFailsIfItsBlockEndsAndAnotherBranchHandsOutTheAddress(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	scope := r.owner("scope", p)
	top := adapt.Fallback(adapt.Limit(scope.resource, 2*kib), p)
	var next deviceBuffer
	_, err := mr.Make[byte](interruptAfter(top, func() {
		must.Do(scope.end())
		next = newBuffer(t, top, 4*kib, r.s)
	}), kib, r.s)

	require.ErrorIs(t, err, mr.ErrClosed)
	require.NoError(t, next.Free())
	require.Zero(t, p.Stats().Live.Current)
}

func TestAResetLeavesMakeAloneIfItsBlockCameFromAnotherBranch(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena := r.arena(r.pool())
	b := newBuffer(t, interruptAfter(adapt.Fallback(adapt.Limit(arena, kib), r.pool()), func() {
		must.Get(arena.Allocate(mr.Layout{Size: kib}, r.s))
		must.Do(arena.Reset(r.s))
	}), 2*kib, r.s)

	require.NoError(t, b.Fill(1, r.s))
}
