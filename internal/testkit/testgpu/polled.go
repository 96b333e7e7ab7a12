package testgpu

import (
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// Polled returns a private simulator with one device, for counting what calls cost. As on CUDA and HIP, its events must
// be polled. It does not detect races, which takes Go allocations for each block, and more time with each stream.
func Polled(t testing.TB, config sim.Config) GPU {
	t.Helper()
	gpu := sim.New(config)
	g := GPU{Driver: polledDriver{gpu}, Sim: gpu, t: t, controls: gpu}
	t.Cleanup(func() {
		if err := gpu.Err(); err != nil {
			t.Errorf("the GPU was misused:\n%v", err)
		}
	})
	g.add(mr.OpenDriver(g.Driver, 0))
	return g
}

type polledDriver struct{ *sim.GPU }

// A polledDevice has what pools and graphs need of a simulated device, and is no [driver.Notifier].
type polledDevice interface {
	driver.Device
	driver.Pager
	driver.Capturer
}

func (d polledDriver) Open(ordinal int) (driver.Device, error) {
	opened, err := d.GPU.Open(ordinal)
	if err != nil {
		return nil, err
	}
	return &struct{ polledDevice }{opened.(polledDevice)}, nil
}

// BusyStreams returns n new streams of the first device, each held until its function is called.
func (g GPU) BusyStreams(n int) (streams []*mr.Stream, release []func()) {
	g.t.Helper()
	for range n {
		s := g.Stream(0)
		streams, release = append(streams, s), append(release, g.Hold(s.Handle()))
	}
	return streams, release
}
