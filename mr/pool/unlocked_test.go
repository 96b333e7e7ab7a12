package pool_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

// pairOn allocates a block and frees it.
func pairOn(t *testing.T, r mr.MemoryResource[device.Ptr], size int, s *mr.Stream) {
	p, err := r.Allocate(mr.Layout{Size: size}, s)
	if assert.NoError(t, err) {
		assert.NoError(t, r.Deallocate(p, mr.Layout{Size: size}, s))
	}
}

// Each hook makes its warm calls on the goroutine that is calling the driver, and would deadlock on a held lock.
func TestWarmCallsGoOnDuringEverySlowDriverCall(t *testing.T) {
	callsOf := map[string][]sim.Call{
		"chunks": {sim.CallFreeMemory, sim.CallAlloc, sim.CallFree},
		"pages":  {sim.CallFreeMemory, sim.CallNewPage, sim.CallMap, sim.CallGrant, sim.CallUnmap, sim.CallReleasePage},
	}
	for name, build := range map[string]maker[device.Ptr]{"chunks": chunked, "pages": paged} {
		for _, config := range []sim.Config{{}, likeHIP} {
			dev, _, hooked := openHooked(t, config)
			p, s := must.Get(build(dev, pool.Options{})), must.Get(dev.NewStream())
			kept := must.Get(mr.Make[byte](p, kib, s))
			warmCalls := 0
			during := func(calls []sim.Call, step func()) {
				pairOn(t, p, kib, s)
				for _, call := range calls {
					hooked.once(call, func() {
						pairOn(t, p, kib, s)
						assert.Positive(t, p.Stats().Reserved.Current)
						warmCalls++
					})
				}
				before := warmCalls
				step()
				assert.Equal(t, len(calls), warmCalls-before, name)
			}
			during(callsOf[name], func() {
				pairOn(t, p, 40*gib, nil)
				require.NoError(t, p.Trim(t.Context(), 0))
			})
			if name == "pages" {
				hole, wall := must.Get(mr.Make[byte](p, gib, nil)), must.Get(mr.Make[byte](p, 4*mib, nil))
				require.NoError(t, errors.Join(hole.Free(), p.SetMaxSize(3*gib/2)))
				during([]sim.Call{sim.CallUnmap, sim.CallMap}, func() { pairOn(t, p, 5*gib/4, nil) })
				assert.Positive(t, p.Stats().Moved)
				require.NoError(t, wall.Free())
			}
			require.NoError(t, errors.Join(kept.Free(), p.Close()))
		}
	}
}

func TestTrimStopsWhenItsContextEndsAndLosesNothing(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		dev, gpu, hooked := openHooked(t, sim.Config{})
		p := must.Get(build(dev, pool.Options{}))
		var buffers []*mr.Buffer[byte, device.Ptr]
		for range 40 {
			buffers = append(buffers, must.Get(mr.Make[byte](p, 256*mib, nil)))
		}
		for _, b := range buffers {
			require.NoError(t, b.Free())
		}
		before := gpu.Used(0)
		require.ErrorIs(t, p.Trim(cancelled(), 0), context.Canceled)
		assert.Equal(t, before, gpu.Used(0))

		ctx, cancel := context.WithCancel(t.Context())
		hooked.once(sim.CallFree, cancel)
		hooked.once(sim.CallReleasePage, cancel)
		require.ErrorIs(t, p.Trim(ctx, 0), context.Canceled)
		assert.Equal(t, 1, gpu.CallsTo(sim.CallFree)+gpu.CallsTo(sim.CallReleasePage))
		assert.Equal(t, gpu.Used(0), p.Stats().Cached)
		require.NoError(t, errors.Join(p.Check(), p.Close()))
	})
}

