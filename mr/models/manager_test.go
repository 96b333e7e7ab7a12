package models_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestBadInputIsNamed(t *testing.T) {
	r := newRig(t, 1)
	a := r.add("a", 1)
	elsewhere, _ := mrtest.Device(t)
	foreign, spare := must.Get(pool.NewPaged(elsewhere, pool.Options{})), must.Get(pool.NewPaged(r.dev, pool.Options{}))
	defer foreign.Close()
	defer spare.Close()
	add := func(name string, memory models.Memory) error {
		_, err := r.manager.Add(name, memory, models.Options{})
		return err
	}
	assert.ErrorContains(t, add("b", nil), "no memory")
	assert.ErrorContains(t, add("a", spare), "already")
	assert.ErrorContains(t, add("b", a.memory), `the memory of model "a"`)
	assert.ErrorIs(t, add("b", foreign), mr.ErrWrongDevice)
	assert.ErrorContains(t, a.Do(t.Context(), nil), "nil")
	_, err := models.New(nil)
	assert.ErrorContains(t, err, "nil")
	require.NoError(t, r.manager.Close())
	assert.ErrorIs(t, add("b", spare), mr.ErrClosed)
}

func TestRemoveWaitsForHoldsAndRefusesRequests(t *testing.T) {
	r := newRig(t, 3)
	b, a := r.loaded("b", 2), r.loaded("a", 2)
	release := a.hold()
	q := b.ask()
	require.NoError(t, b.Remove(t.Context()))
	assert.ErrorIs(t, q.failure(), mr.ErrClosed)

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, a.Remove(ended), context.Canceled)
	assert.ErrorIs(t, a.ask().failure(), mr.ErrClosed)
	removed := start(func() error { return a.Remove(t.Context()) })
	release()
	require.NoError(t, <-removed)
	assert.ErrorIs(t, r.allocate(t.Context(), 2), mr.ErrOutOfMemory, "a model that was removed slept")
}

func TestAModelThatIsAddedAsleepIsWokenAndReloaded(t *testing.T) {
	r := newRig(t, 1)
	a := r.loaded("a", 1)
	require.NoError(t, errors.Join(a.Remove(t.Context()), a.memory.Sleep(t.Context(), nil)))
	a.Model = must.Get(r.manager.Add("a", a.memory, models.Options{Reload: a.fill}))
	a.hold()()
	assert.Equal(t, models.Stats{Granted: 1, Wakes: 1, Loads: 1}, a.Stats())
}

func TestCloseEndsALoadAndReportsHolds(t *testing.T) {
	r := newRig(t, 2)
	a, b, load := r.loaded("a", 1), r.add("b", 1), newGate()
	returned := false
	b.onLoad = func(ctx context.Context) error {
		defer func() { returned = true }()
		return load.pass(ctx)
	}
	release, q := a.hold(), b.ask()
	<-load.reached
	assert.ErrorContains(t, r.manager.Close(), `model "a" was closed with 1 holds`)
	assert.True(t, returned)
	assert.ErrorIs(t, q.failure(), mr.ErrClosed)
	assert.NoError(t, a.check(t.Context()))
	release()
	assert.ErrorIs(t, r.allocate(t.Context(), 1), mr.ErrOutOfMemory)
}

func TestACachingAllocatorCanBeAModel(t *testing.T) {
	r := newRig(t, 32)
	allocator := must.Get(caching.New(r.dev, caching.Options{}))
	defer allocator.Close()
	var weights *mr.Buffer[byte, device.Ptr]
	defer func() { assert.NoError(t, weights.Free()) }()
	m := must.Get(r.manager.Add("cached", allocator, models.Options{
		Backup: pinned.New(r.dev),
		Load: func(ctx context.Context) (err error) {
			weights, err = mr.MakeContext[byte](ctx, allocator, 20*page, nil)
			return errors.Join(err, weights.Fill(7, nil))
		},
	}))
	must.Get(m.Hold(t.Context()))()
	r.loaded("b", 20)
	assert.True(t, allocator.Asleep())
	defer must.Get(m.Hold(t.Context()))()
	assert.Equal(t, byte(7), must.Get(weights.At(t.Context(), 0, nil)))
}

func TestADroppedModelThatIsAddedAgainIsReloaded(t *testing.T) {
	r := newRig(t, 12)
	var kept models.Options
	a := r.loaded("a", 8, reloaded, func(_ *model, o *models.Options) {
		o.Backup = adapt.Limit(pinned.New(r.dev), page) // full, so the model is dropped
		kept = *o
	})
	r.loaded("b", 8)
	require.NoError(t, a.Remove(t.Context()))
	kept.Load = nil // it has been loaded
	a.Model = must.Get(r.manager.Add("a", a.memory, kept))
	require.NoError(t, a.Do(t.Context(), a.check))
}

func TestAddRefusesMemoryThatIsNilOrCannotSleep(t *testing.T) {
	r := newRig(t, 12)
	assert.NotPanics(t, func() {
		_, err := r.manager.Add("nil", (*pool.Pool[device.Ptr])(nil), models.Options{})
		assert.Error(t, err)
	})
	chunks := must.Get(pool.New(device.New(r.dev), pool.Options{}))
	defer chunks.Close()
	_, err := r.manager.Add("chunks", chunks, models.Options{Backup: pinned.New(r.dev)})
	assert.ErrorIs(t, err, mr.ErrUnsupported)
}
