package pool_test

// A pool releases its lock for each slow driver call. Here other operations run inside those calls, on the same
// goroutine, so that a seed decides what overtakes what. The simulator reports any use that is out of order.

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

var interleavings = flag.Int("interleavings", 30, "how many seeds TestOperationsInsideSlowDriverCalls tries")

var slowCalls = []sim.Call{
	sim.CallFreeMemory, sim.CallAlloc, sim.CallFree,
	sim.CallNewPage, sim.CallMap, sim.CallGrant, sim.CallUnmap, sim.CallReleasePage,
}

type interleaving struct {
	*rand.Rand
	t       *testing.T
	gpu     *sim.GPU
	hooked  *hookedDriver
	pool    *pool.Pool[device.Ptr]
	private *privatePool
	limit   int

	resources     []mr.MemoryResource[device.Ptr]
	streams       []*mr.Stream
	live          []interleavedBlock
	graphs        map[*mr.Graph][]interleavedBlock // the scratch of each
	holds         []func()
	depth, faults int
}

type interleavedBlock struct {
	mr.Block[device.Ptr]
	resource mr.MemoryResource[device.Ptr]
	stream   *mr.Stream
}

func pick[T any](m *interleaving, from ...T) T { return from[m.IntN(len(from))] }

func (m *interleaving) step() {
	if m.depth < 2 && m.IntN(3) == 0 {
		m.hooked.once(pick(m, slowCalls...), func() {
			m.depth++
			for range m.IntN(8) {
				m.step()
			}
			m.depth--
		})
	}
	if m.IntN(25) == 0 {
		m.faults++
		repair := m.gpu.Inject(sim.Fault{Call: pick(m, slowCalls...), Nth: 1 + m.IntN(3)})
		defer func() { repair(); m.faults-- }()
	}
	switch luck := m.IntN(100); {
	case luck < 44:
		s := pick(m, m.streams...)
		if b, ok := m.allocate(pick(m, m.resources...), pick(m, s, s, s, s, nil), s); ok {
			for _, scratch := range m.graphs {
				m.requireApart(b, scratch)
			}
			m.live = append(m.live, b)
		}
	case luck < 80 && len(m.live) > 0:
		m.free(m.IntN(len(m.live)))
	case luck < 89:
		m.holds = append(m.holds, m.gpu.Hold(pick(m, m.streams...).Handle()))
	case luck < 93 && len(m.holds) > 0:
		pick(m, m.holds...)()
		synctest.Wait()
	case luck < 95 && m.depth == 0:
		m.replaceStream(m.IntN(len(m.streams)))
	case luck < 97 && m.depth == 0 && len(m.resources) > 1:
		m.capture()
	default:
		ctx, cancel := context.WithTimeout(m.t.Context(), time.Millisecond)
		defer cancel()
		if m.IntN(2) == 0 {
			m.hooked.once(pick(m, sim.CallUnmap, sim.CallReleasePage, sim.CallFree), cancel)
		}
		_ = m.pool.Trim(ctx, m.IntN(m.limit))
	}
}

// allocate takes a block in the order of one stream, and uses it on another.
func (m *interleaving) allocate(r mr.MemoryResource[device.Ptr], s, user *mr.Stream) (b interleavedBlock, ok bool) {
	b.resource, b.stream = r, user
	b.Layout.Size = pick(m, 700, 300_000, mib, 2*mib, 2*mib, m.limit/20) * (1 + m.IntN(4))
	if m.IntN(10) == 0 {
		b.Layout.Align = 512 << m.IntN(15)
	}
	var err error
	if b.Ptr, err = r.Allocate(b.Layout, s); err != nil {
		require.True(m.t, m.faults > 0 || errors.Is(err, mr.ErrOutOfMemory), "%v", err)
		return b, false
	}
	require.Zero(m.t, int(b.Ptr)%b.Layout.Alignment())
	m.requireApart(b, m.live)
	m.touch(b)
	return b, true
}

func (m *interleaving) requireApart(b interleavedBlock, others []interleavedBlock) {
	for _, o := range others {
		require.True(m.t, int(b.Ptr-o.Ptr) >= o.Layout.Size || int(o.Ptr-b.Ptr) >= b.Layout.Size, "blocks overlap")
	}
}

func (m *interleaving) touch(b interleavedBlock) {
	for _, offset := range []int{0, b.Layout.Size / 2, b.Layout.Size - 1} {
		require.NoError(m.t, b.stream.Device().Driver().Fill(driver.Addr(int(b.Ptr)+offset), 1, 1, b.stream.Handle()))
	}
}

