//go:build cgo

package cmr_test

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

// BenchmarkFromC times, in C, the warm allocations of a pool and their frees without a size. Its peer is the same pair
// from Go.
func BenchmarkFromC(b *testing.B) {
	library := client(b)
	g := testgpu.Polled(b, sim.Config{})
	dev, known := g.Device(0), g.Stream(0)
	p := newPool(b, device.New(dev), pool.Options{})
	a, c := open(b, p, cmr.Options{})
	require.NoError(b, a.UseStream(known))
	foreign, destroy := foreignStream(b, dev)
	defer destroy()

	b.Run("from-go", func(b *testing.B) {
		for l := (mr.Layout{Size: 4096}); b.Loop(); {
			must.Do(p.Deallocate(must.Get(p.Allocate(l, known)), l, known))
		}
	})
	for _, on := range []struct {
		name   string
		stream driver.Stream
	}{{"no-stream", noStream}, {"default", 0}, {"known", known.Handle()}, {"foreign", foreign}} {
		for ownThread, thread := range []string{"go-thread", "c-thread"} {
			b.Run(on.name+"/"+thread, func(b *testing.B) {
				b.ReportAllocs()
				var sums [2]int64
				calls := g.Calls()
				require.Zero(b, library.Call("time_pairs", uintptr(unsafe.Pointer(c)), uintptr(b.N),
					uintptr(on.stream), uintptr(ownThread), uintptr(unsafe.Pointer(&sums))))
				b.ReportMetric(float64(sums[0])/float64(b.N), "ns/allocation")
				b.ReportMetric(float64(sums[1])/float64(b.N), "ns/free")
				b.ReportMetric(float64(g.Calls()-calls)/float64(b.N), "driver-calls/op")
			})
		}
	}
}
