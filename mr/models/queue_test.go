package models_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestWaitersAreServedInOrderAndByModel(t *testing.T) {
	r := newRig(t, 3)
	b, c, a := r.loaded("b", 2), r.loaded("c", 2, noBackup, reloaded), r.loaded("a", 2)
	release := a.hold()
	b1, c1, a1, b2, c2, a2 := b.ask(), c.ask(), a.ask(), b.ask(), c.ask(), a.ask()
	assert.False(t, a1.answered(), "a request for the model that is awake overtook")
	release()
	release() // does nothing

	for i, batch := range [][]*request{{b1, b2}, {c1, c2}, {a1, a2}} {
		first, second := batch[0].granted(), batch[1].granted()
		assert.Equal(t, 4-2*i, a.Stats().Waiting+b.Stats().Waiting+c.Stats().Waiting)
		first()
		second()
	}
	assert.Equal(t, models.Stats{Asleep: true, Granted: 3, Sleeps: 2, Wakes: 1, Loads: 1}, b.Stats())
	assert.Equal(t, models.Stats{Asleep: true, Dropped: true, Granted: 3, Sleeps: 2, Wakes: 1, Loads: 2}, c.Stats())
	assert.Equal(t, models.Stats{Granted: 4, Sleeps: 1, Wakes: 1, Loads: 1}, a.Stats())
}

func TestAFirstLoadWaitsForTheModelThatIsHeld(t *testing.T) {
	r := newRig(t, 3)
	refused := make(chan error, 16)
	a, b := r.loaded("a", 2), r.add("b", 2, func(_ *model, opts *models.Options) {
		load := opts.Load
		opts.Load = func(ctx context.Context) error {
			err := load(ctx)
			refused <- err
			return err
		}
	})
	release := a.hold()
	q := b.ask()
	require.ErrorIs(t, <-refused, mr.ErrOutOfMemory)
	release()
	q.granted()()
	assert.Equal(t, "a", asleep(a, b))
}

func TestModelsThatAreReadyDoNotWaitForWorkThatHasRoom(t *testing.T) {
	r := newRig(t, 4)
	b := r.loaded("b", 2, noBackup, reloaded)
	require.NoError(t, r.allocate(t.Context(), 4))
	a, wake, load := r.loaded("a", 2), newGate(), newGate()
	b.onWake, b.onLoad = wake.pass, load.pass
	q := b.ask()
	for _, stage := range []gate{wake, load} {
		<-stage.reached
		a.hold()()
		assert.False(t, q.answered())
		close(stage.open)
	}
	q.granted()()
}

func TestAModelThatNeverSleepsNeverWaits(t *testing.T) {
	r := newRig(t, 4)
	fixed, b, a := r.loaded("f", 1, noBackup), r.loaded("b", 2), r.loaded("a", 2)
	release := a.hold()
	q := b.ask()
	defer fixed.hold()()
	release()
	q.granted()()
}

func TestOneCancellationFailsNobodyElse(t *testing.T) {
	r := newRig(t, 3)
	b, a, wake := r.loaded("b", 2), r.loaded("a", 2), newGate()
	b.onWake = wake.pass
	first, second := b.ask(), b.ask()
	<-wake.reached
	first.cancel()
	assert.ErrorIs(t, first.failure(), context.Canceled)
	close(wake.open)
	second.granted()()
	assert.Empty(t, wake.reached, "the wake began again")
	assert.Equal(t, "a", asleep(a, b))
}

func TestTheLastCancellationLetsThoseBehindPass(t *testing.T) {
	r := newRig(t, 3)
	b, a := r.loaded("b", 2), r.loaded("a", 2)
	defer a.hold()()
	waiting, behind := b.ask(), a.ask()
	waiting.cancel()
	assert.ErrorIs(t, waiting.failure(), context.Canceled)
	behind.granted()()
	assert.Zero(t, b.Stats().Failures+b.Stats().Waiting)
}

func TestARequestThatFollowsACancellationDoesNotInheritIt(t *testing.T) {
	r := newRig(t, 1)
	a, slow := r.add("a", 1), newGate()
	a.onLoad = func(ctx context.Context) error { return errors.Join(slow.pass(t.Context()), ctx.Err()) }
	first := a.ask()
	<-slow.reached
	first.cancel()
	require.Error(t, first.failure())
	second := a.ask()
	close(slow.open)
	second.granted()()
}

