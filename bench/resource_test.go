package bench

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// BenchmarkResource times an allocation and its free on an idle stream.
func BenchmarkResource(b *testing.B) {
	dev := openDevice(b)
	s := newStream(b, dev)
	for _, r := range openTarget(b).Resources() {
		b.Run("resource="+r.Name, func(b *testing.B) { timePairs(b, openResource(b, dev, r.Name), s) })
	}
	plainAndPooled(b, "managed", managed.New(dev), s)
	plainAndPooled(b, "pinned", pinned.New(dev), s)
	plainAndPooled(b, "host", host.New(), nil)

	fixed := closing(pool.NewFixed(device.New(dev), pool.FixedOptions{BlockSize: block.Size}))(b)
	b.Run("resource=fixed", func(b *testing.B) { timePairs(b, fixed, s) })
	b.Run("resource=rounded", func(b *testing.B) {
		round := func(size int) int { return units.RoundUp(size, 64*units.KiB) }
		timePairs(b, closing(pool.New(device.New(dev), pool.Options{Round: round}))(b), s)
	})
	b.Run("resource=aligned", func(b *testing.B) {
		r, l := openResource(b, dev, "pool"), mr.Layout{Size: block.Size, Align: 64 * units.KiB}
		inTheWay, err := mr.Make[byte](r, 1, s) // so that each block needs padding
		require.NoError(b, err)
		defer inTheWay.Free()
		timePairsOf(b, r, l, s)
	})
	b.Run("resource=route", func(b *testing.B) {
		r, err := pool.Route(device.New(dev), pool.Bin[device.Ptr]{MaxSize: block.Size, Resource: fixed})
		require.NoError(b, err)
		timePairs(b, r, s)
	})
	b.Run("resource=private", func(b *testing.B) {
		timePairs(b, closing(pool.NewPrivate(device.New(dev), pool.PrivateOptions{}))(b), s)
	})
}

func plainAndPooled[P mr.Pointer](b *testing.B, name string, r mr.MemoryResource[P], s *mr.Stream) {
	b.Run("resource="+name, func(b *testing.B) {
		if err := pair(r, s); err != nil {
			require.ErrorIs(b, err, mr.ErrUnsupported)
			b.Skip(err)
		}
		b.Run("pooled=no", func(b *testing.B) { timePairs(b, r, s) })
		b.Run("pooled=yes", func(b *testing.B) { timePairs(b, closing(pool.New(r, pool.Options{}))(b), s) })
	})
}

// BenchmarkArena times an allocation, with its share of the reset that frees it.
func BenchmarkArena(b *testing.B) {
	const size = 4 * units.MiB
	dev := openDevice(b)
	s, arena := newStream(b, dev), closing(pool.NewArena(device.New(dev), size))(b)
	b.ReportAllocs()
	for used := 0; b.Loop(); {
		if _, err := arena.Allocate(block, s); err != nil {
			b.Fatal(err)
		}
		if used += block.Size; used == size {
			require.NoError(b, arena.Reset(s))
			used = 0
		}
	}
	require.NoError(b, arena.Reset(s))
}

// BenchmarkBuffer times making a typed buffer and freeing it, beside a bare pair on the same pool.
func BenchmarkBuffer(b *testing.B) {
	eachPool(b, func(b *testing.B, dev *mr.Device, r lineup.Memory) {
		s := newStream(b, dev)
		b.Run("as=pair", func(b *testing.B) { timePairs(b, r, s) })
		b.Run("as=buffer", func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				buf, err := mr.Make[byte](r, block.Size, s)
				if err == nil {
					err = buf.Free()
				}
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	})
}
