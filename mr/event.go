package mr

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumr/gpumr/internal/poll"
	"github.com/gpumr/gpumr/mr/driver"
)

// An Event is a marker that can be recorded again and again, and timed. It is done until it is first recorded.
// To order work, a [Fence] or [Stream.WaitStream] is simpler.
type Event struct {
	dev        *Device
	recordedOn atomic.Pointer[Stream]

	mu     sync.RWMutex // locked to close, read-locked to name the handle to the driver
	handle driver.Event
	open   bool
}

// NewEvent makes an event, which the caller closes.
func (d *Device) NewEvent() (*Event, error) {
	if d == nil {
		return nil, errNilDevice
	}
	if err := d.retain(); err != nil {
		return nil, err
	}
	handle, err := d.driver.NewEvent(driver.Timed)
	if err != nil {
		return nil, errors.Join(err, d.release())
	}
	return &Event{dev: d, handle: handle, open: true}, nil
}

var errEventClosed = fmt.Errorf("the event is %w", ErrClosed)

func (e *Event) use(f func() error) error {
	if e == nil { // it may be an argument
		return errEventClosed
	}
	e.mu.RLock()
	defer e.mu.RUnlock()
	if !e.open {
		return errEventClosed
	}
	return f()
}

// Record moves the event behind the work queued so far on s, a stream of its device.
func (e *Event) Record(s *Stream) error {
	if s == nil {
		return errNilStream
	}
	return s.enqueue(func() error {
		return e.use(func() error {
			if !e.dev.Same(s.dev) {
				return fmt.Errorf("%w: an event of %v on a stream of %v", ErrWrongDevice, e.dev, s.dev)
			}
			if err := s.checkNotCaptured(); err != nil {
				return err
			}
			err := e.dev.driver.Record(e.handle, s.handle)
			if err == nil {
				e.recordedOn.Store(s)
			}
			return err
		})
	})
}

// WaitEvent holds later work on s until e's last record completes. The caller does not wait.
func (s *Stream) WaitEvent(e *Event) error {
	if s == nil {
		return errNilStream
	}
	if e != nil && s.dev != nil && !s.Capturing() {
		s.dev.noteAwaitedEvent(e)
	}
	return s.enqueue(func() error {
		if s.Capturing() {
			return outsideCapture(e.Done())
		}
		return e.use(func() error { return s.waitEvent(e.dev, e.handle) })
	})
}

// Done reports whether the work before the last record has completed, without waiting.
func (e *Event) Done() (done bool, err error) {
	err = e.use(func() error {
		done, err = e.dev.driver.Done(e.handle)
		return err
	})
	return done, err
}

// Wait waits until the event is done, or ctx ends.
func (e *Event) Wait(ctx context.Context) error {
	return poll.Until(ctx, e.Done, func() []poll.Signal {
		signals := make([]poll.Signal, 1)
		_ = e.use(func() error { // if it has been closed, the next poll says so
			signals[0] = e.dev.notify(e.handle)
			return nil
		})
		return signals
	})
}

// Since returns the time on the device from start to e. Both must have been recorded, and be done.
func (e *Event) Since(start *Event) (elapsed time.Duration, err error) {
	if e == start {
		return 0, e.use(func() error { return nil })
	}
	if e == nil || start == nil {
		return 0, errEventClosed
	}
	// Locking in one order keeps two calls with swapped arguments from deadlocking behind a Close.
	first, second := e, start
	if first.handle > second.handle {
		first, second = second, first
	}
	err = first.use(func() error {
		return second.use(func() error {
			if !e.dev.Same(start.dev) {
				return fmt.Errorf("%w: events of %v and %v", ErrWrongDevice, e.dev, start.dev)
			}
			elapsed, err = e.dev.driver.Elapsed(start.handle, e.handle)
			return err
		})
	})
	return elapsed, err
}

// Close destroys the event. Waits already queued stay in force. It is repeatable.
func (e *Event) Close() error {
	if e == nil {
		return nil
	}
	e.mu.Lock()
	wasOpen := e.open
	e.open = false
	e.mu.Unlock()
	if !wasOpen {
		return nil
	}
	e.dev.discard(func() error { return e.dev.driver.DestroyEvent(e.handle) })
	return e.dev.release()
}
