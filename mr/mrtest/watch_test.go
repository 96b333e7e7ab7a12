package mrtest

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pinned"
)

var small = mr.Layout{Size: 100}

// A slot always hands out one address, and takes any free.
type slot[P mr.Pointer] struct {
	dev     *mr.Device
	ptr     P
	freeErr error
	hook    func()
}

func (s *slot[P]) Allocate(mr.Layout, *mr.Stream) (P, error) { s.hook(); return s.ptr, nil }
func (s *slot[P]) Deallocate(P, mr.Layout, *mr.Stream) error { s.hook(); return s.freeErr }
func (s *slot[P]) Device() *mr.Device                        { return s.dev }

type scene[P mr.Pointer] struct {
	*slot[P]
	t    *testing.T
	gpu  *sim.GPU
	a, b *mr.Stream
	r    mr.MemoryResource[P]
}

func newScene[P mr.Pointer](t *testing.T, base func(*mr.Device) mr.MemoryResource[P], traits ...Trait) *scene[P] {
	dev, gpu := Device(t)
	chunks, chunk := base(dev), mr.Layout{Size: 4096}
	p, err := chunks.Allocate(chunk, nil)
	require.NoError(t, err)
	s := &scene[P]{t: t, gpu: gpu, a: Stream(t, dev), b: Stream(t, dev)}
	s.slot = &slot[P]{dev: dev, ptr: p, hook: func() {}}
	s.r = Watch(s.slot, traits...)
	t.Cleanup(func() {
		require.NoError(t, errors.Join(dev.Synchronize(context.Background()), chunks.Deallocate(p, chunk, nil)))
	})
	return s
}

// step returns its caller's place, as reports give it.
func (s *scene[P]) step(err error) string {
	require.NoError(s.t, err)
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s:%d", file, line)
}

func (s *scene[P]) allocate(on *mr.Stream) string {
	return s.step(func(_ P, err error) error { return err }(s.r.Allocate(small, on)))
}
func (s *scene[P]) free(on *mr.Stream) string { return s.step(s.r.Deallocate(s.ptr, small, on)) }
func (s *scene[P]) fill(size int, on *mr.Stream) string {
	return s.step(s.dev.Driver().Fill(driver.Addr(s.ptr), 1, size, on.Handle()))
}

// reports checks that the steps so far were reported with all the texts, or not at all.
func (s *scene[P]) reports(texts ...string) {
	s.t.Helper()
	err := s.gpu.TakeErr()
	if len(texts) == 0 {
		require.NoError(s.t, err)
	}
	for _, text := range texts {
		require.ErrorContains(s.t, err, text)
	}
}

func TestWatchReportsBoundsAndLifetime(t *testing.T) {
	s := newScene(t, device.New)
	allocated := s.allocate(s.a)
	s.fill(100, s.a)
	s.reports()
	s.reports("out of bounds", allocated, s.fill(101, s.a))
	s.reports("overlap", s.allocate(s.a))
	freed := s.free(s.a)
	s.reports()
	s.reports("use after free", freed, s.fill(1, s.a))
	s.reports("double free", s.free(s.a))
}

func TestWatchReportsAFreeUnderQueuedWork(t *testing.T) {
	for _, traits := range []Trait{0, TracksUses} {
		s := newScene(t, device.New, traits)
		s.allocate(s.a)
		used, freed := s.fill(1, s.b), s.free(s.a)
		if traits == 0 {
			s.reports("free under queued work", used, freed)
		}
		s.reports()
		s.reports("early reuse", used, s.allocate(s.a))
	}
}

func TestWatchReportsEarlyReuseEvenOfUntouchedMemory(t *testing.T) {
	s := newScene(t, device.New)
	for _, next := range []*mr.Stream{s.b, nil} {
		s.step(s.a.Synchronize(t.Context()))
		s.allocate(s.a)
		s.gpu.Hold(s.a.Handle())()
		s.reports("early reuse", s.free(s.a), s.allocate(next))
		s.free(next)
	}
	s.step(s.a.Synchronize(t.Context()))
	s.allocate(s.a)
	s.free(s.a)
	s.step(s.b.WaitStream(s.a))
	s.allocate(s.b)
	s.reports()
}

