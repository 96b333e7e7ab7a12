package pool_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestNeighboursOfDifferentStreamsMerge(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		for _, busy := range []bool{false, true} {
			r := capped(t, build, 16*mib)
			r.free(r.take(16*mib, r.a), r.a)
			small := slices.Sorted(slices.Values(r.takeMany(16, mib, r.a)))
			r.sync()
			if busy {
				r.hold(r.a)
				r.hold(r.b)
			}
			for i, p := range small[1:] {
				r.free(p, []*mr.Stream{r.a, r.b}[i%2])
			}
			assert.Equal(t, small[1], r.take(15*mib, r.c))
			assert.Equal(t, 16*mib, r.pool.Stats().Reserved.Added)
		}
	})
}

// perforate fills 64 MiB with eight patterned blocks, frees every other one on A, and returns the rest.
func perforate(r *deviceRig) (kept []device.Ptr) {
	r.free(r.take(64*mib, r.a), r.a)
	for i, p := range slices.Sorted(slices.Values(r.takeMany(8, 8*mib, r.a))) {
		if r.fill(p, byte(i/2), r.a); i%2 == 0 {
			kept = append(kept, p)
		} else {
			r.free(p, r.a)
		}
	}
	return kept
}

func TestFragmentedChunksSayThatPagingWouldHelp(t *testing.T) {
	r := capped(t, chunked, 64*mib)
	perforate(r)
	r.sync()
	assert.Equal(t, &mr.OutOfMemoryError{
		Layer: "pool", Requested: 32 * mib, Limit: 64 * mib,
		Live: 32 * mib, Cached: 32 * mib, LargestFree: 8 * mib, PagingHelps: true,
	}, r.refused(32*mib, r.a))
}

func TestPoolAsksForTheExactSizeWhenAChunkDoesNotFit(t *testing.T) {
	r := newRig(t, chunked, sim.Config{Capacity: 100 * mib}, pool.Options{ChunkSize: 20 * mib})
	direct, l := device.New(r.devs[0]), mr.Layout{Size: 30 * mib}
	p, err := direct.Allocate(l, nil)
	require.NoError(t, err)
	r.take(64*mib, r.a)
	r.take(6*mib, r.a)
	refusal := r.refused(mib, r.a)
	assert.Equal(t, "device", refusal.Layer)
	assert.Equal(t, 70*mib, refusal.Live)
	require.NoError(t, direct.Deallocate(p, l, nil))
}

func TestIdleChunksPayForALargerOne(t *testing.T) {
	r := capped(t, chunked, 8*mib)
	for _, p := range r.takeMany(2, 4*mib, r.a) {
		r.free(p, r.a)
	}
	r.take(8*mib, r.a)
	assert.Equal(t, 1, r.pool.Stats().Retries)
}

func TestAFreeThatWaitsIsLeftToTheWaitFunction(t *testing.T) {
	r := newRig(t, chunked, likeHIP, pool.Options{MaxSize: 8 * mib})
	for _, p := range r.takeMany(2, 4*mib, r.a) {
		r.free(p, r.a)
	}
	release := r.hold(r.b)
	require.ErrorIs(t, r.refused(8*mib, r.a).Wait(cancelled()), context.Canceled)
	require.ErrorIs(t, r.pool.Trim(cancelled(), 0), context.Canceled)
	assert.Zero(t, r.gpu.CallsTo(sim.CallFree))
	release()
	r.await(8*mib, r.a)
}

