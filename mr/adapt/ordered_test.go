package adapt_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func closedAtEnd(t *testing.T, o *adapt.Ordered[device.Ptr]) *adapt.Ordered[device.Ptr] {
	t.Cleanup(func() { assert.NoError(t, o.Close()) })
	return o
}

func TestStreamOrderedFreesOnceTheWorkIsDone(t *testing.T) {
	k := newKit(t, sim.Config{Capacity: 2 * oneMiB})
	o := closedAtEnd(t, adapt.StreamOrdered(device.New(k.dev)))
	slow, quick := take(t, o, oneMiB, k.a), take(t, o, oneMiB, k.b)
	k.hold(k.a)
	release := k.hold(k.b)
	k.fill(slow, oneMiB, 1, k.a)
	give(t, o, slow, oneMiB, k.a)
	give(t, o, quick, oneMiB, k.b)
	assert.ErrorIs(t, o.Deallocate(slow, bytesOf(oneMiB), k.a), mr.ErrInvalidPointer)
	assert.ErrorIs(t, o.UseOn(slow, k.b), mr.ErrInvalidPointer)
	stats := o.Stats()
	assert.Equal(t, []int{0, 0, 2 * oneMiB}, []int{stats.Blocks.Current, stats.Live.Current, stats.Pending})
	assert.Nil(t, refusalOf(t, o, 3*oneMiB, k.b).Wait, "it could never fit")

	refusal := refusalOf(t, o, oneMiB, k.b)
	assert.Equal(t, 2*oneMiB, refusal.Pending)
	release()
	require.NoError(t, refusal.Wait(t.Context()), "the stream that is still held is not waited for")
	assert.Equal(t, oneMiB, k.gpu.Used(0))

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, mr.Trim(cancelled, o, 0), context.Canceled)
	assert.NoError(t, mr.Trim(t.Context(), o, oneMiB))
}

func TestStreamOrderedAvoidsAFreeThatWaitsForTheDevice(t *testing.T) {
	k := newKit(t, sim.Config{FreeWaits: true})
	o := closedAtEnd(t, adapt.StreamOrdered(adapt.Limit(device.New(k.dev), 2*oneMiB)))
	release := k.hold(k.b)
	give(t, o, take(t, o, oneMiB, k.a), oneMiB, k.a)
	k.sync(k.a)
	give(t, o, take(t, o, oneMiB, nil), oneMiB, nil)
	assert.NotNil(t, refusalOf(t, o, oneMiB, k.a).Wait)
	assert.Equal(t, 2*oneMiB, o.Stats().Pending)
	assert.Zero(t, k.gpu.CallsTo(sim.CallFree))
	release()
	p, err := mr.AllocateContext(t.Context(), o, bytesOf(2*oneMiB), k.a)
	require.NoError(t, err)
	give(t, o, p, 2*oneMiB, k.a)
}

func TestMarkedBlockIsReusedOnlyAfterAllItsStreams(t *testing.T) {
	k := newKit(t, sim.Config{})
	require.NoError(t, k.pool.SetMaxSize(2*oneMiB))
	o := closedAtEnd(t, adapt.MultiStream(k.pool))
	p := take(t, o, 2*oneMiB, k.a)
	require.NoError(t, k.b.WaitStream(k.a))
	require.NoError(t, o.UseOn(p+oneKiB, k.b))
	require.NoError(t, o.UseOn(p, k.b))
	release := k.hold(k.b)
	k.fill(p, 2*oneMiB, 1, k.b)
	give(t, o, p, 2*oneMiB, k.a)
	k.sync(k.a) // it was not made to wait
	_, live := mr.Lookup(o, p)
	assert.False(t, live)
	assert.NotNil(t, refusalOf(t, o, oneMiB, k.a).Wait)
	release()
	p, err := mr.AllocateContext(t.Context(), o, bytesOf(2*oneMiB), k.a)
	require.NoError(t, err)
	k.fill(p, 2*oneMiB, 2, k.a)
	give(t, o, p, 2*oneMiB, k.a)
}

