package gpuapi_test

import (
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr/driver"
)

const mib = 1 << 20

// full is a device with all that both back ends offer.
type full interface {
	driver.Device
	driver.StreamChecker
	driver.WordFiller
	driver.Advisor
	driver.Registrar
	driver.AsyncAllocator
	driver.Pager
	driver.Capturer
	driver.PeerLinker
	driver.Sharer
	driver.PitchedCopier
	driver.PitchedPeerCopier
}

// A rig is a back end over a private fake, with device 0 open. The test fails on any violation or leak.
type rig struct {
	full
	t       *testing.T
	flavour fakegpu.Flavour
	fake    *fakegpu.GPU
	backend driver.Driver
}

func unopened(t *testing.T, flavour fakegpu.Flavour, config fakegpu.Config) rig {
	fake := fakegpu.LoadWith(t, flavour, config)
	backend := testgpu.Backend(flavour, fake.Path())
	backend.(testgpu.VendorDriver).SetSystem(fake.System())
	return rig{t: t, flavour: flavour, fake: fake, backend: backend}
}

func newRig(t *testing.T, flavour fakegpu.Flavour, config fakegpu.Config) rig {
	return unopened(t, flavour, config).open(0)
}

func eachFlavour(t *testing.T, test func(*testing.T, fakegpu.Flavour)) {
	for _, flavour := range fakegpu.Flavours() {
		t.Run(string(flavour), func(t *testing.T) { test(t, flavour) })
	}
}

func eachRig(t *testing.T, test func(*testing.T, rig)) {
	eachFlavour(t, func(t *testing.T, flavour fakegpu.Flavour) { test(t, newRig(t, flavour, fakegpu.Config{})) })
}

// open returns the rig with a new reference to a device.
func (r rig) open(ordinal int) rig {
	r.full = must(r.backend.Open(ordinal))(r.t).(full)
	r.t.Cleanup(func() { _ = r.Close() })
	return r
}

// pick returns the value for the rig's vendor.
func pick[T any](flavour fakegpu.Flavour, cuda, hip T) T {
	if flavour == fakegpu.HIP {
		return hip
	}
	return cuda
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func errOf[T any](_ T, err error) error { return err }

func (r rig) ok(err error) {
	r.t.Helper()
	require.NoError(r.t, err)
}

// The next three make things that last until the test ends.

func (r rig) alloc(kind driver.Kind, size int) driver.Addr {
	addr := must(r.Alloc(kind, size, 0))(r.t)
	r.t.Cleanup(func() { _ = r.Free(kind, addr) })
	return addr
}

func (r rig) stream() driver.Stream {
	s := must(r.NewStream(0))(r.t)
	r.t.Cleanup(func() { _ = r.DestroyStream(s) })
	return s
}

func (r rig) event(flags driver.EventFlags) driver.Event {
	e := must(r.NewEvent(flags))(r.t)
	r.t.Cleanup(func() { _ = r.DestroyEvent(e) })
	return e
}

func (r rig) await(e driver.Event) {
	r.t.Helper()
	for range 10 {
		if must(r.Done(e))(r.t) {
			return
		}
	}
	r.t.Fatal("the event is not done")
}

func (r rig) synchronize(s driver.Stream) {
	r.t.Helper()
	e := must(r.NewEvent(0))(r.t)
	r.ok(r.Record(e, s))
	r.await(e)
	r.ok(r.DestroyEvent(e))
}

func (r rig) read(addr driver.Addr, size int) []byte {
	r.t.Helper()
	bytes := make([]byte, size)
	r.ok(r.Read(bytes, addr))
	return bytes
}

// call calls the fake directly, as another library would, by the name of the rig's vendor.
//
//go:uintptrescapes
func (r rig) call(cuda, hip string, args ...uintptr) {
	r.t.Helper()
	require.Zero(r.t, r.fake.Call(pick(r.flavour, cuda, hip), args...))
}

// threadState is what a call must leave as it found it.
type threadState struct{ current, captureMode uintptr }

func (r rig) threadState() (s threadState) {
	r.call("cuCtxGetCurrent", "hipGetDevice", uintptr(unsafe.Pointer(&s.current)))
	var mode uintptr
	for range 2 {
		s.captureMode = mode
		r.call("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode",
			uintptr(unsafe.Pointer(&mode)))
	}
	return s
}

func lockThread(t *testing.T) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
}

// onAnotherThread runs f away from the caller's thread, which must be locked.
func onAnotherThread(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	<-done
}
