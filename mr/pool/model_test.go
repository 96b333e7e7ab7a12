package pool_test

// The model is the list of live blocks, each with the byte that it was filled with. The simulator does the rest: it
// reports blocks that overlap, and any use that is not ordered after the last owner's.

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

const modelCap = 16 * mib

type modelBlock[P mr.Pointer] struct {
	ptr    P
	layout mr.Layout
	value  byte
	stream *mr.Stream // the last to use it
}

// marks returns the ranges that carry a block's value: its ends, and a little of the pages between.
func (b modelBlock[P]) marks() (marks []sim.Range) {
	for offset := 0; offset < b.layout.Size; offset += max(2*mib, b.layout.Size/16&^(2*mib-1)) {
		marks = append(marks, sim.RangeOf(b.ptr+P(offset), min(b.layout.Size-offset, 16)))
	}
	return append(marks, sim.RangeOf(b.ptr+P(b.layout.Size-1), 1))
}

type model[P mr.Pointer] struct {
	gpu     *sim.GPU
	dev     *mr.Device
	pool    *pool.Pool[P]
	watched mr.MemoryResource[P]
	streams []*mr.Stream
	live    []modelBlock[P]
	made    byte
	corrupt atomic.Bool
	scale   int // multiplies the sizes
}

func (m *model[P]) anyStream(t *rapid.T) *mr.Stream {
	return m.streams[rapid.IntRange(0, 2).Draw(t, "stream")]
}

func (m *model[P]) allocate(t *rapid.T) {
	unit := rapid.SampledFrom([]int{700, 300_000, mib, 2 * mib}).Draw(t, "unit")
	l := mr.Layout{
		Size:  m.scale * unit * rapid.IntRange(1, 4).Draw(t, "units"),
		Align: rapid.SampledFrom([]int{0, 0, 0, 0, 16, 64 << 10}).Draw(t, "align"),
	}
	user := m.anyStream(t)
	s := user
	if rapid.IntRange(0, 3).Draw(t, "order") == 2 {
		s = nil
	}
	repair := func() {}
	faults := []sim.Call{sim.CallMap, sim.CallGrant, sim.CallUnmap, sim.CallAlloc, sim.CallRecord, sim.CallWait}
	faults = append(faults, sim.CallNewPage, sim.CallReleasePage, sim.CallFreeMemory, sim.CallDone)
	faulty := rapid.IntRange(0, 9).Draw(t, "luck") == 7
	if faulty {
		repair = m.gpu.Inject(sim.Fault{Call: rapid.SampledFrom(faults).Draw(t, "fault")})
	}
	p, err := m.watched.Allocate(l, s)
	if repair(); err != nil {
		require.True(t, faulty || errors.Is(err, mr.ErrOutOfMemory), "%v", err)
		return
	}
	require.Zero(t, int(p)%l.Alignment())
	m.made++
	b := modelBlock[P]{p, l, m.made, user}
	for _, mark := range b.marks() {
		require.NoError(t, m.dev.Driver().Fill(mark.Addr, b.value, mark.Size, user.Handle()))
	}
	m.live = append(m.live, b)
}

func (m *model[P]) free(t *rapid.T) {
	if len(m.live) > 0 {
		m.freeBlock(t, rapid.IntRange(0, len(m.live)-1).Draw(t, "block"), m.anyStream(t))
	}
}

func (m *model[P]) freeBlock(t *rapid.T, i int, s *mr.Stream) {
	b := m.live[i]
	m.live = slices.Delete(m.live, i, i+1)
	require.NoError(t, s.WaitStream(b.stream))
	require.NoError(t, m.gpu.Launch(s.Handle(), sim.Kernel{Reads: b.marks(), Run: func(marks, _ [][]byte) {
		for _, mark := range marks {
			if bytes.Count(mark, []byte{b.value}) != len(mark) {
				m.corrupt.Store(true)
			}
		}
	}}))
	require.NoError(t, m.watched.Deallocate(b.ptr, b.layout, s))
}

func (m *model[P]) drain(t *rapid.T) {
	m.gpu.ReleaseAll()
	for _, s := range m.streams {
		require.NoError(t, s.Synchronize(context.Background()))
	}
	require.NoError(t, m.dev.Synchronize(context.Background()))
}

func (m *model[P]) replaceStream(t *rapid.T) {
	i := rapid.IntRange(0, 1).Draw(t, "stream")
	require.NoError(t, m.streams[i].Close())
	var err error
	m.streams[i], err = m.dev.NewStream()
	require.NoError(t, err)
}

