package gpucheck

import (
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// open returns GPUMR_DEVICE, or else the fake CUDA driver.
func open(b *testing.B) *mr.Device {
	if spec == "" {
		return testgpu.Fake(b, fakegpu.CUDA, fakegpu.Config{}).Device(0)
	}
	dev, err := mr.Open(spec)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, dev.Close()) })
	return dev
}

// measure times step, after one call to warm it up.
func measure(b *testing.B, step func() error) {
	require.NoError(b, step())
	for b.Loop() {
		if err := step(); err != nil {
			b.Fatal(err)
		}
	}
}

// BenchmarkAllocateAndFree times a pair of calls on an idle stream. "plain" is cuMemAlloc and "async" is
// cuMemAllocFromPoolAsync, or HIP's like, through the back end alone.
func BenchmarkAllocateAndFree(b *testing.B) {
	dev := open(b)
	api, s := dev.Driver(), mrtest.Stream(b, dev)
	for _, size := range []int{4 << 10, 64 * mib} {
		run := func(with string, f func(*testing.B)) { b.Run(fmt.Sprintf("size=%dKiB/with=%s", size>>10, with), f) }
		pooled := func(b *testing.B, p *pool.Pool[device.Ptr]) {
			measure(b, func() error {
				ptr, err := p.Allocate(mr.Layout{Size: size}, s)
				if err != nil {
					return err
				}
				return p.Deallocate(ptr, mr.Layout{Size: size}, s)
			})
		}
		run("pool", func(b *testing.B) { pooled(b, newPool(b, device.New(dev), pool.Options{})) })
		run("paged", func(b *testing.B) { pooled(b, newPaged(b, dev, pool.Options{})) })
		run("plain", func(b *testing.B) {
			measure(b, func() error {
				addr, err := api.Alloc(driver.DeviceMemory, size, 0)
				if err != nil {
					return err
				}
				return api.Free(driver.DeviceMemory, addr)
			})
		})
		run("async", func(b *testing.B) {
			if dev.Info().AsyncPools == driver.Unsupported {
				b.Skipf("%v has no pools", dev)
			}
			async := api.(driver.AsyncAllocator)
			p, err := async.NewPool(math.MaxInt)
			require.NoError(b, err)
			measure(b, func() error {
				addr, err := async.AllocAsync(p, size, s.Handle())
				if err != nil {
					return err
				}
				return async.FreeAsync(addr, s.Handle())
			})
			require.NoError(b, errors.Join(s.Synchronize(b.Context()), async.DestroyPool(p)))
		})
	}
}

// BenchmarkPageMove times what the paged pool pays at its cap: unmapping a run of pages, mapping it elsewhere, and
// granting access.
func BenchmarkPageMove(b *testing.B) {
	dev := open(b)
	for _, count := range []int{1, 64} {
		b.Run(fmt.Sprintf("pages=%d", count), func(b *testing.B) {
			p, place := makePages(b, dev, count), 0
			require.NoError(b, p.mapAt(place))
			measure(b, func() error {
				place = 1 - place
				return errors.Join(p.unmapAt(1-place), p.mapAt(place))
			})
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/page")
			require.NoError(b, p.unmapAt(place))
		})
	}
}
