package mr

// An allocation is the block behind a buffer and its views. It remembers which streams used the block, so that its
// free can be ordered after all of them.

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/scoped"
	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

type allocation struct {
	dev        *Device
	kind       Kind
	addr       driver.Addr
	home       *Stream
	born       *Graph // the capture that it was made in; the private pool then keeps it for that graph
	deallocate func(s *Stream) error
	leakWatch  runtime.Cleanup
	freed      atomic.Bool

	mu      sync.Mutex // guards the fields below
	streams []*Stream  // other users, whose fences are taken at the free
	fences  []Fence    // taken at the use: those of graphs and of volatile streams
}

func newAllocation[P Pointer](r MemoryResource[P], p P, l Layout, s *Stream) (*allocation, error) {
	a := &allocation{
		dev: DeviceOf(r), kind: p.Kind(), addr: driver.Addr(p), home: s, born: s.capture(),
		deallocate: func(s *Stream) error { return r.Deallocate(p, l, s) },
	}
	if _, inScope := As[scoped.Owner[*Stream]](r); inScope && l.Size > 0 {
		return a, a.join(slices.Collect(layers[scoped.Owner[*Stream]](r)))
	}
	a.watchForLeak(l.Size)
	return a, nil
}

// join has the end of any of the scopes free the block, so dropping the buffer is no leak.
func (a *allocation) join(scopes []scoped.Owner[*Stream]) error {
	member, deallocate := &scoped.Buffer[*Stream]{Addr: uintptr(a.addr), Free: a.freeAfter}, a.deallocate
	leave := func() {
		for _, scope := range scopes {
			scoped.Remove(scope, member)
		}
	}
	a.deallocate = func(s *Stream) error {
		err := deallocate(s)
		if err == nil {
			leave()
		}
		return err
	}
	for _, scope := range scopes {
		if !scoped.Add(scope, member) {
			leave()
			return fmt.Errorf("the scope is %w: it ended while the buffer was being made", ErrClosed)
		}
	}
	return nil
}

// freeAfter frees the block behind the work on a scope's stream, which may be nil or of another device.
func (a *allocation) freeAfter(s *Stream) error {
	if s != nil && a.dev.Accepts(a.kind, s) == nil {
		return a.freeOn(s)
	}
	if err := a.note(s); err != nil {
		return err
	}
	return a.freeOn(a.home)
}

var errFreed = fmt.Errorf("the buffer is %w: it has been freed or moved", ErrClosed)

func (a *allocation) check() error {
	if a != nil && a.freed.Load() {
		return errFreed
	}
	return nil
}

// note records that work on s uses the block.
func (a *allocation) note(s *Stream) error {
	if a == nil || s == nil {
		return nil
	}
	var f Fence
	if s.Volatile() || s.Capturing() {
		var err error
		if f, err = s.Fence(); err != nil {
			return err
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	// Finished users are dropped, or a long-lived buffer would collect a stream for every request.
	if f != (Fence{}) && !slices.Contains(a.fences, f) {
		a.fences = append(slices.DeleteFunc(a.fences, func(old Fence) bool {
			return old.line != nil && old.line == f.line || a.finished(old)
		}), f)
	}
	if s != a.home && !s.Volatile() && !slices.Contains(a.streams, s) {
		if len(a.streams) == cap(a.streams) {
			a.streams = slices.DeleteFunc(a.streams, a.closedAndFinished)
		}
		a.streams = append(a.streams, s)
	}
	return nil
}

// finished reports whether a use can be forgotten. An error counts as "not yet": it comes up again at the free.
func (a *allocation) finished(f Fence) bool {
	done, _ := f.poll()
	if done {
		f.eachStamp(func(s witness.Stamp) { s.Covers(a.addr) })
	}
	return done
}

func (a *allocation) closedAndFinished(s *Stream) bool {
	if !s.Closed() {
		return false
	}
	f, err := s.Fence()
	return err == nil && a.finished(f)
}

func (a *allocation) freeOn(s *Stream) error {
	if err := a.dev.Accepts(a.kind, s); err != nil && a.check() == nil {
		return err
	}
	if !a.freed.CompareAndSwap(false, true) {
		return nil
	}
	return a.releaseOrRevive(s)
}

func (a *allocation) releaseOrRevive(s *Stream) error {
	if err := a.release(s); err != nil {
		a.freed.Store(false)
		return err
	}
	a.leakWatch.Stop()
	return nil
}

func (a *allocation) release(s *Stream) error {
	later := func() error { return a.releaseOrRevive(s) }
	capture := s.capture()
	if capture != nil && capture != a.born && capture.hold(later) {
		return nil
	}
	unfinished, err := a.otherUses(s)
	if err != nil {
		return err
	}
	if len(unfinished) == 0 {
		return a.deallocate(s)
	}
	if capture != nil && capture.hold(later) {
		return nil
	}
	for _, f := range unfinished {
		if f.graph != nil && f.graph.hold(later) {
			return nil
		}
	}
	own, err := s.Fence()
	if err != nil {
		return err
	}
	return a.deallocateAfter(append(unfinished, own))
}

// otherUses returns fences on the unfinished uses that a free on s would not be ordered after.
func (a *allocation) otherUses(s *Stream) ([]Fence, error) {
	a.mu.Lock()
	streams, fences := slices.Clone(a.streams), slices.Clone(a.fences)
	a.mu.Unlock()
	if a.home != s && a.home != nil {
		streams = append(streams, a.home)
	}
	for _, other := range streams {
		var f Fence
		var err error
		switch {
		case other == s:
		case other.Capturing() && other.capture() == s.capture():
			err = s.WaitStream(other)
		case other.Volatile() && other.Closed():
			f = other.line.latest()
		default:
			f, err = other.Fence()
		}
		if err != nil {
			return nil, err
		}
		fences = append(fences, f)
	}
	return slices.DeleteFunc(fences, func(f Fence) bool {
		keptByPool := f.graph != nil && f.graph == a.born && (s.capture() == a.born || !a.born.is(graphRecording))
		return keptByPool || s != nil && f.line == &s.line || a.finished(f)
	}), nil
}

// deallocateAfter frees on a stream made for the purpose, so that none of the user's has to wait for another.
func (a *allocation) deallocateAfter(fences []Fence) error {
	dev := a.dev
	if dev == nil {
		dev = fences[0].device()
	}
	side, err := dev.NewStream()
	if err == nil {
		defer side.close(true)
		for _, f := range fences {
			err = errors.Join(err, side.WaitFor(f))
		}
		if err == nil {
			return a.deallocate(side)
		}
	}
	if !errors.Is(err, ErrClosed) && !errors.Is(err, ErrWrongDevice) {
		return err
	}
	// No stream can do the waiting: the device is closed, or the users are of several back ends.
	if err := waitAll(context.Background(), fences); err != nil {
		return err
	}
	return a.deallocate(nil)
}
