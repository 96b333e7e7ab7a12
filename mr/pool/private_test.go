package pool_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestABlockFreedInACaptureIsHeldForTheGraph(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 8*mib)
		x, y := r.take(4*mib, r.a), r.take(4*mib, r.a)
		r.free(x, r.a)
		graph, err := r.a.Capture(func() error {
			r.fill(y, 1, r.a)
			r.free(y, r.a)
			_, err := r.try(mib, r.a)
			require.ErrorIs(t, err, mr.ErrCapturing)
			assert.Equal(t, x, r.await(4*mib, r.b), "what was freed before the capture is not the graph's")
			assert.Nil(t, r.refused(4*mib, r.b).Wait)
			r.trim()
			return nil
		})
		require.NoError(t, err)
		assert.Equal(t, 8*mib, r.gpu.Used(0))

		release := r.hold(r.c)
		require.NoError(t, graph.Launch(r.c))
		assert.Nil(t, r.refused(4*mib, r.b).Wait)
		require.NoError(t, graph.Close())
		assert.NotNil(t, r.refused(4*mib, r.b).Wait)
		release()
		assert.Equal(t, y, r.await(4*mib, r.b))
	})
}

type privatePool = pool.Private[device.Ptr]

func newPrivate(r *deviceRig, opts pool.PrivateOptions) *privatePool {
	p, err := pool.NewPrivate(r.pool, opts)
	require.NoError(r.t, err)
	r.t.Cleanup(func() {
		r.gpu.ReleaseAll()
		r.sync()
		for _, block := range p.Live() {
			assert.NoError(r.t, p.Deallocate(block.Ptr, block.Layout, nil))
		}
		assert.NoError(r.t, p.Close())
	})
	return p
}

func takePrivate(r *deviceRig, p *privatePool, size int, s *mr.Stream) device.Ptr {
	r.t.Helper()
	block, err := p.Allocate(mr.Layout{Size: size}, s)
	require.NoError(r.t, err)
	return block
}

// useScratch allocates a block, writes to it, and frees it.
func useScratch(r *deviceRig, p *privatePool, size int, s *mr.Stream) device.Ptr {
	block := takePrivate(r, p, size, s)
	require.NoError(r.t, s.Device().Driver().Fill(driver.Addr(block), 1, size, s.Handle()))
	require.NoError(r.t, mr.Free(p, block, s))
	return block
}

func capture(r *deviceRig, s *mr.Stream, record func()) *mr.Graph {
	graph, err := s.Capture(func() error { record(); return nil })
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, graph.Close()) })
	return graph
}

func TestAnAbandonedCaptureLeaksNothing(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		p := newPrivate(r, pool.PrivateOptions{})
		for _, abandon := range []func() error{
			func() error { return errors.New("the user's") },
			func() error { panic("the user's") },
			func() error { r.gpu.Inject(sim.Fault{Call: sim.CallEndCapture}); return nil },
		} {
			func() {
				defer func() { _ = recover() }()
				_, err := r.a.Capture(func() error { useScratch(r, p, 4*mib, r.a); return abandon() })
				assert.Error(t, err)
			}()
			r.free(r.take(mib, r.a), r.a)
			r.trim()
			assert.Zero(t, r.gpu.Used(0))
		}
	})
}

func TestGraphsShareAPrivatePoolUntilTheLastIsDone(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		r := capped(t, build, 0)
		p := newPrivate(r, pool.PrivateOptions{})
		var scratch [3]device.Ptr
		first := capture(r, r.a, func() {
			scratch[0], scratch[1] = useScratch(r, p, 4*mib, r.a), useScratch(r, p, mib, r.a)
		})
		second := capture(r, r.b, func() { scratch[2] = useScratch(r, p, 4*mib, r.b) })
		assert.Equal(t, [3]device.Ptr{scratch[0], scratch[0], scratch[0]}, scratch)
		assert.Equal(t, 2, p.Graphs())
		assert.Equal(t, p.Number(), p.Segments()[0].Pool)

		outside := useScratch(r, p, 4*mib, r.b)
		assert.NotEqual(t, scratch[0], outside, "a launch would overwrite it")
		assert.Equal(t, outside, useScratch(r, p, 4*mib, r.b))

		require.NoError(t, errors.Join(first.Close(), p.Close()))
		r.trim()
		release := r.hold(r.c)
		require.NoError(t, errors.Join(second.Launch(r.c), second.Close()))
		require.ErrorIs(t, r.pool.Trim(cancelled(), 0), context.Canceled)
		assert.Equal(t, []int{1, 8 * mib}, []int{p.Graphs(), r.gpu.Used(0)})
		release()
		r.trim()
		assert.Equal(t, []int{0, 0}, []int{p.Graphs(), r.gpu.Used(0)})
	})
}

func TestAPrivatePoolYieldsOnlyIfItMayAndNoGraphUsesIt(t *testing.T) {
	for _, yield := range []bool{false, true} {
		r := capped(t, paged, 4*mib)
		p := newPrivate(r, pool.PrivateOptions{Yield: yield})
		graph := capture(r, r.a, func() { useScratch(r, p, 4*mib, r.a) })
		assert.Nil(t, r.refused(4*mib, r.b).Wait)
		require.NoError(t, graph.Close())
		_, err := r.try(4*mib, r.b)
		assert.Equal(t, yield, err == nil)
	}
}

