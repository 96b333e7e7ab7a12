package gpuapi

import (
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

// A ledger lists the addresses that are handed out. It keeps bad frees from the driver, where HIP would free a whole
// allocation for an interior pointer, or crash on an address that is not mapped. It also remembers the true start of
// what had to be padded to align it.
type ledger struct {
	mu      sync.Mutex
	entries map[holding]extent
}

// A holding is an address that was handed out, and as what.
type holding struct {
	what string // such as "device memory"
	addr driver.Addr
	size int // 0 if it is given back without its size
}

// An extent is what the driver returned.
type extent struct{ base, size uintptr }

func (l *ledger) add(h holding, e extent) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries[h] = e
}

func (l *ledger) remove(h holding) (extent, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e, ok := l.entries[h]
	delete(l.entries, h)
	return e, ok
}

// takeAligned returns size bytes at a multiple of align. No driver promises every alignment, so if the first answer
// misses it, that goes back and a padded request is made.
func takeAligned(
	size, align int, take func(size uintptr) (uintptr, error), giveBack func(extent) error,
) (addr driver.Addr, e extent, err error) {
	e.size = uintptr(size)
	if e.base, err = take(e.size); err != nil {
		return 0, e, err
	}
	mask := uintptr(align - 1)
	if e.base&mask != 0 {
		if err = giveBack(e); err != nil {
			return 0, e, err
		}
		e.size += uintptr(align)
		if e.base, err = take(e.size); err != nil {
			return 0, e, err
		}
	}
	return driver.Addr((e.base + mask) &^ mask), e, nil
}

// release gives a holding back through the driver's function f. The arguments of f are the address that the driver
// returned, then the size if the holding has one, and then more.
func (d *Device) release(f *function, h holding, more ...uintptr) error {
	// The entry goes first: once the driver has the address, another goroutine can be given it.
	e, ok := d.driver.ledger.remove(h)
	if !ok {
		return d.lib.refuse(d.lib.symbol(f), driver.ErrInvalidPointer, "no such %s starts at %#x", h.what, h.addr)
	}
	args := append(make([]uintptr, 0, maxArguments), e.base)
	if h.size != 0 {
		args = append(args, e.size)
	}
	err := d.call(f, append(args, more...)...)
	if err == nil {
		return nil
	}
	d.driver.ledger.add(h, e)
	if c := codeOf(err); c == codeInvalidValue || c == codeBadPointer {
		return matching(err, driver.ErrInvalidPointer)
	}
	return err
}