func TestWatchKnowsThatTheHostIsOnNoStream(t *testing.T) {
	for _, traits := range []Trait{0, Scratch} {
		s := newScene(t, pinned.New, traits)
		s.allocate(s.a)
		s.fill(1, s.a)
		s.free(s.a)
		if s.allocate(s.a); traits == 0 {
			s.reports("handed to the host")
		}
		s.reports()
	}
}

func TestWatchDoesNotTakeAStreamForTheHeirOfItsHandle(t *testing.T) {
	s := newScene(t, device.New)
	s.allocate(s.a)
	s.gpu.Hold(s.a.Handle())
	s.fill(1, s.a)
	s.step(s.a.Close())
	heir := Stream(t, s.dev)
	require.Equal(t, s.a.Handle(), heir.Handle())
	s.free(s.a)
	s.reports()
	s.reports("early reuse", s.allocate(heir))
}

func TestWatchKeepsABlockWhoseFreeFailed(t *testing.T) {
	s := newScene(t, device.New)
	s.allocate(s.a)
	s.freeErr = mr.ErrWrongDevice
	require.Error(t, s.r.Deallocate(s.ptr, small, s.a))
	s.fill(1, s.a)
	s.reports()
}

func TestWatchLetsAnAllocatorPoisonItsMemoryAndAnArenaRewind(t *testing.T) {
	s := newScene(t, device.New, Arena)
	s.hook = func() { s.fill(200, s.a) }
	s.allocate(s.a)
	s.free(s.a)
	s.allocate(s.a)
	s.allocate(s.a)
	s.reports()
}

func TestNestedWatchersForgetMemoryThatWentUpstream(t *testing.T) {
	s := newScene(t, device.New)
	cache := toyWith[device.Ptr]("")(t, s.r)
	outer := Watch(cache)
	p, err := outer.Allocate(small, s.a)
	s.step(err)
	s.fill(100, s.a)
	s.step(outer.Deallocate(p, small, s.a))
	s.reports("use after free", s.fill(1, s.a))
	s.step(errors.Join(s.a.Synchronize(t.Context()), mr.Trim(t.Context(), outer, 0)))
	s.allocate(s.b)
	s.fill(100, s.b)
	s.reports()
}

func TestGraphMayReplayOnBlocksThatItFreed(t *testing.T) {
	s := newScene(t, device.New)
	graph, err := s.a.Capture(func() error {
		for range 2 {
			s.allocate(s.a)
			s.fill(100, s.a)
			s.free(s.a)
		}
		return nil
	})
	s.step(errors.Join(err, graph.Launch(s.b), graph.Close()))
	s.reports()
	s.reports("early reuse", s.allocate(s.a))
}

func TestWatchLeavesOtherResourcesAlone(t *testing.T) {
	r := host.New()
	require.Same(t, r, Watch(r))
}

func TestDeviceFailsATestAtItsEnd(t *testing.T) {
	text := failures(t, func(t testing.TB) {
		dev, gpu := Device(t)
		p, _ := device.New(dev).Allocate(small, nil)
		for range 2 {
			s := Stream(t, dev)
			gpu.Hold(s.Handle())
			_ = gpu.Launch(s.Handle(), sim.Kernel{Writes: []sim.Range{sim.RangeOf(p, 1)}})
		}
	})
	require.Contains(t, text, "race on 1 bytes")
	require.Regexp(t, `leak: device allocation of 256 bytes, made on device 0 at \S+/watch_test.go`, text)

	require.Contains(t, failures(t, func(t testing.TB) { Devices(t, sim.Config{Devices: -1}) }), "Devices is -1")
	require.Contains(t, failures(t, func(t testing.TB) { Stream(t, nil) }), "device is nil")
}
