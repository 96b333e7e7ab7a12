package scale

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

const kib, mib = 1 << 10, 1 << 20

type onDevice = mr.MemoryResource[device.Ptr]

var block = mr.Layout{Size: 2 * mib}

// cappedStacks make resources that hold freed blocks until their work is done, and have room for so many bytes.
var cappedStacks = map[string]func(dev *mr.Device, bytes int) onDevice{
	"pool": func(dev *mr.Device, bytes int) onDevice {
		return must.Get(pool.NewPaged(dev, pool.Options{MaxSize: bytes}))
	},
	"budget": func(dev *mr.Device, bytes int) onDevice {
		budget := must.Get(adapt.NewBudget(bytes, adapt.BudgetOptions{CountPending: true}))
		return adapt.Charge(adapt.StreamOrdered(device.New(dev)), budget)
	},
	"ordered": func(dev *mr.Device, bytes int) onDevice {
		return adapt.StreamOrdered(adapt.Limit(device.New(dev), bytes))
	},
}

// full is a resource all of whose room has been freed behind unfinished work, a block on each of many streams.
type full struct {
	testgpu.GPU
	r       onDevice
	streams []*mr.Stream
	release []func()
}

// staysFlat checks that what measure counts on the named stacks is much the same with few streams and with many.
// The clock is fake.
func staysFlat(t *testing.T, measure func(*testing.T, full) int, stacks ...string) {
	for _, name := range stacks {
		t.Run(name, func(t *testing.T) {
			var counts [2]int
			for i, n := range [...]int{50, 500} {
				synctest.Test(t, func(t *testing.T) {
					f := full{GPU: testgpu.Polled(t, sim.Config{})}
					f.r = cappedStacks[name](f.Device(0), n*block.Size)
					f.streams, f.release = f.BusyStreams(n)
					var blocks []device.Ptr
					for _, s := range f.streams {
						blocks = append(blocks, must.Get(f.r.Allocate(block, s)))
					}
					for i, s := range f.streams {
						require.NoError(t, f.r.Deallocate(blocks[i], block, s))
					}
					counts[i] = measure(t, f)
				})
			}
			flat(t, counts[0], counts[1])
		})
	}
}

// flat compares a count with that among ten times as many.
func flat(t *testing.T, few, many int) {
	t.Helper()
	assert.LessOrEqual(t, many, 2*few)
}

// startWaiters has a goroutine for each stream wait for a block, and returns once all are waiting.
func (f full) startWaiters(ctx context.Context, ended func(error)) *sync.WaitGroup {
	var waiters sync.WaitGroup
	for range f.streams {
		waiters.Go(func() {
			_, err := mr.AllocateContext(ctx, f.r, block, nil)
			ended(err)
		})
	}
	synctest.Wait()
	return &waiters
}

func TestARefusalMakesNoMoreDriverCallsWithMoreStreams(t *testing.T) {
	staysFlat(t, func(t *testing.T, f full) int {
		calls := f.Calls()
		for range 500 { // each stream may have to be fenced once
			_, err := f.r.Allocate(block, nil)
			require.ErrorIs(t, err, mr.ErrOutOfMemory)
		}
		return f.Calls() - calls
	}, "pool", "budget", "ordered")
}

func TestWaitersAtTheCapShareOnePoller(t *testing.T) {
	staysFlat(t, func(t *testing.T, f full) int {
		ctx, cancel := context.WithCancel(t.Context())
		goroutines := runtime.NumGoroutine()
		waiters := f.startWaiters(ctx, func(err error) { assert.ErrorIs(t, err, context.Canceled) })
		assert.LessOrEqual(t, runtime.NumGoroutine()-goroutines, len(f.streams)+4)
		calls := f.Calls()
		time.Sleep(time.Second)
		calls = f.Calls() - calls
		cancel()
		waiters.Wait()
		return calls
	}, "pool", "budget", "ordered")
}

func TestServingAWaiterMakesNoMoreDriverCallsWithMoreWaiters(t *testing.T) {
	staysFlat(t, func(t *testing.T, f full) int {
		served := make(chan error)
		f.startWaiters(t.Context(), func(err error) { served <- err })
		calls := f.Calls()
		for i, s := range f.streams {
			f.release[i]()
			require.NoError(t, s.Synchronize(t.Context()))
			require.NoError(t, <-served)
			synctest.Wait()
		}
		return (f.Calls() - calls) / len(f.streams)
	}, "pool", "budget", "ordered")
}

func TestATrimMakesFewDriverCallsForEachStreamThatItWaitsFor(t *testing.T) {
	staysFlat(t, func(t *testing.T, f full) int {
		calls := f.Calls()
		var trim sync.WaitGroup
		trim.Go(func() { assert.NoError(t, mr.Trim(t.Context(), f.r, 0)) })
		for i, s := range f.streams {
			time.Sleep(10 * time.Millisecond) // the longest pause between two polls
			f.release[i]()
			require.NoError(t, s.Synchronize(t.Context()))
		}
		trim.Wait()
		return (f.Calls() - calls) / len(f.streams)
	}, "pool", "budget", "ordered")
}

func TestAnArenaOrdersEachStreamAfterAResetWithFewDriverCalls(t *testing.T) {
	callsPerStream := func(n int) int {
		g := testgpu.Sim(t, sim.Config{}) // its race detector checks the order
		arena := must.Get(pool.NewArena(device.New(g.Device(0)), n*kib))
		streams, release := g.BusyStreams(n)
		calls := g.Calls()
		for round := range 2 {
			for i := range streams {
				s := streams[(i+round)%n] // which gets the memory of the stream before it
				require.NoError(t, must.Get(mr.Make[byte](arena, kib, s)).Fill(1, s))
			}
			require.NoError(t, arena.Reset(nil))
		}
		calls = g.Calls() - calls
		for _, end := range release[1:] {
			end()
		}
		done, err := must.Get(streams[n/2].Fence()).Done()
		require.NoError(t, err)
		assert.False(t, done, "it follows the first stream, which is still held")
		release[0]()
		require.NoError(t, arena.Close())
		return calls / n
	}
	flat(t, callsPerStream(20), callsPerStream(200))
}

// The second stream of the manual's two-stream pattern falls ever further behind.
func TestALaggingStreamMakesNoBufferDearer(t *testing.T) {
	for _, config := range []sim.Config{{FreeWaits: true}, {FreeWaits: true, NoPageAlias: true}} {
		t.Run(fmt.Sprint("NoPageAlias=", config.NoPageAlias), func(t *testing.T) {
			callsPerBuffer := func(n int) int {
				g := testgpu.Polled(t, config)
				a := must.Get(caching.New(g.Device(0), caching.Options{}))
				compute, transfer := g.Stream(0), g.Stream(0)
				g.Hold(transfer.Handle())
				for range n {
					b := must.Get(mr.Make[byte](a, 2*mib, compute))
					require.NoError(t, transfer.WaitStream(compute))
					require.NoError(t, b.Fill(1, transfer))
					require.NoError(t, b.Free())
				}
				return g.Calls() / n
			}
			flat(t, callsPerBuffer(100), callsPerBuffer(1000))
		})
	}
}
