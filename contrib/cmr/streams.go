//go:build cgo

package cmr

// C names a stream by its handle. The handle of the default stream, and those given to UseStream, stand for one stream
// each. Any other is foreign, and served by a relay.

import (
	"errors"
	"maps"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// The handles that gpumr.h gives a meaning.
const (
	defaultStream   driver.Stream = 0
	legacyStream    driver.Stream = 1
	perThreadStream driver.Stream = 2
	noStream                      = ^driver.Stream(0)
)

// canonical gives the default stream one handle.
func canonical(handle driver.Stream) driver.Stream {
	if handle == legacyStream {
		return defaultStream
	}
	return handle
}

type streams struct {
	kind   mr.Kind
	dev    *mr.Device
	relays relays

	mu      sync.Mutex // guards the fields below
	known   map[driver.Stream]*mr.Stream
	pruneAt int        // the size of known at which its closed streams are next dropped
	wrapper *mr.Stream // of the default stream, once that has been used
}

func (t *streams) add(s *mr.Stream) error {
	switch {
	case s == nil:
		return errors.New("the nil stream has no handle: pass GPUMR_NO_STREAM from C")
	case s.Closed():
		return s.Ready()
	case s.Volatile():
		return errors.New("the wrapper is not stable, so its handle may come to mean another stream")
	}
	if err := t.dev.Accepts(t.kind, s); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.known) >= t.pruneAt {
		maps.DeleteFunc(t.known, func(_ driver.Stream, old *mr.Stream) bool { return old.Closed() })
		t.pruneAt = 2*len(t.known) + 1
	}
	t.known[canonical(s.Handle())] = s
	return nil
}

// forFree returns a stream that follows the work queued on a handle.
func (t *streams) forFree(handle driver.Stream, thread threadID) (*mr.Stream, error) {
	s, foreign, err := t.find(handle)
	if foreign {
		return t.relays.follow(t.dev, handle, thread)
	}
	return s, err
}

// find returns the stream that a handle stands for, unless the handle is foreign.
func (t *streams) find(handle driver.Stream) (s *mr.Stream, foreign bool, err error) {
	if handle == noStream || t.kind == mr.HostMemory {
		return nil, false, nil
	}
	handle = canonical(handle)
	t.mu.Lock()
	s = t.known[handle]
	t.mu.Unlock()
	switch {
	case s != nil && !s.Closed():
		return s, false, nil
	case handle == defaultStream:
		s, err = t.wrapDefault()
		return s, false, err
	}
	return nil, true, nil
}

// wrapDefault returns a stable wrapper, since the default stream can be neither destroyed nor captured.
func (t *streams) wrapDefault() (_ *mr.Stream, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.wrapper == nil {
		if t.wrapper, err = t.dev.WrapStream(defaultStream, mr.WrapOptions{Stable: true}); err != nil {
			return nil, err
		}
	}
	t.known[defaultStream] = t.wrapper
	return t.wrapper, nil
}

// close closes the streams that the allocator made. It is repeatable.
func (t *streams) close() {
	t.relays.close()
	t.mu.Lock()
	defer t.mu.Unlock()
	closeStream(t.wrapper)
	clear(t.known)
}

// closeStream leaves a failure to the device, which tries again, and reports it at its own Close.
func closeStream(s *mr.Stream) { _ = s.Device().Undo(s.Close) }
