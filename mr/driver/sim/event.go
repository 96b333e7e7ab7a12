package sim

import (
	"time"

	"github.com/gpumr/gpumr/mr/driver"
)

type event struct {
	origin
	flags    driver.EventFlags
	last     *marker       // its last record, if that was outside a capture
	captured *capturePoint // its last record, if that was in a capture
	export   *export
	foreign  bool // imported: its records are the exporter's
	stamped  bool // mr tells its stamp when the program has waited, so a query proves nothing
}

func (d *device) NewEvent(flags driver.EventFlags) (driver.Event, error) {
	return serveValue(d, CallNewEvent, 0, func() (driver.Event, error) {
		if flags != 0 && flags != driver.Timed && flags != driver.Interprocess {
			return 0, d.gpu.misuse(driver.ErrUnsupported, "event flags %#x", flags)
		}
		return d.gpu.events.add(&event{origin: d.origin(), flags: flags}), nil
	})
}

func (d *device) DestroyEvent(h driver.Event) error {
	return onObject(d, CallDestroyEvent, 0, &d.gpu.events, h, func(e *event) error {
		if !e.foreign {
			e.export.withdraw()
		}
		d.gpu.events.remove(h)
		return nil
	})
}

func (d *device) Record(h driver.Event, on driver.Stream) error {
	return d.onStream(CallRecord, 0, on, func(s *stream) error {
		g := d.gpu
		e, err := g.events.get(g, d.physical, h)
		switch {
		case err != nil:
			return err
		case e.foreign:
			return g.misuse(driver.ErrUnsupported, "an imported event is only waited for or queried")
		case s.capture != nil:
			e.last, e.captured = nil, s.capture.point(s)
		default:
			e.last, e.captured = g.mark(s, e.flags == driver.Timed), nil
			g.publishRecord(e)
		}
		return nil
	})
}

// queried returns an event that the host may ask about.
func (d *device) queried(h driver.Event) (*event, error) {
	e, err := d.gpu.events.get(d.gpu, d.physical, h)
	if err == nil && e.captured != nil {
		return nil, d.gpu.invalidate(e.captured.capture, "event %#x was recorded in a capture", h)
	}
	return e, err
}

func (d *device) Done(h driver.Event) (bool, error) {
	return serveValue(d, CallDone, 0, func() (bool, error) {
		e, err := d.queried(h)
		switch {
		case err != nil:
			return false, err
		case e.foreign:
			return isClosed(e.export.lastRecord()), nil
		case e.last == nil:
			return true, nil
		case e.last.reached:
			d.gpu.observe(e.last, !e.stamped)
		}
		return e.last.reached, nil
	})
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (d *device) Notify(h driver.Event) <-chan struct{} {
	g := d.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	g.begin(CallNotify)
	// A channel closed early would pass for completed work, so only the loss of the device counts.
	if g.injected(d.physical, 0) != nil && d.physical.lossFault != nil {
		return alreadyClosed
	}
	switch e, err := d.queried(h); {
	case err == nil && e.foreign:
		return e.export.lastRecord()
	case err == nil && e.last != nil:
		return g.notice(e.last, !e.stamped)
	}
	return alreadyClosed
}

func (d *device) Wait(on driver.Stream, h driver.Event) error {
	return d.onStream(CallWait, 0, on, func(s *stream) error {
		g := d.gpu
		e, err := g.events.get(g, nil, h)
		switch {
		case err != nil:
			return err
		case e.captured != nil:
			return g.joinCapture(s, e.captured)
		case e.last == nil && !e.foreign:
		case s.capture != nil:
			return g.invalidate(s.capture, "%v is capturing, and event %#x was recorded outside", s, h)
		case e.foreign:
			record := e.export.lastRecord()
			g.push(s, step{run: func() { <-record }})
		default:
			g.await(s, e.last, !e.stamped)
		}
		return nil
	})
}

func (d *device) Elapsed(start, end driver.Event) (time.Duration, error) {
	return serveValue(d, CallElapsed, 0, func() (time.Duration, error) {
		var times [2]time.Time
		for i, h := range []driver.Event{start, end} {
			e, err := d.queried(h)
			if err != nil {
				return 0, err
			}
			if e.last == nil || !e.last.timed || !e.last.reached {
				return 0, d.gpu.refuse(nil, "event %#x is not timed, not recorded or not complete", h)
			}
			d.gpu.observe(e.last, true)
			times[i] = e.last.when
		}
		return times[1].Sub(times[0]), nil
	})
}
