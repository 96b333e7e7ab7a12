package sim

import (
	"runtime"

	"github.com/gpumr/gpumr/mr/driver"
)

// A device is one open reference to a physicalDevice. Package driver documents its methods.
type device struct {
	gpu      *GPU
	physical *physicalDevice
	adopted  bool
	closed   bool
}

var (
	_ interface {
		driver.Driver
		driver.Prober
		driver.Adopter
	} = (*GPU)(nil)
	_ interface {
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
	} = (*device)(nil)
)

func (d *device) Info() driver.Info { return d.physical.info }

func (d *device) FreeMemory() (int, error) {
	return serveValue(d, CallFreeMemory, 0, func() (int, error) { return d.physical.free(), nil })
}

func (d *device) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	g, id := d.gpu, goroutineID()
	previous, err := serveValue(d, CallDo, 0, func() (*physicalDevice, error) {
		if f == nil {
			return nil, g.misuse(nil, "the function is nil")
		}
		previous := g.current[id]
		g.current[id] = d.physical
		return previous, nil
	})
	if err != nil {
		return err
	}
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.current[id] = previous; previous == nil {
			delete(g.current, id)
		}
	}()
	return f()
}

func (d *device) Close() error {
	return d.serve(CallClose, 0, func() error {
		g, pd := d.gpu, d.physical
		if d.closed = true; d.adopted {
			return nil
		}
		if pd.references--; pd.references > 0 {
			return nil
		}
		pd.peers = 0
		if p := g.pools.lookup(pd.defaultPool); p != nil {
			p.freeing = nil
			p.trim(0)
		}
		for _, o := range g.objects(new(Objects)) {
			if o.physical == pd && !pd.wasLost {
				return g.misuse(nil, "the context of device %d ends under a live %s", pd.info.Ordinal, o.what)
			}
		}
		return nil
	})
}

func (d *device) EnablePeer(peer driver.Device) error {
	return d.serve(CallEnablePeer, 0, func() error {
		other, err := d.physicalOf(peer)
		if err != nil {
			return err
		}
		if err := d.gpu.linked(d.physical, other); err != nil {
			return err
		}
		d.physical.peers |= other.bit()
		return nil
	})
}

// physicalOf returns the physical device behind another open reference of this simulator.
func (d *device) physicalOf(other driver.Device) (*physicalDevice, error) {
	if o, ok := other.(*device); ok && o.gpu == d.gpu && !o.closed {
		return o.physical, nil
	}
	return nil, d.gpu.misuse(driver.ErrWrongDevice, "the other device is closed, or not of this simulator")
}

func (g *GPU) linked(a, b *physicalDevice) error {
	if a != b && g.config.NoPeers {
		return g.refuse(driver.ErrUnsupported, "devices %d and %d are not linked", a.info.Ordinal, b.info.Ordinal)
	}
	return nil
}
