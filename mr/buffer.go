package mr

import (
	"context"
	"errors"
)

// A Buffer owns a run of elements from a resource. It has every method of [View].
// Its methods that change its length or capacity must not run at the same time as any other.
type Buffer[T any, P Pointer] struct {
	view[T, P]
	capacity int
	resource MemoryResource[P]
}

// view lets Buffer embed a View without exporting the field.
type view[T any, P Pointer] = View[T, P]

func (b *Buffer[T, P]) asView() View[T, P] {
	if b == nil {
		return View[T, P]{}
	}
	return b.view
}

// Make allocates n elements, not cleared, for work on s. T must hold no Go pointers.
// Like [AllocateContext], it waits for queued work where that would help.
func Make[T any, P Pointer](r MemoryResource[P], n int, s *Stream) (*Buffer[T, P], error) {
	return MakeContext[T](context.Background(), r, n, s)
}

// MakeContext is [Make] with a context that ends the wait.
func MakeContext[T any, P Pointer](ctx context.Context, r MemoryResource[P], n int, s *Stream) (*Buffer[T, P], error) {
	l, err := layoutOf[T](n)
	if err != nil {
		return nil, err
	}
	p, err := AllocateContext(ctx, r, l, s)
	if err != nil {
		return nil, err
	}
	owner := newAllocation(r, p, l, s)
	return &Buffer[T, P]{view: View[T, P]{ptr: p, len: n, dev: owner.dev, owner: owner}, capacity: n, resource: r}, nil
}

// Cap returns the number of elements that the buffer can hold without moving.
func (b *Buffer[T, P]) Cap() int { return b.capacity }

// Free frees the buffer on the stream that it was made on, behind the work of every other stream that its copies and
// fills used or that [View.UseOn] declared. None of those streams is made to wait. If an open graph uses the buffer,
// closing the graph carries out the free. Free is repeatable; if it fails, the buffer is still live.
func (b *Buffer[T, P]) Free() error {
	if b == nil || b.owner == nil {
		return nil
	}
	return b.owner.freeOn(b.owner.home)
}

// FreeOn is [Buffer.Free] on another stream, for which the memory is then cached.
func (b *Buffer[T, P]) FreeOn(s *Stream) error {
	if b == nil || b.owner == nil {
		return nil
	}
	return b.owner.freeOn(s)
}

// Resize sets the length. Past the capacity it moves the elements, on s, to a block of exactly that size.
// New elements are not cleared.
func (b *Buffer[T, P]) Resize(ctx context.Context, n int, s *Stream) error {
	if err := b.Reserve(ctx, n, s); err != nil {
		return err
	}
	b.len = n
	return nil
}

// Reserve makes room for n elements, moving the buffer on s if need be.
func (b *Buffer[T, P]) Reserve(ctx context.Context, n int, s *Stream) error {
	if n >= 0 && n <= b.capacity {
		return b.owner.check()
	}
	return b.move(ctx, n, s)
}

// ShrinkToFit moves the buffer, on s, to a block that holds just its length.
func (b *Buffer[T, P]) ShrinkToFit(ctx context.Context, s *Stream) error {
	if b.len == b.capacity {
		return b.owner.check()
	}
	return b.move(ctx, b.len, s)
}

// Clone returns a new buffer from the same resource, filled on s with a copy.
func (b *Buffer[T, P]) Clone(ctx context.Context, s *Stream) (*Buffer[T, P], error) {
	return b.copyWithCapacity(ctx, b.len, s)
}

func (b *Buffer[T, P]) move(ctx context.Context, capacity int, s *Stream) error {
	moved, err := b.copyWithCapacity(ctx, capacity, s)
	if err != nil {
		return err
	}
	if err := b.FreeOn(s); err != nil {
		return errors.Join(err, moved.Free())
	}
	*b = *moved
	return nil
}

func (b *Buffer[T, P]) copyWithCapacity(ctx context.Context, capacity int, s *Stream) (*Buffer[T, P], error) {
	if err := b.owner.check(); err != nil {
		return nil, err
	}
	made, err := MakeContext[T](ctx, b.resource, capacity, s)
	if err != nil {
		return nil, err
	}
	made.len = b.len
	if err := Copy(made, b, s); err != nil {
		return nil, errors.Join(err, made.Free())
	}
	return made, nil
}
