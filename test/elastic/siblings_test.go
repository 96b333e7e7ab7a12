package elastic

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/margin"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

type closable interface {
	resource
	io.Closer
}

// eachPair runs a test for each kind of pool that has memory to give, and each that needs it, on a device of 256 MiB.
func eachPair(t *testing.T, test func(r *rig, giver, taker resource)) {
	kinds := map[string]func(*mr.Device) closable{
		"pages":   func(dev *mr.Device) closable { return must.Get(pool.NewPaged(dev, pool.Options{})) },
		"chunks":  func(dev *mr.Device) closable { return must.Get(pool.New(device.New(dev), pool.Options{})) },
		"async":   func(dev *mr.Device) closable { return must.Get(device.NewAsync(dev, device.AsyncOptions{})) },
		"caching": func(dev *mr.Device) closable { return must.Get(caching.New(dev, caching.Options{})) },
	}
	for giver, newGiver := range kinds {
		for taker, newTaker := range kinds {
			t.Run(giver+" to "+taker, func(t *testing.T) {
				r := newRig(t, sim.Config{Capacity: 256 * mib, FreeWaits: true}, pool.Options{})
				other := must.Get(mr.OpenDriver(r.gpu, 0)) // as another library would
				r.atEnd(other.Close)
				from, to := newGiver(r.dev), newTaker(other)
				r.atEnd(from.Close)
				r.atEnd(to.Close)
				test(r, from, to)
			})
		}
	}
}

func TestPoolsGiveEachOtherTheirIdleMemory(t *testing.T) {
	eachPair(t, func(r *rig, giver, taker resource) {
		for _, from := range []resource{giver, taker, giver} {
			require.NoError(r, r.filled(from, 200*mib, 1).Free())
			r.sync()
		}
		if strings.Contains(r.Name(), "chunks_to") { // their free waits for the device, which Allocate may not
			return
		}
		l := mr.Layout{Size: 200 * mib}
		p, err := taker.Allocate(l, r.b)
		require.NoError(r, err, "memory that is idle takes no wait")
		require.NoError(r, taker.Deallocate(p, l, r.b))
	})
}

func TestAPoolWaitsForASiblingsQueuedWork(t *testing.T) {
	eachPair(t, func(r *rig, giver, taker resource) {
		b, release := r.make(giver, 200*mib, r.a), r.hold(r.a)
		require.NoError(r, errors.Join(b.Fill(1, r.a), b.Free()))
		_, err := taker.Allocate(mr.Layout{Size: 200 * mib}, r.b)
		require.ErrorIs(r, err, mr.ErrOutOfMemory)
		r.requireWaits(func(ctx context.Context) error {
			_, err := mr.MakeContext[byte](ctx, taker, 200*mib, r.b)
			return err
		})
		release()
		r.make(taker, 200*mib, r.b)
	})
}

func TestASiblingsLiveMemoryEndsInARefusal(t *testing.T) {
	eachPair(t, func(r *rig, giver, taker resource) {
		r.make(giver, 150*mib, r.a)
		require.NoError(r, r.make(giver, 20*mib, r.a).Free())
		_, err := mr.Make[byte](taker, 150*mib, r.b)
		require.ErrorIs(r, err, mr.ErrOutOfMemory)
	})
}

func TestGrowthAndAWakeTakeASiblingsIdleMemoryToo(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, pool.Options{})
	sibling := r.paged(pool.Options{})
	cache := r.growable(r.pool, 0, gib, r.a)
	for _, step := range []func(){func() { r.resize(cache, 200*mib, r.a); r.sleep() }, r.wake} {
		require.NoError(t, r.filled(sibling, 200*mib, 1).Free())
		step()
	}
	r.resize(cache, 0, r.a)
	r.filled(sibling, 200*mib, 1)
}

func TestASiblingsIdleMemoryIsTakenBeforeTheMargin(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 16 * gib}, pool.Options{})
	r.paged(pool.Options{InitialSize: 8 * gib})
	r.make(r.pool, 8*gib-16*mib, r.a)
	assert.GreaterOrEqual(t, must.Get(r.dev.FreeMemory()), margin.Of(r.dev.Info()))
}

func TestAPoolAtItsOwnCapLeavesItsSiblingsAlone(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, pool.Options{MaxSize: 16 * mib})
	sibling := r.paged(pool.Options{InitialSize: 128 * mib})
	r.make(r.pool, 12*mib, r.a)
	_, err := mr.Make[byte](r.pool, 12*mib, r.a)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.Equal(t, 128*mib, sibling.Stats().Reserved.Current)
}

func TestALastResortIsAskedOnlyForWhatOthersCannotGive(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, pool.Options{})
	costly, sibling := r.make(device.New(r.dev), 100*mib, nil), r.paged(pool.Options{InitialSize: 100 * mib})
	defer r.dev.AddReclaimer(&mr.Reclaimer{
		LastResort: true,
		Spare:      func() int { return int(min(costly.Ptr(), 100*mib)) },
		Reclaim:    func(context.Context, int) error { return costly.Free() },
	})()
	_, err := mr.Make[byte](r.pool, 300*mib, r.a)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	r.make(r.pool, 120*mib, r.a)
	assert.NotZero(t, costly.Ptr())
	r.make(r.pool, 120*mib, r.a)
	assert.Zero(t, costly.Ptr())
	assert.Zero(t, sibling.Stats().Reserved.Current)
}

func TestAReclaimerThatGivesNothingEndsTheWait(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, pool.Options{})
	r.make(device.New(r.dev), 200*mib, nil)
	for _, failure := range []error{nil, io.ErrClosedPipe} {
		remove := r.dev.AddReclaimer(&mr.Reclaimer{
			Spare: func() int { return gib }, Reclaim: func(context.Context, int) error { return failure },
		})
		_, err := mr.Make[byte](r.pool, 200*mib, r.a)
		require.ErrorIs(t, err, mr.ErrOutOfMemory)
		assert.True(t, failure == nil || errors.Is(err, failure))
		remove()
	}
}

func TestASiblingGetsWhatCachingHasPutOff(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, pool.Options{})
	a := must.Get(caching.New(r.dev, caching.Options{}))
	r.atEnd(a.Close)
	p, release := must.Get(a.Allocate(mr.Layout{Size: 200 * mib}, r.a)), r.hold(r.b)
	require.NoError(t, errors.Join(a.UseOn(p, r.b), a.Free(p, r.a)))
	release()
	r.sync()
	r.make(r.pool, 200*mib, r.a)
}

func TestAHopelessRequestLeavesSiblingsAlone(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: gib}, pool.Options{})
	other := r.paged(pool.Options{InitialSize: 500 * mib})
	_, err := mr.Make[byte](r.pool, 100*gib, r.a)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.Equal(t, 500*mib, other.Stats().Reserved.Current)
}

func TestPoolsThatFitTogetherSettle(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 8 * gib}, pool.Options{})
	pools := []resource{r.pool, r.paged(pool.Options{})}
	round := func() {
		for _, p := range pools {
			require.NoError(t, r.make(p, 4000*mib, r.a).Free())
			r.sync()
		}
	}
	round()
	round()
	before := r.gpu.Calls()
	round()
	assert.LessOrEqual(t, r.gpu.Calls()-before, 20)
}
