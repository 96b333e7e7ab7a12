package mr

import (
	"fmt"
	"unsafe"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

// A MemoryResource hands out memory of one kind. Every resource keeps this contract, which mrtest.Check tests.
//
//  1. Stream order. Allocating and freeing are work on s. The memory may be used by work queued on s afterwards, and a
//     free takes effect after the work already queued there. Whoever frees on another stream has ordered that stream
//     after every use, and after the allocation's own stream. A nil stream means host order: the memory is usable
//     by anyone on return, and the caller of a free promises that nothing still uses it. A layer passes s upstream,
//     and rolls back on s.
//  2. The CPU is on no stream. Memory that the host can touch is handed out again only once the earlier work has
//     completed, even on the same stream. Memory goes back to the driver only then, too.
//  3. Allocate never waits for queued work. Where waiting would help, its [OutOfMemoryError] says so, and
//     [AllocateContext] waits and retries.
//  4. Any goroutine may call. There is no current device or stream. Device memory refuses another device's stream;
//     managed and pinned memory serve every device of their back end.
//  5. An empty layout gives the zero pointer and no error, and freeing that does nothing. A layout that fails
//     [Layout.Check] is [ErrInvalidLayout]. Alignment is always honoured.
//  6. Failure loses nothing: after an error, live blocks and quotas are as before. Nothing panics. A pool refuses a
//     foreign or interior pointer and a layout that does not match. It refuses a second free too, until the address
//     has been handed out again.
//  7. Whoever built a resource closes it. Close is repeatable, may wait for queued work, never closes the upstream,
//     and reports live blocks, which can still be freed. Freeing on a closed stream works.
//  8. Abilities pass through: [Trim], [StatsOf], [Lookup] and the like search the layers below an [Adaptor] or
//     a [Junction]. A layer that changes the address or the layout answers for itself.
//  9. User code runs outside locks: callbacks, observers, and the upstream resource.
//  10. While a stream is in [Stream.Capture], ordinary resources refuse it with [ErrCapturing], and what is freed on it
//     is held until the graph is closed and its last launch is done.
//  11. An [Owner] ends a buffer by freeing it through every layer above, behind all that uses it.
//  12. A block changes size only through a [Resizer] in every layer. [Layout.Room] is honoured or [ErrUnsupported].
type MemoryResource[P Pointer] interface {
	// Allocate returns a block, not cleared, for work queued on s from now on.
	Allocate(l Layout, s *Stream) (P, error)
	// Deallocate frees a block behind the work queued on s. The layout is the one that Allocate was given, with
	// the size of the last [Resize] if there was one.
	Deallocate(p P, l Layout, s *Stream) error
}

// A Pointer is an address whose type says what kind of memory it points to.
type Pointer interface {
	~uintptr
	// Kind does not depend on the address: it is called on zero values.
	Kind() Kind
}

// A HostPointer is a [Pointer] to memory that the CPU can touch.
type HostPointer interface {
	Pointer
	Host() unsafe.Pointer
}

// UnsafePointer returns an address in the form that many bindings take, without offending go vet.
// Go code must not dereference it if it points to device memory.
func UnsafePointer[P Pointer](p P) unsafe.Pointer { return raw.Pointer(p) }

// Kind says where memory lives and who can touch it.
type Kind = driver.Kind

// The kinds of memory.
const (
	DeviceMemory  = driver.DeviceMemory
	ManagedMemory = driver.ManagedMemory
	PinnedMemory  = driver.PinnedMemory
	HostMemory    = driver.HostMemory
)

// DefaultAlign is the alignment of a [Layout] that names none. It is what CUDA gives and kernels assume.
const DefaultAlign = 256

// maxRequest bounds size plus alignment, so that layers can round and pad a valid layout without overflow.
const maxRequest = 3 << 61

// A Layout is the size and alignment of a block, in bytes. Align 0 means [DefaultAlign].
type Layout struct {
	Size, Align int
	// Room, unless it is 0, makes the block growable: it has that many addresses to itself, so [Resize] never finds a
	// neighbour in the way. Only Size bytes are backed and charged, and Size may be 0.
	Room int
}

// Empty reports whether the layout asks for nothing: no bytes, and no room.
func (l Layout) Empty() bool { return l.Size|l.Room == 0 }

// extent returns how many addresses the block has to itself.
func (l Layout) extent() int { return max(l.Size, l.Room) }

// Alignment returns Align, or the default if that is 0.
func (l Layout) Alignment() int {
	if l.Align == 0 {
		return DefaultAlign
	}
	return l.Align
}

// Check returns [ErrInvalidLayout] if the size is negative or too large to round up, the alignment is no power of
// two, or the room is less than the size. A valid layout can be padded by up to 2^60 bytes without overflow.
func (l Layout) Check() error {
	if l.Size>>61|l.Align|l.Room == 0 { // every layer asks, so this is kept small enough to inline
		return nil
	}
	return l.checkUnusual()
}

func (l Layout) checkUnusual() error {
	switch {
	case l.Size < 0:
		return fmt.Errorf("%w: size %d is negative", ErrInvalidLayout, l.Size)
	case l.Align < 0 || l.Align&(l.Align-1) != 0:
		return fmt.Errorf("%w: alignment %d is no power of two", ErrInvalidLayout, l.Align)
	case l.Room != 0 && l.Room < l.Size:
		return fmt.Errorf("%w: size %d is more than the block's room, %d", ErrInvalidLayout, l.Size, l.Room)
	case l.extent() > maxRequest-l.Align:
		return fmt.Errorf("%w: size %d at alignment %d overflows", ErrInvalidLayout, l.extent(), l.Alignment())
	}
	return nil
}

// CheckFixed is [Layout.Check] for a resource that cannot page. It refuses a layout with room.
func (l Layout) CheckFixed() error {
	if err := l.Check(); err != nil || l.Room == 0 {
		return err
	}
	return errCannotPage
}

var errCannotPage = fmt.Errorf(
	"%w: the stack cannot page; a growable block needs pool.NewPaged, with only adaptors above it", ErrUnsupported)

// Matches reports whether two layouts ask for the same thing.
func (l Layout) Matches(other Layout) bool {
	return l.Size == other.Size && l.Alignment() == other.Alignment() && l.Room == other.Room
}
