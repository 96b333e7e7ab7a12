package gpuapi

import (
	"math"
	"time"

	"github.com/gpumr/gpumr/mr/driver"
)

// NewStream implements [driver.Device].
func (d *Device) NewStream(priority int) (driver.Stream, error) {
	// The driver clamps too, but sees only 32 bits.
	priority = min(max(priority, math.MinInt32), math.MaxInt32)
	return get[driver.Stream](d, streamCreate, streamNonBlocking, uintptr(priority))
}

// DestroyStream implements [driver.Device].
func (d *Device) DestroyStream(s driver.Stream) error {
	if err := d.checkDestroyable(s); err != nil {
		return err
	}
	return d.call(streamDestroy, uintptr(s))
}

func (d *Device) checkDestroyable(s driver.Stream) error {
	if builtIn(s) {
		return d.lib.refuse(d.lib.symbol(streamDestroy), driver.ErrUnsupported, "stream %d is the driver's own", s)
	}
	return nil
}

// builtIn reports whether s is one of the streams that always exist.
func builtIn(s driver.Stream) bool { return s <= perThreadStream }

// CheckStream implements [driver.StreamChecker].
func (d *Device) CheckStream(s driver.Stream) error {
	call := d.lib.symbol(streamOwner)
	switch {
	case s == perThreadStream:
		return d.lib.refuse(call, driver.ErrUnsupported, "the per-thread stream changes as a goroutine moves")
	case s == legacyStream && d.lib.version.before(d.lib.legacyStream):
		return d.lib.refuse(call, driver.ErrUnsupported, "the legacy stream needs version %v", d.lib.legacyStream)
	case builtIn(s):
		return nil
	}
	return d.run(func(t *thread) error {
		owner, err := t.result(t.call(streamOwner, uintptr(s), t.out(0)))
		if err == nil && owner != d.name() {
			return d.lib.refuse(call, driver.ErrWrongDevice, "stream %#x belongs to another device or context", s)
		}
		return err
	})
}

// NewEvent implements [driver.Device].
func (d *Device) NewEvent(flags driver.EventFlags) (driver.Event, error) {
	switch {
	case flags == 0:
		return get[driver.Event](d, eventCreate, eventNoTiming)
	case flags == driver.Timed:
		return get[driver.Event](d, eventCreate, 0)
	case flags == driver.Interprocess && d.sharedEvents && d.lacks&sharing == 0:
		return get[driver.Event](d, eventCreate, eventNoTiming|eventInterprocess)
	}
	return 0, d.lib.refuse(d.lib.symbol(eventCreate), driver.ErrUnsupported, "no events with flags %#x here", flags)
}

// DestroyEvent implements [driver.Device].
func (d *Device) DestroyEvent(e driver.Event) error { return d.call(eventDestroy, uintptr(e)) }

// Record implements [driver.Device].
func (d *Device) Record(e driver.Event, s driver.Stream) error {
	return d.call(eventRecord, uintptr(e), uintptr(s))
}

// Done implements [driver.Device].
func (d *Device) Done(e driver.Event) (bool, error) { return d.query(eventQuery, uintptr(e)) }

// Wait implements [driver.Device].
func (d *Device) Wait(s driver.Stream, e driver.Event) error {
	return d.call(streamWait, uintptr(s), uintptr(e), 0)
}

// Elapsed implements [driver.Device].
func (d *Device) Elapsed(start, end driver.Event) (time.Duration, error) {
	bits, err := get[uintptr](d, eventElapsed, uintptr(start), uintptr(end))
	milliseconds := float64(math.Float32frombits(uint32(bits)))
	return time.Duration(math.Round(milliseconds * float64(time.Millisecond))), err
}