func (m *interleaving) free(i int) {
	b := m.live[i]
	m.live = slices.Delete(m.live, i, i+1)
	m.touch(b)
	require.NoError(m.t, b.resource.Deallocate(b.Ptr, b.Layout, b.stream))
}

func (m *interleaving) replaceStream(i int) {
	if s := m.streams[i]; !slices.ContainsFunc(m.live, func(b interleavedBlock) bool { return b.stream == s }) {
		require.NoError(m.t, s.Close())
		m.streams[i] = must.Get(s.Device().NewStream())
	}
}

// capture adds a graph that has only scratch, and launches it. Now and then it closes the others first.
func (m *interleaving) capture() {
	if m.IntN(3) == 0 {
		m.closeGraphs()
	}
	s := must.Get(m.pool.Device().NewStream())
	var scratch []interleavedBlock
	graph := must.Get(s.Capture(func() error {
		for range 1 + m.IntN(3) {
			if b, ok := m.allocate(m.private, s, s); ok {
				scratch = append(scratch, b)
				require.NoError(m.t, m.private.Deallocate(b.Ptr, b.Layout, s))
			}
		}
		return nil
	}))
	for _, b := range scratch {
		m.requireApart(b, m.live)
	}
	m.graphs[graph] = scratch
	require.NoError(m.t, errors.Join(graph.Launch(pick(m, m.streams...)), s.Close()))
}

func (m *interleaving) closeGraphs() {
	for graph := range m.graphs {
		require.NoError(m.t, graph.Close())
	}
	clear(m.graphs)
}

func runInterleaving(t *testing.T, seed uint64) {
	m := &interleaving{Rand: rand.New(rand.NewPCG(seed, 1)), t: t, graphs: map[*mr.Graph][]interleavedBlock{}}
	var dev *mr.Device
	dev, m.gpu, m.hooked = openHooked(t, sim.Config{Races: true, Capacity: 16 * gib, NoPageAlias: m.IntN(3) == 0})
	defer m.gpu.ReleaseAll()
	m.limit = pick(m, 64, 128, 400) * mib
	opts := pool.Options{InitialSize: pick(m, 0, m.limit/2), SoftLimit: pick(m, 0, 0, 0, m.limit/2)}
	m.pool = must.Get(pick(m, paged, paged, paged, chunked)(dev, opts))
	require.NoError(t, m.pool.SetMaxSize(m.limit))
	m.private = must.Get(pool.NewPrivate(m.pool, pool.PrivateOptions{Yield: true}))
	if m.resources = append(m.resources, m.pool, m.private); m.IntN(2) == 0 {
		m.resources = append(m.resources[:0], mrtest.Watch(m.pool)) // it would not see the private pool's chunks
	}
	for range pick(m, 3, 24, 48) {
		m.streams = append(m.streams, must.Get(dev.NewStream()))
	}

	for range 600 {
		m.step()
		stats := m.pool.Stats()
		require.GreaterOrEqual(t, min(stats.Pending, stats.Fragmented, stats.Cached-stats.LargestFree), 0)
		if m.pool.Upstream() == nil {
			require.Equal(t, m.gpu.Used(0), stats.Reserved.Current)
		}
		require.NoError(t, errors.Join(m.gpu.Err(), m.pool.CheckCaches(), m.private.CheckCaches()))
	}
	require.NoError(t, errors.Join(m.pool.Check(), m.private.Check()))
	require.LessOrEqual(t, m.pool.Stats().Reserved.Peak, m.limit)

	clear(m.hooked.hooks)
	for len(m.live) > 0 {
		m.free(0)
	}
	m.closeGraphs()
	m.gpu.ReleaseAll()
	require.NoError(t, dev.Synchronize(t.Context()))
	whole, err := mr.AllocateContext(t.Context(), m.pool, mr.Layout{Size: m.limit}, nil)
	require.NoError(t, err, "nothing is lost")
	require.NoError(t, errors.Join(mr.Free(m.pool, whole, nil), m.private.Close(), m.pool.Close()))
}

// An operation that waits for the call that it is inside times out, on the bubble's clock.
func TestOperationsInsideSlowDriverCalls(t *testing.T) {
	for seed := range *interleavings {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { runInterleaving(t, uint64(seed)) })
		})
	}
}
