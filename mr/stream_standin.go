package mr

// A stand-in is a stream whose work is that of several others. A free that must follow all of them is made on it, and
// so passes through every layer as an ordinary Deallocate. It has no handle and counts as closed, and most resources
// only take its fence. An adaptor may also queue work as it frees, such as a scrub. For that the stand-in makes a real
// stream that waits for the others, and closes it when the fence is next taken.

import (
	"errors"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

type standIn struct {
	addr driver.Addr // of the block that is being freed, if known, for the race detector

	mu    sync.Mutex // guards the fields below
	after Fence
	real  *Stream // nil unless work has been queued since the fence was last taken
}

func newStandIn(dev *Device, after Fence, addr driver.Addr) *Stream {
	return &Stream{dev: dev, id: newStreamID(), standIn: &standIn{addr: addr, after: after.reuse()}}
}

func (in *standIn) fence() (Fence, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.real != nil {
		f, err := in.real.ReuseFence()
		if err != nil {
			return Fence{}, err
		}
		_ = in.real.close(true) // the device tries again if that fails
		in.after, in.real = f, nil
		(&Uses{addr: in.addr}).declare(f)
	}
	return in.after, nil
}

// forWork returns the stream on which to queue work for s, which is s itself unless it is a stand-in.
func (s *Stream) forWork() (*Stream, error) {
	if s == nil || s.standIn == nil {
		return s, nil
	}
	in := s.standIn
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.real == nil {
		made, err := s.dev.NewStream()
		if err != nil {
			return nil, err
		}
		// The race detector must see this wait, or it would take the work for a race with the block's uses.
		wait := func(part Fence) error { return made.WaitFor(part.in(tolerant)) }
		if err := in.after.forEachMark(wait); err != nil {
			return nil, errors.Join(err, made.close(true))
		}
		in.real = made
	}
	return in.real, nil
}

// standsFor returns the work that a stand-in follows, or the zero Fence for any other stream.
func (s *Stream) standsFor() Fence {
	if s == nil || s.standIn == nil {
		return Fence{}
	}
	s.standIn.mu.Lock()
	defer s.standIn.mu.Unlock()
	return s.standIn.after
}
