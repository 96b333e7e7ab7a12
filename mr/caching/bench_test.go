package caching_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// BenchmarkOverhead times an allocation and its free on the whole stack, and on the pool under it.
func BenchmarkOverhead(b *testing.B) {
	dev, _ := mrtest.Device(b)
	a, err := caching.New(dev, caching.Options{})
	require.NoError(b, err)
	defer a.Close()
	bare, _ := mr.As[*pool.Pool[device.Ptr]](a)
	s, l := mrtest.Stream(b, dev), mr.Layout{Size: 1 << 20}
	for name, r := range map[string]mr.MemoryResource[device.Ptr]{"pool": bare, "caching": a} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				p, _ := r.Allocate(l, s)
				_ = r.Deallocate(p, l, s)
			}
		})
	}
}
