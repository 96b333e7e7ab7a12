package mr

import (
	"context"
	"errors"

	"github.com/gpumr/gpumr/internal/poll"
	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Fence completes when some work has. It is a small value that needs no closing and outlives its stream.
// The zero Fence is complete.
type Fence struct {
	// A simple fence is a mark on one stream's timeline.
	line  *timeline
	mark  uint64
	stamp witness.Stamp // nil unless the driver detects races

	join *join // set in place of the fields above for a fence that is made of others
	mode fenceMode
}

// A fenceMode says how a fence differs from one of [Stream.Fence].
type fenceMode uint8

const (
	// A tolerant fence counts the work of a lost device as complete, and can be asked about during a capture.
	tolerant fenceMode = 1 << iota
	// A query or a wait of an unobserved fence is not the program's own, to the race detector.
	unobserved
)

// Done reports whether the work has completed, without waiting.
func (f Fence) Done() (done bool, err error) {
	done = f.eachPart(func(part Fence) (finished bool) {
		if part.join == nil {
			finished, err = part.poll()
		}
		return finished
	})
	return done, err
}

// Wait waits until the work has completed, or ctx ends. A fence that is [Fence.Held] might never complete, so waiting
// for one fails at once: with [ErrCapturing] if a graph holds it.
func (f Fence) Wait(ctx context.Context) error {
	return f.forEachMark(func(part Fence) error {
		return poll.Until(ctx, part.poll, func() []poll.Signal { return []poll.Signal{part.signal()} })
	})
}

// reuse returns the same fence as [Stream.ReuseFence] would give it.
func (f Fence) reuse() Fence { return f.in(tolerant | unobserved) }

// in returns the same fence in another mode. The zero Fence stays zero.
func (f Fence) in(mode fenceMode) Fence {
	if f.line != nil || f.join != nil {
		f.mode = mode
	}
	return f
}

// passed reports whether a simple fence is known to be complete without asking the driver.
func (f Fence) passed() bool { return f.line == nil || f.mark <= f.line.passed.Load() }

// poll asks about a simple fence. It alone holds the rule for lost devices.
func (f Fence) poll() (bool, error) {
	f = f.askable()
	done, err := f.line.reached(f.mark)
	switch {
	case f.mode&tolerant != 0 && errors.Is(err, ErrDeviceLost):
		f.line.dev.lost.Store(true)
		return joinFences(f.line.dev.survivingWork()).Done()
	case done && f.mode&unobserved == 0 && f.stamp != nil:
		f.stamp.Awaited()
	}
	return done, err
}

// signal returns a channel that closes when a simple fence is worth polling again, or nil if the driver has none.
func (f Fence) signal() poll.Signal {
	if f = f.askable(); f.mode&tolerant != 0 && f.line.dev.lost.Load() {
		return nil // the driver's own would be closed already
	}
	return f.line.notify(f.mark)
}

// askable returns the fence to ask about in place of a simple one. HIP refuses to look at a stream's
// earlier events while the stream is being captured, so its relay answers for them.
func (f Fence) askable() Fence {
	if relay := f.line.relay.Load(); f.mode&tolerant != 0 && relay != nil && !f.passed() {
		return relay.in(f.mode)
	}
	return f
}

// notify returns a channel that closes when e is done, or nil if the driver must be polled.
func (d *Device) notify(e driver.Event) poll.Signal {
	if notifier, ok := d.driver.(driver.Notifier); ok {
		return notifier.Notify(e)
	}
	return nil
}