func TestWhatCanNeverFitIsRefused(t *testing.T) {
	r := newRig(t, 4)
	fixed, a, huge := r.loaded("f", 1, noBackup), r.loaded("a", 2), r.add("h", 4)
	defer fixed.hold()()
	release := a.hold()
	q := huge.ask()
	release()
	assert.ErrorIs(t, q.failure(), mr.ErrOutOfMemory)
	assert.ErrorContains(t, q.failure(), `model "h"`)
	assert.Empty(t, asleep(fixed, a, huge))

	r.loaded("g", 2, noBackup)
	assert.ErrorIs(t, a.ask().failure(), mr.ErrOutOfMemory)
	assert.Equal(t, "a", asleep(a))
}

func TestAFailedWakeOrReloadIsTriedAgainByTheNextHold(t *testing.T) {
	r := newRig(t, 2)
	a := r.loaded("a", 2, noBackup, reloaded)
	require.NoError(t, r.allocate(t.Context(), 2))
	a.onWake = fail
	assert.ErrorIs(t, a.ask().failure(), errBroken)
	assert.Equal(t, "a", asleep(a))

	a.onWake, a.onLoad = nil, fail
	assert.ErrorIs(t, a.ask().failure(), errBroken)
	a.onLoad = func(context.Context) error { panic("in a reload") }
	assert.ErrorContains(t, a.ask().failure(), "in a reload")
	require.NoError(t, r.allocate(t.Context(), 2), "a model that is half loaded keeps its memory")
	a.onLoad = nil
	a.hold()()
	assert.Equal(t, models.Stats{Granted: 2, Sleeps: 2, Wakes: 2, Loads: 2, Failures: 3}, a.Stats())
}

func TestTwoCachesThatBlockEachOtherTakeTurns(t *testing.T) {
	r := newRig(t, 4)
	a, b := r.loaded("a", 2), r.loaded("b", 2)
	var held, refused sync.WaitGroup
	held.Add(2)
	refused.Add(2)
	run := func(m *model) <-chan error {
		first := true
		return start(func() error {
			return m.Do(t.Context(), func(ctx context.Context) error {
				if first {
					first = false
					held.Done()
					held.Wait()
					defer refused.Wait()
					defer refused.Done()
				}
				return m.useCache(ctx, 1)
			})
		})
	}
	fromA, fromB := run(a), run(b)
	assert.NoError(t, errors.Join(<-fromA, <-fromB))
	assert.Equal(t, []int{1, 1}, []int{a.Stats().Retries, b.Stats().Retries})
}

func TestNoOtherModelIsHeldDuringASecondAttempt(t *testing.T) {
	r := newRig(t, 4)
	a, b, attempt := r.loaded("a", 2), r.loaded("b", 2), newGate()
	release := b.hold()
	done := start(func() error {
		return a.Do(t.Context(), func(ctx context.Context) error {
			if a.Stats().Retries > 0 {
				_ = attempt.pass(ctx)
			}
			return a.useCache(ctx, 1)
		})
	})
	until(func() bool { return a.Stats().Waiting == 1 })
	release()
	<-attempt.reached
	q := b.ask()
	assert.False(t, q.answered())
	close(attempt.open)
	assert.NoError(t, <-done)
	q.granted()()
}

func TestDoRunsOnceIfNoOtherModelIsInTheWay(t *testing.T) {
	r := newRig(t, 4)
	a, b := r.loaded("a", 2), r.loaded("b", 1)
	assert.ErrorIs(t, a.Do(t.Context(), func(context.Context) error {
		_, err := mr.Make[byte](a.memory, 3*page, nil)
		return err
	}), mr.ErrOutOfMemory)
	defer b.hold()()
	assert.ErrorIs(t, a.Do(t.Context(), fail), errBroken)
	assert.Panics(t, func() { _ = a.Do(t.Context(), func(context.Context) error { panic("in a request") }) })
	assert.Equal(t, models.Stats{Granted: 4, Loads: 1}, a.Stats())
}

