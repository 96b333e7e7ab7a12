package models_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestMain(m *testing.M) { testgpu.Main(m) }

// Sizes in these tests are in pages.
const page = 2 << 20

var errBroken = errors.New("broken")

type rig struct {
	t       *testing.T
	dev     *mr.Device
	gpu     *sim.GPU
	manager *models.Manager
}

func newRig(t *testing.T, pages int) *rig {
	devs, gpu := mrtest.Devices(t, sim.Config{Capacity: pages * page})
	r := &rig{t, devs[0], gpu, must.Get(models.New(devs[0]))}
	t.Cleanup(func() { assert.NoError(t, r.manager.Close()) })
	return r
}

// A hook runs with the call that it is named for, which fails with its error.
type hook func(context.Context) error

func (h hook) call(ctx context.Context) error {
	if h == nil {
		return nil
	}
	return h(ctx)
}

func fail(context.Context) error { return errBroken }

// A gate is a hook that blocks until it is opened, or its context ends.
type gate struct{ reached, open chan struct{} }

func newGate() gate { return gate{make(chan struct{}, 16), make(chan struct{})} }

func (g gate) pass(ctx context.Context) error {
	g.reached <- struct{}{}
	select {
	case <-g.open:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A model's weights are all the first byte of its name.
type model struct {
	*models.Model
	rig     *rig
	memory  *hooked
	stream  *mr.Stream
	weights *mr.Buffer[byte, device.Ptr]

	onLoad, onSleep, onWake, afterSleep hook
}

type hooked struct {
	*pool.Pool[device.Ptr]
	model *model
}

func (h *hooked) Sleep(ctx context.Context, backup mr.MemoryResource[pinned.Ptr]) error {
	if err := h.model.onSleep.call(ctx); err != nil {
		return err
	}
	return errors.Join(h.Pool.Sleep(ctx, backup), h.model.afterSleep.call(ctx))
}

func (h *hooked) Wake(ctx context.Context) error {
	if err := h.model.onWake.call(ctx); err != nil {
		return err
	}
	return h.Pool.Wake(ctx)
}

// An option changes the options of a model, which has a backup by default.
type option func(*model, *models.Options)

func reloaded(m *model, opts *models.Options) { opts.Reload = m.fill }
func noBackup(_ *model, opts *models.Options) { opts.Backup = nil }

// add adds a model, and does not load it.
func (r *rig) add(name string, pages int, options ...option) *model {
	m := &model{rig: r, stream: mrtest.Stream(r.t, r.dev)}
	m.memory = &hooked{must.Get(pool.NewPaged(r.dev, pool.Options{})), m}
	opts := models.Options{Backup: pinned.New(r.dev), Load: func(ctx context.Context) (err error) {
		if m.weights == nil {
			if m.weights, err = mr.MakeContext[byte](ctx, m.memory, pages*page, m.stream); err != nil {
				return err
			}
		}
		return m.fill(ctx)
	}}
	for _, change := range options {
		change(m, &opts)
	}
	m.Model = must.Get(r.manager.Add(name, m.memory, opts))
	r.t.Cleanup(func() {
		assert.NoError(r.t, errors.Join(r.manager.Close(), m.weights.Free(), m.memory.Close()))
	})
	return m
}

// loaded adds a model, and uses it once.
func (r *rig) loaded(name string, pages int, options ...option) *model {
	m := r.add(name, pages, options...)
	m.hold()()
	return m
}

// allocate takes memory from a pool that belongs to no model, and gives it back.
func (r *rig) allocate(ctx context.Context, pages int) error {
	p := must.Get(pool.NewPaged(r.dev, pool.Options{}))
	buf, err := mr.MakeContext[byte](ctx, p, pages*page, nil)
	return errors.Join(err, buf.Free(), p.Close())
}

func (m *model) fill(ctx context.Context) error {
	if err := m.onLoad.call(ctx); err != nil {
		return err
	}
	return m.weights.Fill(m.Name()[0], m.stream)
}

// check is for a caller that has a hold.
func (m *model) check(ctx context.Context) error {
	last, err := m.weights.At(ctx, m.weights.Len()-1, m.stream)
	if err == nil && last != m.Name()[0] {
		return fmt.Errorf("model %s has the weight %d", m.Name(), last)
	}
	return err
}

// useCache is a request that needs more memory.
func (m *model) useCache(ctx context.Context, pages int) error {
	cache, err := mr.MakeGrowable[byte](ctx, m.memory.Pool, 0, pages*page, m.stream)
	for err == nil && cache.Len() < cache.Cap() {
		err = cache.Resize(ctx, cache.Len()+page, m.stream)
	}
	if err == nil {
		err = m.check(ctx)
	}
	return errors.Join(err, cache.Free())
}

func (m *model) hold() (release func()) {
	m.rig.t.Helper()
	release, err := m.Hold(m.rig.t.Context())
	require.NoError(m.rig.t, err)
	require.NoError(m.rig.t, m.check(m.rig.t.Context()))
	return release
}

// A request is a call of Hold on another goroutine.
type request struct {
	model   *model
	cancel  func()
	done    chan struct{}
	release func()
	err     error
}

// ask returns once the request is in the queue, or has been answered.
func (m *model) ask() *request {
	ctx, cancel := context.WithCancel(m.rig.t.Context())
	q, before := &request{model: m, cancel: cancel, done: make(chan struct{})}, m.Stats().Waiting
	go func() {
		defer close(q.done)
		q.release, q.err = m.Hold(ctx)
	}()
	until(func() bool { return m.Stats().Waiting > before || q.answered() })
	return q
}

func (q *request) answered() bool {
	select {
	case <-q.done:
		return true
	default:
		return false
	}
}

func (q *request) granted() (release func()) {
	t := q.model.rig.t
	t.Helper()
	require.NoError(t, q.failure())
	require.NoError(t, q.model.check(t.Context()))
	return q.release
}

func (q *request) failure() error {
	<-q.done
	return q.err
}

func until(done func() bool) {
	for !done() {
		runtime.Gosched()
	}
}

// start runs f on another goroutine.
func start(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

// asleep returns the names of those that are asleep, after checking that their pools agree.
func asleep(all ...*model) (names string) {
	for _, m := range all {
		if assert.Equal(m.rig.t, m.memory.Asleep(), m.Stats().Asleep, m.Name()); m.memory.Asleep() {
			names += m.Name()
		}
	}
	return names
}
