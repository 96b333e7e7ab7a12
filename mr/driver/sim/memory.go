package sim

import (
	"github.com/gpumr/gpumr/internal/hostmem"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

const (
	alignment = 256
	// hostJunk is how much of a new host allocation is dirtied. All of it would make untouched memory real.
	hostJunk = 4096

	// Device addresses are made up. They lie where no system maps host memory, and within 47 bits as real ones do.
	// Go's heap is at a random place, on amd64 below 1<<46, so the reservations, which are vast, lie above that.
	plainStart    = 0x1000_0000_0000 + alignment // so that nobody can count on more alignment
	importStart   = 0x2000_0000_0000
	importEnd     = 0x2800_0000_0000
	reservedStart = 0x4100_0000_0000
	reservedEnd   = 0x6900_0000_0000
)

// An addressSpace holds the free addresses of one range.
type addressSpace struct{ free spans.Set }

// take returns the lowest addresses that fit. Slack is how much more than size may be needed to align them.
func (a *addressSpace) take(size, align, slack int) (int, bool) {
	if size > reservedEnd || slack > reservedEnd {
		return 0, false
	}
	s, ok := a.free.FirstFit(size + slack)
	if !ok {
		return 0, false
	}
	base := units.RoundUp(s.Lo, align)
	a.free.Delete(base, base+size)
	return base, true
}

func (a *addressSpace) give(lo, hi int) { a.free.Add(lo, hi) }

// A source says which call made a region, in the words of a report.
type source string

const (
	fromDevice   source = "device allocation"
	fromManaged  source = "managed allocation"
	fromPinned   source = "pinned allocation"
	fromRegister source = "registered range"
	fromAsync    source = "async allocation"
	fromImport   source = "imported allocation"
	fromMap      source = "mapping"
)

var sourceOfKind = map[driver.Kind]source{
	driver.DeviceMemory: fromDevice, driver.ManagedMemory: fromManaged, driver.PinnedMemory: fromPinned,
}

// A region is a range of addresses with memory behind it.
type region struct {
	origin
	source     source
	base, size int
	padding    int // the bytes at its end that were not asked for
	memory     *memory
	queued     int   // pieces of work that use it and have not run
	uses       []use // the last of each stream, if races are being detected
	lifetime   *lifetime

	readOnly  bool                 // of a registered range
	granted   deviceSet            // a mapping
	page      *page                // a mapping
	pool      *pool                // an async allocation
	export    *export              // an exported or imported allocation
	placement spans.Map[placement] // a managed allocation
	attached  attachment           // a managed allocation
}

// A memory is physical bytes. Mappings of one page share one.
type memory struct {
	host   []byte        // the bytes, if the CPU can touch them
	device *sparse.Bytes // the bytes, if it cannot
	tiles  *tiles        // set for a pinned allocation

	// These are kept only while races are being detected.
	history history
	written spans.Set // the bytes of device memory that hold a value
	shadow  *shadow   // of host memory, once work has been queued on it
}

func deviceMemory() *memory { return &memory{device: new(sparse.Bytes)} }

func (g *GPU) regionAt(addr driver.Addr) *region {
	s, _ := g.regions.At(int(addr))
	return s.Value
}

// ownRegion returns the region that starts at addr. The given source must have made the region, and on this device
// unless it is host memory.
func (d *device) ownRegion(from source, addr driver.Addr) (*region, error) {
	g := d.gpu
	r := g.regionAt(addr)
	switch {
	case r == nil:
		return nil, g.misuse(driver.ErrInvalidPointer, "no %s is at %#x", from, addr)
	case r.source != from || r.base != int(addr):
		return nil, g.misuse(driver.ErrInvalidPointer, "no %s starts at %#x, which is %d bytes into a %s",
			from, addr, int(addr)-r.base, r.source)
	case r.physical != d.physical && r.memory.host == nil:
		return nil, g.misuse(driver.ErrWrongDevice, "%#x is on device %d, not %d",
			addr, r.physical.info.Ordinal, d.physical.info.Ordinal)
	}
	return r, nil
}

func (d *device) addRegion(from source, base, size int, m *memory) *region {
	r := &region{origin: d.origin(), source: from, base: base, size: size, memory: m}
	if from != fromMap { // a pool maps pages by itself
		r.lifetime = d.gpu.newLifetime(r.site)
	}
	d.gpu.regions.Put(base, base+size, r)
	return r
}

func (g *GPU) dropRegion(r *region) {
	g.settleWithin(piece{region: r, length: r.size}, true)
	g.regions.Delete(r.base, r.base+r.size)
	if r.source == fromMap {
		g.forgetFreedBlocks(Range{driver.Addr(r.base), r.size})
	} else {
		g.watched.Delete(r.base, r.base+r.size)
	}
	if g.config.Races {
		g.freed.add(freedRegion{r.base, r.base + r.size, callers()})
	}
}

// dropIfUnused drops a region, or reports misuse if work on it may still be running.
func (g *GPU) dropIfUnused(r *region) error {
	if u, ok := g.unorderedUse(r, nil); ok {
		return g.misuse(nil, "the %s at %#x goes, though the host has not waited for the %v", r.source, r.base, u)
	}
	if r.queued > 0 {
		return g.misuse(nil, "the %s at %#x goes under queued work", r.source, r.base)
	}
	g.dropRegion(r)
	return nil
}

// charge takes size bytes of the device's capacity. A driver that overcommits lets the caller go beyond that.
func (d *device) charge(size int) error {
	pd := d.physical
	if free := pd.free(); size > free && pd.info.Overcommits {
		d.gpu.report("%v overcommits device %d, so a real one would spill or hang: %d bytes wanted, %d free%v",
			d.gpu.call, pd.info.Ordinal, size, free, callers())
	} else if size > free {
		return d.gpu.refuse(driver.ErrOutOfMemory, "out of memory: %d bytes wanted, %d of %d free on device %d",
			size, free, pd.info.Memory, pd.info.Ordinal)
	}
	pd.used += size
	pd.peak = max(pd.peak, pd.used)
	return nil
}

// rounded checks the size of an allocation, and rounds it up.
func (g *GPU) rounded(size int) (int, error) {
	switch {
	case size <= 0:
		return 0, g.misuse(driver.ErrInvalidLayout, "size %d", size)
	case size > reservedEnd:
		return 0, g.refuse(driver.ErrOutOfMemory, "out of memory: %d bytes wanted", size)
	}
	return units.RoundUp(size, alignment), nil
}

// place gives addresses to an allocation of device memory.
func (d *device) place(space *addressSpace, from source, size int, m *memory) (*region, error) {
	base, ok := space.take(size, alignment, 0)
	if !ok {
		return nil, d.gpu.refuse(driver.ErrOutOfMemory, "out of address space for %d bytes", size)
	}
	return d.addRegion(from, base, size, m), nil
}

func (d *device) Alloc(kind driver.Kind, size int, flags driver.AllocFlags) (driver.Addr, error) {
	return serveValue(d, CallAlloc, size, func() (addr driver.Addr, err error) {
		g := d.gpu
		rounded, err := g.rounded(size)
		switch {
		case err != nil:
		case kind == driver.DeviceMemory && flags == 0:
			addr, err = d.allocDevice(rounded)
		case kind == driver.ManagedMemory && flags&^driver.AttachHost == 0,
			kind == driver.PinnedMemory && flags&^driver.WriteCombined == 0:
			addr, err = d.allocHost(sourceOfKind[kind], rounded, flags)
		default:
			err = g.misuse(driver.ErrUnsupported, "%v memory with flags %#x", kind, flags)
		}
		if err == nil {
			g.regionAt(addr).padding = rounded - size
		}
		return addr, err
	})
}

func (d *device) allocDevice(size int) (driver.Addr, error) {
	if err := d.charge(size); err != nil {
		return 0, err
	}
	r, err := d.place(&d.gpu.plain, fromDevice, size, deviceMemory())
	if err != nil {
		d.physical.used -= size
		return 0, err
	}
	return driver.Addr(r.base), nil
}

func (d *device) allocHost(from source, size int, flags driver.AllocFlags) (driver.Addr, error) {
	addr, err := hostmem.Map(size)
	if err != nil {
		return 0, d.gpu.refuse(driver.ErrOutOfMemory, "%v", err)
	}
	if d.physical.info.Integrated {
		_ = d.charge(size) // it overcommits, and so refuses nothing
	}
	bytes := raw.Slice[byte](addr, size)
	sparse.Junk.Fill(bytes[:min(size, hostJunk)])
	r := d.addRegion(from, int(addr), size, &memory{host: bytes})
	if from == fromPinned {
		r.memory.tiles = &d.gpu.tiles
	}
	if r.attached.initial = driver.ToAllStreams; flags&driver.AttachHost != 0 {
		r.attached.initial = driver.ToHost
	}
	d.gpu.attach(r, r.attached.initial, nil)
	d.gpu.hostBytes += size
	return addr, nil
}

func (d *device) Free(kind driver.Kind, addr driver.Addr) error {
	return d.serve(CallFree, 0, func() error {
		g := d.gpu
		if g.config.FreeWaits {
			g.drain(d.physical)
		}
		from, ok := sourceOfKind[kind]
		if !ok {
			return g.misuse(driver.ErrUnsupported, "%v memory", kind)
		}
		r, err := d.ownRegion(from, addr)
		if err != nil {
			return err
		}
		if r.export.imported() {
			return g.misuse(nil, "the allocation at %#x is still open in another process", addr)
		}
		if g.config.FreeWaits {
			g.endLifetime(r.lifetime) // the wait was this free's own
			r.lifetime = nil
		}
		if err := g.dropIfUnused(r); err != nil {
			return err
		}
		if from == fromDevice || r.physical.info.Integrated {
			r.physical.used -= r.size
		}
		if from != fromDevice {
			g.reveal(r)
			if g.hostBytes -= r.size; g.hostBytes == 0 {
				g.tiles.forget()
			}
			return hostmem.Unmap(addr, r.size)
		}
		r.export.withdraw()
		g.plain.give(r.base, r.base+r.size)
		return nil
	})
}

func (d *device) Register(addr driver.Addr, size int, readOnly bool) error {
	return d.serve(CallRegister, size, func() error {
		g, lo := d.gpu, int(addr)
		if lo <= 0 || lo+size <= lo || g.hasDeviceAddresses(lo, lo+size) {
			return g.misuse(driver.ErrInvalidPointer, "%d bytes at %#x are no host memory", size, addr)
		}
		for s := range g.regions.Within(lo, lo+size) {
			return g.refuse(driver.ErrInvalidPointer, "%#x is already part of a %s", s.Lo, s.Value.source)
		}
		for _, space := range []*addressSpace{&g.plain, &g.importing, &g.reserved} { // Go's heap may lie in one
			space.free.Delete(lo&^(alignment-1), units.RoundUp(lo+size, alignment))
		}
		d.addRegion(fromRegister, lo, size, &memory{host: raw.Slice[byte](addr, size)}).readOnly = readOnly
		return nil
	})
}

// hasDeviceAddresses reports whether any part of a range is device memory, or reserved for it.
func (g *GPU) hasDeviceAddresses(lo, hi int) bool {
	for range g.reservations.Within(lo, hi) {
		return true
	}
	for s := range g.regions.Within(lo, hi) {
		if s.Value.memory.host == nil {
			return true
		}
	}
	return false
}

func (d *device) Unregister(addr driver.Addr) error {
	return d.serve(CallUnregister, 0, func() error {
		r, err := d.ownRegion(fromRegister, addr)
		if err != nil {
			return err
		}
		return d.gpu.dropIfUnused(r)
	})
}

func (d *device) DeviceAddr(host driver.Addr) (driver.Addr, error) {
	return serveValue(d, CallDeviceAddr, 0, func() (driver.Addr, error) {
		if r := d.gpu.regionAt(host); r == nil || r.source != fromPinned && r.source != fromRegister {
			return 0, d.gpu.refuse(driver.ErrInvalidPointer, "%#x is not pinned", host)
		}
		return host, nil
	})
}
