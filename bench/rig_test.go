package bench

import (
	"cmp"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	_ "github.com/gpumr/gpumr/mr/driver/all"
)

var (
	spec  = cmp.Or(os.Getenv("GPUMR_DEVICE"), "sim")
	block = mr.Layout{Size: 4096}
)

// closing has a benchmark close something when it ends.
func closing[C io.Closer](c C, err error) func(*testing.B) C {
	return func(b *testing.B) C {
		b.Helper()
		require.NoError(b, err)
		b.Cleanup(func() { require.NoError(b, c.Close()) })
		return c
	}
}

func openDevice(b *testing.B) *mr.Device { return closing(mr.Open(spec))(b) }

func newStream(b *testing.B, dev *mr.Device) *mr.Stream { return closing(dev.NewStream())(b) }

func openTarget(b *testing.B) lineup.Target { return closing(lineup.Open(spec, 0))(b) }

func openResource(b *testing.B, dev *mr.Device, name string) lineup.Memory {
	resource, err := lineup.Named(name)
	require.NoError(b, err)
	memory, closer, err := resource.Open(dev, 0)
	closing(closer, err)(b)
	return memory
}

// eachPool runs a benchmark on each pooled resource that suits the device.
func eachPool(b *testing.B, run func(b *testing.B, dev *mr.Device, r lineup.Memory)) {
	for _, resource := range openTarget(b).Resources() {
		if resource.Pooled {
			b.Run("resource="+resource.Name, func(b *testing.B) {
				dev := openDevice(b)
				run(b, dev, openResource(b, dev, resource.Name))
			})
		}
	}
}

// pair allocates a block and frees it, which is what most benchmarks here call one operation.
func pair[P mr.Pointer](r mr.MemoryResource[P], s *mr.Stream) error { return pairOf(r, block, s) }

func pairOf[P mr.Pointer](r mr.MemoryResource[P], l mr.Layout, s *mr.Stream) error {
	p, err := r.Allocate(l, s)
	if err != nil {
		return err
	}
	return r.Deallocate(p, l, s)
}

func timePairs[P mr.Pointer](b *testing.B, r mr.MemoryResource[P], s *mr.Stream) {
	timePairsOf(b, r, block, s)
}

func timePairsOf[P mr.Pointer](b *testing.B, r mr.MemoryResource[P], l mr.Layout, s *mr.Stream) {
	require.NoError(b, pairOf(r, l, s))
	b.ReportAllocs()
	for b.Loop() {
		if err := pairOf(r, l, s); err != nil {
			b.Fatal(err)
		}
	}
}
