package models_test

import (
	"bytes"
	"context"
	"errors"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestTheLeastRecentlyUsedSleepAndNoMoreThanNeeded(t *testing.T) {
	for pages, want := range map[int]string{1: "a", 2: "b", 3: "ab", 4: "bc", 5: "abc"} {
		r := newRig(t, 5)
		c, a, b := r.loaded("c", 2), r.loaded("a", 1), r.loaded("b", 2)
		c.hold()()
		require.NoError(t, r.allocate(t.Context(), pages))
		assert.Equal(t, want, asleep(a, b, c), "for %d pages", pages)
	}
}

func TestOnlyIdleModelsThatAllowItSleep(t *testing.T) {
	r := newRig(t, 3)
	fixed, held, idle := r.loaded("f", 1, noBackup), r.loaded("h", 1), r.loaded("i", 1)
	defer held.hold()()
	assert.ErrorIs(t, r.allocate(t.Context(), 2), mr.ErrOutOfMemory)
	assert.Empty(t, asleep(fixed, held, idle), "a sleep that cannot help")
	assert.NoError(t, r.allocate(t.Context(), 1))
	assert.Equal(t, "i", asleep(fixed, held, idle))
}

func TestIdleMemoryGoesBeforeAnyModelSleeps(t *testing.T) {
	r := newRig(t, 4)
	a, b := r.loaded("a", 1), r.loaded("b", 1)
	for _, m := range []*model{a, b, a} {
		require.NoError(t, m.Do(t.Context(), func(ctx context.Context) error { return m.useCache(ctx, 2) }))
	}
	assert.Zero(t, a.Stats().Sleeps+b.Stats().Sleeps)
}

func TestAModelSleepsOnlyAfterOlderReclaimersHaveBeenAsked(t *testing.T) {
	r := newRig(t, 2)
	cache := must.Get(mr.Make[byte](device.New(r.dev), page, nil))
	defer cache.Free()
	defer r.dev.AddReclaimer(&mr.Reclaimer{
		Spare:   func() int { return page },
		Reclaim: func(context.Context, int) error { return cache.Free() },
	})()
	require.NoError(t, r.manager.Close())
	r.manager = must.Get(models.New(r.dev))
	a := r.loaded("a", 1)
	require.NoError(t, r.allocate(t.Context(), 1))
	assert.Empty(t, asleep(a))
}

func TestASleepThatNeedsRoomItselfFails(t *testing.T) {
	r := newRig(t, 1)
	r.loaded("a", 1).onSleep = func(ctx context.Context) error { return r.allocate(ctx, 1) }
	assert.ErrorContains(t, r.allocate(t.Context(), 1), "needs room itself")
}

func TestAModelThatCannotSleepIsPassedOver(t *testing.T) {
	r := newRig(t, 2)
	a, b := r.loaded("a", 1), r.loaded("b", 1)
	a.onSleep = fail
	require.NoError(t, r.allocate(t.Context(), 1))
	assert.Equal(t, "b", asleep(a, b))

	err := r.allocate(t.Context(), 2)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.ErrorIs(t, err, errBroken)
	assert.ErrorContains(t, err, `model "a"`)
	a.hold()()
	assert.Equal(t, models.Stats{Granted: 2, Loads: 1, Failures: 2}, a.Stats())
}

func TestAFullBackupMeansADropIfTheModelCanReload(t *testing.T) {
	fullBackup := func(_ *model, opts *models.Options) { opts.Backup = adapt.Limit(opts.Backup, page) }
	r := newRig(t, 5)
	small, large := r.loaded("s", 1, fullBackup, reloaded), r.loaded("l", 2, fullBackup, reloaded)
	stuck := r.loaded("x", 2, fullBackup)
	require.NoError(t, r.allocate(t.Context(), 3))
	assert.ErrorIs(t, r.allocate(t.Context(), 4), mr.ErrOutOfMemory)
	assert.Equal(t, "sl", asleep(small, large, stuck))
	for m, loads := range map[*model]int{small: 1, large: 2, stuck: 1} {
		m.hold()()
		assert.Equal(t, loads, m.Stats().Loads, m.Name())
	}
}

func TestAHoldWaitsForASleepThatHasBegun(t *testing.T) {
	r := newRig(t, 2)
	a, sleep := r.loaded("a", 2), newGate()
	a.onSleep = sleep.pass
	ctx, cancel := context.WithCancel(t.Context())
	allocated := start(func() error { return r.allocate(ctx, 1) })
	<-sleep.reached
	q := a.ask()
	assert.False(t, q.answered())
	cancel()
	assert.ErrorIs(t, <-allocated, context.Canceled)
	q.granted()()
	assert.Equal(t, models.Stats{Granted: 2, Loads: 1}, a.Stats())
}

func TestASleepWaitsForWorkQueuedUnderAHold(t *testing.T) {
	r := newRig(t, 2)
	a, b := r.loaded("a", 2), r.add("b", 2)
	release := a.hold()
	finish := r.gpu.Hold(a.stream.Handle())
	require.NoError(t, must.Get(a.weights.Slice(0, 1)).Fill(7, a.stream))
	release()
	q := b.ask()
	finish()
	q.granted()()
	defer a.hold()()
	assert.Equal(t, byte(7), must.Get(a.weights.At(t.Context(), 0, a.stream)))
}

func TestASecondAllocationCarriesOnWhenTheFirstIsCancelled(t *testing.T) {
	r := newRig(t, 2)
	a, sleep := r.loaded("a", 2), newGate()
	a.onSleep = sleep.pass
	ctx, cancel := context.WithCancel(t.Context())
	first := start(func() error { return r.allocate(ctx, 1) })
	<-sleep.reached
	waiting := watchedContext{t.Context(), make(chan struct{}, 1)}
	second := start(func() error { return r.allocate(waiting, 1) })
	<-waiting.looked
	cancel()
	assert.ErrorIs(t, <-first, context.Canceled)
	close(sleep.open)
	assert.NoError(t, <-second)
}

func TestAnAllocationThatMeetsTheEndOfASleepGoesOnToTheNextModel(t *testing.T) {
	r := newRig(t, 3)
	a, b, end := r.loaded("a", 1), r.loaded("b", 2), newGate()
	a.afterSleep = func(context.Context) error { return end.pass(t.Context()) }
	ctx, cancel := context.WithCancel(t.Context())
	first := start(func() error { return r.allocate(ctx, 1) })
	<-end.reached
	defer must.Get(mr.Make[byte](device.New(r.dev), page, nil)).Free()
	waiting := watchedContext{t.Context(), make(chan struct{}, 1)}
	second := start(func() error { return r.allocate(waiting, 1) })
	<-waiting.looked
	cancel() // so that only the second is left to ask for more
	close(end.open)
	assert.ErrorIs(t, <-first, context.Canceled)
	assert.NoError(t, <-second)
	assert.Equal(t, "ab", asleep(a, b))
}

// A watchedContext tells when the manager blocks on it.
type watchedContext struct {
	context.Context
	looked chan struct{}
}

func (c watchedContext) Done() <-chan struct{} {
	if bytes.Contains(debug.Stack(), []byte("models.(*Manager)")) && len(c.looked) == 0 {
		c.looked <- struct{}{}
	}
	return c.Context.Done()
}

func TestAPoolsHeadroomCountsAsAFullDeviceAndItsCapDoesNot(t *testing.T) {
	for retries, opts := range []pool.Options{{MaxSize: page}, {Headroom: page}} {
		r := newRig(t, 4)
		release := r.loaded("a", 2).hold()
		p := must.Get(pool.NewPaged(r.dev, opts))
		m := must.Get(r.manager.Add("b", p, models.Options{}))
		err := m.Do(t.Context(), func(ctx context.Context) error {
			defer release()
			buf, err := mr.MakeContext[byte](ctx, p, 2*page, nil)
			return errors.Join(err, buf.Free())
		})
		assert.Equal(t, retries == 0, errors.Is(err, mr.ErrOutOfMemory), "%v", err)
		assert.Equal(t, retries, m.Stats().Retries)
		require.NoError(t, p.Close())
	}
}

func TestAModelIsDroppedWhereItsBackupWouldGiveNoRoom(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Capacity: 20 * page, Platform: sim.Integrated})
	r := &rig{t, devs[0], gpu, must.Get(models.New(devs[0]))}
	r.loaded("a", 6, reloaded)
	b := r.add("b", 15, reloaded)
	require.NoError(t, b.Do(t.Context(), b.check))
}

func TestAnIdleModelSleepsThoughAGraphHoldsItsShrunkCache(t *testing.T) {
	r := newRig(t, 12)
	a := r.loaded("a", 2)
	release := a.hold()
	cache := must.Get(mr.MakeGrowable[byte](t.Context(), a.memory.Pool, 6*page, 6*page, a.stream))
	defer cache.Free()
	g := must.Get(a.stream.Capture(func() error { return cache.Fill(1, a.stream) }))
	defer g.Close()
	require.NoError(t, cache.Resize(t.Context(), 0, a.stream)) // the graph keeps the pages
	release()

	b := r.add("b", 8)
	require.NoError(t, b.Do(t.Context(), b.check))
}
