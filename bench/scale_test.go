package bench

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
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
