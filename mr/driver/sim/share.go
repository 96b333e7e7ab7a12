package sim

import (
	"crypto/rand"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

// exports holds what simulators have shared. Each simulator stands for a process.
var exports = struct {
	sync.Mutex // taken after a simulator's lock; also guards the fields of each export that change
	byToken    map[driver.Token]*export
}{byToken: map[driver.Token]*export{}}

type export struct {
	token     driver.Token
	from      *GPU
	importBy  Call
	bytes     *sparse.Bytes
	size      int
	importers map[*physicalDevice]bool // of an allocation
	record    <-chan struct{}          // of an event: closed when its last record is done
}

func (g *GPU) newExport(importBy Call, bytes *sparse.Bytes, size int) *export {
	e := &export{from: g, importBy: importBy, bytes: bytes, size: size, record: alreadyClosed}
	e.importers = map[*physicalDevice]bool{}
	copy(e.token[:], rand.Text())
	exports.Lock()
	defer exports.Unlock()
	exports.byToken[e.token] = e
	return e
}

// findExport returns what a token names, for the present call to import.
func (g *GPU) findExport(t driver.Token) (*export, error) {
	exports.Lock()
	defer exports.Unlock()
	switch e := exports.byToken[t]; {
	case e == nil || e.importBy != g.call:
		return nil, g.refuse(driver.ErrInvalidPointer, "no simulator in this process exports that")
	case e.from == g:
		return nil, g.refuse(driver.ErrUnsupported, "a simulator cannot import what it exported")
	default:
		return e, nil
	}
}

func (e *export) withdraw() {
	if e != nil {
		exports.Lock()
		defer exports.Unlock()
		delete(exports.byToken, e.token)
	}
}

func (e *export) imported() bool {
	if e == nil {
		return false
	}
	exports.Lock()
	defer exports.Unlock()
	return len(e.importers) > 0
}

// setOpen notes whether a device has the allocation open, and reports whether that is a change.
func (e *export) setOpen(pd *physicalDevice, open bool) bool {
	exports.Lock()
	defer exports.Unlock()
	was := e.importers[pd]
	if e.importers[pd] = open; !open {
		delete(e.importers, pd)
	}
	return was != open
}

// dropImports lets the exporters free what a lost device has open, since it runs no more work and can close nothing.
func (pd *physicalDevice) dropImports() {
	exports.Lock()
	defer exports.Unlock()
	for _, e := range exports.byToken {
		delete(e.importers, pd)
	}
}

func (e *export) lastRecord() <-chan struct{} {
	exports.Lock()
	defer exports.Unlock()
	return e.record
}

// publishRecord shows an event's last record to its importers. They may tell the host, so the record counts as
// explicitly seen once it is done.
func (g *GPU) publishRecord(e *event) {
	if e.export != nil && e.last != nil {
		record := g.notice(e.last, true)
		exports.Lock()
		defer exports.Unlock()
		e.export.record = record
	}
}

func (d *device) Base(addr driver.Addr) (base driver.Addr, size int, err error) {
	err = d.serve(CallBase, 0, func() error {
		r := d.gpu.regionAt(addr)
		if r == nil || r.source != fromDevice {
			return d.gpu.refuse(driver.ErrInvalidPointer, "%#x is in no plain device allocation", addr)
		}
		base, size = driver.Addr(r.base), r.size
		return nil
	})
	return base, size, err
}

func (d *device) ExportMemory(base driver.Addr) (driver.Token, error) {
	return serveValue(d, CallExportMemory, 0, func() (driver.Token, error) {
		r, err := d.ownRegion(fromDevice, base)
		if err != nil {
			return driver.Token{}, err
		}
		if r.export == nil {
			r.export = d.gpu.newExport(CallImportMemory, r.memory.device, r.size)
		}
		return r.export.token, nil
	})
}

func (d *device) ImportMemory(t driver.Token) (driver.Addr, error) {
	return serveValue(d, CallImportMemory, 0, func() (driver.Addr, error) {
		g := d.gpu
		e, err := g.findExport(t)
		if err != nil {
			return 0, err
		}
		if !e.setOpen(d.physical, true) {
			return 0, g.misuse(nil, "the token is already open")
		}
		r, err := d.place(&g.importing, fromImport, e.size, &memory{device: e.bytes})
		if err != nil {
			e.setOpen(d.physical, false)
			return 0, err
		}
		r.export = e
		return driver.Addr(r.base), nil
	})
}

func (d *device) CloseMemory(base driver.Addr) error {
	return d.serve(CallCloseMemory, 0, func() error {
		r, err := d.ownRegion(fromImport, base)
		if err != nil {
			return err
		}
		if err := d.gpu.dropIfUnused(r); err != nil {
			return err
		}
		r.export.setOpen(d.physical, false)
		d.gpu.importing.give(r.base, r.base+r.size)
		return nil
	})
}

func (d *device) ExportEvent(h driver.Event) (driver.Token, error) {
	return serveValue(d, CallExportEvent, 0, func() (driver.Token, error) {
		g := d.gpu
		e, err := g.events.get(g, d.physical, h)
		if err != nil {
			return driver.Token{}, err
		}
		if e.flags != driver.Interprocess {
			return driver.Token{}, g.misuse(driver.ErrUnsupported, "event %#x was not made with Interprocess", h)
		}
		if e.export == nil {
			e.export = g.newExport(CallImportEvent, nil, 0)
			g.publishRecord(e)
		}
		return e.export.token, nil
	})
}

func (d *device) ImportEvent(t driver.Token) (driver.Event, error) {
	return serveValue(d, CallImportEvent, 0, func() (driver.Event, error) {
		e, err := d.gpu.findExport(t)
		if err != nil {
			return 0, err
		}
		return d.gpu.events.add(&event{origin: d.origin(), export: e, foreign: true}), nil
	})
}

func (d *device) ExportPage(h driver.Page) (int, error) {
	return serveValue(d, CallExportPage, 0, func() (int, error) {
		g := d.gpu
		p, err := g.pages.get(g, d.physical, h)
		if err != nil {
			return 0, err
		}
		if !p.shareable {
			return 0, g.misuse(driver.ErrUnsupported, "page %#x was not made shareable", h)
		}
		if p.export == nil {
			p.export = g.newExport(CallImportPage, p.memory.device, p.size)
		}
		fd, err := tokenToDescriptor(p.export.token)
		if err != nil {
			return 0, g.refuse(err, "%v", err)
		}
		return fd, nil
	})
}

func (d *device) ImportPage(fd int) (driver.Page, error) {
	return serveValue(d, CallImportPage, 0, func() (driver.Page, error) {
		g := d.gpu
		t, err := descriptorToToken(fd)
		if err != nil {
			return 0, g.refuse(err, "descriptor %d: %v", fd, err)
		}
		e, err := g.findExport(t)
		if err != nil {
			return 0, err
		}
		p := &page{origin: d.origin(), size: e.size, memory: &memory{device: e.bytes}, foreign: true}
		return g.pages.add(p), nil
	})
}
