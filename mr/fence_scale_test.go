package mr_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

// queueOfStreams returns a queue that holds the index of each stream, behind that stream's work.
func queueOfStreams(streams []*mr.Stream) *mr.FenceQueue[int] {
	q := new(mr.FenceQueue[int])
	for i, s := range streams {
		q.Add(must.Get(s.Fence()), i)
	}
	return q
}

func sweptOnce(t *testing.T, q *mr.FenceQueue[int]) (items []int) {
	t.Helper()
	require.NoError(t, q.Sweep(func(item int) { items = append(items, item) }))
	return items
}

func TestOneSweepFindsAnyStreamThatHasBeenSynchronized(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	streams, release := g.BusyStreams(200)
	q := queueOfStreams(streams)
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(len(streams)) {
		release[i]()
		require.NoError(t, streams[i].Synchronize(t.Context()))
		calls := g.Calls()
		require.Equal(t, []int{i}, sweptOnce(t, q))
		require.LessOrEqual(t, g.Calls()-calls, 8)
	}
}

func TestOpenGraphsTakeNoTurnsInASweep(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	s := g.Stream(0)
	var q mr.FenceQueue[int]
	graphs := make([]*mr.Graph, 100)
	for i := range graphs {
		graphs[i] = capture(t, s, func() error { q.Add(must.Get(s.Fence()), i); return nil })
	}
	assert.True(t, q.AllHeld())
	q.Add(must.Get(g.Stream(0).Fence()), -1)
	assert.False(t, q.AllHeld())
	assert.Equal(t, []int{-1}, sweptOnce(t, &q))

	woken := make(chan error)
	go func() { woken <- q.Wait(t.Context()) }()
	require.NoError(t, graphs[70].Close())
	require.NoError(t, <-woken)
	assert.Equal(t, []int{70}, sweptOnce(t, &q))
}

func TestItemsLeaveInTheOrderOfTheirFencesHoweverTheyWereAdded(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	s := g.Stream(0)
	fences, release := make([]mr.Fence, 100), make([]func(), 100)
	for i := range fences {
		release[i], fences[i] = g.Hold(s.Handle()), must.Get(s.Fence())
	}
	var q mr.FenceQueue[int]
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(len(fences)) {
		q.Add(fences[i], i)
	}
	q.Remove(func(i int) bool { return i%2 == 1 })
	for i := 0; i < len(fences); i += 2 {
		release[i]()
		require.NoError(t, fences[i].Wait(t.Context()))
		require.Equal(t, []int{i}, sweptOnce(t, &q))
		release[i+1]()
	}
}

func TestAWaitAsksTheDriverNoMoreOftenWithMoreStreamsOrWaiters(t *testing.T) {
	callsInASecond := func(n int) (calls int) {
		synctest.Test(t, func(t *testing.T) {
			g := testgpu.Polled(t, sim.Config{})
			streams, release := g.BusyStreams(n)
			q := queueOfStreams(streams)
			var waiters sync.WaitGroup
			calls = -g.Calls()
			for range n {
				waiters.Go(func() { assert.NoError(t, q.Waiter()(t.Context())) })
			}
			time.Sleep(time.Second)
			calls += g.Calls()
			release[n/2]()
			waiters.Wait()
		})
		return calls
	}
	assert.LessOrEqual(t, callsInASecond(1000), callsInASecond(40))
}

func TestOneItemWakesAFewWaitersAtOnceAndTheOthersSoonAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 320
		g := testgpu.Polled(t, sim.Config{})
		streams, release := g.BusyStreams(2)
		q := queueOfStreams(streams)
		returned := make(chan error, n)
		for range n {
			go func() { returned <- q.Waiter()(t.Context()) }()
		}
		synctest.Wait()
		release[0]()
		require.NoError(t, streams[0].Synchronize(t.Context()))
		require.Len(t, sweptOnce(t, q), 1)
		synctest.Wait()
		assert.Len(t, returned, 17)
		time.Sleep(n / 16 * time.Millisecond)
		assert.Len(t, returned, n)
	})
}

func TestSomebodyPollsWhicheverWaitersGiveUp(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			g := testgpu.Polled(t, sim.Config{})
			streams, release := g.BusyStreams(2)
			q := queueOfStreams(streams)
			var waiters sync.WaitGroup
			cancels := make([]context.CancelFunc, 60)
			for i := range cancels {
				var ctx context.Context
				ctx, cancels[i] = context.WithCancel(t.Context())
				waiters.Go(func() { _ = q.Wait(ctx) })
				synctest.Wait()
			}
			if seed%2 == 0 { // which wakes them all in vain
				q.Remove(func(i int) bool { return i == 0 })
			}
			order := rand.New(rand.NewPCG(seed, 0)).Perm(len(cancels))
			for _, i := range order[1:] {
				cancels[i]()
			}
			synctest.Wait()
			release[1]()
			start := time.Now()
			time.AfterFunc(time.Second, cancels[order[0]])
			waiters.Wait()
			assert.Less(t, time.Since(start), time.Second)
		})
	}
}

