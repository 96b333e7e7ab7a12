package gpucheck

import (
	"context"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

const (
	mib = 1 << 20
	// patience is how long something may take before it counts as stuck. No check that passes waits for it.
	patience = 10 * time.Second
)

var spec = os.Getenv("GPUMR_DEVICE")

// A rig is one test's GPU, with short forms that fail the test on an error and clean up when it ends.
type rig struct {
	testgpu.GPU
	t   *testing.T
	dev *mr.Device
	api driver.Device
}

// each runs a test on GPUMR_DEVICE, or else on both fakes.
func each(t *testing.T, test func(r rig)) {
	run := testgpu.Each
	if spec == "" {
		run = testgpu.EachFake
	}
	run(t, func(t *testing.T, g testgpu.GPU) { test(rig{g, t, g.Device(0), g.Device(0).Driver()}) })
}

// TestDevice says what the check runs on.
func TestDevice(t *testing.T) {
	each(t, func(r rig) {
		info := r.dev.Info()
		free, err := r.dev.FreeMemory()
		r.must(err)
		r.t.Logf("card: %s (%v), %d of %d MiB free", info.Name, r.dev, free/mib, info.Memory/mib)
		r.t.Logf("driver: %s %s on %s/%s", r.Driver.Name(), info.DriverVersion, runtime.GOOS, runtime.GOARCH)
		require.Greater(r.t, free, 512*mib, "the check needs some free memory")
		require.LessOrEqual(r.t, free, info.Memory)
	})
}

func (r rig) must(err error) {
	r.t.Helper()
	require.NoError(r.t, err)
}

// later runs a clean-up once the device's work is done.
func (r rig) later(undo func() error) {
	r.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		r.must(r.dev.Synchronize(ctx))
		r.must(undo())
	})
}

// ability returns an optional interface of the device, and skips the test if it is missing.
func ability[T any](r rig) T {
	r.t.Helper()
	able, ok := r.api.(T)
	if !ok {
		r.t.Skipf("%v is no %T", r.dev, new(T))
	}
	return able
}

func (r rig) needs(feature string, support driver.Support) {
	r.t.Helper()
	if support == driver.Unsupported {
		r.t.Skipf("%v has no %s", r.dev, feature)
	}
}

func (r rig) alloc(kind driver.Kind, size int) driver.Addr {
	r.t.Helper()
	addr, err := r.api.Alloc(kind, size, 0)
	r.must(err)
	r.later(func() error { return r.api.Free(kind, addr) })
	return addr
}

// mark returns a new event, recorded on s.
func (r rig) mark(s driver.Stream, flags driver.EventFlags) driver.Event {
	r.t.Helper()
	e, err := r.api.NewEvent(flags)
	r.must(err)
	r.later(func() error { return r.api.DestroyEvent(e) })
	r.must(r.api.Record(e, s))
	return e
}

func (r rig) done(e driver.Event) bool {
	r.t.Helper()
	done, err := r.api.Done(e)
	r.must(err)
	return done
}

// await polls an event, as the library does: it never calls the driver's blocking waits.
func (r rig) await(e driver.Event) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !r.done(e); runtime.Gosched() {
		require.True(r.t, time.Now().Before(deadline), "polling never saw the work complete")
	}
}

// sync waits for each stream in turn.
func (r rig) sync(streams ...*mr.Stream) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for _, s := range streams {
		r.must(s.Synchronize(ctx))
	}
}

// word reads four bytes on which all work has completed.
func (r rig) word(addr driver.Addr) uint32 {
	r.t.Helper()
	word := make([]uint32, 1)
	r.must(r.api.Read(raw.Bytes(word), addr))
	return word[0]
}

// fourOf is the word that a fill with b leaves.
func fourOf(b byte) uint32 { return uint32(b) * 0x01010101 }

// finishesWithin starts f, and reports whether it returns in time. It then calls release and waits for f in any case.
func (r rig) finishesWithin(limit time.Duration, release func(), f func() error) (inTime bool) {
	r.t.Helper()
	result := make(chan error, 1)
	go func() { result <- f() }()
	select {
	case err := <-result:
		release()
		r.must(err)
		return true
	case <-time.After(limit):
		release()
		r.must(<-result)
		return false
	}
}

// library returns the path of the vendor's library, or "" for the one that the registered back end uses.
func (r rig) library() string {
	if r.Fake != nil {
		return r.Fake.Path()
	}
	return ""
}

// forgive discards what a fake or the simulator has against a test that misbehaves on purpose.
func (r rig) forgive() {
	path := r.library()
	if path == "" {
		path = os.Getenv(fakegpu.Flavour(r.Driver.Name()).Env())
	}
	if r.Sim != nil {
		_ = r.Sim.TakeErr()
	} else if fake, err := fakegpu.Attach(path); err == nil {
		fake.TakeViolations()
	}
}
