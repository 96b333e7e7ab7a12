package sim

import "github.com/gpumr/gpumr/mr/driver"

type page struct {
	origin
	size      int
	memory    *memory
	mappings  int
	shareable bool
	foreign   bool // imported: the exporter's device pays for it
	export    *export
}

// paged serves a virtual memory call, whose address and size are multiples of the granularity.
func (d *device) paged(c Call, addr driver.Addr, size int, serve func() error) error {
	return d.serve(c, size, func() error {
		g := d.gpu
		if g.config.NoPaging {
			return g.refuse(driver.ErrUnsupported, "this device has no virtual memory")
		}
		if unit := g.config.Granularity; int(addr)+size <= int(addr) || (int(addr)|size)%unit != 0 {
			return g.misuse(driver.ErrInvalidLayout, "%v are no whole pages of %d bytes", Range{addr, size}, unit)
		}
		return serve()
	})
}

func (d *device) Granularity() (int, error) {
	return serveValue(d, CallGranularity, 0, func() (int, error) {
		if d.gpu.config.NoPaging {
			return 0, d.gpu.refuse(driver.ErrUnsupported, "this device has no virtual memory")
		}
		return d.gpu.config.Granularity, nil
	})
}

func (d *device) Reserve(size, align int) (addr driver.Addr, err error) {
	err = d.paged(CallReserve, 0, size, func() error {
		g := d.gpu
		if align != 0 && !powerOfTwo(align) {
			return g.misuse(driver.ErrInvalidLayout, "alignment %d", align)
		}
		align = max(align, g.config.Granularity)
		if !g.hasAddresses(d.physical, size) {
			return g.refuse(driver.ErrOutOfMemory, "an integrated device has no address space for %d more bytes", size)
		}
		base, ok := g.reserved.take(size, align, align-g.config.Granularity)
		if !ok {
			return g.refuse(driver.ErrOutOfMemory, "out of address space for %d bytes", size)
		}
		g.reservations.Put(base, base+size, d.origin())
		addr = driver.Addr(base)
		return nil
	})
	return addr, err
}

func (d *device) Unreserve(addr driver.Addr, size int) error {
	return d.paged(CallUnreserve, addr, size, func() error {
		g, lo, hi := d.gpu, int(addr), int(addr)+size
		if s, ok := g.reservations.At(lo); !ok || s.Lo != lo || s.Hi != hi {
			return g.misuse(driver.ErrInvalidPointer, "%v are not one whole reservation", Range{addr, size})
		}
		if err := g.unmapped(lo, hi); err != nil {
			return err
		}
		g.reservations.Delete(lo, hi)
		g.watched.Delete(lo, hi)
		g.reserved.give(lo, hi)
		return nil
	})
}

func (g *GPU) unmapped(lo, hi int) error {
	for s := range g.regions.Within(lo, hi) {
		return g.misuse(driver.ErrInvalidPointer, "a page is mapped at %#x", s.Lo)
	}
	return nil
}

func (d *device) NewPage(size int, shareable bool) (h driver.Page, err error) {
	err = d.paged(CallNewPage, 0, size, func() error {
		if shareable && !d.gpu.config.Platform.sharesPages() {
			return d.gpu.refuse(driver.ErrUnsupported, "pages cannot be shared on this platform")
		}
		if err := d.charge(size); err != nil {
			return err
		}
		h = d.gpu.pages.add(&page{origin: d.origin(), size: size, memory: deviceMemory(), shareable: shareable})
		return nil
	})
	return h, err
}

func (d *device) ReleasePage(h driver.Page) error {
	g := d.gpu
	return onObject(d, CallReleasePage, 0, &g.pages, h, func(p *page) error {
		if p.mappings > 0 {
			return g.misuse(nil, "page %#x is still mapped", h)
		}
		if !p.foreign {
			p.export.withdraw()
			p.physical.used -= p.size
		}
		g.pages.remove(h)
		return nil
	})
}

func (d *device) Map(addr driver.Addr, size int, h driver.Page) error {
	return d.paged(CallMap, addr, size, func() error {
		g, lo, hi := d.gpu, int(addr), int(addr)+size
		p, err := g.pages.get(g, d.physical, h)
		switch s, reserved := g.reservations.At(lo); {
		case err != nil:
			return err
		case size != p.size:
			return g.misuse(driver.ErrInvalidLayout, "%d bytes of a page of %d", size, p.size)
		case !reserved || hi > s.Hi:
			return g.misuse(driver.ErrInvalidPointer, "%v are not within a reservation", Range{addr, size})
		case p.mappings > 0 && g.config.NoPageAlias:
			return g.misuse(driver.ErrUnsupported, "page %#x is already mapped", h)
		}
		if err := g.unmapped(lo, hi); err != nil {
			return err
		}
		d.addRegion(fromMap, lo, size, p.memory).page = p
		p.mappings++
		return nil
	})
}

func (d *device) Grant(addr driver.Addr, size int, ordinals ...int) error {
	return d.paged(CallGrant, addr, size, func() error {
		g := d.gpu
		var devices deviceSet
		for _, ordinal := range ordinals {
			pd, err := g.deviceAt(ordinal)
			if err == nil {
				err = g.linked(pd, d.physical)
			}
			if err != nil {
				return err
			}
			devices |= pd.bit()
		}
		var mappings []*region
		end := addr + driver.Addr(size)
		for at := addr; at != end; {
			r, err := d.ownRegion(fromMap, at)
			if err != nil {
				return err
			}
			if at += driver.Addr(r.size); at > end {
				return g.misuse(driver.ErrInvalidLayout, "%v end inside a mapping", Range{addr, size})
			}
			mappings = append(mappings, r)
		}
		for _, r := range mappings {
			r.granted |= devices
		}
		return nil
	})
}

func (d *device) Unmap(addr driver.Addr, size int) error {
	return d.paged(CallUnmap, addr, size, func() error {
		r, err := d.ownRegion(fromMap, addr)
		if err != nil {
			return err
		}
		if size != r.size {
			return d.gpu.misuse(driver.ErrInvalidLayout, "%d bytes of a mapping of %d", size, r.size)
		}
		if err := d.gpu.dropIfUnused(r); err != nil {
			return err
		}
		r.page.mappings--
		return nil
	})
}