func TestAWaitOnSignalsNoticesAStreamThatIsAddedLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, gpu := mrtest.Device(t)
		var q mr.FenceQueue[int]
		slow, _ := heldFence(t, dev, gpu)
		q.Add(slow, 1)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		woken := make(chan error)
		go func() { woken <- q.Waiter()(ctx) }()
		synctest.Wait()
		quick, release := heldFence(t, dev, gpu)
		q.Add(quick, 2)
		release()
		assert.NoError(t, <-woken)
		assert.NoError(t, ctx.Err())
	})
}

func TestRecordingAUseCostsNoMoreWithManyUses(t *testing.T) {
	const n = 1000
	g := testgpu.Polled(t, sim.Config{})
	streams, release := g.BusyStreams(n)
	var uses mr.Uses
	for round := range 5 {
		for _, s := range streams {
			require.NoError(t, uses.Add(s))
			uses.AddFence(must.Get(s.Fence()))
			if round == 0 { // a use that finishes makes room for just one more
				uses.AddFence(must.Get(g.Stream(0).Fence()))
			}
		}
	}
	assert.Less(t, g.Sim.CallsTo(sim.CallDone), 3*6*n)

	all := must.Get(uses.Fence(nil))
	for _, end := range release[1:] {
		end()
	}
	for _, s := range streams[1:] {
		require.NoError(t, s.Synchronize(t.Context()))
	}
	assert.False(t, done(t, all))
	release[0]()
	assert.NoError(t, all.Wait(t.Context()))
}

func TestAGraphFollowsItsLaunchesOnManyStreams(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	s := g.Stream(0)
	var work mr.Fence
	graph := capture(t, s, func() (err error) { work, err = s.Fence(); return err })
	streams, release := g.BusyStreams(100)
	for i := range 5 * len(streams) {
		if i == 3*len(streams) { // only the later launches on one stream stay behind
			for _, end := range release {
				end()
			}
			release[0] = g.Hold(streams[0].Handle())
		}
		require.NoError(t, graph.Launch(streams[i%len(streams)]))
	}
	require.NoError(t, graph.Close())
	for _, s := range streams[1:] {
		require.NoError(t, s.Synchronize(t.Context()))
	}
	assert.False(t, done(t, work))
	release[0]()
	assert.NoError(t, work.Wait(t.Context()))
}

func TestAGroupAsksAboutFewOfItsGraphsAndALaunchWaitsForEachFreeOnce(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	var group mr.GraphGroup
	s := g.Stream(0)
	streams, _ := g.BusyStreams(100)
	for _, busy := range streams {
		group.Follow(must.Get(busy.Fence()))
	}
	for i, busy := range streams {
		graph := capture(t, s, func() error { group.Join(s, 0, 0); return nil })
		calls := g.Calls()
		require.NoError(t, graph.Launch(busy))
		require.NoError(t, graph.Close())
		require.True(t, group.Active())
		if i > 0 {
			require.Less(t, g.Calls()-calls, 24)
		}
	}
	assert.Len(t, group.Graphs(), len(streams))
	g.Sim.ReleaseAll()
	require.NoError(t, g.Device(0).Synchronize(t.Context()))
	assert.False(t, group.Active())
}

func TestClosingAStreamAsksAboutFewOthers(t *testing.T) {
	g := testgpu.Polled(t, sim.Config{})
	streams, _ := g.BusyStreams(300)
	for _, s := range streams {
		calls := g.Calls()
		require.NoError(t, s.Close())
		require.Less(t, g.Calls()-calls, 10)
	}
}

func TestShortWorkIsNoticedOnTimeBesideALongWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := testgpu.Polled(t, sim.Config{})
		streams, release := g.BusyStreams(2)
		q := queueOfStreams(streams[:1])
		var waiters sync.WaitGroup
		waiters.Go(func() { assert.NoError(t, q.Wait(t.Context())) })
		time.Sleep(time.Minute)

		const work = 300 * time.Microsecond
		start := time.Now()
		q.Add(must.Get(streams[1].Fence()), 1)
		time.AfterFunc(work, release[1])
		require.NoError(t, q.Waiter()(t.Context()))
		assert.LessOrEqual(t, time.Since(start), work+50*time.Microsecond)
		waiters.Wait()
	})
}
