package mr

import (
	"context"
	"runtime"
	"time"

	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Fence completes when some work has. It is a small value that needs no closing and outlives its stream.
// The zero Fence is complete.
type Fence struct {
	line  *timeline
	mark  uint64
	stamp witness.Stamp // nil unless the driver detects races
	graph *Graph        // set in place of the others for a capturing stream's fence
}

// Done reports whether the work has completed, without waiting.
func (f Fence) Done() (bool, error) {
	done, err := f.poll()
	if done {
		f.eachStamp(witness.Stamp.Awaited)
	}
	return done, err
}

// poll is Done for our own housekeeping, which a race detector must not take for a wait.
func (f Fence) poll() (bool, error) {
	switch {
	case f.graph != nil:
		return f.graph.done()
	case f.line == nil:
		return true, nil
	}
	return f.line.reached(f.mark)
}

// eachStamp visits the stamps of a fence that is done.
func (f Fence) eachStamp(visit func(witness.Stamp)) {
	if f.stamp != nil {
		visit(f.stamp)
	} else if f.graph != nil {
		for _, part := range f.graph.fences {
			part.eachStamp(visit)
		}
	}
}

// Wait waits until the work has completed, or ctx ends.
// The fence of a graph that is still open might never complete, so that is [ErrCapturing].
func (f Fence) Wait(ctx context.Context) error {
	if f.graph != nil {
		return f.graph.eachFence(func(launch Fence) error { return launch.Wait(ctx) })
	}
	return await(ctx, f.Done, func() <-chan struct{} { return f.line.notify(f.mark) })
}

// HeldByGraph reports whether the fence is that of a graph that is still open, so that nothing can wait for it yet.
func (f Fence) HeldByGraph() bool { return f.graph != nil && !f.graph.isClosed() }

// device returns the device of a fence that is not zero.
func (f Fence) device() *Device {
	if f.graph != nil {
		return f.graph.dev
	}
	return f.line.dev
}

func waitAll(ctx context.Context, fences []Fence) error {
	for _, f := range fences {
		if err := f.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// The driver's own waits cannot be cancelled, so we poll: briefly at full speed, as most kernels are short, and then
// with pauses of an eighth of the time waited so far, which bounds the delay that polling adds.
const (
	eagerPolling = 100 * time.Microsecond
	longestPause = 10 * time.Millisecond
)

// await waits until done says so. If notify gives a channel, that replaces the pause between polls.
func await(ctx context.Context, done func() (bool, error), notify func() <-chan struct{}) error {
	for start := time.Now(); ; {
		if finished, err := done(); finished || err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		var pause <-chan time.Time
		signal := notify()
		if waited := time.Since(start); signal == nil {
			if waited < eagerPolling {
				runtime.Gosched()
				continue
			}
			pause = time.After(min(waited/8, longestPause))
		}
		select {
		case <-ctx.Done():
		case <-signal:
		case <-pause:
		}
	}
}

// notify returns a channel that closes when e is done, or nil if the driver must be polled.
func (d *Device) notify(e driver.Event) <-chan struct{} {
	if notifier, ok := d.driver.(driver.Notifier); ok {
		return notifier.Notify(e)
	}
	return nil
}
