package metal

import (
	"encoding/binary"
	"errors"
	"regexp"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/objc"
)

// device is the open MTLDevice, shared by all references to it.
type device struct {
	*libraries
	object    objc.Object
	info      driver.Info
	maxBuffer int

	transferMu sync.Mutex // gives one Read or Write at a time the transfer stream; taken before mu

	mu         sync.Mutex // guards the rest; never held while waiting for the GPU or running user code
	references int
	lost       error // the first failure of a command buffer
	watermarks watermarks
	buffers    bufferTable
	streams    map[driver.Stream]*stream
	busy       []*stream     // those with sealed batches, destroyed ones included
	committer  chan struct{} // closed when the goroutine that commits held-back batches ends; nil if none runs
	transfers  *stream
	events     eventPool
	kernels    map[string]objc.Object
	trace      tracer
}

var _ interface {
	driver.Device
	driver.StreamChecker
	driver.WordFiller
	driver.Advisor
	driver.PitchedCopier
} = (*device)(nil)

var versionNumber = regexp.MustCompile(`\d+(\.\d+)+`)

func newDevice(l *libraries) (*device, error) {
	marks, err := watermarksFromEnvironment()
	if err != nil {
		return nil, err
	}
	defer l.objc.Push().Pop()
	object, err := l.chooseDevice()
	if err != nil {
		return nil, fail("Open", driver.ErrNoDevice, "%v", err)
	}
	d := &device{
		libraries: l,
		object:    object,
		info: driver.Info{
			Name:          object.Text("name"),
			DriverVersion: versionNumber.FindString(l.processInfo().Text("operatingSystemVersionString")),
			Memory:        object.Int("recommendedMaxWorkingSetSize"),
			Context:       driver.Context(object.ID),
			Integrated:    object.Bool("hasUnifiedMemory"),
		},
		maxBuffer:  object.Int("maxBufferLength"),
		references: 1,
		watermarks: marks,
		streams:    map[driver.Stream]*stream{},
		kernels:    map[string]objc.Object{},
		trace:      tracer{signposts: l.signposts},
	}
	binary.BigEndian.PutUint64(d.info.UUID[8:], uint64(object.Send("registryID")))
	if d.streams[0], err = d.newStream(); err != nil {
		object.Release()
		return nil, err
	}
	return d, nil
}

func (l *libraries) processInfo() objc.Object {
	return l.objc.Class("NSProcessInfo").Object("processInfo")
}

// OSAtLeast reports whether macOS is at version major.minor or later.
func OSAtLeast(dev driver.Device, major, minor int) (ok bool, err error) {
	err = with("OSAtLeast", dev, func(d *device) error {
		if major < 0 || minor < 0 {
			return fail("OSAtLeast", nil, "%d.%d is not a version", major, minor)
		}
		version := objc.Triple{uintptr(major), uintptr(minor)}
		ok = byte(d.processInfo().SendTriples("isOperatingSystemAtLeastVersion:", version)) != 0
		return nil
	})
	return ok, err
}

// evenIfClosed runs f under the lock and in an autorelease pool.
func (d *device) evenIfClosed(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.objc.Push().Pop()
	f()
}

// locked runs f as [device.evenIfClosed] does, unless the device is closed. Whatever gives something back goes through
// here, so that a lost device can still be taken apart.
func (d *device) locked(call string, f func() error) (err error) {
	d.evenIfClosed(func() {
		if d.references == 0 {
			err = fail(call, driver.ErrClosed, "the device is closed")
		} else {
			err = f()
		}
	})
	return err
}

// working runs f as [device.locked] does, but first returns the device's error if the device is lost.
func (d *device) working(call string, f func() error) error {
	return d.locked(call, func() error {
		if d.lost != nil {
			return d.lost
		}
		return f()
	})
}

func (d *device) Info() driver.Info { return d.info }

// Do gives f an autorelease pool, which is all the thread state that Metal has.
func (d *device) Do(f func() error) error {
	if f == nil {
		return fail("Do", nil, "the function is nil")
	}
	if err := d.locked("Do", func() error { return nil }); err != nil {
		return err
	}
	defer d.objc.Push().Pop()
	return f()
}

// retain adds a reference, unless the last one has been closed.
func (d *device) retain() bool {
	return d.locked("Open", func() error {
		d.references++
		return nil
	}) == nil
}

// Close of the last reference waits until every batch is committed, or the device is lost. It need not wait longer:
// Metal keeps a committed command buffer, and all that it uses, until it has run.
func (d *device) Close() error {
	var (
		last      bool
		committer <-chan struct{}
	)
	err := d.locked("Close", func() error {
		if d.references--; d.references > 0 {
			return nil
		}
		for _, s := range d.streams {
			d.closeStream(s)
		}
		if d.transfers != nil {
			d.closeStream(d.transfers)
		}
		last, committer = true, d.committer
		return nil
	})
	if committer != nil {
		<-committer
	}
	if last {
		d.evenIfClosed(func() { err = d.release() })
	}
	return err
}

// release gives up the objects of a closed device, none of whose batches is held back.
func (d *device) release() (err error) {
	for _, s := range d.busy {
		if len(s.sealed) > 0 {
			d.retire(s)
		}
	}
	for _, kernel := range d.kernels {
		kernel.Release()
	}
	for _, span := range slices.Collect(d.buffers.All()) {
		err = errors.Join(err, d.buffers.remove(span.Value))
	}
	d.object.Release()
	return err
}
