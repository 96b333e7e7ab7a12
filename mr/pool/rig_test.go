package pool_test

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// A rig is a watched pool on a simulator, with three streams. When its test ends it frees what is left and closes the
// pool, and the simulator checks that nothing raced or leaked.
type rig[P mr.Pointer] struct {
	t       *testing.T
	gpu     *sim.GPU
	devs    []*mr.Device
	pool    *pool.Pool[P]
	watched mr.MemoryResource[P]
	a, b, c *mr.Stream
	live    map[P]mr.Layout
}

type (
	deviceRig           = rig[device.Ptr]
	maker[P mr.Pointer] func(*mr.Device, pool.Options) (*pool.Pool[P], error)
)

func over[P mr.Pointer](base func(*mr.Device) mr.MemoryResource[P]) maker[P] {
	return func(dev *mr.Device, opts pool.Options) (*pool.Pool[P], error) { return pool.New(base(dev), opts) }
}

var (
	chunked                   = over(device.New)
	paged   maker[device.Ptr] = pool.NewPaged
)

func eachBacking(t *testing.T, test func(*testing.T, maker[device.Ptr])) {
	t.Run("chunks", func(t *testing.T) { test(t, chunked) })
	t.Run("pages", func(t *testing.T) { test(t, paged) })
}

func newRig[P mr.Pointer](t *testing.T, build maker[P], config sim.Config, opts pool.Options) *rig[P] {
	if config.Capacity == 0 {
		config.Capacity = 1 << 30
	}
	r := &rig[P]{t: t, live: map[P]mr.Layout{}}
	r.devs, r.gpu = mrtest.Devices(t, config)
	r.a, r.b, r.c = r.stream(0), r.stream(0), r.stream(0)
	var err error
	r.pool, err = build(r.devs[0], opts)
	require.NoError(t, err)
	var traits mrtest.Trait
	if opts.Scratch {
		traits = mrtest.Scratch
	}
	r.watched = mrtest.Watch(r.pool, traits)
	t.Cleanup(func() {
		r.gpu.ReleaseAll()
		r.sync()
		for p := range r.live {
			r.free(p, nil)
		}
		assert.NoError(t, r.pool.Check())
		assert.NoError(t, r.pool.Close())
		assert.Zero(t, r.gpu.Used(0))
	})
	return r
}

func capped[P mr.Pointer](t *testing.T, build maker[P], maxSize int) *rig[P] {
	return newRig(t, build, sim.Config{}, pool.Options{MaxSize: maxSize})
}

func (r *rig[P]) stream(ordinal int) *mr.Stream { return mrtest.Stream(r.t, r.devs[ordinal]) }

func (r *rig[P]) hold(s *mr.Stream) (release func()) { return r.gpu.Hold(s.Handle()) }

func (r *rig[P]) sync() {
	for _, dev := range r.devs {
		if err := dev.Synchronize(context.Background()); !errors.Is(err, mr.ErrDeviceLost) {
			require.NoError(r.t, err)
		}
	}
}

func (r *rig[P]) try(size int, s *mr.Stream) (P, error) {
	p, err := r.watched.Allocate(mr.Layout{Size: size}, s)
	if err == nil {
		r.live[p] = mr.Layout{Size: size}
	}
	return p, err
}

func (r *rig[P]) take(size int, s *mr.Stream) P {
	r.t.Helper()
	p, err := r.try(size, s)
	require.NoError(r.t, err)
	return p
}

func (r *rig[P]) takeMany(count, size int, s *mr.Stream) (taken []P) {
	r.t.Helper()
	for range count {
		taken = append(taken, r.take(size, s))
	}
	return taken
}

func (r *rig[P]) await(size int, s *mr.Stream) P {
	r.t.Helper()
	p, err := mr.AllocateContext(r.t.Context(), r.watched, mr.Layout{Size: size}, s)
	require.NoError(r.t, err)
	r.live[p] = mr.Layout{Size: size}
	return p
}

func (r *rig[P]) refused(size int, s *mr.Stream) *mr.OutOfMemoryError {
	r.t.Helper()
	_, err := r.try(size, s)
	var refusal *mr.OutOfMemoryError
	require.ErrorAs(r.t, err, &refusal)
	return refusal
}

func (r *rig[P]) free(p P, s *mr.Stream) {
	r.t.Helper()
	require.NoError(r.t, r.watched.Deallocate(p, r.live[p], s))
	delete(r.live, p)
}

// freeBusy frees a block on a held stream, behind a fill.
func (r *rig[P]) freeBusy(p P, s *mr.Stream) (release func()) {
	r.t.Helper()
	release = r.hold(s)
	r.fill(p, 0xAA, s)
	r.free(p, s)
	return release
}

func (r *rig[P]) fill(p P, value byte, s *mr.Stream) {
	r.t.Helper()
	require.NoError(r.t, s.Device().Driver().Fill(driver.Addr(p), value, r.live[p].Size, s.Handle()))
}

// requireFilled waits for all work, and checks every byte of a block.
func (r *rig[P]) requireFilled(p P, value byte) {
	r.t.Helper()
	r.sync()
	got := make([]byte, r.live[p].Size)
	require.NoError(r.t, r.devs[0].Driver().Read(got, driver.Addr(p)))
	require.Equal(r.t, len(got), bytes.Count(got, []byte{value}))
}

func (r *rig[P]) trim() {
	r.t.Helper()
	require.NoError(r.t, r.pool.Trim(r.t.Context(), 0))
}

func (r *rig[P]) reserved() int { return r.pool.Stats().Reserved.Current }

// busy reports whether a stream has unfinished work.
func (r *rig[P]) busy(s *mr.Stream) bool {
	f, err := s.Fence()
	require.NoError(r.t, err)
	done, err := f.Done()
	require.NoError(r.t, err)
	return !done
}

// cancelled returns a context that ends any wait at once.
func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// A countdown is a context that has ended, but says so only after it has been asked a number of times.
type countdown struct {
	context.Context
	left int
}

func (c *countdown) Err() error {
	if c.left--; c.left >= 0 {
		return nil
	}
	return c.Context.Err()
}
