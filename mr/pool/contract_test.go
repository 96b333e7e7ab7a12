package pool_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

type builder[P mr.Pointer] = func(testing.TB, mr.MemoryResource[P]) mr.MemoryResource[P]

func buildChunks[P mr.Pointer](opts pool.Options) builder[P] {
	return func(t testing.TB, upstream mr.MemoryResource[P]) mr.MemoryResource[P] {
		p, err := pool.New(upstream, opts)
		require.NoError(t, err)
		return p
	}
}

func buildPaged(t testing.TB, upstream deviceResource) deviceResource {
	p, err := pool.NewPaged(mr.DeviceOf(upstream), pool.Options{Shareable: true})
	require.NoError(t, err)
	return p
}

func buildPrivate(t testing.TB, upstream deviceResource) deviceResource {
	p, err := pool.NewPrivate(buildChunks[device.Ptr](pool.Options{})(t, upstream), pool.PrivateOptions{})
	require.NoError(t, err)
	return p
}

func checkPools(t *testing.T, on mrtest.Options) {
	with := func(traits mrtest.Trait) mrtest.Options {
		opts := on
		opts.Traits = traits
		return opts
	}
	t.Run("chunks", func(t *testing.T) { mrtest.Check(t, device.New, buildChunks[device.Ptr](pool.Options{}), on) })
	t.Run("paged", func(t *testing.T) { mrtest.Check(t, device.New, buildPaged, on) })
	t.Run("pinned", func(t *testing.T) { mrtest.Check(t, pinned.New, buildChunks[pinned.Ptr](pool.Options{}), on) })
	t.Run("managed", func(t *testing.T) { mrtest.Check(t, managed.New, buildChunks[managed.Ptr](pool.Options{}), on) })
	t.Run("scratch", func(t *testing.T) {
		mrtest.Check(t, managed.New, buildChunks[managed.Ptr](pool.Options{Scratch: true}), with(mrtest.Scratch))
	})
	t.Run("private", func(t *testing.T) { mrtest.Check(t, device.New, buildPrivate, with(mrtest.ServesGraphs)) })
}

func TestPoolsKeepTheContract(t *testing.T) {
	t.Run("like CUDA", func(t *testing.T) { checkPools(t, mrtest.Options{}) })
	t.Run("like HIP", func(t *testing.T) { checkPools(t, mrtest.Options{Sim: likeHIP}) })
	t.Run("host", func(t *testing.T) {
		base := func(*mr.Device) mr.MemoryResource[host.Ptr] { return host.New() }
		mrtest.Check(t, base, buildChunks[host.Ptr](pool.Options{}), mrtest.Options{})
	})
	t.Run("with every option", func(t *testing.T) {
		mrtest.Check(t, device.New, buildChunks[device.Ptr](pool.Options{
			MaxSize: 64 * mib, Headroom: mib, SoftLimit: 4 * mib, IdleTimeout: time.Hour, ChunkSize: mib,
			MaxSplitSize: 128 << 10, Round: func(size int) int { return size + 300 },
		}), mrtest.Options{})
	})
}

func TestPoolsKeepTheContractOnEachGPU(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		hold := func(s *mr.Stream) func() { return g.Hold(s.Handle()) }
		checkPools(t, mrtest.Options{Device: g.Device(0), Hold: hold})
	})
}

type deviceResource = mr.MemoryResource[device.Ptr]

const kib, mib, gib = 1 << 10, 1 << 20, 1 << 30

var likeHIP = sim.Config{FreeWaits: true, NoPageAlias: true, OptIn: true}