func TestTrimHeedsItsContextInAFreeThatWaitsForUnseenWork(t *testing.T) {
	dev, gpu, hooked := openHooked(t, likeHIP)
	p := must.Get(pool.New(device.New(dev), pool.Options{InitialSize: 2 * mib}))
	ctx, cancel := context.WithCancel(t.Context())
	resumed := make(chan struct{})
	hooked.once(sim.CallFree, func() { cancel(); <-resumed })
	require.ErrorIs(t, p.Trim(ctx, 0), context.Canceled)
	close(resumed)
	require.NoError(t, p.Close())
	assert.Zero(t, gpu.Used(0))
}

func TestGoroutinesThatMissTogetherShareOneGrowth(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		synctest.Test(t, func(t *testing.T) {
			dev, gpu, hooked := openHooked(t, sim.Config{})
			p := must.Get(build(dev, pool.Options{}))
			resumeChunk, resumePiece := hooked.stall(sim.CallAlloc), hooked.stall(sim.CallNewPage)
			var group sync.WaitGroup
			buffers := make([]*mr.Buffer[byte, device.Ptr], 32)
			for i := range buffers {
				group.Go(func() { buffers[i] = must.Get(mr.Make[byte](p, 32*kib, must.Get(dev.NewStream()))) })
			}
			synctest.Wait()
			resumeChunk()
			resumePiece()
			group.Wait()
			assert.Equal(t, 1, gpu.CallsTo(sim.CallAlloc)+gpu.CallsTo(sim.CallNewPage))
			for _, b := range buffers {
				require.NoError(t, b.Free())
			}
			require.NoError(t, p.Close())
		})
	})
}

// The clock is the bubble's, so the times are exact.
func TestAllocateContextKeepsItsDeadlineBehindAnotherGrowth(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		synctest.Test(t, func(t *testing.T) {
			dev, _, hooked := openHooked(t, sim.Config{})
			p := must.Get(build(dev, pool.Options{MaxSize: 2 * mib}))
			resumeChunk, resumePiece := hooked.stall(sim.CallAlloc), hooked.stall(sim.CallNewPage)
			var group sync.WaitGroup
			group.Go(func() { pairOn(t, p, kib, nil) })
			synctest.Wait()

			const patience = 50 * time.Millisecond
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			start := time.Now()
			_, err := mr.AllocateContext(ctx, p, mr.Layout{Size: kib}, nil)
			require.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Equal(t, patience, time.Since(start))

			group.Go(func() { pairOn(t, p, kib, nil) }) // a plain Allocate cannot try again, so it waits longer
			time.Sleep(time.Second)
			resumeChunk()
			resumePiece()
			group.Wait()
			require.NoError(t, p.Close())
		})
	})
}

func TestAPeerThatIsAddedDuringAGrowthReachesIt(t *testing.T) {
	for _, call := range []sim.Call{sim.CallNewPage, sim.CallMap, sim.CallGrant} {
		dev, _, hooked := openHooked(t, sim.Config{Devices: 2})
		peer := must.Get(mr.OpenDriver(hooked, 1))
		p, far := must.Get(pool.NewPaged(dev, pool.Options{})), must.Get(peer.NewStream())
		var granting sync.WaitGroup
		hooked.once(call, func() {
			granting.Go(func() { assert.NoError(t, p.GrantPeer(peer)) })
			if call == sim.CallNewPage { // during the other calls, the grant waits its turn
				granting.Wait()
			}
		})
		block := must.Get(p.Allocate(mr.Layout{Size: 64 * mib}, nil))
		granting.Wait()
		require.NoError(t, peer.Driver().Fill(driver.Addr(block), 1, 64*mib, far.Handle()))
		require.NoError(t, errors.Join(far.Synchronize(t.Context()), mr.Free(p, block, nil), p.Close(), peer.Close()))
	}
}

