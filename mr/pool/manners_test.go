package pool_test

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

var likeHIPCard = sim.Config{Capacity: 80 * gib, FreeWaits: true, NoPageAlias: true}

func TestWhatCannotFitIsRefusedWithoutFillingTheDevice(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	r.take(40*gib, nil)
	calls, peak := r.gpu.Calls(), r.gpu.Peak(0)
	refusal := r.refused(41*gib, nil)
	assert.Equal(t, []int{40 * gib, 80 * gib}, []int{refusal.Free, refusal.Limit})
	assert.Equal(t, "device", refusal.Layer)
	assert.Equal(t, []int{calls + 1, peak}, []int{r.gpu.Calls(), r.gpu.Peak(0)})
}

func TestIdleMemoryIsUsedBeforeTheDevicesMargin(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, wholeCard, pool.Options{})
		blocks := r.takeMany(70, gib, nil)
		for i := 0; i < len(blocks); i += 2 {
			r.free(blocks[i], nil)
		}
		r.take(10*gib-100*mib, nil)
		assert.LessOrEqual(t, r.gpu.Peak(0), 80*gib-512*mib)

		r.trim()
		r.take(80*gib-r.reserved(), nil) // nothing else will do
		assert.Equal(t, 80*gib, r.gpu.Used(0))
	})
}

func TestAPoolLearnsThatOthersHaveTakenOrFreedMemory(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	r.take(mib, nil)
	theirs := must.Get(mr.Make[byte](device.New(r.devs[0]), 80*gib-10*mib, nil))
	assert.Equal(t, 8*mib, r.refused(20*mib, nil).Free)
	assert.Equal(t, 2*mib, r.reserved())
	assert.Equal(t, 80*gib-10*mib, r.refused(gib, nil).Outside)
	require.NoError(t, theirs.Free())
	r.take(20*mib, nil)
}

// riseInPairs allocates and frees ever larger pairs of blocks, and returns the most that the pool has reserved.
func riseInPairs[P mr.Pointer](r *rig[P]) int {
	for size := 20 * mib; size <= 400*mib; size += 20 * mib {
		for _, p := range r.takeMany(2, size, r.a) {
			r.free(p, r.a)
		}
		r.sync()
	}
	return r.pool.Stats().Reserved.Peak
}

func TestChunksThatRisingSizesHaveMadeUselessGoBack(t *testing.T) {
	for _, config := range []sim.Config{likeHIPCard, {Capacity: 80 * gib}} {
		assert.Less(t, riseInPairs(newRig(t, chunked, config, pool.Options{})), 2*800*mib)
		assert.Less(t, riseInPairs(newRig(t, over(pinned.New), config, pool.Options{})), 2*800*mib)
	}
}

func TestUselessChunksGoBackAfterTheWorkThatTheFreeWouldWaitFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, chunked, likeHIPCard, pool.Options{})
		release := r.hold(r.b)
		for size := 100 * mib; size <= 400*mib; size += 100 * mib {
			r.free(r.take(size, nil), nil)
		}
		synctest.Wait()
		assert.Zero(t, r.gpu.CallsTo(sim.CallFree))
		release()
		r.sync()
		synctest.Wait()
		assert.Less(t, r.reserved(), 1000*mib)
	})
}

func TestTheSoftLimitHoldsOnEveryBacking(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, likeHIPCard, pool.Options{SoftLimit: 700 * mib})
		for size := 300 * mib; size <= 500*mib; size += 25 * mib {
			r.free(r.take(size, r.a), r.a)
			r.sync()
		}
		assert.LessOrEqual(t, r.gpu.Peak(0), 700*mib)
	})
}

func TestAPoolAsksWhatIsFreeBeforeItGrowsFarAhead(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, wholeCard, pool.Options{ChunkSize: gib})
		r.take(40*gib, nil)
		require.NoError(t, r.pool.SetMaxSize(r.reserved()+2*mib))
		r.take(2*mib, nil) // the pool asks here, and then grows by little
		require.NoError(t, r.pool.SetMaxSize(0))
		theirs := must.Get(mr.Make[byte](device.New(r.devs[0]), 40*gib-600*mib, nil))
		r.take(32*mib, nil)
		assert.LessOrEqual(t, r.gpu.Peak(0), 80*gib-512*mib)
		require.NoError(t, theirs.Free())
	})
}

func TestRisingSizesLeaveTheChunksOfACheckpoint(t *testing.T) {
	r := newRig(t, chunked, wholeCard, pool.Options{})
	private := newPrivate(r, pool.PrivateOptions{})
	first := must.Get(mr.Make[byte](private, 100*mib, nil))
	saved := must.Get(private.Checkpoint())
	require.NoError(t, first.Free())
	pairOn(t, private, 120*mib, nil)
	assert.Equal(t, 220*mib, private.Stats().Reserved.Current)
	_, created, err := private.Restore(saved, r.a)
	require.NoError(t, err)
	assert.Len(t, created, 1)
}

func TestARefusalSaysWhenTrimmingAnIdlePrivatePoolWouldHelp(t *testing.T) {
	r := capped(t, paged, 8*mib)
	pairOn(t, newPrivate(r, pool.PrivateOptions{}), 6*mib, nil)
	assert.False(t, r.refused(10*mib, nil).TrimmingHelps)
	assert.True(t, r.refused(8*mib, nil).TrimmingHelps)
	r.trim()
	r.take(8*mib, nil)
}
