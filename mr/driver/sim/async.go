package sim

import (
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// A pool is an ideal stream-ordered pool: it counts bytes, and never fragments.
type pool struct {
	origin
	keep, reserved, live int
	freeing              []asyncFree // those that their streams may not have reached
	isDefault, destroyed bool
}

type asyncFree struct {
	size   int
	stream *stream
	marker *marker
}

// needed returns the bytes that are live or not yet free.
func (p *pool) needed() int {
	p.freeing = slices.DeleteFunc(p.freeing, func(f asyncFree) bool { return f.marker.reached })
	bytes := p.live
	for _, f := range p.freeing {
		bytes += f.size
	}
	return bytes
}

func (p *pool) trim(keep int) {
	if p.reserved > keep {
		excess := p.reserved - max(keep, p.needed())
		p.reserved -= excess
		p.physical.used -= excess
	}
}

// releaseIfDestroyed gives back the memory of a destroyed pool, once its last block is freed.
func (p *pool) releaseIfDestroyed() {
	if p.destroyed && p.live == 0 {
		p.freeing = nil
		p.trim(0)
	}
}

func (d *device) addPool(p *pool) (driver.Pool, error) {
	if d.gpu.config.NoAsyncPools {
		return 0, d.gpu.refuse(driver.ErrUnsupported, "this device has no stream-ordered pools")
	}
	p.origin = d.origin()
	return d.gpu.pools.add(p), nil
}

func (d *device) NewPool(keep int) (driver.Pool, error) {
	return serveValue(d, CallNewPool, 0, func() (driver.Pool, error) { return d.addPool(&pool{keep: keep}) })
}

func (d *device) DefaultPool() (driver.Pool, error) {
	return serveValue(d, CallDefaultPool, 0, func() (_ driver.Pool, err error) {
		if d.physical.defaultPool == 0 {
			d.physical.defaultPool, err = d.addPool(&pool{isDefault: true})
		}
		return d.physical.defaultPool, err
	})
}

func (d *device) DestroyPool(h driver.Pool) error {
	return onObject(d, CallDestroyPool, 0, &d.gpu.pools, h, func(p *pool) error {
		if p.isDefault {
			return d.gpu.misuse(nil, "the default pool cannot be destroyed")
		}
		p.destroyed = true
		p.releaseIfDestroyed()
		d.gpu.pools.remove(h)
		return nil
	})
}

func (d *device) TrimPool(h driver.Pool, keep int) error {
	return onObject(d, CallTrimPool, 0, &d.gpu.pools, h, func(p *pool) error {
		p.trim(keep)
		return nil
	})
}

func (d *device) PoolReserved(h driver.Pool) (reserved int, err error) {
	err = onObject(d, CallPoolReserved, 0, &d.gpu.pools, h, func(p *pool) error {
		reserved = p.reserved
		return nil
	})
	return reserved, err
}

// uncapturedStream returns a stream for a call that a capture cannot hold, or whose memory a graph would own.
func (d *device) uncapturedStream(h driver.Stream) (*stream, error) {
	s, err := d.stream(h)
	if err == nil && s.capture != nil {
		return nil, d.gpu.invalidate(s.capture, "%v is capturing", s)
	}
	return s, err
}

func (d *device) AllocAsync(h driver.Pool, size int, on driver.Stream) (addr driver.Addr, err error) {
	err = onObject(d, CallAllocAsync, size, &d.gpu.pools, h, func(p *pool) error {
		g := d.gpu
		s, err := d.uncapturedStream(on)
		if err != nil {
			return err
		}
		asked := size
		size, err := g.rounded(size)
		if err != nil {
			return err
		}
		if err := d.makeRoom(p, size, s); err != nil {
			return err
		}
		r, err := d.place(&g.plain, fromAsync, size, deviceMemory())
		if err != nil {
			return err
		}
		r.pool, r.padding, addr = p, size-asked, driver.Addr(r.base)
		p.live += size
		g.noteAllocation(r, s)
		return nil
	})
	return addr, err
}

// makeRoom finds size bytes for s: idle ones, those that s is freeing, new ones, and last those of other streams.
func (d *device) makeRoom(p *pool, size int, s *stream) error {
	free := d.physical.free()
	if short := p.live + size - p.reserved; short > free && !d.physical.info.Overcommits {
		return d.charge(short)
	}
	short := p.needed() + size - p.reserved
	reuse := func(leave int, usable func(asyncFree) bool) {
		for i, f := range p.freeing {
			if short > leave && usable(f) {
				taken := min(f.size, short-leave)
				p.freeing[i].size -= taken
				short -= taken
				d.gpu.await(s, f.marker, false)
			}
		}
	}
	reuse(0, func(f asyncFree) bool { return f.stream == s })
	reuse(free, func(asyncFree) bool { return true })
	p.freeing = slices.DeleteFunc(p.freeing, func(f asyncFree) bool { return f.size == 0 })
	p.reserved += max(short, 0)
	return d.charge(max(short, 0))
}

func (d *device) FreeAsync(addr driver.Addr, on driver.Stream) error {
	return d.serve(CallFreeAsync, 0, func() error {
		g := d.gpu
		s, err := d.uncapturedStream(on)
		if err != nil {
			return err
		}
		r, err := d.ownRegion(fromAsync, addr)
		if err != nil {
			return err
		}
		if u, ok := g.unorderedUse(r, s); ok {
			return g.misuse(nil, "the free of %#x on %v is not ordered after the %v", addr, s, u)
		}
		g.dropRegion(r)
		g.plain.give(r.base, r.base+r.size)
		p := r.pool
		p.live -= r.size
		p.freeing = append(p.freeing, asyncFree{r.size, s, g.mark(s, false)})
		p.releaseIfDestroyed()
		return nil
	})
}