func TestMarkOnTheFreeingStreamCostsNoEvent(t *testing.T) {
	k := newKit(t, sim.Config{})
	failing := true
	o := closedAtEnd(t, adapt.MultiStream(failingFrees(k.pool, &failing)))
	marked, plain := take(t, o, oneKiB, k.a), take(t, o, oneKiB, k.a)
	calls := k.gpu.Calls()
	assert.NoError(t, o.UseOn(0, k.b))
	assert.NoError(t, o.UseOn(marked, nil))
	assert.NoError(t, o.UseOn(marked, k.a))
	assert.ErrorIs(t, o.UseOn(256, k.a), mr.ErrInvalidPointer)
	assert.ErrorIs(t, o.Deallocate(marked, bytesOf(oneKiB), k.a), errOnPurpose)
	failing = false
	require.NoError(t, mr.Free(o, plain, k.a))
	give(t, o, marked, oneKiB, k.a)
	assert.Equal(t, calls, k.gpu.Calls())
}

func TestLongLivedBlockForgetsFinishedStreams(t *testing.T) {
	k := newKit(t, sim.Config{})
	o := closedAtEnd(t, adapt.MultiStream(k.pool))
	weights, busy := take(t, o, oneKiB, k.a), mrtest.Stream(t, k.dev)
	k.hold(busy)
	require.NoError(t, o.UseOn(weights, busy))
	require.NoError(t, busy.Close())
	for range 100 {
		s := mrtest.Stream(t, k.dev)
		require.NoError(t, o.UseOn(weights, s))
		require.NoError(t, s.Close())
		k.sync(s)
	}
	give(t, o, weights, oneKiB, k.a)
	k.sync(k.a)
	assert.Equal(t, oneKiB, o.Stats().Pending, "the unfinished one is remembered")
}

func TestMarkOnAVolatileStreamTakesItsFenceAtOnce(t *testing.T) {
	k := newKit(t, sim.Config{})
	o := closedAtEnd(t, adapt.MultiStream(k.pool))
	wrapper, err := k.dev.WrapStream(k.b.Handle(), mr.WrapOptions{})
	require.NoError(t, err)
	p := take(t, o, oneKiB, k.a)
	k.hold(k.b)
	require.NoError(t, o.UseOn(p, wrapper))
	require.NoError(t, wrapper.Close())
	assert.ErrorIs(t, o.UseOn(p, wrapper), mr.ErrClosed)
	give(t, o, p, oneKiB, k.a)
	k.sync(k.a)
	assert.Equal(t, oneKiB, o.Stats().Pending)
}

func TestBlockMarkedInACaptureIsHeldUntilTheGraphCloses(t *testing.T) {
	k := newKit(t, sim.Config{Capacity: oneMiB})
	o := adapt.StreamOrdered(device.New(k.dev))
	p := take(t, o, oneMiB, k.a)
	graph, err := k.a.Capture(func() error { return o.UseOn(p, k.a) })
	require.NoError(t, err)
	give(t, o, p, oneMiB, k.a)
	assert.Nil(t, refusalOf(t, o, oneMiB, k.a).Wait)
	assert.ErrorIs(t, o.Close(), mr.ErrCapturing)
	assert.Equal(t, oneMiB, k.gpu.Used(0))
	require.NoError(t, graph.Close())
	require.NoError(t, o.Close())
	assert.Zero(t, k.gpu.Used(0))
}

func TestFreeThatWasPutOffAndFailsIsReportedAndRetried(t *testing.T) {
	k := newKit(t, sim.Config{})
	failing := true
	o := closedAtEnd(t, adapt.StreamOrdered(opaque{failingFrees(device.New(k.dev), &failing)}))
	p := take(t, o, oneMiB, k.a)
	k.gpu.Inject(sim.Fault{Call: sim.CallRecord})
	require.Error(t, o.Deallocate(p, bytesOf(oneMiB), k.a))
	assert.Equal(t, oneMiB, o.Stats().Live.Current)

	require.NoError(t, mr.Free(o, p, k.a))
	k.sync(k.a)
	assert.Equal(t, oneMiB, o.Stats().Pending)
	failing = false
	assert.ErrorIs(t, o.Trim(t.Context(), 0), errOnPurpose)
	assert.Zero(t, k.gpu.Used(0))
}

func TestClosedStreamOrderedReportsLiveBlocksAndStillFreesThem(t *testing.T) {
	k := newKit(t, sim.Config{})
	o := adapt.StreamOrdered(device.New(k.dev))
	p := take(t, o, oneMiB, k.a)
	assert.ErrorContains(t, o.Close(), "1 MiB still live")
	_, err := o.Allocate(bytesOf(1), k.a)
	assert.ErrorIs(t, err, mr.ErrClosed)
	k.fill(p, oneMiB, 1, k.a)
	give(t, o, p, oneMiB, k.a)
	assert.Zero(t, k.gpu.Used(0))
}

