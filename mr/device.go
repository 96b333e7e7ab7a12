package mr

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Device is an open GPU. Its context lasts until it is closed and the last block, event and graph of it is gone.
type Device struct {
	backend driver.Driver
	driver  driver.Device
	info    driver.Info
	witness witness.Device // the driver, if it is a simulator

	mu       sync.Mutex // guards the fields below
	open     bool
	users    int // the opener, and everything that needs the context
	streams  map[*Stream]struct{}
	draining []*timeline    // of closed streams, until their last work is seen to be done
	litter   []func() error // clean-ups that the driver refused, to try again at the end
}

func newDevice(backend driver.Driver, opened driver.Device) *Device {
	w, _ := opened.(witness.Device)
	return &Device{
		backend: backend, driver: opened, witness: w, info: opened.Info(),
		open: true, users: 1, streams: map[*Stream]struct{}{},
	}
}

var errNilDevice = fmt.Errorf("%w: the device is nil", ErrNoDevice)

// Info describes the device.
func (d *Device) Info() driver.Info {
	if d == nil {
		return driver.Info{}
	}
	return d.info
}

// Backend returns the back end that the device belongs to.
func (d *Device) Backend() driver.Driver { return d.backend }

// Driver returns the back end's side of the device, for resources that call it directly. See [Device.Retain].
func (d *Device) Driver() driver.Device { return d.driver }

// String returns the device's spec, such as "cuda:0".
func (d *Device) String() string {
	if d == nil || d.backend == nil {
		return "no device"
	}
	return fmt.Sprintf("%s:%d", d.backend.Name(), d.info.Ordinal)
}

// Closed reports whether the device is closed, or nil.
func (d *Device) Closed() bool {
	if d == nil {
		return true
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return !d.open
}

// Same reports whether two values are one device in one context, as when two libraries each open it.
func (d *Device) Same(other *Device) bool {
	return d == other || d != nil && other != nil &&
		d.backend == other.backend && d.info.Ordinal == other.info.Ordinal && d.info.Context == other.info.Context
}

// Accepts returns [ErrWrongDevice] unless this device's memory of the given kind can be allocated and freed on s.
// A nil device accepts every stream, and every device accepts the nil stream.
func (d *Device) Accepts(kind Kind, s *Stream) error {
	if d == nil || s == nil || d.Same(s.dev) || kind != DeviceMemory && s.dev != nil && d.backend == s.dev.backend {
		return nil
	}
	return fmt.Errorf("%w: %v memory of %v on a stream of %v", ErrWrongDevice, kind, d, s.dev)
}

// FreeMemory returns the bytes that the driver calls free. It is no promise that an allocation succeeds.
func (d *Device) FreeMemory() (free int, err error) {
	err = d.use(func() error {
		free, err = d.driver.FreeMemory()
		return err
	})
	return free, err
}

// Refusal describes the device's own refusal of size bytes, for resources that call the driver directly.
func (d *Device) Refusal(size int, cause error) *OutOfMemoryError {
	refusal := &OutOfMemoryError{Layer: "device", Requested: size, Err: cause}
	if free, err := d.FreeMemory(); err == nil {
		refusal.Free, refusal.Limit = free, d.info.Memory
	}
	return refusal
}

// Do runs f on a locked thread with the device's context current, for the user's own driver calls and kernel launches.
func (d *Device) Do(f func() error) error {
	if f == nil {
		return errors.New("the function to run is nil")
	}
	return d.use(func() error { return d.driver.Do(f) })
}

// do is Do for callers that have retained the device, or have none.
func (d *Device) do(f func() error) error {
	if d == nil {
		return f()
	}
	return d.driver.Do(f)
}

// Synchronize waits for the work queued so far on the device's streams, bar volatile ones and those being captured.
func (d *Device) Synchronize(ctx context.Context) error {
	if d == nil {
		return errNilDevice
	}
	d.mu.Lock()
	streams := slices.Collect(maps.Keys(d.streams))
	var fences []Fence
	for _, line := range d.draining {
		fences = append(fences, line.latest())
	}
	d.mu.Unlock()
	for _, s := range streams {
		if s.volatile {
			continue
		}
		f, err := s.Fence()
		if err != nil {
			return err
		}
		if f.graph == nil {
			fences = append(fences, f)
		}
	}
	err := waitAll(ctx, fences)
	if err == nil && d.witness != nil {
		d.witness.Synchronized()
	}
	return err
}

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
	for _, cleanUp := range d.litter {
		err = errors.Join(err, cleanUp())
	}
	return errors.Join(err, d.driver.Close())
}

// discard runs a clean-up whose failure the caller can do nothing about.
func (d *Device) discard(cleanUp func() error) {
	if cleanUp() != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.litter = append(d.litter, cleanUp)
	}
}

// Close closes the device and its streams. Live blocks stay valid and can still be freed. It is repeatable, and may
// wait for queued work.
func (d *Device) Close() error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	wasOpen := d.open
	d.open = false
	streams := slices.Collect(maps.Keys(d.streams))
	d.mu.Unlock()
	if !wasOpen {
		return nil
	}
	var err error
	for _, s := range streams {
		err = errors.Join(err, s.close(true))
	}
	return errors.Join(err, d.release())
}

// reach lets d use owner's plain allocations.
func (d *Device) reach(owner *Device) error {
	return d.use(func() error {
		if owner == nil || owner.backend != d.backend {
			return fmt.Errorf("%w: %v cannot reach memory of %v", ErrWrongDevice, d, owner)
		}
		linker, err := feature[driver.PeerLinker](d, "peer access")
		if err != nil {
			return err
		}
		return owner.use(func() error { return linker.EnablePeer(owner.driver) })
	})
}

// feature returns one of the driver's optional interfaces.
func feature[T any](d *Device, name string) (T, error) {
	t, ok := d.driver.(T)
	if !ok {
		return t, fmt.Errorf("%w: %v has no %s", ErrUnsupported, d, name)
	}
	return t, nil
}
