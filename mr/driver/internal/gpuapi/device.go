package gpuapi

import (
	"sync/atomic"

	"github.com/gpumr/gpumr/mr/driver"
)

// Device is one reference to a context. It has every optional ability of package driver but Notifier.
type Device struct {
	*context
	driver *Driver
	closed atomic.Bool
}

var _ interface {
	driver.Device
	driver.StreamChecker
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
} = (*Device)(nil)

// A reference is a [Device], or a wrapper of one.
type reference interface{ base() *Device }

func (d *Device) base() *Device { return d }

// Info implements [driver.Device].
func (d *Device) Info() driver.Info {
	info := d.info
	info.Context = d.handle
	return info
}

// Do implements [driver.Device].
func (d *Device) Do(f func() error) error {
	if f == nil {
		return d.lib.refuse("do", nil, "the function is nil")
	}
	return d.run(func(t *thread) error {
		if lost := d.lost.Load(); lost != nil {
			return lost
		}
		t.switched = true // f may choose another device
		return f()
	})
}

// Close implements [driver.Device]. Repeating it does nothing.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	return d.driver.dropReference(d.context)
}

// run makes calls with the device's context current.
func (d *Device) run(calls func(*thread) error) error {
	if d.closed.Load() {
		return d.lib.refuse("device", driver.ErrClosed, "used after Close")
	}
	return d.lib.runIn(d.context, calls)
}

// call runs [thread.call].
func (d *Device) call(f *function, args ...uintptr) error {
	return d.run(func(t *thread) error { return t.call(f, args...) })
}

// query runs [thread.query].
func (d *Device) query(f *function, handle uintptr) (bool, error) {
	return ask(d, func(t *thread) (bool, error) { return t.query(f, handle) })
}

// get runs [thread.get].
func get[T ~uintptr](d *Device, f *function, args ...uintptr) (T, error) {
	result, err := ask(d, func(t *thread) (uintptr, error) { return t.get(f, args...) })
	return T(result), err
}

// ask is [Device.run] for calls with a result, which is zero if they fail.
func ask[T any](d *Device, calls func(*thread) (T, error)) (result T, err error) {
	err = d.run(func(t *thread) error {
		answer, err := calls(t)
		if err == nil {
			result = answer
		}
		return err
	})
	return result, err
}

// checkSize refuses a size below least, which C would take as a huge one.
func (d *Device) checkSize(f *function, size, least int) error {
	if size < least {
		return d.lib.refuse(d.lib.symbol(f), driver.ErrInvalidLayout, "size %d is less than %d", size, least)
	}
	return nil
}