func TestGoroutinesGrowMoveAndTrimOnePagedPool(t *testing.T) {
	for _, config := range []sim.Config{{}, likeHIP} {
		config.Capacity = 16 * gib
		r := newRig(t, paged, config, pool.Options{InitialSize: 300 * mib})
		require.NoError(t, r.pool.SetMaxSize(400*mib))
		var group sync.WaitGroup
		for seed := range uint64(6) {
			s, random := r.stream(0), rand.New(rand.NewPCG(seed, 0))
			group.Go(func() {
				for range 150 {
					l := mr.Layout{Size: 1 + random.IntN(1<<(20+random.IntN(8)))}
					p, err := mr.AllocateContext(t.Context(), r.watched, l, s)
					if err != nil {
						assert.ErrorIs(t, err, mr.ErrOutOfMemory)
						continue
					}
					for _, at := range []device.Ptr{p, p + device.Ptr(l.Size-1)} {
						assert.NoError(t, s.Device().Driver().Fill(driver.Addr(at), 1, 1, s.Handle()))
					}
					if runtime.Gosched(); random.IntN(20) == 0 {
						assert.NoError(t, r.pool.Trim(t.Context(), 200*mib))
					}
					assert.NoError(t, r.watched.Deallocate(p, l, s))
				}
			})
		}
		group.Wait()
		assert.LessOrEqual(t, r.gpu.Peak(0), 400*mib)
	}
}

// slowTrim starts a trim of a paged pool of 100 idle pieces at its cap. Each piece takes a millisecond to release.
func slowTrim(t *testing.T, keep int) (p *pool.Pool[device.Ptr], finish func()) {
	dev, _, hooked := openHooked(t, sim.Config{})
	p = must.Get(pool.NewPaged(dev, pool.Options{InitialSize: 200 * mib, MaxSize: 200 * mib}))
	var slowly func()
	slowly = func() {
		time.Sleep(time.Millisecond) // on the bubble's clock
		hooked.once(sim.CallReleasePage, slowly)
	}
	hooked.once(sim.CallReleasePage, slowly)
	var trimming sync.WaitGroup
	trimming.Go(func() { assert.NoError(t, p.Trim(t.Context(), keep)) })
	synctest.Wait()
	return p, func() {
		trimming.Wait()
		assert.NoError(t, p.Close())
	}
}

func TestARequestThatFitsIsNotRefusedDuringALongTrim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, finish := slowTrim(t, 0)
		defer finish()
		pairOn(t, p, 150*mib, nil)
	})
}

func TestATrimFinishesWhatAnotherHasBegun(t *testing.T) {
	for _, keep := range []int{0, 100 * mib} {
		synctest.Test(t, func(t *testing.T) {
			p, finish := slowTrim(t, keep)
			defer finish()
			assert.ErrorIs(t, p.Trim(cancelled(), keep), context.Canceled)
			assert.NoError(t, p.Trim(t.Context(), keep))
			assert.Equal(t, keep, p.Stats().Reserved.Current)
		})
	}
}

// A private pool asks its upstream on the nil stream, which knows nothing of the caller's context.
func TestAllocateContextKeepsItsDeadlineBehindAGrowthOfThePoolBelow(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		synctest.Test(t, func(t *testing.T) {
			dev, _, hooked := openHooked(t, sim.Config{})
			below := must.Get(build(dev, pool.Options{MaxSize: 2 * mib}))
			private := must.Get(pool.NewPrivate(below, pool.PrivateOptions{}))
			resumeChunk, resumePiece := hooked.stall(sim.CallAlloc), hooked.stall(sim.CallNewPage)
			var group sync.WaitGroup
			group.Go(func() { pairOn(t, below, kib, nil) })
			synctest.Wait()

			const patience = 100 * time.Millisecond
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			start := time.Now()
			_, err := mr.AllocateContext(ctx, private, mr.Layout{Size: kib}, must.Get(dev.NewStream()))
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Equal(t, patience, time.Since(start))
			resumeChunk()
			resumePiece()
			group.Wait()
			require.NoError(t, errors.Join(private.Close(), below.Close()))
		})
	})
}
