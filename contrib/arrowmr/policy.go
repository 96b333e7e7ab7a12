package arrowmr

// Blocks are allocated on the nil stream, whatever stream frees them: the CPU writes to them at once.

import (
	"errors"
	"fmt"
	"time"

	"github.com/apache/arrow-go/v18/arrow/memory"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
)

// A Policy says what an [Allocator] does when its resource is out of memory. Any other failure is a panic with the
// error, since Arrow's interface cannot return one. Arrow's IPC reader recovers, and returns its text.
type Policy uint8

// The policies.
const (
	// Panic waits for queued work if that would help, as [mr.Make] does, and then panics with the error.
	Panic Policy = iota
	// Wait also waits for other goroutines to free, in no set order, until the context ends. That holds a producer to
	// its consumer's pace. A request over the cap panics at once. Give it a deadline: if nobody else frees, a builder
	// can wait for memory that it holds itself.
	Wait
	// UseHeap never waits, and takes the bytes from Go's heap. They cannot be copied asynchronously.
	UseHeap
)

// retryEvery is how soon a waiter notices room that was not made by this allocator's own frees.
const retryEvery = 20 * time.Millisecond

// allocate gets a block by the allocator's policy, for a caller who keeps held bytes until it has.
func (a *Allocator[P]) allocate(size, held int) (block, error) {
	if a.opts.WhenFull == UseHeap {
		b, err := a.tryAllocate(size)
		if errors.Is(err, mr.ErrOutOfMemory) {
			return block{bytes: memory.NewGoAllocator().Allocate(size), onHeap: true}, nil
		}
		return b, err
	}
	ctx := a.opts.Context
	var freed <-chan struct{}
	for {
		p, err := mr.AllocateContext(ctx, a.resource, mr.Layout{Size: size}, nil)
		if err == nil {
			return blockAt(p, size), nil
		}
		if a.opts.WhenFull != Wait || !mayFitLater(err, held) {
			return block{}, err
		}
		// The first refusal only subscribes and tries again, so that no free can slip in between.
		if freed != nil {
			select {
			case <-freed:
			case <-time.After(retryEvery):
			case <-ctx.Done():
				return block{}, fmt.Errorf("%w while waiting for memory: %w", ctx.Err(), err)
			}
		}
		freed = a.nextFree()
	}
}

// tryAllocate gets a block only if the resource has one at hand.
func (a *Allocator[P]) tryAllocate(size int) (block, error) {
	p, err := a.resource.Allocate(mr.Layout{Size: size}, nil)
	if err != nil {
		return block{}, err
	}
	return blockAt(p, size), nil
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

// nextFree returns a channel that the next free closes.
func (a *Allocator[P]) nextFree() <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.freed == nil {
		a.freed = make(chan struct{})
	}
	return a.freed
}
