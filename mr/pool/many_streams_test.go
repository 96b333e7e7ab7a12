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
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestBusyStreamsShareWhatNoneHasUsed(t *testing.T) {
	onAPool := func(dev *mr.Device, opts pool.Options) (*pool.Pool[device.Ptr], error) {
		below := must.Get(pool.NewPaged(dev, opts))
		t.Cleanup(func() { assert.NoError(t, below.Close()) })
		return pool.New(below, opts)
	}
	const streams = 400
	for name, build := range map[string]maker[device.Ptr]{"chunks": chunked, "pages": paged, "on a pool": onAPool} {
		dev, gpu := mrtest.Device(t)
		p := must.Get(build(dev, pool.Options{}))
		var buffers []*mr.Buffer[byte, device.Ptr]
		for range streams {
			s := mrtest.Stream(t, dev)
			buffers = append(buffers, must.Get(mr.Make[byte](p, kib, s)))
			gpu.Hold(s.Handle())
		}
		most := 4 * mib
		if name == "on a pool" { // each chunk comes in the order of one stream
			most = streams * 2 * mib
		}
		assert.LessOrEqual(t, p.Stats().Reserved.Current, most, name)
		gpu.ReleaseAll()
		for _, b := range buffers {
			require.NoError(t, b.Free())
		}
		require.NoError(t, p.Close())
	}
}

// Each stream has freed a block behind work that is still running. Then one more stream allocates, again and again.
func TestAMissCostsNoMoreWithMoreStreams(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		for _, atTheCap := range []bool{false, true} {
			mostCalls := func(streams int) (most int) {
				r := newRig(t, build, wholeCard, pool.Options{})
				blocks := map[*mr.Stream]device.Ptr{}
				for range streams {
					s := r.stream(0)
					blocks[s] = r.take(2*mib, s)
				}
				if atTheCap {
					require.NoError(t, r.pool.SetMaxSize(r.reserved()))
				}
				for s, p := range blocks {
					r.hold(s)
					r.free(p, s)
				}
				for range 90 {
					before := r.gpu.Calls()
					r.take(2*mib, r.a)
					most = max(most, r.gpu.Calls()-before)
				}
				return most
			}
			few := mostCalls(100)
			assert.LessOrEqual(t, mostCalls(2000), few*5/4, "at the cap: %v", atTheCap)
		}
	})
}

func TestALargeRequestFindsWhatManyStreamsHaveFreed(t *testing.T) {
	r := newRig(t, paged, wholeCard, pool.Options{})
	blocks := map[*mr.Stream]device.Ptr{}
	for range 500 {
		s := r.stream(0)
		blocks[s] = r.take(2*mib, s)
	}
	for s, p := range blocks {
		r.free(p, s)
	}
	r.sync()
	before := r.reserved()
	r.take(1000*mib, r.a)
	assert.Equal(t, before, r.reserved())
}

func TestARequestAtTheCapReachesEveryStream(t *testing.T) {
	eachBacking(t, func(t *testing.T, build maker[device.Ptr]) {
		const streams = 300
		r := newRig(t, build, wholeCard, pool.Options{MaxSize: streams * 2 * mib})
		blocks := map[*mr.Stream]device.Ptr{}
		for range streams {
			s := r.stream(0)
			blocks[s] = r.take(2*mib, s)
		}
		var streamsInOrder []*mr.Stream
		for s, p := range blocks {
			if streamsInOrder = append(streamsInOrder, s); len(streamsInOrder) != streams/2 {
				r.hold(s)
			}
			r.free(p, s)
		}
		idle := streamsInOrder[streams/2-1]
		assert.Equal(t, blocks[idle], r.take(2*mib, nil))
		assert.NotNil(t, r.refused(2*mib, nil).Wait)
	})
}

// A request looks at only some streams, in turn, and forgets those that have nothing left. Wherever the turn starts, it
// must not meet a stream again, and move that stream's piece to two places.
func TestNoPieceMovesTwiceForOneRequest(t *testing.T) {
	const streams = 22
	for position := range streams {
		for turns := range streams / 2 {
			t.Run("", func(t *testing.T) {
				r := newRig(t, paged, sim.Config{}, pool.Options{MaxSize: 12 * mib})
				pages := r.takeMany(5, 2*mib, nil)
				small := r.takeMany(2*streams, kib, nil)
				var owners []*mr.Stream
				for i := range streams {
					owners = append(owners, r.stream(0))
					r.free(r.take(kib, owners[i]), nil)
				}
				for i, s := range owners {
					if i == position {
						r.freeBusy(pages[3], s)
					} else {
						r.free(small[2*i], s)
					}
				}
				r.freeBusy(pages[1], r.b)
				for range turns { // each new stream moves the turn on
					r.free(r.take(kib, r.stream(0)), nil)
				}
				r.fill(r.take(4*mib, r.a), 1, r.a)
				require.NoError(t, r.pool.Check())
				assert.Equal(t, 2, r.pool.Stats().StreamWaits)
			})
		}
	}
}

// Every other stream has finished, but nobody has asked. The blocks of those streams lie side by side.
func TestARequestFindsTheFinishedFreesAmongManyBusyStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const half, size = 200, 4 * kib
		r := capped(t, over(pinned.New), 2*half*size)
		blocks := r.takeMany(2*half, size, nil)
		for i := range half {
			r.free(blocks[i], r.stream(0))
			r.freeBusy(blocks[half+i], r.stream(0))
		}
		synctest.Wait()
		r.take(half*size, r.a)

		calls := r.gpu.Calls()
		assert.NotNil(t, r.refused(size, r.a).Wait)
		assert.Less(t, r.gpu.Calls()-calls, half/2, "it gives up where all are busy")
	})
}