func TestPressureCallbacksRunUnlockedAndAreBounded(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 4*mib)
		logged := 0
		r.watched = adapt.Log(r.watched, slog.New(slog.NewTextHandler(io.Discard, &slog.HandlerOptions{
			Level:       slog.LevelDebug,
			ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr { logged = r.reserved(); return attr },
		})))
		spare := r.takeMany(2, 2*mib, r.a)[0]
		remove := r.pool.OnPressure(func(size int) bool {
			assert.Equal(t, []int{2 * mib, 4 * mib}, []int{size, r.reserved()})
			r.free(spare, r.a)
			r.trim()
			return true
		})
		r.take(2*mib, r.a)
		assert.Equal(t, 4*mib, logged, "a log handler can read statistics too")
		remove()

		lies := 0
		remove = r.pool.OnPressure(func(int) bool { lies++; return true })
		assert.Nil(t, r.refused(2*mib, r.a).Wait)
		assert.Equal(t, 15, lies)
		remove()

		remove = r.pool.OnPressure(func(int) bool { panic("callback") })
		assert.PanicsWithValue(t, "callback", func() { _, _ = r.pool.Allocate(mr.Layout{Size: mib}, r.a) })
		remove()
		assert.Nil(t, r.refused(mib, r.a).Wait)
	})
}

func TestARequestWaitsForTheChunkThatAnotherIsFetching(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		plain, arrive := host.New(), make(chan struct{})
		l, chunk := mr.Layout{Size: 1000}, mr.Layout{Size: 2 * mib}
		p, err := pool.New(mr.FromFuncs(mr.Funcs[host.Ptr]{
			Alloc: func(int) (host.Ptr, error) { <-arrive; return plain.Allocate(chunk, nil) },
			Free:  func(p host.Ptr) error { return plain.Deallocate(p, chunk, nil) },
		}), pool.Options{MaxSize: chunk.Size})
		require.NoError(t, err)
		var users sync.WaitGroup
		use := func() {
			block, err := p.Allocate(l, nil)
			assert.NoError(t, errors.Join(err, p.Deallocate(block, l, nil)))
		}
		users.Go(use)
		synctest.Wait()

		_, err = p.Allocate(l, nil) // gives up in the end, as it might be the upstream's own callback
		var refusal *mr.OutOfMemoryError
		require.ErrorAs(t, err, &refusal)

		users.Go(use)
		users.Go(use)
		synctest.Wait()
		close(arrive)
		require.NoError(t, refusal.Wait(t.Context()))
		users.Wait()
		assert.NoError(t, p.Close())
	})
}

func TestManyGoroutinesShareATightPool(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 8*mib)
		var users sync.WaitGroup
		for user := range 8 {
			s := r.stream(0)
			users.Go(func() {
				for round := range 200 {
					l := mr.Layout{Size: 1 + (user*200+round)*7919%(128<<10)}
					p, err := mr.AllocateContext(t.Context(), r.watched, l, s)
					if assert.NoError(t, err) {
						assert.NoError(t, s.Device().Driver().Fill(driver.Addr(p), 1, 1, s.Handle()))
						assert.NoError(t, r.watched.Deallocate(p, l, s))
					}
					if round%50 == user {
						assert.NoError(t, r.pool.Trim(t.Context(), 0))
					}
				}
			})
		}
		users.Wait()
	})
}

func TestAFenceThatFailsLosesNothing(t *testing.T) {
	for _, call := range []sim.Call{sim.CallRecord, sim.CallDone, sim.CallWait} {
		eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
			r := capped(t, build, 4*mib)
			release := r.freeBusy(r.take(4*mib, r.a), r.a)
			repair := r.gpu.Inject(sim.Fault{Call: call, Sticky: true})
			s := r.b
			if call == sim.CallDone {
				s = nil
			}
			_, err := r.try(4*mib, s)
			var failure *driver.Error
			require.ErrorAs(t, err, &failure, call)
			repair()
			r.fill(r.take(4*mib, r.b), 1, r.b)
			release()
		})
	}
}

func TestAbsurdRequestsAreRefused(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		r.take(1, r.a)
		for _, l := range []mr.Layout{{Size: 1 << 40}, {Size: 1 << 60}, {Size: 1 << 62}, {Size: 1, Align: 1 << 62}} {
			_, err := r.pool.Allocate(l, r.a)
			assert.ErrorIs(t, err, mr.ErrOutOfMemory, "%+v", l)
		}
	})
}
