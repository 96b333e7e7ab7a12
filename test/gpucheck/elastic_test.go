package gpucheck

// What a model server relies on: buffers that grow in place, sleep, models that take turns, and loading.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/transfer"
)

type deviceBuffer = mr.Buffer[byte, device.Ptr]

// modelSize is large enough on a card to stand out from what its driver takes meanwhile. A fake's bytes are the host's.
func (r rig) modelSize() int {
	if r.Sim != nil || r.fake() != nil {
		return 4 * pageSize
	}
	return 64 * pageSize
}

// growInSteps returns a growable buffer that has had size bytes of [pattern] appended to it, in eight parts.
func (r rig) growInSteps(from deviceResource, size int, s *mr.Stream) *deviceBuffer {
	r.t.Helper()
	b, err := mr.MakeGrowable[byte](r.t.Context(), from, 0, gib, s)
	r.must(err)
	r.later(b.Free)
	for values := pattern(size); b.Len() < size; {
		r.must(b.Append(r.t.Context(), values[b.Len():][:size/8], s))
	}
	return b
}

func TestElasticBuffersGrowUnderTheirGraphsAndShrinkBehindLateWork(t *testing.T) {
	each(t, func(r rig) {
		ctx, size, s, other := r.t.Context(), r.modelSize(), r.Stream(0), r.Stream(0)
		p, late := newPaged(r.t, r.dev, pool.Options{}), newStraggler(r)
		b, want := r.growInSteps(p, size, s), pattern(size)
		addr, first := b.Ptr(), must.Get(b.Slice(0, 4))
		graph, err := s.Capture(func() error { return first.Fill(fresh, s) })
		r.must(err)
		defer graph.Close()

		r.must(b.Resize(ctx, 2*size, s))
		r.sync(s)
		before := r.free()
		late.store(driver.Addr(addr)+driver.Addr(2*size-4), stale, other) // a GPU fault, if its page went too soon
		r.must(must.Get(b.Slice(size, 2*size)).UseOn(other))
		r.must(b.Resize(ctx, size, s))
		r.finishesWithin(headStart, late.release, func() error { return p.Trim(ctx, 0) })
		assert.GreaterOrEqual(r.t, r.free()-before, size/2, "the pages did not come back, or another process took some")

		r.must(graph.Launch(s))
		copy(want, bytes.Repeat([]byte{fresh}, 4))
		requireBytes(r, b, want, "the buffer has lost its contents")
		assert.Equal(r.t, addr, b.Ptr())
	})
}

func TestElasticBuffersGrowInPlaceInAnyPool(t *testing.T) {
	eachPool(t, pool.Options{}, func(r rig, p *pool.Pool[device.Ptr]) {
		b, want := newBuffer(r, p, 256), pattern(mib)
		addr := b.Ptr()
		r.must(b.Upload(r.t.Context(), want[:256], nil))
		r.must(b.Append(r.t.Context(), want[256:], nil))
		requireBytes(r, b, want, "the buffer has lost its contents")
		assert.Equal(r.t, addr, b.Ptr())
	})
}

func TestElasticAddressesSufficeForAThousandBuffers(t *testing.T) {
	each(t, func(r rig) {
		if r.dev.Info().Integrated {
			notApplicable(r.t, "an integrated device has few addresses")
		}
		p := newPaged(r.t, r.dev, pool.Options{})
		buffers := make([]*deviceBuffer, 1000)
		for i := range buffers {
			var err error
			buffers[i], err = mr.MakeGrowable[byte](r.t.Context(), p, 0, gib, nil)
			require.NoError(r.t, err, "buffer %d", i)
			defer buffers[i].Free()
		}
		last := buffers[len(buffers)-1]
		r.must(last.Append(r.t.Context(), pattern(100), nil))
		requireBytes(r, last, pattern(100), "the last buffer does not work")
	})
}

func TestElasticGraphsWorkAfterASleep(t *testing.T) {
	t.Run("pool", func(t *testing.T) {
		each(t, func(r rig) { r.sleepAndWake(newPaged(r.t, r.dev, pool.Options{})) })
	})
	t.Run("caching", func(t *testing.T) {
		each(t, func(r rig) {
			r.needs("paging", r.dev.Info().Paging)
			stack := newCaching(r, caching.Options{Backing: caching.Pages}) // which some devices have only on request
			r.sleepAndWake(stack)
		})
	})
}

