package mr

import (
	"context"
	"errors"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Buffer owns a run of elements from a resource. It has every method of [View], and a nil one is empty.
// Its methods that change its length or capacity must not run at the same time as any other.
type Buffer[T any, P Pointer] struct {
	view     View[T, P]
	capacity int
	resource MemoryResource[P]
	first    allocation // the view's owner, until the buffer moves
}

func (b *Buffer[T, P]) deallocate(a *allocation, s *Stream) error {
	err := b.resource.Deallocate(P(a.addr), a.layout(), s)
	if err != nil && a.mendsLayout(err) {
		err = b.resource.Deallocate(P(a.addr), a.layout(), s)
	}
	return err
}

func (b *Buffer[T, P]) resize(ctx context.Context, a *allocation, l Layout, size int, s *Stream) error {
	err := ResizeContext(ctx, b.resource, P(a.addr), l, size, s)
	if err != nil && a.mendsLayout(err) {
		err = ResizeContext(ctx, b.resource, P(a.addr), l, size, s)
	}
	return err
}

func (b *Buffer[T, P]) usesOf(a *allocation) (Fence, error) { return UsesOf(b.resource, P(a.addr)) }

func (b *Buffer[T, P]) properties() Properties { return PropertiesOf(b.resource) }

func (b *Buffer[T, P]) kind() Kind { return P(0).Kind() }

func (b *Buffer[T, P]) asView() View[T, P] {
	if b == nil {
		return View[T, P]{}
	}
	return b.view.asView()
}

// Make allocates n elements, not cleared, for work on s. T must hold no Go pointers.
// Like [AllocateContext], it waits for queued work where that would help.
//
// If there is an arena, a scope or a private pool anywhere below r, its reset, end or restore frees the buffer as
// [Buffer.Free] does, and the buffer's operations then fail with [ErrClosed].
func Make[T any, P Pointer](r MemoryResource[P], n int, s *Stream) (*Buffer[T, P], error) {
	return MakeContext[T](context.Background(), r, n, s)
}

// MakeContext is [Make] with a context that ends the wait.
func MakeContext[T any, P Pointer](ctx context.Context, r MemoryResource[P], n int, s *Stream) (*Buffer[T, P], error) {
	l, err := layoutOf[T](n)
	if err != nil {
		return nil, err
	}
	return makeBuffer[T](ctx, r, n, l, s)
}

func makeBuffer[T any, P Pointer](
	ctx context.Context, r MemoryResource[P], n int, l Layout, s *Stream,
) (*Buffer[T, P], error) {
	properties := PropertiesOf(r)
	ticket := ticketFor(r, properties)
	p, err := AllocateContext(ctx, r, l, s)
	if err != nil {
		return nil, err
	}
	b := new(Buffer[T, P])
	a := &b.first
	a.source, a.dev, a.home, a.addr, a.size = b, DeviceOf(r), s, driver.Addr(p), l.Size
	if l.Room > 0 {
		a.ensureResizable().room = l.Room
	}
	b.view.ptr, b.view.len, b.view.dev, b.view.owner, b.capacity, b.resource = p, n, a.dev, a, n, r
	if !properties.Owned() && !properties.Fills && !s.Capturing() && leakReporter.Load() == nil {
		return b, nil
	}
	if filled := properties.Fills && (s != nil || l.Room > 0); filled && !l.Empty() || s.Capturing() {
		err = a.begin(filled)
	}
	owner, ended := ticket.ownerOf(p)
	if ended != nil {
		return nil, ended
	}
	var c claimant = a
	if owner.layer == nil || owner.properties().Ending != EndsWithOwner {
		c = watchForLeak(a, r)
	}
	if ended := ticket.claimFrom(owner, p, c); ended != nil {
		return nil, ended
	}
	if err != nil {
		return nil, errors.Join(err, b.undo())
	}
	return b, nil
}

// Ptr is [View.Ptr].
func (b *Buffer[T, P]) Ptr() P { return b.asView().Ptr() }

// Len is [View.Len].
func (b *Buffer[T, P]) Len() int { return b.asView().Len() }

// Size is [View.Size].
func (b *Buffer[T, P]) Size() int { return b.asView().Size() }

// Slice is [View.Slice].
func (b *Buffer[T, P]) Slice(low, high int) (View[T, P], error) { return b.asView().Slice(low, high) }

// UseOn is [View.UseOn].
func (b *Buffer[T, P]) UseOn(s *Stream) error { return b.asView().UseOn(s) }

// Retain is [View.Retain].
func (b *Buffer[T, P]) Retain(ctx context.Context, s *Stream) (release func() error, err error) {
	return b.asView().Retain(ctx, s)
}

// Fill is [View.Fill].
func (b *Buffer[T, P]) Fill(value T, s *Stream) error { return b.asView().Fill(value, s) }

// Upload is [View.Upload].
func (b *Buffer[T, P]) Upload(ctx context.Context, src []T, s *Stream) error {
	return b.asView().Upload(ctx, src, s)
}

// Download is [View.Download].
func (b *Buffer[T, P]) Download(ctx context.Context, dst []T, s *Stream) error {
	return b.asView().Download(ctx, dst, s)
}

// At is [View.At].
func (b *Buffer[T, P]) At(ctx context.Context, i int, s *Stream) (T, error) {
	return b.asView().At(ctx, i, s)
}

// Cap returns the number of elements that the buffer can hold without moving. For one from [MakeGrowable] that is the
// most that it may have, whatever is backed.
func (b *Buffer[T, P]) Cap() int {
	if b == nil {
		return 0
	}
	return b.capacity
}

var errNilBuffer = errors.New("the buffer is nil")

// check refuses a buffer that cannot be resized or cloned.
func (b *Buffer[T, P]) check() error {
	if b == nil {
		return errNilBuffer
	}
	return b.view.owner.check()
}

// Free frees the buffer on the stream that it was made on, behind the work of every other stream that its copies and
// fills used or that [View.UseOn] declared. None of those streams is made to wait. If an open graph uses the buffer,
// closing the graph carries out the free, and an export keeps the memory in place until it ends. Free is repeatable,
// and does nothing once the buffer's owner has ended it. If it fails, the buffer is still live.
func (b *Buffer[T, P]) Free() error {
	if b == nil || b.view.owner == nil {
		return nil
	}
	return b.view.owner.free(b.view.owner.home, nil)
}

// FreeOn is [Buffer.Free] on another stream, for which the memory is then cached.
func (b *Buffer[T, P]) FreeOn(s *Stream) error {
	if b == nil || b.view.owner == nil {
		return nil
	}
	return b.view.owner.freeOn(s)
}

// Clone returns a new buffer from the same resource, filled on s with a copy.
func (b *Buffer[T, P]) Clone(ctx context.Context, s *Stream) (*Buffer[T, P], error) {
	return b.copyWithCapacity(ctx, b.Len(), s)
}

// undo frees a buffer that the caller will never see.
func (b *Buffer[T, P]) undo() error { return DeviceOf(b.resource).Undo(b.Free) }

func (b *Buffer[T, P]) copyWithCapacity(ctx context.Context, capacity int, s *Stream) (*Buffer[T, P], error) {
	if err := b.check(); err != nil {
		return nil, err
	}
	// Such a copy would wait for s with no context.
	if from := b.view.region(); from.size > 0 && (from.onlyOnHost() || s == nil) {
		if err := (access{src: from}).await(ctx, s); err != nil {
			return nil, err
		}
	}
	made, err := MakeContext[T](ctx, b.resource, capacity, s)
	if err != nil {
		return nil, err
	}
	made.view.len = b.Len()
	if err := Copy(made, b, s); err != nil {
		return nil, errors.Join(err, made.undo())
	}
	return made, nil
}
