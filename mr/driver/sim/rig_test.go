package sim_test

import (
	"bytes"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

const (
	mib  = 1 << 20
	page = 2 * mib
)

type fullDevice interface {
	driver.Device
	driver.StreamChecker
	driver.Notifier
	driver.WordFiller
	driver.Advisor
	driver.Attacher
	driver.Registrar
	driver.AsyncAllocator
	driver.Pager
	driver.Capturer
	driver.PeerLinker
	driver.Sharer
	driver.PitchedCopier
	driver.PitchedPeerCopier
}

// A rig is a device with two streams. Its test fails on any finding that it does not take.
type rig struct {
	fullDevice
	t    testing.TB
	gpu  *sim.GPU
	a, b driver.Stream
}

func newRig(t testing.TB, c sim.Config) *rig {
	gpu := sim.New(c)
	t.Cleanup(func() {
		gpu.ReleaseAll()
		require.NoError(t, gpu.Err())
	})
	return (&rig{t: t, gpu: gpu}).sibling(0)
}

func racing(t testing.TB) *rig { return newRig(t, sim.Config{Devices: 2, Races: true}) }

func (r *rig) sibling(ordinal int) *rig {
	d := must(r.gpu.Open(ordinal)).(fullDevice)
	return &rig{d, r.t, r.gpu, must(d.NewStream(0)), must(d.NewStream(0))}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errOf[T any](_ T, err error) error { return err }

func (r *rig) ok(errs ...error) {
	r.t.Helper()
	for i, err := range errs {
		require.NoError(r.t, err, "call %d", i)
	}
}

// misused checks that a call failed, and that the simulator remembers it.
func (r *rig) misused(err error, text string) {
	r.t.Helper()
	require.ErrorContains(r.t, err, text)
	r.reported(text)
}

func (r *rig) reported(texts ...string) {
	r.t.Helper()
	err := r.gpu.TakeErr()
	for _, text := range texts {
		require.ErrorContains(r.t, err, text)
	}
}

func (r *rig) alloc(size int) driver.Addr { return must(r.Alloc(driver.DeviceMemory, size, 0)) }

func (r *rig) mark(s driver.Stream) driver.Event {
	e := must(r.NewEvent(0))
	r.ok(r.Record(e, s))
	return e
}

func (r *rig) sync(streams ...driver.Stream) {
	for _, s := range streams {
		e := r.mark(s)
		<-r.Notify(e)
		r.ok(r.DestroyEvent(e))
	}
}

// order makes s wait for the work on first.
func (r *rig) order(first, s driver.Stream) {
	e := r.mark(first)
	r.ok(r.Wait(s, e), r.DestroyEvent(e))
}

func (r *rig) read(addr driver.Addr, size int) []byte {
	data := make([]byte, size)
	r.ok(r.Read(data, addr))
	return data
}

func (r *rig) holds(addr driver.Addr, size int, value byte) {
	r.t.Helper()
	require.True(r.t, bytes.Equal(bytes.Repeat([]byte{value}, size), r.read(addr, size)))
}

// mapped returns a reservation of four pages, with pages mapped and granted at its start.
func (r *rig) mapped(count int) (driver.Addr, []driver.Page) {
	base := must(r.Reserve(4*page, 0))
	var pages []driver.Page
	for i := range count {
		pages = append(pages, must(r.NewPage(page, true)))
		r.ok(r.Map(base+driver.Addr(i*page), page, pages[i]))
	}
	r.ok(r.Grant(base, count*page, r.Info().Ordinal))
	return base, pages
}

// here returns the caller's place as reports give it, if the call on the same line succeeded.
func (r *rig) here(err error) string {
	r.ok(err)
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s:%d", file, line)
}

func liveHeap() int {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}
