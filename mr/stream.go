package mr

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr/driver"
)

// A StreamID names a stream for the life of the process, which its handle does not. The nil stream's is 0.
type StreamID uint64

var lastStreamID atomic.Uint64

func newStreamID() StreamID { return StreamID(lastStreamID.Add(1)) }

// A Stream is a queue of work that runs in order, behind the caller. The nil stream stands for host order.
type Stream struct {
	dev      *Device
	handle   driver.Stream
	id       StreamID
	foreign  bool // someone else destroys it
	volatile bool
	line     timeline
	standIn  *standIn // set, in place of a handle, in a stream from Uses.FreeStream

	withContext atomic.Int32 // the calls of AllocateContext on the stream that have a context to heed

	// gate is read-locked to name the handle to the driver, and locked to change the fields below.
	gate     sync.RWMutex
	open     atomic.Bool
	graph    atomic.Pointer[Graph] // the capture that it is in
	unfenced error                 // why it closed with no final fence
}

// NewStream makes a stream of normal priority.
func (d *Device) NewStream() (*Stream, error) { return d.NewPriorityStream(0) }

// NewPriorityStream makes a stream with a priority. Lower is more urgent, 0 is normal, and excess is clamped.
func (d *Device) NewPriorityStream(priority int) (*Stream, error) {
	s := &Stream{}
	return d.addStream(s, func() (err error) {
		s.handle, err = d.driver.NewStream(priority)
		return err
	})
}

// WrapOptions are the options of [Device.WrapStream].
type WrapOptions struct {
	// Stable promises that the stream outlives its wrapper and is captured only through it. Frees then cost no event.
	Stable bool
}

// WrapStream returns a stream for another library's handle, which may be 0. Closing it leaves that stream alone.
//
// Unless it is promised to be stable, the wrapper is volatile: the handle is used only during calls that are given the
// wrapper, or that free a buffer made on it, so its owner may destroy it between them. Once a volatile wrapper is
// closed nothing uses the handle, and nothing can be freed on it.
func (d *Device) WrapStream(handle driver.Stream, opts WrapOptions) (*Stream, error) {
	return d.addStream(&Stream{handle: handle, foreign: true, volatile: !opts.Stable}, func() error {
		if checker, ok := d.driver.(driver.StreamChecker); ok {
			return checker.CheckStream(handle)
		}
		return nil
	})
}

