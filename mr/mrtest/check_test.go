package mrtest

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// unknownBackend keeps Check from knowing that it runs on a simulator.
type unknownBackend struct{ driver.Driver }

func unknownDevice(t *testing.T) Options {
	gpu := sim.New(sim.Config{})
	dev, err := mr.OpenDriver(unknownBackend{gpu}, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = dev.Close() })
	return Options{Device: dev, Hold: func(s *mr.Stream) func() { return gpu.Hold(s.Handle()) }}
}

func TestSoundCachePasses(t *testing.T) {
	cache := toyWith[device.Ptr]("")
	t.Run("device", func(t *testing.T) { Check(t, device.New, cache, Options{}) })
	t.Run("pinned", func(t *testing.T) { Check(t, pinned.New, toyWith[pinned.Ptr](""), Options{}) })
	t.Run("scratch", func(t *testing.T) {
		Check(t, pinned.New, toyWith[pinned.Ptr]("treats the host as a stream"), Options{Traits: Scratch})
	})
	t.Run("with limits", func(t *testing.T) {
		Check(t, device.New, cache, Options{MaxSize: 100, MaxAlign: 64, FixedSize: true, Traits: Arena})
	})
	t.Run("given device", func(t *testing.T) { Check(t, device.New, cache, unknownDevice(t)) })
	t.Run("with no hold", func(t *testing.T) { Check(t, device.New, cache, Options{Device: unknownDevice(t).Device}) })
}

func breaks[P mr.Pointer](
	t *testing.T, base func(*mr.Device) mr.MemoryResource[P], flaw string, number int, opts Options, want string,
) {
	t.Run(flaw, func(t *testing.T) {
		s := subject[P]{base, toyWith[P](flaw), opts, patience, patience} // its frees never block
		if want == "did not return" {
			s.patience = 100 * time.Millisecond
		}
		r := rules[P]()[number-1]
		text := failures(t, func(t testing.TB) { r.run(t, s) })
		require.Contains(t, text, "broke rule "+r.name)
		require.Contains(t, text, want)
	})
}

func TestEachFlawBreaksItsRule(t *testing.T) {
	for _, c := range []struct {
		rule       int
		flaw, want string
	}{
		{1, "skips the wait", "early reuse"},
		{3, "blocks", "did not return"},
		{4, "takes any stream", "another device's stream"},
		{5, "refuses size 0", "size 0"},
		{5, "panics", "panic: negative size"},
		{5, "drops alignment", "for an alignment of"},
		{6, "loses quota", "after failed calls"},
		{6, "takes any layout", "another size"},
		{7, "needs an open stream", "closed stream"},
		{7, "closes its upstream", "closed the upstream"},
		{7, "closes silently", "did not report"},
		{8, "hides its upstream", "does not find"},
		{8, "misstates layouts", "Lookup of"},
		{9, "locks around its upstream", "did not return"},
		{10, "ignores captures", "on a capturing stream"},
		{10, "reuses a graph's memory", "while a graph"},
		{11, "hides its upstream", "that its owner has ended"},
	} {
		breaks(t, device.New, c.flaw, c.rule, Options{}, c.want)
	}
	breaks(t, pinned.New, "treats the host as a stream", 2, Options{}, "still queued")
}

// A carelessResizer passes on what it likes of a resizing.
type carelessResizer struct {
	mr.MemoryResource[device.Ptr]
	resize func(upstream mr.MemoryResource[device.Ptr], c mr.Resizing[device.Ptr]) error
}

func (r carelessResizer) Upstream() mr.MemoryResource[device.Ptr] { return r.MemoryResource }

func (r carelessResizer) Resize(c mr.Resizing[device.Ptr]) error {
	return r.resize(r.MemoryResource, c)
}

func TestACarelessResizerBreaksItsRule(t *testing.T) {
	type resource = mr.MemoryResource[device.Ptr]
	paged := func(dev *mr.Device) resource { return must.Get(pool.NewPaged(dev, pool.Options{})) }
	for want, resize := range map[string]func(resource, mr.Resizing[device.Ptr]) error{
		"Lookup of a resized block": func(resource, mr.Resizing[device.Ptr]) error { return nil },
		"would have to move": func(upstream resource, c mr.Resizing[device.Ptr]) error {
			if c.Change() > 0 {
				return mr.ErrUnsupported
			}
			return c.PassTo(upstream)
		},
	} {
		build := func(_ testing.TB, upstream resource) resource { return carelessResizer{upstream, resize} }
		s := subject[device.Ptr]{paged, build, Options{}, patience, patience}
		require.Contains(t, failures(t, func(t testing.TB) { rules[device.Ptr]()[11].run(t, s) }), want)
	}
}

// hasty is an adaptor that frees in host order, whatever stream it is given.
type hasty struct{ mr.MemoryResource[device.Ptr] }

func (h hasty) Upstream() mr.MemoryResource[device.Ptr] { return h.MemoryResource }

func (h hasty) Deallocate(p device.Ptr, l mr.Layout, _ *mr.Stream) error {
	return h.MemoryResource.Deallocate(p, l, nil)
}

func TestAnAdaptorThatDropsTheStreamFailsOverEachOwner(t *testing.T) {
	type resource = mr.MemoryResource[device.Ptr]
	build := func(_ testing.TB, r resource) resource { return hasty{r} }
	s := subject[device.Ptr]{device.New, build, Options{}, patience, grace}
	for _, part := range rules[device.Ptr]()[10].parts {
		require.Contains(t, failures(t, func(t testing.TB) { newTrial(t, "11", s).run(part) }), "broke rule 11")
	}
}

func TestEarlyReuseShowsInTheBytesOnAnyDevice(t *testing.T) {
	breaks(t, device.New, "skips the wait", 1, unknownDevice(t), "though its owner wrote")
}

func TestCheckNamesAMissingResource(t *testing.T) {
	none := func(*mr.Device) mr.MemoryResource[device.Ptr] { return nil }
	for want, s := range map[string]subject[device.Ptr]{"needs a base": {}, "nil resource": {base: none}} {
		require.Contains(t, failures(t, func(t testing.TB) { rules[device.Ptr]()[0].run(t, s) }), want)
	}
}
