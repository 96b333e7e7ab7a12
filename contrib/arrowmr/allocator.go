// Package arrowmr lets arrow-go's builders and readers work straight in pinned or managed memory, so that their
// buffers go to a GPU with no staging copy.
//
// Arrow's allocator interface has no error, stream or context. The [Options] supply them.
package arrowmr

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/apache/arrow-go/v18/arrow/memory"

	"github.com/gpumr/gpumr/contrib/internal/room"
	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr"
)

// Options configure an [Allocator]. The zero value suits memory that no queued work uses when it is released.
type Options struct {
	// Stream is where blocks are freed, so a record can be released while its copy is still queued there. Order it
	// after any other stream that uses the memory. Nil promises that nothing uses a block when it is released.
	Stream *mr.Stream
	// WhenFull says what happens when the resource is out of memory.
	WhenFull Policy
	// Context ends a wait for memory, which then panics with its error. Nil means [context.Background].
	Context context.Context
}

// An Allocator is a [memory.Allocator] over a resource. Its slices are zeroed and aligned to 64 bytes, as Arrow
// requires. It is safe for concurrent use.
//
// The garbage collector does not see the memory: release every record, and cap the pool.
//
// Arrow itself reads and writes the slices with the CPU. Where the CPU and the GPU cannot use managed memory at once,
// take it from managed.NewHostAttached, unless the device is idle whenever Arrow runs.
type Allocator[P mr.HostPointer] struct {
	resource mr.MemoryResource[P]
	opts     Options
	waiters  room.Waiters

	mu   sync.Mutex       // guards the fields below
	live spans.Map[block] // by the addresses of the slices handed out
	err  error
}

// A block is the memory behind a slice, which may be shorter.
type block struct {
	bytes  []byte
	onHeap bool
}

func (b block) layout() mr.Layout { return mr.Layout{Size: len(b.bytes)} }

