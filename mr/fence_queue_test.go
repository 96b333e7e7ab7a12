package mr_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func swept(t *testing.T, q *mr.FenceQueue[int]) (items []int) {
	t.Helper()
	require.NoError(t, q.SweepAll(func(item int) { items = append(items, item) }))
	return items
}

// heldFence returns a fence on a new stream that is held until release is called.
func heldFence(t *testing.T, dev *mr.Device, gpu *sim.GPU) (f mr.Fence, release func()) {
	s := mrtest.Stream(t, dev)
	release = gpu.Hold(s.Handle())
	return must.Get(s.Fence()), release
}

func TestASweepPollsAFewStreamsAndReachesEachInTurn(t *testing.T) {
	const streams = 100
	dev, gpu := mrtest.Device(t)
	var q mr.FenceQueue[int]
	var releaseLast func()
	for i := range streams {
		var f mr.Fence
		f, releaseLast = heldFence(t, dev, gpu)
		q.Add(f, i)
	}
	releaseLast()
	var items []int
	for sweeps := 0; items == nil; sweeps++ {
		require.Less(t, sweeps, streams)
		polls := gpu.CallsTo(sim.CallDone)
		require.NoError(t, q.Sweep(func(item int) { items = append(items, item) }))
		require.LessOrEqual(t, gpu.CallsTo(sim.CallDone)-polls, 9)
	}
	assert.Equal(t, []int{streams - 1}, items)
	assert.Equal(t, streams-1, q.Len())
}

func TestAnItemWaitsForEveryPartOfItsFenceAndHoldsUpNoOther(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	first, releaseFirst := heldFence(t, dev, gpu)
	second, releaseSecond := heldFence(t, dev, gpu)
	var uses mr.Uses
	uses.AddFence(first)
	uses.AddFence(second)
	g := capture(t, s, func() error { return uses.Add(s) })
	var q mr.FenceQueue[int]
	q.Add(must.Get(uses.Fence(nil)), 1)
	assert.Nil(t, q.Waiter(), "nothing can wait for an open graph")
	q.Add(first, 2)

	releaseFirst()
	assert.Equal(t, []int{2}, swept(t, &q))
	require.NoError(t, g.Close())
	assert.Empty(t, swept(t, &q))
	wait := q.Waiter()
	releaseSecond()
	require.NoError(t, wait(t.Context()))
	assert.Equal(t, []int{1}, swept(t, &q))
}

func TestALostDevicesFencesAreCompleteOnlyForReuse(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	f, _ := heldFence(t, dev, gpu)
	var q mr.FenceQueue[int]
	q.Add(f, 1)
	gpu.Inject(sim.Fault{Lost: true})
	assert.Equal(t, []int{1}, swept(t, &q))
	assert.ErrorIs(t, f.Wait(t.Context()), mr.ErrDeviceLost)
}

func TestOneCallerPollsForAllWhoWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, gpu := mrtest.Device(t)
		f, release := heldFence(t, dev, gpu)
		var q mr.FenceQueue[int]
		q.Add(f, 1)
		first, giveUp := context.WithCancel(t.Context())
		var waiters sync.WaitGroup
		waiters.Go(func() { assert.True(t, errors.Is(q.Waiter()(first), context.Canceled)) })
		synctest.Wait()
		calls := gpu.Calls()
		for range 100 {
			waiters.Go(func() { assert.NoError(t, q.Waiter()(t.Context())) })
		}
		synctest.Wait()
		assert.Equal(t, calls, gpu.Calls())
		giveUp() // another takes over
		synctest.Wait()
		release()
		waiters.Wait()
	})
}
