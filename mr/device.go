package mr

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/undo"
	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Device is an open GPU. Its context lasts until it is closed and the last block, event and graph of it is gone.
type Device struct {
	backend driver.Driver
	driver  driver.Device
	info    driver.Info
	witness witness.Device // the driver, if it is a simulator
	group   *deviceGroup

	mu       sync.Mutex // guards the fields below; no other lock is taken under it
	open     bool
	users    int // the opener, and everything that needs the context
	streams  map[*Stream]struct{}
	draining []*timeline // of closed streams, until their last work is seen to be done

	background []chan struct{} // of UndoInBackground; each is closed when its goroutine is done

	awaited    awaitedWork  // the work of other devices that its streams have waited for
	lost       atomic.Bool  // one of its fences has found it lost, so its signals mean nothing
	undos      undo.Retries // see Undo
	fillSource fillSource
}

func newDevice(backend driver.Driver, opened driver.Device) *Device {
	w, _ := opened.(witness.Device)
	d := &Device{
		backend: backend, driver: opened, witness: w, info: opened.Info(),
		open: true, users: 1, streams: map[*Stream]struct{}{},
	}
	d.joinGroup()
	return d
}

var (
	errNilDevice   = fmt.Errorf("%w: the device is nil", ErrNoDevice)
	errNilFunction = errors.New("the function is nil")
)

// Info describes the device.
func (d *Device) Info() driver.Info {
	if d == nil {
		return driver.Info{}
	}
	return d.info
}

// Backend returns the back end that the device belongs to.
func (d *Device) Backend() driver.Driver {
	if d == nil {
		return nil
	}
	return d.backend
}

// Driver returns the back end's side of the device, for resources that call it directly. See [Device.Retain].
func (d *Device) Driver() driver.Device {
	if d == nil {
		return nil
	}
	return d.driver
}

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

// Do runs f on a locked thread with the device's context current, for the user's own driver calls and kernel launches.
func (d *Device) Do(f func() error) error {
	if f == nil {
		return errNilFunction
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

// Housekeep runs f, in which a resource works on memory for its own ends: it takes a chunk that it will hand out in
// parts, or checks or frees a block whose fences it has found complete. On a real device that only calls f. The
// simulator's race detector then does not take the calls for the program's own, or a chunk for a single block.
func (d *Device) Housekeep(f func() error) error {
	if d == nil || d.witness == nil {
		return f()
	}
	return d.witness.Housekeep(f)
}

// Synchronize waits for the work queued so far on the device's streams, bar volatile ones.
// Of a stream in [Stream.Capture], that is the work from before the capture.
func (d *Device) Synchronize(ctx context.Context) error {
	f, err := d.fence((*Stream).Fence)
	if err == nil {
		err = f.Wait(ctx)
	}
	if err != nil {
		return err
	}
	if d.witness != nil {
		d.witness.Synchronized()
	}
	_ = d.retryUndos() // Close reports those that still fail
	return nil
}

// AwaitIdle waits for the same work as [Device.Synchronize], as a resource does with a [Stream.ReuseFence]. A free that
// [WaitsForDevice] cannot be cancelled, so a resource that has been given a context calls this first.
func (d *Device) AwaitIdle(ctx context.Context) error {
	f, err := d.fence((*Stream).ReuseFence)
	if err != nil {
		return err
	}
	return f.reuse().Wait(ctx)
}

func (d *Device) fence(of func(*Stream) (Fence, error)) (Fence, error) {
	if d == nil {
		return Fence{}, errNilDevice
	}
	d.mu.Lock()
	streams := slices.Collect(maps.Keys(d.streams))
	d.mu.Unlock()
	var fences []Fence
	for _, s := range streams {
		if s.volatile {
			continue
		}
		f, err := of(s)
		if err != nil {
			return Fence{}, err
		}
		if f.join == nil {
			fences = append(fences, f)
		}
	}
	// These come last, as a stream that has just begun a capture has left its earlier work among them.
	d.mu.Lock()
	draining := slices.Clone(d.draining)
	d.mu.Unlock()
	for _, line := range draining {
		fences = append(fences, line.latest())
	}
	return joinFences(fences), nil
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
