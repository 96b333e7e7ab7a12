package mr

// Changing a buffer's length. An ordinary buffer has a capacity, which grows in place if it can and by a move if not.
// A growable one has none to speak of: its block always has just its length.

import (
	"context"
	"errors"
	"fmt"
)

// MakeGrowable is [MakeContext] for a buffer whose address never changes while its length goes from 0 up to most.
// Only the length is backed by memory and charged for, so [Buffer.Resize] allocates or frees the difference.
//
// It needs a paged pool, with only adaptors above it that are each a [Resizer], as the built-in ones are. Otherwise the
// error matches [ErrUnsupported].
func MakeGrowable[T any, P Pointer](
	ctx context.Context, r MemoryResource[P], n, most int, s *Stream,
) (*Buffer[T, P], error) {
	l, err := layoutOf[T](n)
	if err != nil {
		return nil, err
	}
	if n > most {
		return nil, errPastRoom(n, most)
	}
	room, err := layoutOf[T](most)
	if err != nil {
		return nil, err
	}
	l.Room = room.Size
	b, err := makeBuffer[T](ctx, r, n, l, s)
	if err != nil {
		return nil, err
	}
	a := b.view.owner
	if b.capacity, a.ensureResizable().growable = most, true; l.Empty() {
		return b, nil
	}

	// A layer that knows nothing of growth may have passed the layout on, or ignored its room. Better to say so now.
	if a.addr == 0 {
		return nil, errCannotPage
	}
	err = a.changeSize(ctx, l.Size, s, nil)
	if errors.Is(err, ErrUnsupported) {
		err = fmt.Errorf("the stack cannot page: %w", err)
	}
	if err != nil {
		return nil, errors.Join(err, b.undo())
	}
	return b, nil
}

func errPastRoom(n, most int) error {
	return fmt.Errorf("%w: a buffer with room for %d elements cannot have %d", ErrInvalidLayout, most, n)
}

func (b *Buffer[T, P]) growable() bool {
	return b != nil && b.view.owner.resizable() != nil && b.view.owner.resizable().growable
}

// Resize sets the length. New elements are not cleared, and are for work on s.
//
// Past the capacity, the block grows to exactly that size: in place if s is the buffer's own stream, the
// memory behind it is free and every layer is a [Resizer], and otherwise by a move on s. Either way s then follows all
// the work that the buffer knows of, and where the resource's free waits for that, so does Resize, until ctx ends. The
// capacity cannot change while an open graph or an export uses the buffer.
//
// A buffer from [MakeGrowable] never moves, and cannot pass its capacity. It grows whatever uses it. When it shrinks,
// the elements beyond are freed as by [Buffer.FreeOn]: behind queued work, and those that an open graph has captured
// only once that is closed. Views of them then fail with [ErrClosed]. It cannot shrink during a [View.Retain].
func (b *Buffer[T, P]) Resize(ctx context.Context, n int, s *Stream) error {
	if err := b.Reserve(ctx, n, s); err != nil {
		return err
	}
	if b.growable() {
		// After a failed Append the block may be longer than the buffer, and a library's hold need not stop its growth.
		err := b.view.owner.resizeGrowable(ctx, n*sizeOf[T](), s)
		if err != nil && (n < b.Len() || !errors.Is(err, errRetained)) {
			return err
		}
	}
	b.view.len = n
	return nil
}

// Reserve raises the capacity to n elements if it is less, as [Buffer.Resize] would.
func (b *Buffer[T, P]) Reserve(ctx context.Context, n int, s *Stream) error {
	if err := b.check(); err != nil || n >= 0 && n <= b.Cap() {
		return err
	}
	l, err := layoutOf[T](n)
	switch {
	case err != nil:
		return err
	case b.growable():
		return errPastRoom(n, b.Cap())
	}
	if a := b.view.owner; a != nil {
		if err := a.prepareMove(ctx, s); err != nil {
			return err
		}
		if a.growInPlace(ctx, l.Size, s) {
			b.capacity = n
			return a.check()
		}
	}
	return b.move(ctx, n, s)
}

// Append adds values at the end, as [View.Upload] does. An ordinary buffer that is full doubles its capacity, or takes
// just what it needs if that much is refused. After an error the length is as before.
func (b *Buffer[T, P]) Append(ctx context.Context, values []T, s *Stream) error {
	if err := b.check(); err != nil || len(values) == 0 {
		return err
	}
	before, after := b.Len(), b.Len()+len(values)
	if after > b.Cap() && after < 2*b.Cap() && !b.growable() {
		if err := b.Reserve(ctx, 2*b.Cap(), s); err != nil && !errors.Is(err, ErrOutOfMemory) {
			return err
		}
	}
	if err := b.Resize(ctx, after, s); err != nil {
		return err
	}
	added, err := b.Slice(before, after)
	if err == nil {
		err = added.Upload(ctx, values, s)
	}
	if err == nil {
		return nil
	}
	// If this fails too, the buffer keeps the bytes until it is next resized. It must not wait once ctx has ended.
	if !PropertiesOf(b.resource).ResizeWaits {
		ctx = context.WithoutCancel(ctx)
	}
	_ = b.Resize(ctx, before, s)
	b.view.len = before
	return err
}

// ShrinkToFit moves the buffer, on s, to a block that holds just its length. One from [MakeGrowable] stays in place.
func (b *Buffer[T, P]) ShrinkToFit(ctx context.Context, s *Stream) error {
	if b.growable() {
		return b.Resize(ctx, b.Len(), s)
	}
	if err := b.check(); err != nil || b.Len() == b.Cap() {
		return err
	}
	if err := b.view.owner.prepareMove(ctx, s); err != nil {
		return err
	}
	return b.move(ctx, b.Len(), s)
}

// move follows a call of prepareMove.
func (b *Buffer[T, P]) move(ctx context.Context, capacity int, s *Stream) error {
	moved, err := b.copyWithCapacity(ctx, capacity, s)
	if err != nil {
		return err
	}
	if err := b.FreeOn(s); err != nil {
		return errors.Join(err, moved.undo())
	}
	b.view, b.capacity = moved.view, moved.capacity
	return nil
}
