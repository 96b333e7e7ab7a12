package adapt_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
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
			scope := adapt.NewScope(mrtest.Watch(k.pool), k.a)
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
	r := mrtest.Watch(k.pool)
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
	assert.ErrorIs(t, buf.Free(), mr.ErrClosed)
	give(t, k.pool, other, oneKiB, k.a)
}

func TestScopeKeepsABlockWhoseFreeFails(t *testing.T) {
	k := newKit(t, sim.Config{})
	failing := true
	scope := adapt.NewScope(failingFrees(k.pool, &failing), k.a)
	p := take(t, scope, oneKiB, k.a)
	assert.ErrorIs(t, scope.Deallocate(p, bytesOf(oneKiB), k.a), errOnPurpose)
	left, err := scope.End()
	assert.ErrorIs(t, err, errOnPurpose)
	assert.Zero(t, left)
	failing = false
	assert.Equal(t, 1, ended(t, scope).Blocks)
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
