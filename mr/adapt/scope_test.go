package adapt_test

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func ended(t *testing.T, scope *adapt.Scope[device.Ptr]) adapt.Leftovers {
	t.Helper()
	left, err := scope.End()
	require.NoError(t, err)
	return left
}

func TestScopeFreesBehindQueuedWorkWithoutWaiting(t *testing.T) {
	for name, closeStreams := range map[string]func(k kit){
		"both open":           func(kit) {},
		"the scope's closed":  func(k kit) { require.NoError(t, k.a.Close()) },
		"the other is closed": func(k kit) { require.NoError(t, k.b.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			k := newKit(t, sim.Config{})
			scope := adapt.NewScope(k.pool, k.a)
			k.hold(k.a)
			k.hold(k.b)
			k.fill(take(t, scope, oneKiB, k.a), oneKiB, 1, k.a)
			k.fill(take(t, scope, oneKiB, nil), oneKiB, 2, k.a)
			k.fill(take(t, scope, oneKiB, k.b), oneKiB, 3, k.b)
			give(t, scope, take(t, scope, oneKiB, k.a), oneKiB, k.a)
			closeStreams(k)
			assert.Equal(t, adapt.Leftovers{Blocks: 3, Bytes: 3 * oneKiB}, ended(t, scope))
			assert.Zero(t, k.pool.Stats().Live.Current)
			assert.Zero(t, ended(t, scope))
		})
	}
}

func TestScopeEndsAfterItsStreamsHaveClosed(t *testing.T) {
	k := newKit(t, sim.Config{})
	r := k.pool
	withStream, without := adapt.NewScope(r, k.a), adapt.NewScope(r, nil)
	k.fill(take(t, withStream, oneKiB, k.b), oneKiB, 1, k.b)
	k.fill(take(t, without, oneKiB, k.b), oneKiB, 1, k.b)
	require.NoError(t, k.a.Close())
	require.NoError(t, k.b.Close())
	assert.Equal(t, 1, ended(t, without).Blocks)
	assert.Equal(t, 1, ended(t, withStream).Blocks)
}

func TestEndedScopeRefusesStragglers(t *testing.T) {
	k := newKit(t, sim.Config{})
	var scope *adapt.Scope[device.Ptr]
	scope = adapt.NewScope(adapt.Inject(k.pool, adapt.Faults{Allocate: func(call int, _ mr.Layout) error {
		if call == 2 {
			ended(t, scope)
		}
		return nil
	}}), k.a)
	buf, err := mr.Make[byte](scope, oneKiB, k.a)
	require.NoError(t, err)
	for range 2 {
		_, err = scope.Allocate(bytesOf(oneKiB), k.a)
		assert.ErrorIs(t, err, mr.ErrClosed)
	}
	assert.Equal(t, 2, k.pool.Stats().Blocks.Removed, "only the one that was under way reached the pool")

	other := take(t, k.pool, oneKiB, k.a)
	assert.ErrorIs(t, scope.Deallocate(other, bytesOf(oneKiB), k.a), mr.ErrClosed)
	assert.NoError(t, buf.Free())
	give(t, k.pool, other, oneKiB, k.a)
}

func bufferOf(t *testing.T, r onDevice, size int, s *mr.Stream) *mr.Buffer[byte, device.Ptr] {
	t.Helper()
	buf, err := mr.Make[byte](r, size, s)
	require.NoError(t, err)
	return buf
}

func TestEndOfAScopeEndsItsBuffers(t *testing.T) {
	k := newKit(t, sim.Config{})
	outer := adapt.NewScope(k.pool, k.a)
	inner, budget := adapt.NewScope(outer, nil), budgetOf(t, oneMiB, adapt.BudgetOptions{})
	moved := bufferOf(t, outer, 1, nil)
	require.NoError(t, moved.Resize(t.Context(), oneKiB, k.a))
	require.NoError(t, bufferOf(t, inner, oneKiB, k.a).Free())
	buffers := []*mr.Buffer[byte, device.Ptr]{moved, bufferOf(t, adapt.Charge(inner, budget), oneKiB, k.b)}
	assert.Equal(t, adapt.Leftovers{Blocks: 2, Bytes: 2 * oneKiB}, ended(t, outer))
	for _, buf := range buffers {
		assert.Zero(t, buf.Ptr())
		assert.ErrorIs(t, buf.Fill(1, k.a), mr.ErrClosed)
		assert.NoError(t, buf.Free())
	}
	assert.Zero(t, budget.Stats().Used, "the layers above saw the free")
	assert.Zero(t, ended(t, inner))
}

