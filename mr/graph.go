package mr

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Graph is captured work, which can be launched many times. Its addresses are fixed, so memory that was freed during
// the capture is held until the graph is closed and its last launch is done.
type Graph struct {
	dev      *Device
	capturer driver.Capturer
	work     join // the members' work from before the capture, and the launches; held until Close

	mu      sync.Mutex // guards the fields below; taken after a stream's gate
	state   graphState
	handle  driver.Graph
	groups  []*GraphGroup
	effects map[*allocation]*graphEffect // on the buffers that share memory with a graph's scratch

	residencies []*Residency // of the memory that it is known to use

	// These last only while it is recorded.
	members  map[*Stream]captureClock
	links    []captureLink
	deferred []deferredFree
}

type graphState uint8

const (
	graphClosed graphState = iota
	graphRecording
	graphReady
)

var (
	errGraphOpen   = fmt.Errorf("%w: the memory is held by a graph that is still open", ErrCapturing)
	errGraphClosed = fmt.Errorf("the graph is %w", ErrClosed)
)

func (g *Graph) fence() Fence { return Fence{join: &g.work} }

// Launch queues the graph's work on s, a stream of its device. If the graph shares a private pool with others, s first
// waits for their launches. If it would read a buffer that one of them has overwritten, Launch fails with
// [ErrOverwritten] and queues nothing. If it uses a pool that is asleep, the error is [ErrAsleep].
func (g *Graph) Launch(s *Stream) error {
	if s == nil {
		return errNilStream
	}
	if err := errors.Join(g.dev.Accepts(DeviceMemory, s), s.Ready()); err != nil {
		return err
	}
	g.mu.Lock()
	residencies := g.residencies
	g.mu.Unlock()
	if err := enterAll(residencies); err != nil {
		return err
	}
	defer leaveAll(residencies)

	shared := g.lockShared()
	defer shared.unlock()
	if err := shared.prepare(s); err != nil {
		return err
	}
	return s.enqueue(func() error {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.state != graphReady {
			return errGraphClosed
		}
		if err := s.checkNotCaptured(); err != nil {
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
		if shared.commit(launched); err != nil {
			return fmt.Errorf("the graph was launched, but synchronize its stream before closing it: %w", err)
		}
		g.work.add(launched)
		for _, r := range residencies {
			r.noteLaunch(launched)
		}
		return nil
	})
}

// Close destroys the graph, whose queued launches go on, and carries out the frees that it held. It is repeatable.
func (g *Graph) Close() error {
	if g == nil { // as a failed Capture returns
		return nil
	}
	g.mu.Lock()
	wasReady := g.state == graphReady
	g.state, g.effects, g.residencies = graphClosed, nil, nil
	g.mu.Unlock()
	if !wasReady {
		return nil
	}
	if g.handle != 0 {
		g.dev.discard(func() error { return g.capturer.DestroyGraph(g.handle) })
	}
	return errors.Join(g.work.release(), g.dev.release())
}
