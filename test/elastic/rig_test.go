package elastic

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30
)

type (
	resource = mr.MemoryResource[device.Ptr]
	buffer   = mr.Buffer[byte, device.Ptr]
)

// A rig is a paged pool on a simulator that detects races and leaks, with two streams. What its methods make is freed
// when the test ends.
type rig struct {
	*testing.T
	gpu    *sim.GPU
	devs   []*mr.Device
	dev    *mr.Device
	pool   *pool.Pool[device.Ptr]
	pinned mr.MemoryResource[pinned.Ptr]
	a, b   *mr.Stream
}

func newRig(t *testing.T, config sim.Config, opts pool.Options) *rig {
	r := &rig{T: t}
	r.devs, r.gpu = mrtest.Devices(t, config)
	r.dev, r.pinned = r.devs[0], pinned.New(r.devs[0])
	r.a, r.b = mrtest.Stream(t, r.dev), mrtest.Stream(t, r.dev)
	r.pool = r.paged(opts)
	return r
}

func plainRig(t *testing.T) *rig { return newRig(t, sim.Config{}, pool.Options{}) }

func (r *rig) atEnd(closeIt func() error) {
	r.Cleanup(func() {
		r.gpu.ReleaseAll()
		assert.NoError(r, closeIt())
	})
}

func (r *rig) paged(opts pool.Options) *pool.Pool[device.Ptr] {
	p := must.Get(pool.NewPaged(r.dev, opts))
	r.atEnd(p.Close)
	return p
}

func (r *rig) make(from resource, size int, s *mr.Stream) *buffer {
	r.Helper()
	b, err := mr.MakeContext[byte](r.Context(), from, size, s)
	require.NoError(r, err)
	r.atEnd(b.Free)
	return b
}

func (r *rig) filled(from resource, size int, value byte) *buffer {
	r.Helper()
	b := r.make(from, size, r.a)
	require.NoError(r, b.Fill(value, r.a))
	return b
}

func (r *rig) growable(from resource, size, most int, s *mr.Stream) *buffer {
	r.Helper()
	b, err := mr.MakeGrowable[byte](r.Context(), from, size, most, s)
	require.NoError(r, err)
	r.atEnd(b.Free)
	return b
}

func (r *rig) resize(b *buffer, size int, s *mr.Stream) {
	r.Helper()
	require.NoError(r, b.Resize(r.Context(), size, s))
}

func part(b *buffer, from, to int) mr.View[byte, device.Ptr] { return must.Get(b.Slice(from, to)) }

// requireFilled checks both ends of a range of a buffer, after the work that the buffer knows of.
func (r *rig) requireFilled(b *buffer, from, to int, value byte) {
	r.Helper()
	got := make([]byte, min(to-from, 4*kib))
	for _, start := range []int{from, to - len(got)} {
		require.NoError(r, part(b, start, start+len(got)).Download(r.Context(), got, nil))
		require.Equal(r, len(got), bytes.Count(got, []byte{value}), "at %d, which starts with %#x", start, got[0])
	}
}

func (r *rig) hold(s *mr.Stream) (release func()) { return r.gpu.Hold(s.Handle()) }

func (r *rig) sync() { require.NoError(r, r.dev.Synchronize(r.Context())) }

func (r *rig) trim() { require.NoError(r, r.pool.Trim(r.Context(), 0)) }

func (r *rig) capture(s *mr.Stream, record func() error) *mr.Graph {
	r.Helper()
	g, err := s.Capture(record)
	require.NoError(r, err)
	r.atEnd(g.Close)
	return g
}

// requireWaits checks that a call cannot finish while a stream is held, and that it returns when its context ends.
func (r *rig) requireWaits(call func(context.Context) error) {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(r, call(ctx), context.DeadlineExceeded)
}