func TestAGraphLaunchedElsewhereDoesNotOverwriteABlockFreedBeforeItsCapture(t *testing.T) {
	r := capped(t, chunked, 0)
	p := newPrivate(r, pool.PrivateOptions{})
	release := r.hold(r.a)
	useScratch(r, p, 2*mib, r.a)
	graph := capture(r, r.a, func() { useScratch(r, p, 2*mib, r.a) })
	require.NoError(t, graph.Launch(r.b))
	release()
	assert.NoError(t, r.gpu.Err())
}

func TestACaptureReusesWhatItsStreamHasFinishedWith(t *testing.T) {
	r := capped(t, chunked, 0)
	p := newPrivate(r, pool.PrivateOptions{})
	warm := useScratch(r, p, 2*mib, r.a)
	r.sync()
	capture(r, r.a, func() { assert.Equal(t, warm, useScratch(r, p, 2*mib, r.a)) })
}

func TestNoSplitHandsOutBlocksWhole(t *testing.T) {
	r := capped(t, chunked, 0)
	p := newPrivate(r, pool.PrivateOptions{NoSplit: true})
	large := useScratch(r, p, 3*mib, r.a)
	assert.Equal(t, large, takePrivate(r, p, 1000, r.a))
	p.ResetStats(mr.Totals)
	assert.Equal(t, mr.Gauge{Current: 3 * mib, Peak: 3 * mib}, p.Stats().Allocated)
}

func TestAPrivateBlockOverPagesExportsOnlyItsOwn(t *testing.T) {
	r := newRig(t, paged, sim.Config{}, pool.Options{Shareable: true})
	p := newPrivate(r, pool.PrivateOptions{})
	useScratch(r, p, 8*mib, r.a)
	takePrivate(r, p, 4*mib, r.a)
	x := takePrivate(r, p, mib, r.a)
	pages, end, err := mr.Export(p, x)
	require.NoError(t, err)
	require.Len(t, pages, 1)
	assert.EqualValues(t, x, pages[0].Addr)
	_, err = p.Checkpoint()
	require.ErrorContains(t, err, "exported")
	assert.NoError(t, end())
}

func TestRestoreBringsBackTheLiveBlocksOfACheckpoint(t *testing.T) {
	r := capped(t, chunked, 0)
	p := newPrivate(r, pool.PrivateOptions{})
	graph := capture(r, r.a, func() {
		hole := takePrivate(r, p, 1000, r.a)
		takePrivate(r, p, 2000, r.a)
		takePrivate(r, p, 3*mib, r.a)
		require.NoError(t, mr.Free(p, hole, r.a))
	})
	then := p.Live()
	checkpoint, err := p.Checkpoint()
	require.NoError(t, err)

	release := r.hold(r.a)
	require.NoError(t, errors.Join(graph.Launch(r.a), mr.Free(p, then[0].Ptr, r.a)))
	takePrivate(r, p, 5*mib, r.b)
	now := p.Live()
	_, _, err = p.Restore(checkpoint, nil)
	require.ErrorContains(t, err, "still in use")

	freed, created, err := p.Restore(checkpoint, r.b)
	require.NoError(t, err)
	assert.Equal(t, [][]mr.Block[device.Ptr]{now, then, then}, [][]mr.Block[device.Ptr]{freed, created, p.Live()})
	assert.True(t, r.busy(r.b))
	require.NoError(t, p.Check())
	release()

	_, _, err = newPrivate(r, pool.PrivateOptions{}).Restore(checkpoint, r.b)
	require.ErrorContains(t, err, "not of this pool")
	for _, block := range created {
		require.NoError(t, p.Deallocate(block.Ptr, block.Layout, r.b))
	}
	require.NoError(t, errors.Join(graph.Close(), p.Trim(t.Context(), 0)))
	_, _, err = p.Restore(checkpoint, r.b)
	assert.ErrorContains(t, err, "given back")
}

func TestARestoreThatFailsChangesNothing(t *testing.T) {
	for _, call := range []sim.Call{sim.CallRecord, sim.CallWait} {
		r := capped(t, chunked, 0)
		p := newPrivate(r, pool.PrivateOptions{})
		first := takePrivate(r, p, 1000, r.a)
		then := p.Live()
		checkpoint, err := p.Checkpoint()
		require.NoError(t, err)
		takePrivate(r, p, 2000, r.a)
		release := r.hold(r.a)
		require.NoError(t, mr.Free(p, first, r.a))
		now := p.Live()

		repair := r.gpu.Inject(sim.Fault{Call: call, Sticky: true})
		_, _, err = p.Restore(checkpoint, r.b)
		repair()
		assert.Error(t, err, call)
		assert.Equal(t, now, p.Live())
		_, created, err := p.Restore(checkpoint, r.b)
		assert.NoError(t, errors.Join(err, p.Check()))
		assert.Equal(t, then, created)
		assert.True(t, r.busy(r.b))
		release()
		r.sync()
	}
}