// sleepAndWake has a graph copy the weights through the scratch of a private pool, after each kind of sleep.
func (r rig) sleepAndWake(memory models.Memory) {
	ctx, size, s, late := r.t.Context(), r.modelSize(), r.Stream(0), newStraggler(r)
	private, err := pool.NewPrivate(memory, pool.PrivateOptions{})
	r.must(err)
	r.later(private.Close)
	weights, out := r.growInSteps(memory, size, s), newBuffer(r, memory, size)
	graph, err := s.Capture(func() error {
		scratch, err := mr.Make[byte](private, size, s)
		return errors.Join(err, mr.Copy(scratch, weights, s), mr.Copy(out, scratch, s), scratch.Free())
	})
	r.must(err)
	defer graph.Close()
	r.must(graph.Launch(s)) // A driver may resolve addresses at the first launch.
	r.must(out.Fill(0, s))
	r.sync(s)

	want := pattern(size)
	copy(want, bytes.Repeat([]byte{stale}, 4))
	late.store(driver.Addr(weights.Ptr()), stale, s) // which the sleep must wait for, and save
	for _, backup := range []mr.MemoryResource[pinned.Ptr]{pinned.New(r.dev), nil} {
		before := r.free()
		r.finishesWithin(headStart, late.release, func() error { return memory.Sleep(ctx, backup) })
		if backup == nil || !r.dev.Info().Integrated { // where the backup takes the same memory
			assert.GreaterOrEqual(r.t, r.free()-before, 2*size,
				"the pages did not come back, or another process took some")
		}
		assert.ErrorIs(r.t, graph.Launch(s), mr.ErrAsleep)
		r.must(newBuffer(r, device.New(r.dev), size).Fill(fresh, nil)) // so that the wake gets other pages

		start := time.Now()
		r.must(memory.Wake(ctx))
		r.t.Logf("waking %s took %v; from a backup: %t", units.Format(3*size), time.Since(start), backup != nil)
		if backup == nil {
			requireBytes(r, out, make([]byte, size), "dropped contents did not come back as zeros")
			r.must(weights.Upload(ctx, want, s))
		}
		r.must(graph.Launch(s))
		requireBytes(r, out, want, "a graph does not see the pages of a wake")
	}
}

// leaveOnly fills the device for the rest of the test, but for about room bytes.
func (r rig) leaveOnly(room int) {
	spared, err := mr.Make[byte](device.New(r.dev), room, nil)
	r.must(err)
	defer spared.Free()
	for size := units.RoundUp(r.free()/2, pageSize); size >= pageSize; {
		ballast, err := mr.Make[byte](device.New(r.dev), size, nil)
		if errors.Is(err, mr.ErrOutOfMemory) {
			size = size / 2 &^ (pageSize - 1)
			continue
		}
		r.must(err)
		r.later(ballast.Free)
	}
}

func TestElasticPoolsGiveEachOtherIdleMemory(t *testing.T) {
	each(t, func(r rig) {
		size, s := 4*r.modelSize(), r.Stream(0)
		pools := []deviceResource{newPaged(r.t, r.dev, pool.Options{}), newPool(r.t, device.New(r.dev), pool.Options{})}
		r.leaveOnly(size * 3 / 2)
		for round := range 4 {
			b, err := mr.MakeContext[byte](r.t.Context(), pools[round%2], size, s)
			require.NoError(r.t, err, "round %d", round)
			r.must(b.Free())
		}
	})
}

func TestElasticModelsThatDoNotFitTogetherTakeTurns(t *testing.T) {
	each(t, func(r rig) {
		size, backup := r.modelSize(), newPool(r.t, pinned.New(r.dev), pool.Options{})
		// An integrated device would have no room for the backup later.
		r.must(must.Get(mr.Make[byte](backup, size, nil)).Free())
		manager, err := models.New(r.dev)
		r.must(err)
		defer func() { r.must(manager.Close()) }()
		requests := []func() error{r.addModel(manager, stale, backup), r.addModel(manager, fresh, nil)}
		r.leaveOnly(size * 7 / 4)

		r.must(requests[0]())
		r.must(requests[1]())
		var clients sync.WaitGroup
		for client := range 4 {
			clients.Go(func() { assert.NoError(r.t, errors.Join(requests[client%2](), requests[1-client%2]())) })
		}
		clients.Wait()
	})
}

// addModel adds a model whose weights all have one value, and which is reloaded if it has no backup. It returns a
// request, which checks the last weight. The model must have slept by the end of the test.
func (r rig) addModel(manager *models.Manager, value byte, backup mr.MemoryResource[pinned.Ptr]) func() error {
	p, s := newPaged(r.t, r.dev, pool.Options{}), r.Stream(0)
	var weights *deviceBuffer
	r.later(func() error { return weights.Free() })
	opts := models.Options{Backup: backup, Load: func(ctx context.Context) (err error) {
		if weights == nil {
			weights, err = mr.MakeContext[byte](ctx, p, r.modelSize(), s)
		}
		return errors.Join(err, weights.Fill(value, s))
	}}
	if backup == nil {
		opts.Reload = opts.Load
	}
	model, err := manager.Add(fmt.Sprint(value), p, opts)
	r.must(err)
	r.t.Cleanup(func() { assert.Positive(r.t, model.Stats().Sleeps, "the models fitted together") })
	return func() error {
		return model.Do(r.t.Context(), func(ctx context.Context) error {
			got, err := weights.At(ctx, weights.Len()-1, s)
			if err == nil && got != value {
				return fmt.Errorf("model %#x has the weight %#x", value, got)
			}
			return err
		})
	}
}

func TestElasticAFileIsLoadedAndSaved(t *testing.T) {
	each(t, func(r rig) {
		ctx, want, s := r.t.Context(), pattern(r.modelSize()+3), r.Stream(0)
		b := newBuffer(r, device.New(r.dev), len(want))
		start := time.Now()
		r.must(transfer.Load(ctx, b, bytes.NewReader(want), 0, s, transfer.Options{}))
		r.t.Logf("loading %s from memory took %v", units.Format(len(want)), time.Since(start))
		requireBytes(r, b, want, "the load is wrong")

		file, err := os.Create(filepath.Join(r.t.TempDir(), "saved"))
		r.must(err)
		defer file.Close()
		r.must(transfer.Save(ctx, file, 0, b, s, transfer.Options{}))
		require.True(r.t, bytes.Equal(want, must.Get(os.ReadFile(file.Name()))), "the save is wrong")
	})
}