func TestClosedMultiStreamReportsItsOwnLiveBlocksOnly(t *testing.T) {
	k := newKit(t, sim.Config{})
	busy, idle := adapt.MultiStream(k.pool), adapt.MultiStream(k.pool)
	p := take(t, busy, oneMiB, k.a)
	give(t, idle, take(t, idle, oneKiB, k.a), oneKiB, k.a)
	assert.NoError(t, idle.Close())
	assert.ErrorContains(t, busy.Close(), "1 MiB still live")
	give(t, busy, p, oneMiB, k.a)
}

// waitsForDevice is a pool that claims to free as a base resource on CUDA does.
type waitsForDevice struct{ *pool.Pool[device.Ptr] }

func (waitsForDevice) Properties() mr.Properties { return mr.Properties{FreeWaits: mr.WaitsForDevice} }

func TestBacklogIsBoundedWhereTheFreeWaitsForTheDevice(t *testing.T) {
	for size, bound := range map[int]int{256 * oneMiB: 4, 256: 1 << 14} {
		dev, err := mr.OpenDriver(sim.New(sim.Config{FreeWaits: true}), 0)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, dev.Close()) })
		p := poolOver(t, device.New(dev), pool.Options{}) // quicker than the simulator's own blocks
		o := closedAtEnd(t, adapt.StreamOrdered[device.Ptr](waitsForDevice{p}))
		for range bound {
			give(t, o, take(t, o, size, nil), size, nil)
		}
		assert.ErrorContains(t, refusalOf(t, o, size, nil), "waiting would help")
		require.NoError(t, bufferOf(t, o, size, nil).Free())
		assert.Equal(t, bound, p.Stats().Blocks.Peak)
		assert.Equal(t, size, o.Stats().Pending)
	}
}

func TestWaitForAFreeThatWaitsForTheDeviceCanBeCancelled(t *testing.T) {
	k := newKit(t, sim.Config{FreeWaits: true, Capacity: oneMiB})
	o := closedAtEnd(t, adapt.StreamOrdered(device.New(k.dev)))
	give(t, o, take(t, o, oneMiB, nil), oneMiB, nil)
	k.hold(k.b)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, refusalOf(t, o, oneMiB, k.a).Wait(cancelled), context.Canceled)
	assert.ErrorIs(t, o.Trim(cancelled, 0), context.Canceled)
}

func TestBlockMarkedInACaptureOutlastsALaunchOnAnotherStream(t *testing.T) {
	k := newKit(t, sim.Config{})
	o := closedAtEnd(t, adapt.MultiStream(k.pool))
	p := take(t, o, oneKiB, k.a)
	graph, err := k.a.Capture(func() error { return errors.Join(k.view(p, oneKiB).Fill(1, k.a), o.UseOn(p, k.a)) })
	require.NoError(t, err)
	k.hold(k.b)
	require.NoError(t, errors.Join(graph.Launch(k.b), graph.Close()))
	give(t, o, p, oneKiB, k.a)
	k.sync(k.a)
	assert.Equal(t, oneKiB, o.Stats().Pending)
}

func TestOrderedPassesThroughOnlyWhileItHasNothingToAdd(t *testing.T) {
	dev, _ := mrtest.Device(t)
	s, p := mrtest.Stream(t, dev), must.Get(pool.New(device.New(dev), pool.Options{}))
	all, marked := adapt.StreamOrdered(p), adapt.MultiStream(p)
	assert.False(t, marked.PassesThrough(), "it counts live bytes")
	all.SkipLiveCheck()
	marked.SkipLiveCheck()
	assert.False(t, all.PassesThrough())

	block := must.Get(marked.Allocate(mr.Layout{Size: 1}, s))
	assert.True(t, marked.PassesThrough())
	require.NoError(t, marked.UseOn(block, s))
	assert.False(t, marked.PassesThrough())
	require.NoError(t, mr.Free(marked, block, s))
	assert.True(t, marked.PassesThrough())
	require.NoError(t, errors.Join(marked.Close(), p.Close()))
	assert.False(t, marked.PassesThrough())
}
