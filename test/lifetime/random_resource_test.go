package lifetime

// One stack may hold resources of several pointer types. These interfaces hide the type from the model.

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/ipc"
	"github.com/gpumr/gpumr/mr/transfer"
)

// A memory is what buffers and views of bytes have in common.
type memory interface {
	At(ctx context.Context, i int, s *mr.Stream) (byte, error)
	Download(ctx context.Context, dst []byte, s *mr.Stream) error
	Upload(ctx context.Context, src []byte, s *mr.Stream) error
	Fill(value byte, s *mr.Stream) error
	UseOn(s *mr.Stream) error
}

// A buffer is an mr.Buffer of bytes.
type buffer interface {
	memory
	Append(ctx context.Context, values []byte, s *mr.Stream) error
	Cap() int
	Len() int
	Free() error
	FreeOn(s *mr.Stream) error
	Reserve(ctx context.Context, n int, s *mr.Stream) error
	Resize(ctx context.Context, n int, s *mr.Stream) error
	Retain(ctx context.Context, s *mr.Stream) (release func() error, err error)
	ShrinkToFit(ctx context.Context, s *mr.Stream) error
}

// A resource is an mr.MemoryResource, with the generic functions that the test calls on it and on its memory.
type resource interface {
	kind() mr.Kind
	makeBuffer(size int, s *mr.Stream) (buffer, error)
	makeGrowable(l mr.Layout, s *mr.Stream) (buffer, error)
	allocate(l mr.Layout, s *mr.Stream) (uintptr, error)
	deallocate(addr uintptr, l mr.Layout, s *mr.Stream) error
	trim() error
	export(addr uintptr, s *mr.Stream) (*ipc.Exported, error)
	addressOf(b buffer) uintptr
	view(dev *mr.Device, addr uintptr, size int) memory
	copyTo(dst mr.View[byte, device.Ptr], src memory, s *mr.Stream) error
	copyRowsTo(dst mr.View[byte, device.Ptr], src memory, s *mr.Stream) error
	uploadRows(dst memory, src []byte, s *mr.Stream) error
	load(dst memory, src []byte, s *mr.Stream) error
}

// A typed is the resource for one pointer type.
type typed[P mr.Pointer] struct{ r mr.MemoryResource[P] }

func (typed[P]) kind() mr.Kind { return P(0).Kind() }

func (t typed[P]) makeBuffer(size int, s *mr.Stream) (buffer, error) {
	return mr.Make[byte](t.r, size, s)
}

func (t typed[P]) makeGrowable(l mr.Layout, s *mr.Stream) (buffer, error) {
	return mr.MakeGrowable[byte](context.Background(), t.r, l.Size, l.Room, s)
}

func (t typed[P]) allocate(l mr.Layout, s *mr.Stream) (uintptr, error) {
	p, err := t.r.Allocate(l, s)
	return uintptr(p), err
}

func (t typed[P]) deallocate(addr uintptr, l mr.Layout, s *mr.Stream) error {
	return t.r.Deallocate(P(addr), l, s)
}

func (t typed[P]) trim() error { return mr.Trim(context.Background(), t.r, 0) }

func (t typed[P]) export(addr uintptr, s *mr.Stream) (*ipc.Exported, error) {
	r, ok := t.r.(mr.MemoryResource[device.Ptr])
	if !ok {
		return nil, fmt.Errorf("%w: only device memory can be exported", mr.ErrUnsupported)
	}
	return ipc.Export(r, device.Ptr(addr), s)
}

func (typed[P]) addressOf(b buffer) uintptr { return uintptr(b.(*mr.Buffer[byte, P]).Ptr()) }

func (typed[P]) view(dev *mr.Device, addr uintptr, size int) memory {
	return must.Get(mr.ViewOf[byte](dev, P(addr), size))
}

func (typed[P]) copyTo(dst mr.View[byte, device.Ptr], src memory, s *mr.Stream) error {
	return mr.Copy(dst, src.(mr.Range[byte, P]), s)
}

// columns cuts size bytes, a multiple of 4, into a left and a right part of four rows.
func columns[P mr.Pointer](r mr.Range[byte, P], size int) [2]mr.Pitched[byte, P] {
	pitch := size / 4
	whole := must.Get(mr.PitchedOf(r, pitch, 4, pitch))
	return [2]mr.Pitched[byte, P]{must.Get(whole.Crop(0, 0, 1, 4)), must.Get(whole.Crop(1, 0, pitch-1, 4))}
}

func (typed[P]) copyRowsTo(dst mr.View[byte, device.Ptr], src memory, s *mr.Stream) error {
	to, from := columns(dst, dst.Len()), columns(src.(mr.Range[byte, P]), dst.Len())
	if err := mr.CopyPitched(to[0], from[0], s); err != nil {
		return err
	}
	return mr.CopyPitched(to[1], from[1], s)
}

func (typed[P]) uploadRows(dst memory, src []byte, s *mr.Stream) (err error) {
	for _, part := range columns(dst.(mr.Range[byte, P]), len(src)) {
		err = errors.Join(err, part.Upload(context.Background(), src, part.Width(), s))
	}
	return err
}

func (typed[P]) load(dst memory, src []byte, s *mr.Stream) error {
	return transfer.Load(context.Background(), dst.(mr.Range[byte, P]), bytes.NewReader(src), 0, s, transfer.Options{})
}

// A passThrough is an adaptor as a user would write it: it has the two methods and Upstream, and nothing else.
type passThrough[P mr.Pointer] struct{ upstream mr.MemoryResource[P] }

func (a passThrough[P]) Upstream() mr.MemoryResource[P] { return a.upstream }

func (a passThrough[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	return a.upstream.Allocate(l, s)
}

func (a passThrough[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return a.upstream.Deallocate(p, l, s)
}
