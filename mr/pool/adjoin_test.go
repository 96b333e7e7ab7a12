package pool_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

// captureScratch captures a graph that writes to scratch of the given sizes.
func captureScratch(r *deviceRig, private *privatePool, sizes ...int) *mr.Graph {
	graph, err := r.a.Capture(func() (err error) {
		for _, size := range sizes {
			b := must.Get(mr.Make[byte](private, size, r.a))
			defer func() { err = errors.Join(err, b.Free()) }()
			require.NoError(r.t, b.Fill(1, r.a))
		}
		return nil
	})
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, graph.Close()) })
	return graph
}

func TestGraphsCapturedFromSmallToLargeNeedLittleMoreThanTheLargest(t *testing.T) {
	for name, between := range map[string]func(r *deviceRig, size int){
		"nothing between": func(*deviceRig, int) {},
		"an output each":  func(r *deviceRig, _ int) { r.take(3*mib, r.a) },
		"a warm-up too": func(r *deviceRig, size int) {
			warm := r.take(size, r.a)
			r.take(3*mib, r.a)
			r.free(warm, r.a)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, paged, wholeCard, pool.Options{})
			r.watched = r.pool // a watcher would not see the private pool take the freed blocks
			private := newPrivate(r, pool.PrivateOptions{})
			var graphs []*mr.Graph
			for batch := 1; batch <= 24; batch++ {
				between(r, batch*8*mib)
				graphs = append(graphs, captureScratch(r, private, batch*5*mib, batch*3*mib))
			}
			assert.LessOrEqual(t, private.Stats().Reserved.Current, 192*mib*5/4)
			for _, graph := range graphs {
				require.NoError(t, graph.Launch(r.b))
			}
			require.NoError(t, private.Check())
		})
	}
}

func TestEveryAdjoinedChunkGoesThroughTheLayersBetween(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	limited := adapt.Limit(r.pool, 20*mib)
	private := must.Get(pool.NewPrivate(limited, pool.PrivateOptions{}))
	for size := 4 * mib; size <= 20*mib; size += 4 * mib {
		pairOn(t, private, size, r.a)
	}
	assert.Equal(t, mr.Gauge{Current: 20 * mib, Peak: 20 * mib, Added: 20 * mib}, r.pool.Stats().Live)
	_, err := private.Allocate(mr.Layout{Size: 22 * mib}, r.a)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	require.NoError(t, private.Close())
	assert.Zero(t, r.pool.Stats().Live.Current)
}

func TestIdlePartsOfAnAdjoinedChunkGoBack(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	private := newPrivate(r, pool.PrivateOptions{})
	for size := 4 * mib; size <= 40*mib; size += 4 * mib {
		pairOn(t, private, size, r.a)
	}
	front, kept := must.Get(mr.Make[byte](private, 14*mib, r.a)), must.Get(mr.Make[byte](private, 4*mib, r.a))
	saved := must.Get(private.Checkpoint())
	require.NoError(t, errors.Join(front.Free(), private.Trim(t.Context(), 0), private.Check()))
	assert.Equal(t, []int{8 * mib, 8 * mib}, []int{private.Stats().Reserved.Current, r.pool.Stats().Live.Current})
	_, _, err := private.Restore(saved, r.a)
	require.ErrorContains(t, err, "given back")
	require.NoError(t, errors.Join(kept.Fill(1, r.a), kept.Free()))
}

func TestABlockThatSpansAdjoinedChunksIsExportedWhole(t *testing.T) {
	r := newRig(t, paged, sim.Config{}, pool.Options{Shareable: true})
	private := newPrivate(r, pool.PrivateOptions{})
	pairOn(t, private, 4*mib, nil)
	block := must.Get(private.Allocate(mr.Layout{Size: 10 * mib}, nil))
	require.Equal(t, 10*mib, private.Stats().Reserved.Current)
	pieces, end, err := mr.Export(private, block)
	require.NoError(t, err)
	at := driver.Addr(block)
	for _, piece := range pieces {
		require.Equal(t, at, piece.Addr)
		at += driver.Addr(piece.Size)
	}
	assert.EqualValues(t, block+10*mib, at)
	require.NoError(t, errors.Join(end(), mr.Free(private, block, nil)))
}

func TestACaptureGetsWhatItsStreamFreedInTheWarmUp(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := newRig(t, build, sim.Config{Capacity: gib, FreeWaits: true}, pool.Options{})
		r.watched = r.pool // a watcher would not see the private pool take the freed block
		private := newPrivate(r, pool.PrivateOptions{})
		release := r.freeBusy(r.take(600*mib, r.a), r.a)
		graph, err := r.a.Capture(func() error {
			_, err := private.Allocate(mr.Layout{Size: 600 * mib}, r.a)
			require.ErrorIs(t, err, mr.ErrOutOfMemory, "the warm-up still runs")
			release()
			b := must.Get(mr.Make[byte](private, 600*mib, r.a))
			return errors.Join(b.Fill(1, r.a), b.Free())
		})
		require.NoError(t, err)
		require.NoError(t, errors.Join(graph.Launch(r.b), graph.Close()))
	})
}

// The layer in between moves each chunk to where it cannot adjoin the last.
func TestAChunkThatFailsToAdjoinDoesNotStayInTheWay(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	private := must.Get(pool.NewPrivate(adapt.Limit(adapt.Align(r.pool, 64*mib, 0), 50*mib), pool.PrivateOptions{}))
	t.Cleanup(func() { assert.NoError(t, private.Close()) })
	captureScratch(r, private, 10*mib)
	captureScratch(r, private, 40*mib)
	assert.Equal(t, 50*mib, private.Stats().Reserved.Current)
}

func TestAPrivatePoolAsksForTheExactSizeBeforeItRefuses(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	private := must.Get(pool.NewPrivate(adapt.Limit(r.pool, 9*mib), pool.PrivateOptions{}))
	t.Cleanup(func() { assert.NoError(t, private.Close()) })
	captureScratch(r, private, 4*mib)
	r.take(2*mib, nil) // it lies where the next chunk would adjoin
	captureScratch(r, private, 5*mib)
}

func TestChunksAdjoinBeyondTheParentsSoftLimit(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{SoftLimit: 10 * mib})
	private := newPrivate(r, pool.PrivateOptions{})
	for size := 8 * mib; size <= 80*mib; size += 8 * mib {
		r.take(3*mib, r.a) // the graph's output
		captureScratch(r, private, size)
	}
	assert.LessOrEqual(t, private.Stats().Reserved.Current, 80*mib*5/4)
}

func TestATrimSplitsAnAdjoinedChunkOnlyWhereItGivesBack(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	private := newPrivate(r, pool.PrivateOptions{})
	for _, size := range []int{4 * mib, 8 * mib, 10 * mib} {
		pairOn(t, private, size, nil)
	}
	spanning := must.Get(mr.Make[byte](private, 7*mib, nil))
	saved := must.Get(private.Checkpoint())
	assert.Equal(t, mib, private.Stats().Fragmented)
	require.NoError(t, errors.Join(spanning.Free(), private.Trim(t.Context(), 8*mib)))
	require.Equal(t, 8*mib, private.Stats().Reserved.Current)
	_, created, err := private.Restore(saved, r.a)
	require.NoError(t, err)
	assert.Len(t, created, 1)
}