func (m *model[P]) check(t *rapid.T) {
	live := 0
	for _, b := range m.live {
		live += b.layout.Size
	}
	stats := m.pool.Stats()
	require.Equal(t, live, stats.Live.Current)
	taken := m.gpu.Used(0)
	if below, chunked := mr.StatsOf(m.pool.Upstream()); chunked {
		taken = below.Live.Current
	}
	require.Equal(t, taken, stats.Reserved.Current)
	require.LessOrEqual(t, stats.Reserved.Peak, m.scale*modelCap)
	require.GreaterOrEqual(t, min(stats.Pending, stats.Fragmented, stats.Cached-stats.LargestFree), 0)
	require.NoError(t, m.gpu.Err())
}

// runModel checks a pool with a cap. With a scale above 1, the pool starts with large pieces, and gets its cap later.
func runModel[P mr.Pointer](t *testing.T, build maker[P], config sim.Config, scale int) {
	limit := scale * modelCap
	config.Races, config.Capacity = true, 16*scale*limit
	rapid.Check(t, func(t *rapid.T) {
		m := &model[P]{gpu: sim.New(config), scale: scale}
		defer m.gpu.ReleaseAll()
		var err error
		m.dev, err = mr.OpenDriver(m.gpu, 0)
		require.NoError(t, err)
		m.pool, err = build(m.dev, pool.Options{InitialSize: min(scale-1, 1) * limit * 3 / 4})
		require.NoError(t, err)
		require.NoError(t, m.pool.SetMaxSize(limit))
		m.watched = mrtest.Watch(m.pool)
		first, _ := m.dev.NewStream()
		second, _ := m.dev.NewStream()
		volatile, _ := m.dev.WrapStream(driver.Stream(0), mr.WrapOptions{})
		m.streams = []*mr.Stream{first, second, volatile}

		hold := func(t *rapid.T) { m.gpu.Hold(m.anyStream(t).Handle()) }
		trim := func(t *rapid.T) {
			ctx := &countdown{Context: cancelled(), left: rapid.IntRange(0, 12).Draw(t, "patience")}
			if config.FreeWaits && m.pool.Upstream() != nil { // the frees would go on by themselves
				ctx.left = 0
			}
			if err := m.pool.Trim(ctx, rapid.IntRange(0, limit).Draw(t, "keep")); err != nil {
				require.ErrorIs(t, err, context.Canceled)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"allocate": m.allocate, "allocate again": m.allocate, "allocate more": m.allocate,
			"free": m.free, "free again": m.free, "free more": m.free, "hold": hold,
			"other": func(t *rapid.T) {
				rapid.SampledFrom([]func(*rapid.T){hold, m.drain, m.replaceStream, trim}).Draw(t, "action")(t)
			},
			"": m.check,
		})

		require.NoError(t, m.pool.Check())
		for len(m.live) > 0 {
			m.freeBlock(t, 0, m.streams[0])
		}
		m.drain(t)
		require.False(t, m.corrupt.Load(), "a block lost its bytes")
		whole, err := mr.AllocateContext(context.Background(), m.pool, mr.Layout{Size: limit}, nil)
		require.NoError(t, err, "nothing is lost")
		require.NoError(t, errors.Join(mr.Free(m.pool, whole, nil), m.pool.Close(), m.dev.Close()))
		require.NoError(t, errors.Join(m.gpu.Err(), m.gpu.Leaks()))
	})
}

func TestPoolsAgreeWithAModel(t *testing.T) {
	defaults := map[string]string{
		"rapid.seed": "1", "rapid.steps": "80", "rapid.checks": "25", "rapid.nofailfile": "true",
	}
	flag.Visit(func(given *flag.Flag) { delete(defaults, given.Name) })
	for name, value := range defaults {
		assert.NoError(t, flag.Set(name, value))
	}
	for name, config := range map[string]sim.Config{"like CUDA": {}, "like HIP": likeHIP} {
		t.Run(name, func(t *testing.T) {
			eachBacking(t, func(t *testing.T, build maker[device.Ptr]) { runModel(t, build, config, 1) })
			t.Run("pinned", func(t *testing.T) { runModel(t, over(pinned.New), config, 1) })
			t.Run("large pieces", func(t *testing.T) { runModel(t, paged, config, 16) })
		})
	}
}
