//go:build cgo

package cmr

// A foreign handle cannot be wrapped once and for all. Its owner may destroy the stream while work is queued there, and
// the driver then gives the handle to a new stream, whose fences say nothing of that work. The per-thread handle names
// another stream on each thread.
//
// So each handle has a relay, a stream of ours that does nothing but wait. A free makes the relay wait for what the
// handle has queued at that moment, and goes on the relay. The foreign stream never waits, and is not used again.

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// maxRelays bounds the streams that an allocator keeps. Beyond it, the one that has been idle longest is closed.
const maxRelays = 64

// A threadID tells apart the threads that exist at one time.
type threadID uintptr

type relayKey struct {
	handle driver.Stream
	thread threadID // 0 unless the handle is the per-thread one
}

type relay struct {
	stream  *mr.Stream
	lastUse uint64
}

type relays struct {
	// mu guards the fields below. It is held across driver calls, none of which waits.
	mu    sync.Mutex
	byKey map[relayKey]relay
	uses  uint64

	// These are set from the first free until close.
	dev           *mr.Device
	releaseDevice func() error
	event         driver.Event // a wait takes the record that it finds, so one event serves every relay
}

// follow returns a stream that is ordered after the work queued on a handle, which is the calling thread's.
func (r *relays) follow(dev *mr.Device, handle driver.Stream, thread threadID) (*mr.Stream, error) {
	key := relayKey{handle: handle}
	if handle == perThreadStream {
		key.thread = thread
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.open(dev); err != nil {
		return nil, err
	}
	s, err := r.streamFor(key)
	if err != nil {
		return nil, err
	}
	return s, s.Enqueue(func(own driver.Stream) error { return r.wait(own, handle) })
}

func (r *relays) open(dev *mr.Device) error {
	if r.dev != nil {
		return nil
	}
	release, err := dev.Retain()
	if err != nil {
		return err
	}
	event, err := dev.Driver().NewEvent(0)
	if err != nil {
		_ = release() // the first failure is the one to report
		return err
	}
	r.dev, r.releaseDevice, r.event, r.byKey = dev, release, event, map[relayKey]relay{}
	return nil
}

func (r *relays) streamFor(key relayKey) (s *mr.Stream, err error) {
	if s = r.byKey[key].stream; s == nil {
		if err := checkDevice(r.dev, key.handle); err != nil {
			return nil, err
		}
		if s, err = r.dev.NewStream(); err != nil {
			return nil, err
		}
		if len(r.byKey) == maxRelays {
			r.closeLeastRecent()
		}
	}
	r.uses++
	r.byKey[key] = relay{s, r.uses}
	return s, nil
}

// check refuses an allocation for a handle on which the block could not be freed, since a C++ destructor cannot report
// that. A handle that has a relay has been checked.
func (r *relays) check(dev *mr.Device, handle driver.Stream) error {
	r.mu.Lock()
	_, checked := r.byKey[relayKey{handle: handle}]
	r.mu.Unlock()
	if checked {
		return nil
	}
	return checkDevice(dev, handle)
}

// checkDevice gives a clearer error than the driver's refusal to record the event on another device's stream.
func checkDevice(dev *mr.Device, handle driver.Stream) error {
	checker, ok := dev.Driver().(driver.StreamChecker)
	if !ok || handle == perThreadStream {
		return nil
	}
	release, err := dev.Retain()
	if err != nil {
		return err
	}
	return errors.Join(checker.CheckStream(handle), release())
}

// closeLeastRecent does not wait, and blocks can still be freed on the closed stream.
func (r *relays) closeLeastRecent() {
	oldest, lastUse := relayKey{}, r.uses+1
	for key, other := range r.byKey {
		if other.lastUse < lastUse {
			oldest, lastUse = key, other.lastUse
		}
	}
	closeStream(r.byKey[oldest].stream)
	delete(r.byKey, oldest)
}

// wait makes a relay wait for the work queued on a foreign handle.
func (r *relays) wait(own, foreign driver.Stream) error {
	gpu := r.dev.Driver()
	// A wait for an event that was recorded in a capture would draw the relay into the graph.
	if capturer, ok := gpu.(driver.Capturer); ok {
		if capturing, err := capturer.Capturing(foreign); err != nil {
			return err
		} else if capturing {
			return fmt.Errorf("%w: stream %#x records a graph, which may use the block at any launch",
				mr.ErrCapturing, foreign)
		}
	}
	if err := gpu.Record(r.event, foreign); err != nil {
		return err
	}
	if err := gpu.Wait(own, r.event); err != nil || foreign != perThreadStream {
		return err
	}
	// On HIP the event points to the stream of its last record, and the thread's stream ends with the thread.
	return gpu.Record(r.event, own)
}

// close is repeatable. It leaves failures to the device.
func (r *relays) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.dev == nil {
		return
	}
	for _, relay := range r.byKey {
		closeStream(relay.stream)
	}
	dev, event := r.dev, r.event
	_ = dev.Undo(func() error { return dev.Driver().DestroyEvent(event) })
	_ = r.releaseDevice() // it can fail only once the device is closed, and nobody is left to tell
	r.dev, r.byKey = nil, nil
}
