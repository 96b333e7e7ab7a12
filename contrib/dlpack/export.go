//go:build cgo

package dlpack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Source is a *[mr.Buffer] or an [mr.View].
type Source[T any, P mr.Pointer] interface {
	Len() int
	Slice(low, high int) (mr.View[T, P], error)
}

// Export returns a tensor in the memory of src, for a consumer that works on s. That stream is made to follow the work
// which the buffer knows of. Pass nil for a consumer on the CPU, or one that waits for its own work before it calls the
// deleter; Export then waits, until ctx ends.
//
// The tensor shares the buffer, as by [mr.View.Retain]. Free the buffer as usual, even at once: its memory stays until
// the deleter has been called, from any thread, and the work queued on s by then is done. So the owner of a wrapped
// stream must not destroy it before that. The deleter waits only if the resource's free does, as a base resource's
// does and a pool's does not. It has no result, so its failure is logged with [slog.Default].
func Export[T any, P mr.Pointer](ctx context.Context, src Source[T, P], l Layout, s *mr.Stream) (*Versioned, error) {
	return export(ctx, src, l, s, newVersioned)
}

// ExportUnversioned is [Export] for a consumer that wants the older form.
func ExportUnversioned[T any, P mr.Pointer](
	ctx context.Context, src Source[T, P], l Layout, s *mr.Stream,
) (*Unversioned, error) {
	return export(ctx, src, l, s, newUnversioned)
}

func export[T any, P mr.Pointer, Form any](
	ctx context.Context, src Source[T, P], l Layout, s *mr.Stream, wrap func(description, func()) (*Form, error),
) (_ *Form, err error) {
	defer prefixError(&err)
	if src == nil {
		return nil, errors.New("there is no buffer to export")
	}
	view, err := src.Slice(0, src.Len())
	if err != nil {
		return nil, err
	}
	release, err := view.Retain(ctx, s)
	if err != nil {
		return nil, err
	}
	d, err := describeView(view, l)
	if err != nil {
		return nil, errors.Join(err, release())
	}
	tensor, err := wrap(d, func() { releaseForDeleter(release) })
	if err != nil {
		return nil, errors.Join(err, release())
	}
	return tensor, nil
}

func prefixError(err *error) {
	if *err != nil {
		*err = fmt.Errorf("dlpack: %w", *err)
	}
}

// releaseForDeleter also stops a panic in the user's adaptors or sinks, which must not cross the consumer's frames.
func releaseForDeleter(release func() error) {
	defer func() {
		if cause := recover(); cause != nil {
			logFailure(fmt.Errorf("the resource panicked: %v", cause))
		}
	}()
	logFailure(release())
}

func logFailure(err error) {
	if err != nil {
		slog.Error("dlpack: a tensor's memory could not be freed", "error", err)
	}
}

// describeView fills in what a layout leaves out, and checks that the tensor lies within the view.
func describeView[T any, P mr.Pointer](view mr.View[T, P], l Layout) (d description, err error) {
	storage := reflect.TypeFor[T]()
	if l.Type = cmp.Or(l.Type, typeOf(storage)); l.Type == (Type{}) {
		return d, fmt.Errorf("%w: DLPack has no type for %v, so the layout must give one", mr.ErrInvalidLayout, storage)
	}
	if err := l.Type.checkStorage(storage); err != nil {
		return d, err
	}
	elementSize := l.Type.bits() / 8
	length := view.Size() / elementSize
	if l.Offset < 0 || l.Offset > length {
		return d, fmt.Errorf("%w: offset %d is outside %d elements of %v",
			mr.ErrInvalidLayout, l.Offset, length, l.Type)
	}
	if l.Shape == nil {
		l.Shape = []int{length - l.Offset}
	}
	low, high, err := l.resolve()
	if err != nil {
		return d, err
	}
	if l.Offset+low < 0 || l.Offset+high > length {
		return d, fmt.Errorf("%w: shape %v with strides %v reaches [%d:%d], outside %d elements of %v",
			mr.ErrInvalidLayout, l.Shape, l.Strides, l.Offset+low, l.Offset+high, length, l.Type)
	}
	if d.Layout = l; low < high { // DLPack wants NULL for a tensor with no elements
		start := view.Ptr()
		if start == 0 {
			return d, fmt.Errorf("the buffer is %w: it was freed during the export", mr.ErrClosed)
		}
		d.first = driver.Addr(start) + driver.Addr(l.Offset*elementSize)
		if int(d.first)%l.Type.alignment() != 0 {
			return d, fmt.Errorf("%w: %#x cannot hold a %v", mr.ErrInvalidPointer, d.first, l.Type)
		}
	}
	d.device, err = locate(P(0).Kind(), view.Device())
	return d, err
}
