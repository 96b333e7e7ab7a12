package mr

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Graph is captured work, which can be launched many times. Its addresses are fixed, so memory that was freed during
// the capture is held until the graph is closed and its last launch is done.
type Graph struct {
	dev      *Device
	capturer driver.Capturer

	mu      sync.Mutex // guards the fields below; taken after a stream's gate
	state   graphState
	handle  driver.Graph
	members []*Stream      // the streams in the capture
	links   []driver.Event // recorded in the capture, to join them
	fences  []Fence        // on the members' work before the capture, and on the launches; the latest of each stream
	held    []func() error // frees, and the ends of streams, that wait for Close
}

type graphState uint8

const (
	graphClosed graphState = iota
	graphRecording
	graphReady
)

// Capture runs record, and returns the work that it queued on s as a graph in place of running it. A stream that waits
// for s with [Stream.WaitStream] joins the capture; s must wait for it in turn before record returns.
// Memory for the graph comes from a private pool. If record fails or panics, the capture is abandoned.
func (s *Stream) Capture(record func() error) (g *Graph, err error) {
	if s == nil {
		return nil, errNilStream
	}
	if record == nil {
		return nil, errNilFunction
	}
	graph, err := s.beginCapture()
	if err != nil {
		return nil, err
	}
	recorded := false
	defer func() {
		if err = errors.Join(err, graph.endCapture(s)); err != nil || !recorded {
			g, err = nil, errors.Join(err, graph.Close())
		}
	}()
	err = record()
	recorded = true
	return graph, err
}

func (s *Stream) beginCapture() (*Graph, error) {
	s.gate.Lock()
	defer s.gate.Unlock()
	if err := s.Ready(); err != nil {
		return nil, err
	}
	capturer, err := feature[driver.Capturer](s.dev, "graph capture")
	if err != nil {
		return nil, err
	}
	if err := s.dev.retain(); err != nil {
		return nil, err
	}
	g := &Graph{dev: s.dev, capturer: capturer, state: graphRecording}
	if err := g.admit(s, func() error { return capturer.BeginCapture(s.handle) }); err != nil {
		return nil, errors.Join(err, s.dev.release())
	}
	return g, nil
}

// admit brings s into the capture by calling enter. The caller holds s's gate.
func (g *Graph) admit(s *Stream, enter func() error) error {
	before, err := s.mark()
	if err == nil && !s.volatile {
		err = s.dev.relay(before)
	}
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.state != graphRecording {
		return fmt.Errorf("the capture is %w", ErrClosed)
	}
	if err := enter(); err != nil {
		return err
	}
	g.members, g.fences = append(g.members, s), append(g.fences, before)
	s.graph.Store(g)
	return nil
}

// relay leaves a closed stream that waits for f, where [Device.Synchronize] finds it. A fence of the capturing stream
// itself would not do: some drivers will not say that it is done until the capture ends.
func (d *Device) relay(f Fence) error {
	side, err := d.NewStream()
	if err != nil {
		return err
	}
	return errors.Join(side.WaitFor(f), side.close(true))
}

// link makes s wait for member, a stream in the capture.
func (g *Graph) link(s, member *Stream) error {
	if s.dev == nil || s.dev.backend != g.dev.backend {
		return fmt.Errorf("%w: a stream of %v cannot join a capture on %v", ErrWrongDevice, s.dev, g.dev)
	}
	var e driver.Event
	err := member.enqueue(func() (err error) {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.state != graphRecording {
			return fmt.Errorf("the capture is %w", ErrClosed)
		}
		if e, err = g.dev.driver.NewEvent(0); err != nil {
			return err
		}
		g.links = append(g.links, e)
		return g.dev.driver.Record(e, member.handle)
	})
	if err != nil {
		return err
	}
	wait := func() error { return s.waitEvent(g.dev, e) }
	s.gate.Lock()
	defer s.gate.Unlock()
	if s.graph.Load() == g {
		return wait()
	}
	if err := s.Ready(); err != nil {
		return err
	}
	return g.admit(s, wait)
}

func (g *Graph) endCapture(origin *Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	handle, err := g.capturer.EndCapture(origin.handle)
	if err == nil {
		g.handle = handle
	}
	if origin.Closed() {
		err = errors.Join(origin.errClosed(), err)
	}
	for _, s := range g.members {
		s.graph.Store(nil)
	}
	for _, e := range g.links {
		g.dev.discard(func() error { return g.dev.driver.DestroyEvent(e) })
	}
	g.state, g.members, g.links = graphReady, nil, nil
	return err
}

// Launch queues the graph's work on s, a stream of its device.
func (g *Graph) Launch(s *Stream) error {
	if s == nil {
		return errNilStream
	}
	if g == nil {
		return fmt.Errorf("the graph is %w", ErrClosed)
	}
	return s.enqueue(func() error {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.state != graphReady {
			return fmt.Errorf("the graph is %w", ErrClosed)
		}
		if err := errors.Join(g.dev.Accepts(DeviceMemory, s), s.checkNotCaptured()); err != nil {
			return err
		}
		if err := g.capturer.Launch(g.handle, s.handle); err != nil {
			return err
		}
		// A launch with no fence would let its memory go too soon, so a passing fault is worth a second try.
		launched, err := s.line.mark(s.handle)
		if err != nil {
			launched, err = s.line.mark(s.handle)
		}
		if err != nil {
			return fmt.Errorf("the graph was launched, but synchronize its stream before closing it: %w", err)
		}
		g.fences = append(slices.DeleteFunc(g.fences, func(f Fence) bool {
			return f.line == launched.line || f.stamp == nil && f.mark <= f.line.passed.Load()
		}), launched)
		return nil
	})
}

// Close destroys the graph, whose queued launches go on, and carries out the frees that it held. It is repeatable.
func (g *Graph) Close() error {
	if g == nil {
		return nil
	}
	g.mu.Lock()
	wasReady, held := g.state == graphReady, g.held
	g.state, g.held = graphClosed, nil
	g.mu.Unlock()
	if !wasReady {
		return nil
	}
	if g.handle != 0 {
		g.dev.discard(func() error { return g.capturer.DestroyGraph(g.handle) })
	}
	var err error
	for _, free := range held {
		err = errors.Join(err, free())
	}
	return errors.Join(err, g.dev.release())
}

func (g *Graph) is(state graphState) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.state == state
}

func (g *Graph) isClosed() bool { return g.is(graphClosed) }

// hold has Close call free, and reports false if it is too late for that.
func (g *Graph) hold(free func() error) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.state != graphClosed {
		g.held = append(g.held, free)
	}
	return g.state != graphClosed
}

// eachFence visits the fences that make up a closed graph's, which no longer change.
func (g *Graph) eachFence(visit func(Fence) error) error {
	if !g.isClosed() {
		return fmt.Errorf("%w: the memory is held by a graph that is still open", ErrCapturing)
	}
	for _, f := range g.fences {
		if err := visit(f); err != nil {
			return err
		}
	}
	return nil
}

func (g *Graph) done() (bool, error) {
	if !g.isClosed() {
		return false, nil
	}
	for _, f := range g.fences {
		if done, err := f.poll(); !done {
			return false, err
		}
	}
	return true, nil
}
