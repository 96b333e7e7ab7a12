package adapt_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

const (
	oneKiB = 1 << 10
	oneMiB = 1 << 20
)

type onDevice = mr.MemoryResource[device.Ptr]

// A kit is a checked simulator with a pool and two streams.
type kit struct {
	t    testing.TB
	gpu  *sim.GPU
	dev  *mr.Device
	pool *pool.Pool[device.Ptr]
	a, b *mr.Stream
}

func newKit(t testing.TB, config sim.Config) kit {
	devs, gpu := mrtest.Devices(t, config)
	k := kit{t: t, gpu: gpu, dev: devs[0], a: mrtest.Stream(t, devs[0]), b: mrtest.Stream(t, devs[0])}
	k.pool = poolOver(t, device.New(k.dev), pool.Options{})
	return k
}

func poolOver[P mr.Pointer](t testing.TB, r mr.MemoryResource[P], opts pool.Options) *pool.Pool[P] {
	p, err := pool.New(r, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

// hold stops a stream, at the latest until the test's other clean-ups start.
func (k kit) hold(s *mr.Stream) (release func()) {
	release = k.gpu.Hold(s.Handle())
	k.t.Cleanup(release)
	return release
}

func (k kit) sync(streams ...*mr.Stream) {
	for _, s := range streams {
		require.NoError(k.t, s.Synchronize(k.t.Context()))
	}
}

func (k kit) view(p device.Ptr, size int) mr.View[byte, device.Ptr] {
	v, err := mr.ViewOf[byte](k.dev, p, size)
	require.NoError(k.t, err)
	return v
}

func (k kit) fill(p device.Ptr, size int, value byte, s *mr.Stream) {
	require.NoError(k.t, k.view(p, size).Fill(value, s))
}

func (k kit) read(p device.Ptr, size int, s *mr.Stream) []byte {
	got := make([]byte, size)
	require.NoError(k.t, k.view(p, size).Download(k.t.Context(), got, s))
	return got
}

func bytesOf(size int) mr.Layout { return mr.Layout{Size: size} }

func take[P mr.Pointer](t testing.TB, r mr.MemoryResource[P], size int, s *mr.Stream) P {
	t.Helper()
	p, err := r.Allocate(bytesOf(size), s)
	require.NoError(t, err)
	return p
}

func give[P mr.Pointer](t testing.TB, r mr.MemoryResource[P], p P, size int, s *mr.Stream) {
	t.Helper()
	require.NoError(t, r.Deallocate(p, bytesOf(size), s))
}

func refusalOf[P mr.Pointer](t testing.TB, r mr.MemoryResource[P], size int, s *mr.Stream) *mr.OutOfMemoryError {
	t.Helper()
	_, err := r.Allocate(bytesOf(size), s)
	var refusal *mr.OutOfMemoryError
	require.ErrorAs(t, err, &refusal)
	return refusal
}

func budgetOf(t testing.TB, limit int, opts adapt.BudgetOptions) *adapt.Budget {
	t.Helper()
	b, err := adapt.NewBudget(limit, opts)
	require.NoError(t, err)
	return b
}

// yieldUntil lets other goroutines run until they have brought something about.
func yieldUntil(done func() bool) {
	for !done() {
		runtime.Gosched()
	}
}

// unbacked hands out one address for everything, and has no abilities.
type unbacked struct{}

func (unbacked) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) { return 1 << 30, nil }
func (unbacked) Deallocate(device.Ptr, mr.Layout, *mr.Stream) error { return nil }

// opaque hides a resource's abilities.
type opaque struct{ onDevice }

var errOnPurpose = errors.New("failed on purpose")

// failingFrees fails frees while *failing is set.
func failingFrees(r onDevice, failing *bool) onDevice {
	return adapt.Inject(r, adapt.Faults{Deallocate: func(int, mr.Layout) error {
		if *failing {
			return errOnPurpose
		}
		return nil
	}})
}

// clearable returns memory that a tenant's budget can clear, which it cannot do with unbacked.
func clearable() onDevice { return device.New(must.Get(mr.OpenDriver(sim.New(sim.Config{}), 0))) }
