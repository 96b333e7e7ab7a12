package mr

// One stream waits for another's work, and the caller does not.

import (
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
	f, err := other.Fence()
	if err != nil {
		return err
	}
	if f.graph != nil {
		return f.graph.link(s, other)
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
	case f.graph != nil:
		return f.graph.eachFence(s.WaitFor)
	}
	return s.enqueue(func() error {
		if s.Capturing() {
			return outsideCapture(f.Done())
		}
		if f.line == &s.line {
			return nil
		}
		return f.line.holdBack(s, f)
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
