package mr

// A device's context is counted: it goes once the device is closed and nothing that needs it is left.

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// Retain keeps the device's context alive, even past Close, until release is called. A resource that calls the driver
// directly holds it while it has memory. Release is repeatable; the last one may wait for queued work.
func (d *Device) Retain() (release func() error, err error) {
	if d == nil {
		return nil, errNilDevice
	}
	if err := d.retain(); err != nil {
		return nil, err
	}
	return sync.OnceValue(d.release), nil
}

// use runs f with the context retained.
func (d *Device) use(f func() error) error {
	if d == nil {
		return errNilDevice
	}
	if err := d.retain(); err != nil {
		return err
	}
	defer d.releaseQuietly()
	return f()
}

func (d *Device) retain() error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.open {
		return fmt.Errorf("device %v is %w", d, ErrClosed)
	}
	d.users++
	return nil
}

// keep is retain for a caller that knows the context to be alive, though the device may be closed.
func (d *Device) keep() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.users++
}

// releaseQuietly is for calls that have done their job: an error from a free would say that the block is still live.
func (d *Device) releaseQuietly() { _ = d.release() }

func (d *Device) release() error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	d.users--
	last := d.users == 0
	d.mu.Unlock()
	if !last {
		return nil
	}
	return d.tearDown()
}

// tearDown settles every fence first, since pools on other devices may still hold some.
func (d *Device) tearDown() error {
	d.mu.Lock()
	draining := d.draining
	d.draining = nil
	d.mu.Unlock()
	var err error
	for _, line := range draining {
		err = errors.Join(err, line.settle())
	}
	d.leaveGroup()
	d.discard(func() error { return d.fillSource.free(d) })
	return errors.Join(err, d.undos.Run(), d.driver.Close())
}

// Close closes the device and its streams, and a capture that began on one fails. Live blocks stay valid and can still
// be freed. It is repeatable, and may wait for queued work.
func (d *Device) Close() error {
	if d == nil {
		return nil
	}
	d.awaitBackground()
	err := d.retryUndos()
	d.mu.Lock()
	wasOpen := d.open
	d.open = false
	streams := slices.Collect(maps.Keys(d.streams))
	d.mu.Unlock()
	if !wasOpen {
		return err
	}
	for _, s := range streams {
		err = errors.Join(err, s.close(true))
	}
	return errors.Join(err, d.release())
}
