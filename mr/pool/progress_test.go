package pool_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pool"
)

// A wait function that returns at once and changes nothing would make AllocateContext spin for ever.
func TestFinishedWorkIsNothingToWaitFor(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 4*mib)
		x := r.takeMany(4, mib, r.a)
		release := r.freeBusy(x[0], r.a)
		r.free(x[2], r.a)
		require.Error(t, r.pool.Trim(cancelled(), 0)) // takes a fence on A
		release()
		r.sync()

		_, err := r.pool.Allocate(mr.Layout{Size: 1, Align: 1 << 62}, r.b)
		assert.ErrorContains(t, err, "must be freed first")
		assert.Nil(t, r.refused(2*mib, r.a).Wait)
	})
}

func TestAStaleAddressWhoseFenceFailsIsNothingToWaitFor(t *testing.T) {
	r := capped(t, paged, 6*mib)
	x := r.takeMany(3, 2*mib, r.a)
	r.freeBusy(x[0], r.a)
	r.free(x[2], r.a)
	r.gpu.Inject(sim.Fault{Call: sim.CallMap})
	_, err := r.try(4*mib, r.a)
	require.Error(t, err)
	defer r.gpu.Inject(sim.Fault{Call: sim.CallDone, Sticky: true})()
	assert.Nil(t, r.refused(4*mib, r.a).Wait)
}

// slowHost is host memory whose calls first run a function, which may refuse them.
func slowHost(beforeAlloc, beforeFree func() error) mr.MemoryResource[host.Ptr] {
	plain, chunk := host.New(), mr.Layout{Size: 2 * mib}
	return mr.FromFuncs(mr.Funcs[host.Ptr]{
		Alloc: func(int) (host.Ptr, error) {
			if err := beforeAlloc(); err != nil {
				return 0, err
			}
			return plain.Allocate(chunk, nil)
		},
		Free: func(p host.Ptr) error { return errors.Join(beforeFree(), plain.Deallocate(p, chunk, nil)) },
	})
}

func TestRequestsThatTheUpstreamRefusesDoNotKeepEachOtherTrying(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const users = 8
		var calls, pleas atomic.Int64
		p, err := pool.New(slowHost(func() error {
			calls.Add(1)
			time.Sleep(time.Millisecond)
			return mr.ErrOutOfMemory
		}, nil), pool.Options{})
		require.NoError(t, err)
		p.OnPressure(func(int) bool { pleas.Add(1); return false })
		var group sync.WaitGroup
		for range users {
			group.Go(func() {
				_, err := mr.AllocateContext(t.Context(), p, mr.Layout{Size: 2 * mib}, nil)
				assert.ErrorIs(t, err, mr.ErrOutOfMemory)
			})
			time.Sleep(time.Millisecond / users)
		}
		group.Wait()
		assert.Equal(t, []int64{users, users}, []int64{calls.Load(), pleas.Load()})
	})
}

// pause takes a moment of a bubble's clock.
func pause() error {
	time.Sleep(time.Millisecond)
	return nil
}

func TestCloseWaitsForAChunkThatIsOnItsWayBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, err := pool.New(slowHost(pause, pause), pool.Options{InitialSize: 2 * mib})
		require.NoError(t, err)
		var trimmer sync.WaitGroup
		defer trimmer.Wait()
		trimmer.Go(func() { assert.NoError(t, p.Trim(t.Context(), 0)) })
		synctest.Wait()
		assert.NoError(t, p.Close())
		assert.Zero(t, p.Stats().Reserved.Current)
	})
}

func TestCloseReportsABlockWhoseChunkIsOnItsWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, err := pool.New(slowHost(pause, pause), pool.Options{})
		require.NoError(t, err)
		l, arrived := mr.Layout{Size: 2 * mib}, make(chan host.Ptr)
		go func() {
			block, _ := p.Allocate(l, nil)
			arrived <- block
		}()
		synctest.Wait()
		assert.ErrorContains(t, p.Close(), "1 live block")
		assert.NoError(t, p.Deallocate(<-arrived, l, nil))
		assert.Zero(t, p.Stats().Reserved.Current)
	})
}
