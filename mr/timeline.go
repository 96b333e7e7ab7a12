package mr

// A timeline numbers the fences of one stream. Work completes in order, so one counter answers for every fence that has
// passed, and only the others hold a driver event. That is why a Fence needs no closing.

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

const (
	// idleEvents is how many events a stream keeps for reuse, and how many it lets pile up before it looks at them.
	idleEvents = 8
	// drainPolls is how many closed streams are looked at when another closes. More than one, so that the list shrinks.
	drainPolls = 3
)

type timeline struct {
	dev    *Device
	passed atomic.Uint64         // the highest mark known to be complete; written under mu
	relay  atomic.Pointer[Fence] // while the stream is being captured, another stream's fence that covers every mark

	mu      sync.Mutex     // guards the fields below
	pending []driver.Event // those of marks passed+1 and up
	spare   []driver.Event
	stamp   witness.Stamp // of the latest mark
	closed  bool
	lost    error // why pending marks were given up

	watchers []*fenceInbox // told when passed next rises
}

// mark records the next fence.
func (t *timeline) mark(s driver.Stream) (Fence, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.pending) >= idleEvents {
		if done, _ := t.poll(t.passed.Load() + 1); !done { // whoever asks after that fence gets the error
			break
		}
	}
	if cap(t.spare) == 0 { // room for the usual lag, or a steady state would allocate whenever it set a new record
		room := make([]driver.Event, 4*idleEvents)
		t.spare, t.pending = room[:0:2*idleEvents], room[2*idleEvents:][:0]
	}
	if len(t.spare) == 0 {
		e, err := t.dev.driver.NewEvent(0)
		if err != nil {
			return Fence{}, err
		}
		t.spare = append(t.spare, e)
	}
	e := t.spare[len(t.spare)-1]
	if err := t.dev.driver.Record(e, s); err != nil {
		return Fence{}, err
	}
	t.spare, t.pending = t.spare[:len(t.spare)-1], append(t.pending, e)
	if w := t.dev.witness; w != nil {
		t.stamp = w.Stamp(e)
	}
	return t.latestLocked(), nil
}

func (t *timeline) latest() Fence {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.latestLocked()
}

func (t *timeline) latestLocked() Fence {
	return Fence{line: t, mark: t.passed.Load() + uint64(len(t.pending)), stamp: t.stamp}
}

// event returns the event of a mark, unless that has passed. The caller holds mu.
func (t *timeline) event(mark uint64) (e driver.Event, waiting bool, err error) {
	passed := t.passed.Load()
	if mark <= passed {
		return 0, false, nil
	}
	return t.pending[mark-passed-1], t.lost == nil, t.lost
}

func (t *timeline) reached(mark uint64) (bool, error) {
	if mark <= t.passed.Load() {
		return true, nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.poll(mark)
}

// poll asks the driver about a mark, and recycles the events up to it if it is done. The caller holds mu.
func (t *timeline) poll(mark uint64) (bool, error) {
	e, waiting, err := t.event(mark)
	if !waiting {
		return err == nil, err
	}
	if done, err := t.dev.driver.Done(e); !done || err != nil {
		return false, err
	}
	n := int(mark - t.passed.Load())
	t.spare = append(t.spare, t.pending[:n]...)
	if len(t.pending) <= 2*idleEvents {
		t.pending = t.pending[:copy(t.pending, t.pending[n:])] // keeps the array, so a steady state allocates nothing
	} else {
		t.pending = t.pending[n:]
	}
	t.shedSpares()
	t.passed.Store(mark)
	fenceSource{line: t}.announce(&t.watchers)
	return true, nil
}

func (t *timeline) shedSpares() {
	keep := min(len(t.spare), idleEvents)
	if t.closed {
		keep = 0
	}
	for _, e := range t.spare[keep:] {
		t.dev.discard(func() error { return t.dev.driver.DestroyEvent(e) })
	}
	t.spare = t.spare[:keep]
}

// withEvent calls use with the event of a mark, unless that has passed. The event is not recycled meanwhile.
func (t *timeline) withEvent(mark uint64, use func(driver.Event) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, waiting, err := t.event(mark)
	if waiting {
		return use(e)
	}
	return err
}

// holdBack makes s wait for one of the timeline's fences. The caller holds s's gate.
func (t *timeline) holdBack(s *Stream, f Fence) error {
	err := t.withEvent(f.mark, func(e driver.Event) error { return s.waitEvent(t.dev, e) })
	s.dev.noteAwaited(f)
	if err == nil && f.stamp != nil && f.mode&unobserved == 0 {
		f.stamp.Precedes(s.dev.driver, s.handle)
	}
	return err
}

// notify returns the driver's signal for a mark, or nil if there is none or the mark has passed.
func (t *timeline) notify(mark uint64) <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e, waiting, _ := t.event(mark); waiting {
		return t.dev.notify(e)
	}
	return nil
}

func (t *timeline) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	t.shedSpares()
}

// settle waits for a closed stream's work and leaves it with no events, so that the context can go.
func (t *timeline) settle() error {
	err := t.latest().Wait(context.Background())
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.pending) > 0 {
		t.lost = fmt.Errorf("work on %v was never seen to complete: %w", t.dev, cmp.Or(err, ErrClosed))
		t.spare = append(t.spare, t.pending...)
		t.shedSpares()
	}
	return err
}

// retire moves a closed stream to the draining list, and drops a few from that list whose work is done.
func (d *Device) retire(s *Stream) {
	d.mu.Lock()
	d.draining = append(d.draining, &s.line)
	var oldest [drainPolls]*timeline
	n := copy(oldest[:], d.draining)
	d.draining = append(d.draining[n:], oldest[:n]...) // each gets its turn, even behind one that never finishes
	d.mu.Unlock()

	var drained [drainPolls]*timeline
	for i, line := range oldest[:n] {
		if done, _ := line.reached(line.latest().mark); done { // after an error it stays, and tearDown reports it
			drained[i] = line
		}
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	for _, line := range drained {
		for i := len(d.draining) - 1; line != nil && i >= 0; i-- {
			if d.draining[i] == line {
				d.draining = append(d.draining[:i], d.draining[i+1:]...)
				break
			}
		}
	}
	delete(d.streams, s) // last, so that Device.Close waits at the gate for this call
}