func TestANestedHoldNeverWaits(t *testing.T) {
	r := newRig(t, 3)
	b, a := r.loaded("b", 2), r.loaded("a", 2)
	var q *request
	var stale context.Context
	require.NoError(t, a.Do(t.Context(), func(ctx context.Context) error {
		q, stale = b.ask(), ctx
		assert.ErrorContains(t, b.Do(ctx, b.check), "deadlock")
		return a.Do(ctx, a.check)
	}))
	q.granted()()
	must.Get(a.Hold(stale))()

	c := r.add("c", 1)
	c.onLoad = func(ctx context.Context) error { return c.Do(ctx, c.check) }
	assert.ErrorContains(t, c.ask().failure(), "deadlock")
}

// Every request fits with its model alone, so each that is not cancelled must succeed.
func TestACrowdIsAllServed(t *testing.T) {
	r := newRig(t, 7)
	all := []*model{r.add("a", 3), r.add("b", 3, noBackup, reloaded), r.add("c", 2), r.add("d", 1, reloaded)}
	var wg sync.WaitGroup
	// Each model has two clients, whose caches together are at most 4 pages.
	for client := range 2 * len(all) {
		wg.Go(func() {
			m, random := all[client%len(all)], rand.New(rand.NewPCG(1, uint64(client)))
			for i := range 25 {
				ctx, cancel := context.WithCancel(t.Context())
				pages := random.IntN(3)
				if i%4 == 0 {
					go cancel()
				}
				err := m.Do(ctx, func(ctx context.Context) error { return m.useCache(ctx, pages) })
				if i%4 != 0 || !errors.Is(err, context.Canceled) {
					assert.NoError(t, err)
				}
				cancel()
			}
		})
	}
	wg.Wait()
	require.NoError(t, r.manager.Close())
	sleeps := 0
	for _, m := range all {
		stats := m.Stats()
		assert.Zero(t, stats.Holds+stats.Waiting+stats.Failures)
		assert.Equal(t, len(asleep(m)), stats.Sleeps-stats.Wakes)
		sleeps += stats.Sleeps
	}
	assert.Positive(t, sleeps)
}

func TestAWakeUnderACapAndHeadroomWaitsForTheHeldModel(t *testing.T) {
	r := newRig(t, 12)
	capped := func(m *model, _ *models.Options) {
		must.Do(m.memory.Close())
		m.memory.Pool = must.Get(pool.NewPaged(r.dev, pool.Options{Headroom: page, MaxSize: 10 * page}))
	}
	a, b := r.loaded("a", 8, capped), r.loaded("b", 8, capped)
	release, refusals := b.hold(), a.memory.Stats().Failures
	q := a.ask()
	until(func() bool { return a.memory.Stats().Failures > refusals })
	release()
	q.granted()()
}

func TestACancelledRetryStopsHoldingUpTheOthers(t *testing.T) {
	r := newRig(t, 12)
	a, b := r.loaded("a", 4), r.loaded("b", 4)
	defer b.hold()() // a long request
	ctx, cancel := context.WithCancel(t.Context())
	retry := start(func() error { return a.Do(ctx, func(ctx context.Context) error { return a.useCache(ctx, 6) }) })
	until(func() bool { return a.Stats().Waiting == 1 })
	first, second := a.ask(), b.ask()
	cancel()
	require.ErrorIs(t, <-retry, context.Canceled)
	first.granted()()
	second.granted()()
}

func TestALoadThatEndsItsGoroutineFailsTheRequest(t *testing.T) {
	m := newRig(t, 12).add("a", 1, func(_ *model, opts *models.Options) {
		opts.Load = func(context.Context) error {
			runtime.Goexit() // as t.Fatal does
			return nil
		}
	})
	_, err := m.Hold(t.Context())
	require.ErrorContains(t, err, "ended its goroutine")
}

func TestAWaiterIsServedOnceARequestHasFreedTheRoom(t *testing.T) {
	r := newRig(t, 12)
	a, b := r.loaded("a", 4), r.loaded("b", 4)
	defer b.hold()() // a long request
	release := b.hold()
	cache := must.Get(mr.MakeContext[byte](t.Context(), b.memory, 6*page, b.stream))
	require.Equal(t, "a", asleep(a, b))
	refusals := a.memory.Stats().Failures
	q := a.ask()
	until(func() bool { return a.memory.Stats().Failures > refusals })
	require.NoError(t, cache.Free())
	release()
	q.granted()()
}