func (d *Device) addStream(s *Stream, prepare func() error) (*Stream, error) {
	err := d.use(func() error {
		if err := prepare(); err != nil {
			return err
		}
		s.dev, s.line.dev, s.id = d, d, newStreamID()
		s.open.Store(true)
		d.mu.Lock()
		d.streams[s] = struct{}{}
		stillOpen := d.open
		d.mu.Unlock()
		if !stillOpen {
			return errors.Join(fmt.Errorf("device %v is %w", d, ErrClosed), s.close(true))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

// ID returns the stream's identity.
func (s *Stream) ID() StreamID {
	if s == nil {
		return 0
	}
	return s.id
}

// Device returns the stream's device, or nil for the nil stream.
func (s *Stream) Device() *Device {
	if s == nil {
		return nil
	}
	return s.dev
}

// Handle returns the driver's handle, for launching kernels. It is valid until Close. The nil stream has none.
func (s *Stream) Handle() driver.Stream {
	if s, _ = s.forWork(); s == nil {
		return 0
	}
	return s.handle
}

// Closed reports whether the stream is closed.
func (s *Stream) Closed() bool { return s != nil && !s.open.Load() }

// Capturing reports whether the stream is in a [Stream.Capture], its own or one that it has joined.
func (s *Stream) Capturing() bool { return s != nil && s.graph.Load() != nil }

func (s *Stream) capture() *Graph {
	if s == nil {
		return nil
	}
	return s.graph.Load()
}

// Volatile reports whether the stream may vanish unannounced. A resource must then take its fence during the free.
func (s *Stream) Volatile() bool { return s != nil && s.volatile }

// Ready returns [ErrClosed] or [ErrCapturing] unless an ordinary resource may allocate on the stream.
func (s *Stream) Ready() error {
	switch {
	case s.Closed():
		return s.errClosed()
	case s.Capturing():
		return fmt.Errorf("%w: stream %d takes memory only from a private pool meanwhile", ErrCapturing, s.id)
	}
	return nil
}

func (s *Stream) errClosed() error { return fmt.Errorf("stream %d is %w", s.id, ErrClosed) }

// Enqueue gives f the handle, for a resource that queues work through the driver itself. Until f returns, the stream
// can neither close nor begin a capture, so f must be brief and not use s. It fails as [Stream.Ready] does, or if
// someone else is capturing a volatile stream.
func (s *Stream) Enqueue(f func(driver.Stream) error) error {
	if s == nil {
		return errNilStream
	}
	if f == nil {
		return errNilFunction
	}
	s, err := s.forWork()
	if err != nil {
		return err
	}
	return s.enqueue(func() error {
		err := s.Ready()
		if err == nil && s.volatile {
			err = s.checkNotCaptured()
		}
		if err != nil {
			return err
		}
		return f(s.handle)
	})
}

// enqueue runs f, which names the handle to the driver, unless the stream is closed.
func (s *Stream) enqueue(f func() error) error {
	s.gate.RLock()
	defer s.gate.RUnlock()
	if s.Closed() {
		return s.errClosed()
	}
	return f()
}

// Fence returns a fence on the work queued so far. That of a closed stream covers all its work, and costs nothing.
// That of a capturing stream completes once the graph is closed and its last launch is done.
// If someone else is capturing the stream, the error matches [ErrCapturing].
func (s *Stream) Fence() (Fence, error) {
	if s == nil {
		return Fence{}, nil
	}
	s.gate.RLock()
	defer s.gate.RUnlock()
	switch g := s.graph.Load(); {
	case s.unfenced != nil:
		return Fence{}, s.unfenced
	case g != nil:
		return g.fence(), nil
	case s.standIn != nil:
		return s.standIn.fence()
	case s.Closed():
		return s.line.latest(), nil
	}
	return s.mark()
}

// ReuseFence is [Stream.Fence] for a resource that wants to know when memory that is freed on s is idle. It differs in
// two ways. A lost device runs no more work, so its fences complete with the work of other devices that it had waited
// for, and their memory stays of use. And the simulator's race detector does not take a query or a wait for the
// program's own, which would let timing hide a race.
func (s *Stream) ReuseFence() (Fence, error) {
	f, err := s.Fence()
	if err != nil && errors.Is(err, ErrDeviceLost) {
		f, err = joinFences(s.dev.survivingWork()), nil
	}
	return f.reuse(), err
}

// mark records a fence. The caller holds the gate.
func (s *Stream) mark() (Fence, error) {
	if err := s.checkNotCaptured(); err != nil {
		return Fence{}, err
	}
	return s.line.mark(s.handle)
}

// checkNotCaptured asks the driver, since an event recorded in a foreign capture would never complete.
func (s *Stream) checkNotCaptured() error {
	capturer, ok := s.dev.driver.(driver.Capturer)
	if !ok {
		return nil
	}
	capturing, err := capturer.Capturing(s.handle)
	if capturing && err == nil {
		err = fmt.Errorf("%w: stream %d is being captured", ErrCapturing, s.id)
	}
	return err
}

// Synchronize waits until the work queued so far has completed, or ctx ends.
func (s *Stream) Synchronize(ctx context.Context) error {
	f, err := s.Fence()
	if err != nil {
		return err
	}
	if f.join != nil && s.standIn == nil {
		return fmt.Errorf("%w: stream %d records a graph, so there is nothing to wait for", ErrCapturing, s.id)
	}
	return f.Wait(ctx)
}

var errNilStream = errors.New("the nil stream cannot queue work: use a stream, or wait on the host")

// Close closes the stream without waiting: its queued work goes on, and blocks can still be freed on it.
// It is repeatable. If it fails, the stream stays open, unless the device is lost.
func (s *Stream) Close() error {
	if s == nil {
		return nil
	}
	return s.close(false)
}

func (s *Stream) close(force bool) error {
	s.gate.Lock()
	defer s.gate.Unlock()
	if s.Closed() {
		return nil
	}
	g := s.graph.Load()
	if g != nil && !force {
		return fmt.Errorf("%w: stream %d cannot close meanwhile", ErrCapturing, s.id)
	}
	var err error
	switch {
	case s.volatile:
		s.unfenced = fmt.Errorf("%w: its owner may have destroyed it, so synchronize there and free on nil", s.errClosed())
	case g == nil: // else the fence from before the capture covers all its work
		if _, err = s.mark(); err != nil && !force && !errors.Is(err, ErrDeviceLost) {
			return err
		}
		if err != nil {
			_, err = s.mark() // with no final fence, nothing can ever be freed on it
		}
		if err != nil && !errors.Is(err, ErrDeviceLost) && !s.dev.Closed() {
			s.dev.undos.Add(s.Close)
			return err
		}
		s.unfenced = err
	}
	s.open.Store(false)
	if g == nil {
		s.destroy()
		return err
	}
	// The capture must be ended on a live handle.
	s.dev.keep()
	if finish := func() error { s.destroy(); return s.dev.release() }; !g.work.whenReleased(finish) {
		return finish()
	}
	return nil
}

// destroy gives up the handle of a closed stream.
func (s *Stream) destroy() {
	if !s.foreign {
		s.dev.discard(func() error { return s.dev.driver.DestroyStream(s.handle) })
	}
	s.line.close()
	s.dev.retire(s)
}
