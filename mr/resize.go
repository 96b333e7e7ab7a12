package mr

// Growing a block is allocating, so it is not looked for among the layers below as the other abilities are. Each layer
// passes it on itself, and does for the bytes that come or go what it does for an allocation or a free. A layer that
// does not know of resizing thereby makes it unsupported, and nothing slips past it.

import (
	"context"
	"fmt"
)

// A Resizer is a resource that can change the size of a live block where it lies. One that hands out memory itself must
// also be a [Finder].
type Resizer[P Pointer] interface {
	// Resize does the work of [Resize], which has checked the layouts. After an error the block is as it was.
	Resize(c Resizing[P]) error
}

// A Resizing is a request to change the size of a live block.
type Resizing[P Pointer] struct {
	Block[P]         // as it is now
	Size     int     // that it is to have
	Stream   *Stream // on which the bytes that come or go are allocated or freed

	asked MemoryResource[P]
}

// Change returns the bytes that the block gains, or minus those that it loses.
func (c Resizing[P]) Change() int { return c.Size - c.Layout.Size }

// Resized returns the layout that the block is to have.
func (c Resizing[P]) Resized() Layout {
	c.Layout.Size = c.Size
	return c.Layout
}

// PassTo has an upstream carry out the resizing.
func (c Resizing[P]) PassTo(upstream MemoryResource[P]) error {
	return Resize(upstream, c.Ptr, c.Layout, c.Size, c.Stream)
}

// CheckAsked returns [ErrUnsupported] unless it is layer itself that has been asked. An exported type calls it first,
// since an adaptor that embeds the type inherits its Resize, and would otherwise be bypassed.
func (c Resizing[P]) CheckAsked(layer MemoryResource[P]) error {
	if c.asked != layer {
		return notAResizer[P]{c.asked}
	}
	return nil
}

// Resize changes the size of a live block of r, which stays where it is. The block's layout then has the new size.
// Bytes that it gains are allocated on s, and bytes that it loses are freed there, under the contract of a
// [MemoryResource]. Resize waits for queued work only if r's [Properties] say so. No other call may name the block
// meanwhile. A block keeps its rounding, so a stream that grows it must follow the one on which it last shrank.
//
// The error matches [ErrUnsupported] if the block would have to move: some layer is no [Resizer], or a neighbour is in
// the way. A block with [Layout.Room] has no neighbours.
func Resize[P Pointer](r MemoryResource[P], p P, l Layout, size int, s *Stream) error {
	c := Resizing[P]{Block[P]{p, l}, size, s, r}
	if r == nil {
		return errNoResource
	}
	if err := l.Check(); err != nil {
		return err
	}
	if err := c.Resized().Check(); err != nil {
		return err
	}
	resizer, ok := r.(Resizer[P])
	switch {
	case !ok:
		return notAResizer[P]{r}
	case l.Empty() || c.Resized().Empty():
		return errEmptyResizing
	}
	return resizer.Resize(c)
}

var errEmptyResizing = fmt.Errorf("%w: only a block with room can be resized from or to nothing", ErrUnsupported)

// notAResizer is an error whose text is made only when it is read, since a buffer meets it before most moves.
type notAResizer[P Pointer] struct{ layer MemoryResource[P] }

func (e notAResizer[P]) Error() string {
	return fmt.Sprintf("%v: the layer %T cannot resize a block where it lies; see mr.Resizer", ErrUnsupported, e.layer)
}

func (notAResizer[P]) Unwrap() error { return ErrUnsupported }

// ResizeContext is to [Resize] what [AllocateContext] is to Allocate.
func ResizeContext[P Pointer](ctx context.Context, r MemoryResource[P], p P, l Layout, size int, s *Stream) error {
	for {
		err := ctx.Err()
		if err == nil {
			err = resizeHeeding(ctx, r, p, l, size, s)
		}
		if err == nil {
			return nil
		}
		if err := awaitRetry(ctx, err, size-l.Size); err != nil {
			return err
		}
	}
}

// resizeHeeding is Resize, during which [Stream.AllocatesWithContext] reports true if ctx can end.
func resizeHeeding[P Pointer](ctx context.Context, r MemoryResource[P], p P, l Layout, size int, s *Stream) error {
	if ctx.Done() != nil {
		s.callsWithContext().Add(1)
		defer s.callsWithContext().Add(-1)
	}
	return Resize(r, p, l, size, s)
}
