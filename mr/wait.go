package mr

// One stream waits for another's work, and the caller does not.

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr/driver"
)

// WaitStream holds later work on s until the work queued so far on other has completed. The caller does not wait.
// If other is capturing, s joins that capture.
func (s *Stream) WaitStream(other *Stream) error {
	if s == other || other == nil {
		return nil
	}
	if s == nil {
		return errNilStream
	}
	if g := other.capture(); g != nil {
		return g.link(s, other)
	}
	f, err := other.Fence()
	if err != nil {
		return err
	}
	return s.WaitFor(f)
}

// WaitFor holds later work on s until f completes. The caller does not wait. The error matches [ErrCapturing] if f is
// that of a graph that is still open, or if s is capturing and f is not done.
func (s *Stream) WaitFor(f Fence) error {
	switch {
	case f == Fence{}:
		return nil
	case s == nil:
		return errNilStream
	}
	return f.forEachMark(func(part Fence) error {
		return s.enqueue(func() error {
			if s.Capturing() {
				return outsideCapture(part.poll())
			}
			if part.line == &s.line {
				return nil
			}
			// Another device may be lost, and a wait for its work would then never end.
			if part = part.askable(); part.mode&tolerant != 0 && part.line.dev != s.dev {
				if _, err := part.line.reached(part.mark); errors.Is(err, ErrDeviceLost) {
					return s.waitForSurvivors(part.line.dev)
				}
			}
			return part.line.holdBack(s, part)
		})
	})
}

// outsideCapture turns a query's answer into that of a wait, which would spoil a capture.
func outsideCapture(done bool, err error) error {
	if err == nil && !done {
		return fmt.Errorf("%w: it cannot wait for unfinished work outside the capture", ErrCapturing)
	}
	return err
}

// waitEvent queues a wait for an event of dev. The caller holds the gate.
func (s *Stream) waitEvent(dev *Device, e driver.Event) error {
	if dev.backend != s.dev.backend {
		return fmt.Errorf("%w: a stream of %v cannot wait for %v", ErrWrongDevice, s.dev, dev)
	}
	return s.dev.driver.Wait(s.handle, e)
}
