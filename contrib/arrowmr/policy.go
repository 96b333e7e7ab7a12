package arrowmr

// Blocks are allocated on the nil stream, whatever stream frees them: the CPU writes to them at once.

import (
	"errors"

	"github.com/apache/arrow-go/v18/arrow/memory"

	"github.com/gpumr/gpumr/contrib/internal/room"
	"github.com/gpumr/gpumr/mr"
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

// allocate gets a block by the allocator's policy, for a caller who keeps held bytes until it has.
func (a *Allocator[P]) allocate(size, held int) (block, error) {
	if a.opts.WhenFull == UseHeap {
		b, err := a.tryAllocate(size)
		if errors.Is(err, mr.ErrOutOfMemory) {
			return block{bytes: memory.NewGoAllocator().Allocate(size), onHeap: true}, nil
		}
		return b, err
	}
	l := mr.Layout{Size: size}
	p, err := mr.AllocateContext(a.opts.Context, a.resource, l, nil)
	if err != nil && a.opts.WhenFull == Wait {
		p, err = room.Await(a.opts.Context, &a.waiters, a.resource, l, nil, held, err)
	}
	if err != nil {
		return block{}, err
	}
	return blockAt(p, size), nil
}

// tryAllocate gets a block only if the resource has one at hand.
func (a *Allocator[P]) tryAllocate(size int) (block, error) {
	p, err := a.resource.Allocate(mr.Layout{Size: size}, nil)
	if err != nil {
		return block{}, err
	}
	return blockAt(p, size), nil
}