func TestScopeFreesABufferBehindEveryStreamThatUsedIt(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	p := poolOver(t, device.New(devs[0]), pool.Options{})
	home, other := mrtest.Stream(t, devs[0]), mrtest.Stream(t, devs[0])
	r := mrtest.Watch(p)
	for _, s := range []*mr.Stream{home, nil, mrtest.Stream(t, devs[1])} {
		scope := adapt.NewScope(r, s)
		buf := bufferOf(t, scope, oneKiB, home)
		require.NoError(t, other.WaitStream(home))
		release := gpu.Hold(other.Handle())
		require.NoError(t, buf.Fill(1, other))
		assert.Equal(t, 1, ended(t, scope).Blocks)
		require.NoError(t, home.Synchronize(t.Context()), "it was not made to wait")
		release()
	}
	assert.NoError(t, gpu.Err())
}

func TestScopeLeavesABufferToTheGraphThatUsesIt(t *testing.T) {
	k := newKit(t, sim.Config{})
	scope := adapt.NewScope(k.pool, k.a)
	freed, dropped := bufferOf(t, scope, oneKiB, k.a), bufferOf(t, scope, oneKiB, k.a)
	take(t, scope, oneMiB, k.a)
	graph, err := k.a.Capture(func() error { return mr.Copy(freed, dropped, k.a) })
	require.NoError(t, err)
	require.NoError(t, freed.Free())
	assert.Equal(t, adapt.Leftovers{Blocks: 1, Bytes: oneMiB}, ended(t, scope))
	assert.Equal(t, 2, k.pool.Stats().Blocks.Current)
	require.NoError(t, graph.Close())
	assert.Zero(t, k.pool.Stats().Blocks.Current)
}

// endsOnTheWayUp ends a scope just after that has served a request.
type endsOnTheWayUp struct{ *adapt.Scope[device.Ptr] }

func (e endsOnTheWayUp) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	p, err := e.Scope.Allocate(l, s)
	_, endErr := e.End()
	return p, errors.Join(err, endErr)
}

func TestNoBufferIsMadeOfABlockThatAScopeHasJustFreed(t *testing.T) {
	k := newKit(t, sim.Config{})
	_, err := mr.Make[byte](endsOnTheWayUp{adapt.NewScope(k.pool, k.a)}, oneKiB, k.a)
	assert.ErrorIs(t, err, mr.ErrClosed)
}

func TestScopeKeepsABlockWhoseFreeFails(t *testing.T) {
	k := newKit(t, sim.Config{})
	failing := true
	scope := adapt.NewScope(failingFrees(k.pool, &failing), k.a)
	p := take(t, scope, oneKiB, k.a)
	bufferOf(t, scope, oneKiB, k.a)
	assert.ErrorIs(t, scope.Deallocate(p, bytesOf(oneKiB), k.a), errOnPurpose)
	left, err := scope.End()
	assert.ErrorIs(t, err, errOnPurpose)
	assert.Zero(t, left)
	failing = false
	assert.Equal(t, 2, ended(t, scope).Blocks)
}

func TestScopeTracksManyBlocks(t *testing.T) {
	k := newKit(t, sim.Config{})
	scope, random := adapt.NewScope(k.pool, k.a), rand.New(rand.NewPCG(1, 2))
	var live []device.Ptr
	for range 2000 {
		if live = append(live, take(t, scope, 256, k.a)); random.IntN(2) == 0 {
			i := random.IntN(len(live))
			give(t, scope, live[i], 256, k.a)
			require.ErrorIs(t, scope.Deallocate(live[i], bytesOf(256), k.a), mr.ErrInvalidPointer)
			live = append(live[:i], live[i+1:]...)
		}
	}
	assert.Equal(t, len(live), ended(t, scope).Blocks)
}

func TestBufferLeftToAScopeIsNoLeak(t *testing.T) {
	var leaked atomic.Int64
	mr.ReportLeaks(func(leak mr.Leak) { leaked.Add(int64(leak.Size)) })
	defer mr.ReportLeaks(nil)
	_, err := mr.Make[byte](adapt.Limit(adapt.NewScope(unbacked{}, nil), oneMiB), oneKiB, nil)
	require.NoError(t, err)
	for reports := range int64(3) { // real leaks, to show that the collector has had its chance
		_, err = mr.Make[byte](unbacked{}, 1, nil)
		require.NoError(t, err)
		yieldUntil(func() bool { runtime.GC(); return leaked.Load() > reports })
	}
	assert.EqualValues(t, 3, leaked.Load())
}
