package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

// BenchmarkLiveBlocks times freeing a random one of many live blocks, and allocating one of a random size in its place.
// The work is the same at every scale, but the larger ones miss the processor's caches.
func BenchmarkLiveBlocks(b *testing.B) {
	for live := 1000; live <= 1_000_000; live *= 10 {
		b.Run(fmt.Sprint("live=", live), func(b *testing.B) {
			eachPool(b, func(b *testing.B, dev *mr.Device, r lineup.Memory) {
				s, random := newStream(b, dev), rand.New(rand.NewPCG(1, 2))
				blocks := make([]mr.Block[device.Ptr], live)
				replace := func(held *mr.Block[device.Ptr]) {
					err := r.Deallocate(held.Ptr, held.Layout, s)
					if held.Layout.Size = 1 + random.IntN(block.Size); err == nil {
						held.Ptr, err = r.Allocate(held.Layout, s)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
				for i := range blocks {
					replace(&blocks[i])
				}
				b.ReportAllocs()
				for b.Loop() {
					replace(&blocks[random.IntN(live)])
				}
				for _, held := range blocks {
					require.NoError(b, r.Deallocate(held.Ptr, held.Layout, s))
				}
			})
		})
	}
}

// BenchmarkStreams times an allocation and its free on each of many streams in turn.
func BenchmarkStreams(b *testing.B) {
	for _, n := range []int{1, 4, 1000} {
		b.Run(fmt.Sprint("streams=", n), func(b *testing.B) {
			eachPool(b, func(b *testing.B, dev *mr.Device, r lineup.Memory) {
				streams := warmStreams(b, dev, r, n)
				b.ReportAllocs()
				for i := 0; b.Loop(); {
					if err := pair(r, streams[i]); err != nil {
						b.Fatal(err)
					}
					if i++; i == n {
						i = 0
					}
				}
			})
		})
	}
}

// BenchmarkGoroutines shares the allocations and frees among goroutines that each have a stream.
func BenchmarkGoroutines(b *testing.B) {
	for _, n := range []int{1, 64} {
		b.Run(fmt.Sprint("goroutines=", n), func(b *testing.B) {
			eachPool(b, func(b *testing.B, dev *mr.Device, r lineup.Memory) {
				streams := warmStreams(b, dev, r, n)
				b.ReportAllocs()
				b.ResetTimer()
				var workers sync.WaitGroup
				for first, s := range streams {
					workers.Go(func() {
						var err error
						for i := first; i < b.N && err == nil; i += n {
							err = pair(r, s)
						}
						assert.NoError(b, err)
					})
				}
				workers.Wait()
				b.StopTimer()
			})
		})
	}
}

func warmStreams(b *testing.B, dev *mr.Device, r lineup.Memory, n int) []*mr.Stream {
	streams := make([]*mr.Stream, n)
	for i := range streams {
		streams[i] = newStream(b, dev)
		require.NoError(b, pair(r, streams[i]))
	}
	return streams
}

type onDevice = mr.MemoryResource[device.Ptr]

// A crowd sets up n streams, waiters, graphs or live blocks on a simulator, and returns the operation to time there.
type crowd func(b *testing.B, g testgpu.GPU, n int) (operation func(i int) error)

// BenchmarkGrowth times operations among ever more streams, waiters, graphs or live blocks, and reports the ratio to
// the time among 10. The processor's caches account for a small ratio; work that grows would give one near n/10.
func BenchmarkGrowth(b *testing.B) {
	for _, c := range []struct {
		name  string
		crowd crowd
	}{
		{"free by address, router", freeByAddress(routed)},
		{"free by address, fallback", freeByAddress(func(g testgpu.GPU) onDevice {
			return adapt.Fallback(adapt.Limit(paged(g), 5*block.Size), paged(g))
		})},
		{"free by address, caching", freeByAddress(cached)},
		{"free by address, machine", freeInMachine},
		{"serve a waiter", budgetQueue(false)},
		{"serve a tenant", budgetQueue(true)},
		{"take over a pending charge", takeOverCharge},
		{"sweep, busy streams", sweepQueue},
		{"record a use", recordUse},
		{"close a stream", closeStream},
		{"launch on busy streams", launchGraph},
		{"private pair, open graphs", privatePair},
		{"pair, busy streams, caching", busyPairs(cached)},
		{"pair, busy streams, ordered", busyPairs(func(g testgpu.GPU) onDevice {
			return adapt.StreamOrdered(device.New(g.Device(0)))
		})},
		{"pair, busy streams, budget", busyPairs(func(g testgpu.GPU) onDevice {
			return adapt.Charge(paged(g), must.Get(adapt.NewBudget(1<<40, adapt.BudgetOptions{CountPending: true})))
		})},
		{"pair, busy streams, scope", busyPairs(func(g testgpu.GPU) onDevice { return adapt.NewScope(paged(g), nil) })},
		{"arena, idle streams", arenaRounds(false)},
		{"arena, busy streams", arenaRounds(true)},
	} {
		var amongFew float64
		for _, n := range []int{10, 1000, 10_000} {
			b.Run(fmt.Sprintf("%s/n=%d", c.name, n), func(b *testing.B) {
				operation := c.crowd(b, testgpu.Polled(b, sim.Config{}), n)
				for i := 0; b.Loop(); i++ {
					if err := operation(i); err != nil {
						b.Fatal(err)
					}
				}
				each := float64(b.Elapsed()) / float64(b.N)
				if n == 10 {
					amongFew = each
				} else if amongFew > 0 {
					b.ReportMetric(each/amongFew, "ratio")
				}
			})
		}
	}
}

func paged(g testgpu.GPU) onDevice  { return must.Get(pool.NewPaged(g.Device(0), pool.Options{})) }
func cached(g testgpu.GPU) onDevice { return must.Get(caching.New(g.Device(0), caching.Options{})) }

// routed takes the chunks of its bin from its other pool, so that a free looks into the middle of a block there.
func routed(g testgpu.GPU) onDevice {
	rest := paged(g)
	bin := must.Get(pool.New(rest, pool.Options{ChunkSize: 4 * block.Size}))
	return must.Get(pool.Route(rest, pool.Bin[device.Ptr]{MaxSize: block.Size, Resource: bin}))
}

func freeByAddress(build func(testgpu.GPU) onDevice) crowd {
	return func(_ *testing.B, g testgpu.GPU, n int) func(int) error {
		r := build(g)
		return replacing(r, n, func(p device.Ptr) error { return mr.Free(r, p, nil) })
	}
}

func freeInMachine(b *testing.B, _ testgpu.GPU, n int) func(int) error {
	m := must.Get(caching.OpenDriver(sim.New(sim.Config{Devices: 2}), caching.Options{}))
	free := func(p device.Ptr) error { return m.Free(p, nil) }
	b.Cleanup(func() { require.ErrorIs(b, m.Close(), mr.ErrLiveBlocks) })
	each := []func(int) error{replacing(must.Get(m.Allocator(0)), n, free), replacing(must.Get(m.Allocator(1)), n, free)}
	return func(i int) error { return each[i%2](i / 2) }
}

// replacing allocates n blocks, and returns an operation that frees one and allocates another.
func replacing(r onDevice, n int, free func(device.Ptr) error) func(int) error {
	live := make([]device.Ptr, n)
	for i := range live {
		live[i] = must.Get(r.Allocate(block, nil))
	}
	return func(i int) (err error) {
		if err = free(live[i%n]); err == nil {
			live[i%n], err = r.Allocate(block, nil)
		}
		return err
	}
}

// budgetQueue has n goroutines take turns at a budget with room for one, directly or each through a tenant.
func budgetQueue(tenants bool) crowd {
	return func(b *testing.B, _ testgpu.GPU, n int) func(int) error {
		root := must.Get(adapt.NewBudget(block.Size, adapt.BudgetOptions{}))
		running, served := must.Get(root.Reserve(b.Context(), block.Size)), make(chan *adapt.Budget, n)
		ctx, cancel := context.WithCancel(b.Context())
		var waiters sync.WaitGroup
		b.Cleanup(func() { cancel(); waiters.Wait() })
		for range n {
			asked := root
			if tenants {
				asked = must.Get(adapt.NewBudget(block.Size, adapt.BudgetOptions{Parent: root}))
			}
			waiters.Go(func() {
				for r, err := asked.Reserve(ctx, block.Size); err == nil; r, err = asked.Reserve(ctx, block.Size) {
					served <- r
				}
			})
		}
		for root.Stats().Waiting < n {
			runtime.Gosched()
		}
		return func(int) error {
			err := running.Close()
			running = <-served
			return err
		}
	}
}

// takeOverCharge fills a tenant with n small charges and a large one, all pending on one busy stream.
func takeOverCharge(b *testing.B, g testgpu.GPU, n int) func(int) error {
	const small = 256
	limit := n*small + block.Size
	root := must.Get(adapt.NewBudget(limit, adapt.BudgetOptions{}))
	r := adapt.Charge(paged(g), must.Get(adapt.NewBudget(limit,
		adapt.BudgetOptions{Parent: root, Floor: limit, Uncleared: true})))
	streams, _ := g.BusyStreams(1)
	for range n {
		l := mr.Layout{Size: small}
		require.NoError(b, r.Deallocate(must.Get(r.Allocate(l, streams[0])), l, streams[0]))
	}
	return func(int) error { return pair(r, streams[0]) }
}

func sweepQueue(_ *testing.B, g testgpu.GPU, n int) func(int) error {
	var q mr.FenceQueue[int]
	streams, _ := g.BusyStreams(n)
	for i, s := range streams {
		q.Add(must.Get(s.Fence()), i)
	}
	idle := g.Stream(0)
	return func(i int) error {
		f := must.Get(idle.Fence())
		q.Add(f, i)
		_, _ = f.Done()
		q.Waiter()
		return q.Sweep(func(int) {})
	}
}

func recordUse(_ *testing.B, g testgpu.GPU, n int) func(int) error {
	var uses mr.Uses
	streams, _ := g.BusyStreams(n)
	fences := make([]mr.Fence, n)
	for i, s := range streams {
		fences[i] = must.Get(s.Fence())
	}
	return func(i int) error {
		uses.AddFence(fences[i%n])
		return uses.Add(streams[i%n])
	}
}

func closeStream(b *testing.B, g testgpu.GPU, n int) func(int) error {
	streams, _ := g.BusyStreams(n)
	for _, s := range streams {
		require.NoError(b, s.Close())
	}
	return func(int) error { return must.Get(g.Device(0).NewStream()).Close() }
}

func launchGraph(b *testing.B, g testgpu.GPU, n int) func(int) error {
	graph := closing(g.Stream(0).Capture(func() error { return nil }))(b)
	streams, _ := g.BusyStreams(n)
	return func(i int) error { return graph.Launch(streams[i%n]) }
}

func privatePair(b *testing.B, g testgpu.GPU, n int) func(int) error {
	private, s := must.Get(pool.NewPrivate(paged(g), pool.PrivateOptions{})), g.Stream(0)
	for range n {
		closing(s.Capture(func() error { return pair(private, s) }))(b)
	}
	return func(int) error { return pair(private, s) }
}

// busyPairs leaves a freed block behind the work of each of n streams, and then uses an idle stream.
func busyPairs(build func(testgpu.GPU) onDevice) crowd {
	return func(b *testing.B, g testgpu.GPU, n int) func(int) error {
		r, idle := build(g), g.Stream(0)
		streams, _ := g.BusyStreams(n)
		for _, s := range streams {
			require.NoError(b, pair(r, s))
		}
		return func(int) error { return pair(r, idle) }
	}
}

// arenaRounds allocates on each of n streams in turn, and resets the arena after each round.
func arenaRounds(busy bool) crowd {
	return func(_ *testing.B, g testgpu.GPU, n int) func(int) error {
		arena := must.Get(pool.NewArena(device.New(g.Device(0)), n*block.Size))
		streams, release := g.BusyStreams(n)
		for i, s := range streams {
			if !busy {
				release[i]()
				_ = s.Synchronize(context.Background())
			}
			must.Get(arena.Allocate(block, s))
		}
		return func(i int) (err error) {
			if i%n == 0 {
				err = arena.Reset(nil)
			}
			if err == nil {
				_, err = arena.Allocate(block, streams[i%n])
			}
			return err
		}
	}
}
