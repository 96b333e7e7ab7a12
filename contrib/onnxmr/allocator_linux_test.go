//go:build cgo

package onnxmr_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/onnxmr"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestOurDeclarationsMatchTheRuntimesHeader(t *testing.T) {
	buildABI(t) // it has only to compile
}

// cThreads counts the allocations that are made with no Go code on the stack.
type cThreads struct{ allocations atomic.Int64 }

func (*cThreads) Wants(a mr.Action, _ driver.Addr, _ int) adapt.Detail {
	if a == mr.Allocated {
		return adapt.RecordWithStack
	}
	return adapt.NoRecord
}

func (c *cThreads) Record(r mr.Record) {
	if len(r.Stack.Frames()) == 0 {
		c.allocations.Add(1)
	}
}

// withOwnThreads has the runtime run the model's branches, and parts of each layer, on threads of its own.
func withOwnThreads(t *testing.T, options *ort.SessionOptions) *ort.SessionOptions {
	require.NoError(t, errors.Join(options.SetExecutionMode(ort.ExecutionModeParallel), options.SetInterOpNumThreads(3),
		options.SetIntraOpNumThreads(2), options.AddSessionConfigEntry("session.intra_op.allow_spinning", "0"),
		options.AddSessionConfigEntry("session.inter_op.allow_spinning", "0")))
	return options
}

func inBothModes(t *testing.T, test func(t *testing.T, options func() *ort.SessionOptions, ownThreads bool)) {
	t.Run("on the callers' threads", func(t *testing.T) {
		startRuntime(t)
		test(t, func() *ort.SessionOptions { return newOptions(t) }, false)
	})
	t.Run("on its own threads", func(t *testing.T) {
		startRuntime(t)
		test(t, func() *ort.SessionOptions { return withOwnThreads(t, newOptions(t)) }, true)
	})
}

func collectGarbageThroughout(t *testing.T) {
	ctx := t.Context()
	go func() {
		for ctx.Err() == nil {
			runtime.GC()
		}
	}()
}

func TestOutputsAreTheSameAsOnTheRuntimesOwnMemory(t *testing.T) {
	inBothModes(t, func(t *testing.T, options func() *ort.SessionOptions, ownThreads bool) {
		batches := []int{1, 2, 7, 33, 100, 257}
		plain, want := newSession(t, options()), map[int][]float32{}
		for _, batch := range batches {
			want[batch] = mustInfer(t, plain, batch)
			require.NotEqual(t, want[batch][0], want[batch][1])
		}

		// The guard fills new and freed blocks with junk, and checks their bounds.
		var threads cThreads
		p, ours := hostPool(t, pool.Options{}), options()
		use(t, adapt.Observe(adapt.Guard(p), &threads), ours, cmr.Options{})
		session := newSession(t, ours)
		weights := p.Stats().Live.Current
		require.Greater(t, weights, 4*mib)

		collectGarbageThroughout(t)
		var callers sync.WaitGroup
		for caller := range 8 {
			callers.Go(func() {
				for i := range 24 {
					batch := batches[(caller+i)%len(batches)]
					got, err := infer(session, features(batch), nil)
					assert.NoError(t, err)
					assert.True(t, slices.Equal(want[batch], got), "batch %d", batch)
				}
			})
		}
		callers.Wait()
		assert.Equal(t, weights, p.Stats().Live.Current)
		assert.Greater(t, p.Stats().Blocks.Added, 8*24)
		assert.Equal(t, ownThreads, threads.allocations.Load() > 0)
	})
}

func TestARunOverBudgetFailsAndTheSessionLivesOn(t *testing.T) {
	inBothModes(t, func(t *testing.T, options func() *ort.SessionOptions, _ bool) {
		budget, err := adapt.NewBudget(64*mib, adapt.BudgetOptions{Name: "inference"})
		require.NoError(t, err)
		ours := options()
		a := use(t, adapt.Charge(hostPool(t, pool.Options{}), budget), ours, cmr.Options{})
		session := newSession(t, ours)
		want, weights := mustInfer(t, session, 3), budget.Stats().Used

		// The limit varies, so that the refusal comes at each of the run's allocations.
		large := features(32)
		for i := range 1000 {
			require.NoError(t, budget.SetLimit(weights+i%128<<10))
			_, err := infer(session, large, nil)
			require.ErrorIs(t, a.Explain(err), mr.ErrOutOfMemory)
			refusal, found := errors.AsType[*adapt.BudgetError](a.Explain(err))
			require.True(t, found, err)
			require.Same(t, budget, refusal.Budget)
			require.Equal(t, weights, budget.Stats().Used)
		}
		require.NoError(t, budget.SetLimit(64*mib))
		assert.Equal(t, want, mustInfer(t, session, 3))
	})
}

func TestAFailureAtAnyAllocationLeaksNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, options func() *ort.SessionOptions, _ bool) {
		var untilFault atomic.Int64
		faults := adapt.Faults{Allocate: func(int, mr.Layout) error {
			if untilFault.Add(-1) == 0 {
				return mr.ErrOutOfMemory
			}
			return nil
		}}
		p, ours := hostPool(t, pool.Options{}), options()
		a := use(t, adapt.Inject(p, faults), ours, cmr.Options{})
		loadAndRun := func() error {
			session, err := load(model(), ours)
			if err != nil {
				return err
			}
			defer session.Destroy()
			_, first := infer(session, features(5), nil)
			_, second := infer(session, features(5), nil) // by now the runtime has a plan, and takes one block for it
			return errors.Join(first, second)
		}
		for nth := int64(1); ; nth++ {
			untilFault.Store(nth)
			err := loadAndRun()
			require.Zero(t, p.Stats().Blocks.Current, "allocation %d", nth)
			if untilFault.Load() > 0 {
				require.NoError(t, err)
				require.Greater(t, nth, int64(10), "weights and tensors have both been refused")
				break
			}
			require.ErrorIs(t, a.Explain(err), mr.ErrOutOfMemory, "allocation %d", nth)
		}
	})
}

func TestARunCanWaitForRoom(t *testing.T) {
	startRuntime(t)
	refused, stop := context.WithCancel(t.Context())
	defer stop()
	r := adapt.Observe(adapt.Limit(hostPool(t, pool.Options{}), 32*mib),
		adapt.OnOutOfMemory(func(*mr.OutOfMemoryError) { stop() }))
	options := newOptions(t)
	use(t, r, options, cmr.Options{WaitForRoom: time.Hour})
	session := newSession(t, options)
	stats, _ := mr.StatsOf(r)
	rest, err := mr.Make[byte](r, 32*mib-stats.Allocated.Current, nil)
	require.NoError(t, err)
	context.AfterFunc(refused, func() { assert.NoError(t, rest.Free()) })
	mustInfer(t, session, 100)
	assert.Error(t, refused.Err())
}

func TestTensorsAreNamedByTheirGoCaller(t *testing.T) {
	startRuntime(t)
	var tracker adapt.Tracker
	options := newOptions(t)
	use(t, adapt.Observe(hostPool(t, pool.Options{}), &tracker), options, cmr.Options{})
	newSession(t, options)
	require.NotEmpty(t, tracker.Holders())
	assert.Contains(t, tracker.Holders()[0].Name, "onnxruntime_go.createCSession")
	assert.Contains(t, fmt.Sprint(tracker.Live()[0].Stack.Frames()), t.Name())
}

func TestSessionsShareOneStackOfPinnedMemory(t *testing.T) {
	startRuntime(t)
	dev, _ := mrtest.Device(t)
	counted, first, second := adapt.Count(pinned.New(dev)), newOptions(t), newOptions(t)
	a := use(t, counted, first, cmr.Options{})
	require.NoError(t, a.Configure(second))
	want := mustInfer(t, newSession(t, newOptions(t)), 4)
	require.Zero(t, counted.Stats().Blocks.Added, "other options are left alone")

	assert.Equal(t, want, mustInfer(t, newSession(t, first), 4))
	one := counted.Stats().Live.Current
	assert.Equal(t, want, mustInfer(t, newSession(t, second), 4))
	assert.Equal(t, 2*one, counted.Stats().Live.Current)
}

func TestClosingUnderASessionIsReportedAndHarmless(t *testing.T) {
	startRuntime(t)
	p, options := hostPool(t, pool.Options{}), newOptions(t)
	a := use(t, p, options, cmr.Options{})
	session, err := load(model(), options)
	require.NoError(t, err)
	want := mustInfer(t, session, 2)

	require.ErrorIs(t, a.Close(), mr.ErrLiveBlocks)
	_, err = infer(session, features(2), nil)
	assert.ErrorIs(t, a.Explain(err), mr.ErrClosed)
	require.NoError(t, session.Destroy())
	assert.Zero(t, p.Stats().Blocks.Current)

	assert.Equal(t, want, mustInfer(t, newSession(t, options), 2), "on the runtime's own arena again")
	assert.Zero(t, p.Stats().Blocks.Current)
	use(t, p, options, cmr.Options{})
	require.NoError(t, a.Close(), "this leaves its successor alone")
	newSession(t, options)
	assert.Positive(t, p.Stats().Blocks.Current)
}

func TestUseSaysWhatIsWrong(t *testing.T) {
	_, err := onnxmr.Use(host.New(), nil, cmr.Options{})
	assert.ErrorContains(t, err, "options are nil")
	_, err = onnxmr.Use(host.New(), new(ort.SessionOptions), cmr.Options{})
	assert.ErrorIs(t, err, ort.NotInitializedError)

	startRuntime(t)
	_, err = onnxmr.Use[host.Ptr](nil, newOptions(t), cmr.Options{})
	assert.ErrorContains(t, err, "no resource")
	devices, _ := mrtest.Devices(t, sim.Config{Platform: sim.Windows})
	_, err = onnxmr.Use(managed.New(devices[0]), newOptions(t), cmr.Options{})
	assert.ErrorIs(t, err, mr.ErrUnsupported)

	use(t, host.New(), newOptions(t), cmr.Options{})
	_, err = onnxmr.Use(host.New(), newOptions(t), cmr.Options{})
	assert.ErrorContains(t, err, "already")
}
