package gpuapi

import "github.com/gpumr/gpumr/mr/driver"

// Base implements [driver.Sharer].
func (d *Device) Base(addr driver.Addr) (driver.Addr, int, error) {
	e, err := ask(d, func(t *thread) (extent, error) {
		base, err := t.get(memRange, t.out(1), uintptr(addr))
		return extent{base, t.results[1]}, err
	})
	if c := codeOf(err); c == codeInvalidValue || c == codeBadPointer || c == codeNotFound {
		err = matching(err, driver.ErrInvalidPointer)
	}
	return driver.Addr(e.base), int(e.size), err
}

// ExportMemory implements [driver.Sharer].
func (d *Device) ExportMemory(base driver.Addr) (driver.Token, error) {
	return d.export(memExport, uintptr(base))
}

// ExportEvent implements [driver.Sharer].
func (d *Device) ExportEvent(e driver.Event) (driver.Token, error) {
	return d.export(eventExport, uintptr(e))
}

func (d *Device) export(f *function, object uintptr) (driver.Token, error) {
	return ask(d, func(t *thread) (driver.Token, error) {
		t.scratch.token = driver.Token{} // a driver may not write every byte, and equal tokens must compare equal
		err := t.call(f, address(&t.scratch.token), object)
		return t.scratch.token, err
	})
}

// ImportMemory implements [driver.Sharer].
func (d *Device) ImportMemory(token driver.Token) (driver.Addr, error) {
	base, err := ask(d, func(t *thread) (uintptr, error) { return t.open(memImport, token, lazyPeerAccess) })
	if err == nil {
		d.driver.addresses.add(imported(driver.Addr(base)), extent{base: base})
	}
	return driver.Addr(base), err
}

// CloseMemory implements [driver.Sharer].
func (d *Device) CloseMemory(base driver.Addr) error {
	return d.release(memClose, imported(base))
}

func imported(base driver.Addr) addressKey { return addressKey{what: "imported memory", addr: base} }

// ImportEvent implements [driver.Sharer].
func (d *Device) ImportEvent(token driver.Token) (driver.Event, error) {
	e, err := ask(d, func(t *thread) (uintptr, error) { return t.open(eventImport, token, 0) })
	return driver.Event(e), err
}

// ExportPage implements [driver.Sharer].
func (d *Device) ExportPage(p driver.Page) (int, error) {
	fd, err := get[uintptr](d, pageExport, uintptr(p), handleDescriptor, 0)
	if err != nil {
		return -1, err
	}
	return int(int32(fd)), nil
}

// ImportPage implements [driver.Sharer].
func (d *Device) ImportPage(fd int) (driver.Page, error) {
	return ask(d, func(t *thread) (driver.Page, error) {
		descriptor := uintptr(fd)
		if d.lib.version.before(d.lib.fdByValue) {
			t.results[1] = descriptor
			descriptor = address(&t.results[1])
		}
		page, err := t.get(pageImport, descriptor, handleDescriptor)
		return driver.Page(page), err
	})
}
