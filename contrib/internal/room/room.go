// Package room waits for other goroutines to free memory, for allocators whose callers cannot try again themselves.
package room

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
)

// retryEvery is how soon a waiter notices room that was not made by a free which its [Waiters] were told of.
const retryEvery = 20 * time.Millisecond

// Waiters are the callers of [Await] for one allocator. The zero value has none.
type Waiters struct {
	freed atomic.Pointer[chan struct{}] // closed at the next free; nil unless someone waits
}

// NoteFree wakes the waiters.
func (w *Waiters) NoteFree() {
	if freed := w.freed.Load(); freed != nil && w.freed.CompareAndSwap(freed, nil) {
		close(*freed)
	}
}

// nextFree returns a channel that the next free closes.
func (w *Waiters) nextFree() <-chan struct{} {
	for {
		if freed := w.freed.Load(); freed != nil {
			return *freed
		}
		w.freed.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

// Await repeats a call of [mr.AllocateContext] that has failed with err, for as long as frees could make room. Waiters
// are served in no set order, and each try that fails is one more refusal. What cannot fit beside the held bytes, which
// the caller keeps until it has the block, is refused at once. If ctx ends, the error wraps both the last refusal and
// the context's.
func Await[P mr.Pointer](
	ctx context.Context, w *Waiters, r mr.MemoryResource[P], l mr.Layout, s *mr.Stream, held int, err error,
) (P, error) {
	for mayFitLater(err, held) {
		refusal, freed := err, w.nextFree() // before the try, so that no free can slip in between
		var p P
		if p, err = mr.AllocateContext(ctx, r, l, s); err == nil {
			return p, nil
		}
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			return 0, fmt.Errorf("%w: %w while waiting for memory", refusal, ctx.Err())
		}
		if mayFitLater(err, held) {
			select {
			case <-freed:
			case <-time.After(retryEvery):
			case <-ctx.Done():
			}
		}
	}
	return 0, err
}

// mayFitLater reports whether err is a refusal that frees could cure, other than of the held bytes.
func mayFitLater(err error, held int) bool {
	if budget, ok := errors.AsType[*adapt.BudgetError](err); ok && budget.TooLarge {
		return false
	}
	if full, ok := errors.AsType[*mr.OutOfMemoryError](err); ok {
		return full.Limit == 0 || full.Requested+held <= full.Limit
	}
	return errors.Is(err, mr.ErrOutOfMemory)
}