func addressOf(b []byte) int { return int(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// New returns an allocator over r, which is best a pool: Arrow makes many small requests. It has nothing to close.
func New[P mr.HostPointer](r mr.MemoryResource[P], opts Options) (*Allocator[P], error) {
	if r == nil {
		return nil, errors.New("arrowmr: the allocator has no resource")
	}
	if opts.WhenFull > UseHeap {
		return nil, fmt.Errorf("arrowmr: WhenFull is %d, not Panic, Wait or UseHeap", opts.WhenFull)
	}
	if opts.Stream != nil { // asking a machine's pinned allocator for its device may open one
		if err := mr.DeviceOf(r).Accepts(P(0).Kind(), opts.Stream); err != nil {
			return nil, fmt.Errorf("arrowmr: %w", err)
		}
	}
	if opts.Context == nil {
		opts.Context = context.Background()
	}
	return &Allocator[P]{resource: r, opts: opts}, nil
}

// Allocate returns size zeroed bytes. If it cannot, it panics with an error that wraps the resource's; see [Policy].
func (a *Allocator[P]) Allocate(size int) []byte { return a.Reallocate(size, nil) }

// Reallocate resizes b, keeping its contents and zeroing what is new. If it panics, as Allocate does, b is still live.
//
// Blocks are multiples of 256 bytes, and b stays where it is while it fits. Beyond that it grows in place if
// [mr.Resize] can do that, which every limit and log on the way sees, and otherwise it moves.
func (a *Allocator[P]) Reallocate(size int, b []byte) []byte { return a.resize(size, b, true) }

// Free frees b behind the work queued on the allocator's stream. Freeing nil does nothing. A failure is kept for
// [Allocator.Err].
func (a *Allocator[P]) Free(b []byte) {
	if cap(b) == 0 {
		return
	}
	// The entry goes first: once the block is freed, another goroutine may be given the same address.
	entry, ok := a.take(b)
	if !ok {
		return
	}
	var err error
	if !entry.Value.onHeap {
		err = a.resource.Deallocate(P(entry.Lo), entry.Value.layout(), a.opts.Stream)
	}
	if err == nil {
		a.waiters.NoteFree()
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.live.Put(entry.Lo, entry.Hi, entry.Value)
	a.fail(err)
}

// Err returns the first failure to free, which Arrow's interface cannot report. A slice that is foreign, or already
// freed, gives [mr.ErrInvalidPointer].
func (a *Allocator[P]) Err() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.err
}

// Uncleared returns the same allocator without the zeroing, for bytes about to be overwritten, such as those that an
// IPC reader reads into. Builders need zeroed memory.
func (a *Allocator[P]) Uncleared() memory.Allocator { return uncleared[P]{a} }

type uncleared[P mr.HostPointer] struct{ *Allocator[P] }

func (u uncleared[P]) Allocate(size int) []byte             { return u.resize(size, nil, false) }
func (u uncleared[P]) Reallocate(size int, b []byte) []byte { return u.resize(size, b, false) }

// Owns reports whether b is all or part of a live slice from this allocator, in the resource's memory. It is false for
// an empty slice, and for one that [UseHeap] put on Go's heap.
func (a *Allocator[P]) Owns(b []byte) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	entry, ok := a.live.At(addressOf(b))
	return ok && !entry.Value.onHeap && len(b) > 0 && addressOf(b)+len(b) <= entry.Hi
}

// View returns b as something for [mr.Copy]. Unless b is empty or the allocator owns it, the error matches
// [mr.ErrInvalidPointer]; send such bytes with Upload.
func (a *Allocator[P]) View(b []byte) (mr.View[byte, P], error) {
	if len(b) == 0 {
		return mr.View[byte, P]{}, nil
	}
	if !a.Owns(b) {
		return mr.View[byte, P]{}, fmt.Errorf("arrowmr: %w: the %d bytes at %#x are not in the allocator's %v memory",
			mr.ErrInvalidPointer, len(b), addressOf(b), P(0).Kind())
	}
	return mr.ViewOf[byte](mr.DeviceOf(a.resource), P(addressOf(b)), len(b))
}

// resize is Reallocate, with or without the zeroing.
func (a *Allocator[P]) resize(size int, b []byte, zero bool) []byte {
	if size == 0 {
		a.Free(b)
		return []byte{}
	}
	resized, kept := a.place(size, b), min(len(b), size)
	moved := addressOf(resized) != addressOf(b) || cap(b) == 0
	var err error
	if moved {
		err = a.copy(resized[:kept], b[:kept])
	}
	if zero && err == nil {
		err = a.clear(resized[kept:])
	}
	if err != nil {
		if moved {
			a.Free(resized)
		}
		panic(fmt.Errorf("arrowmr: %w", err))
	}
	if moved {
		a.Free(b)
	}
	return resized
}

// place returns a live slice of size bytes to take the place of b: one in b's block, or else in a new one.
func (a *Allocator[P]) place(size int, b []byte) []byte {
	if err := (mr.Layout{Size: size}).Check(); err != nil {
		panic(fmt.Errorf("arrowmr: %w", err))
	}
	// Pools and budgets round like this anyway, so the slack is free room to grow into.
	need := (size + mr.DefaultAlign - 1) &^ (mr.DefaultAlign - 1)
	old, known := a.find(b)
	var next block
	var err error
	switch {
	case known && need <= len(old.bytes)/2:
		// Worth moving, to give the rest back, but not worth waiting or failing for.
		if next, err = a.tryAllocate(need); err != nil {
			return a.markLive(old, size)
		}
	case known && (need <= len(old.bytes) || a.grow(&old, need)):
		return a.markLive(old, size)
	default:
		if next, err = a.allocate(need, len(old.bytes)); err != nil {
			panic(fmt.Errorf("arrowmr: %w", err))
		}
	}
	return a.markLive(next, size)
}

// grow enlarges a block where it lies, if that takes no wait. A lasting error, such as a closed pool or a full budget,
// comes up again in the allocation that follows.
func (a *Allocator[P]) grow(b *block, size int) bool {
	p := P(addressOf(b.bytes))
	if b.onHeap || mr.Resize(a.resource, p, b.layout(), size, nil) != nil {
		return false
	}
	*b = blockAt(p, size)
	return true
}

func blockAt[P mr.HostPointer](p P, size int) block {
	return block{bytes: unsafe.Slice((*byte)(p.Host()), size)}
}

// markLive puts the first size bytes of a block in the table of live slices, and returns them.
func (a *Allocator[P]) markLive(b block, size int) []byte {
	start := addressOf(b.bytes)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.live.Delete(start, start+len(b.bytes))
	a.live.Put(start, start+size, b)
	return b.bytes[:size:size]
}

// find returns the block that b starts.
func (a *Allocator[P]) find(b []byte) (block, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if entry, ok := a.live.At(addressOf(b)); ok && cap(b) > 0 && entry.Lo == addressOf(b) {
		return entry.Value, true
	}
	return block{}, false
}

// take removes the block that b starts from the table of live slices, or notes that there is none.
func (a *Allocator[P]) take(b []byte) (spans.Span[block], bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	entry, ok := a.live.At(addressOf(b))
	if !ok || entry.Lo != addressOf(b) {
		a.fail(fmt.Errorf("%w: no live slice starts at %#x", mr.ErrInvalidPointer, addressOf(b)))
		return entry, false
	}
	a.live.Delete(entry.Lo, entry.Hi)
	return entry, true
}

// fail keeps the first failure. The caller holds the lock.
func (a *Allocator[P]) fail(err error) {
	if a.err == nil {
		a.err = fmt.Errorf("arrowmr: free: %w", err)
	}
}
