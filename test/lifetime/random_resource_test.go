package lifetime

// One stack may hold resources of several pointer types. These interfaces hide the type from the model.

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/ipc"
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
	Cap() int
	Free() error
	FreeOn(s *mr.Stream) error
	Reserve(ctx context.Context, n int, s *mr.Stream) error
	Resize(ctx context.Context, n int, s *mr.Stream) error
	ShrinkToFit(ctx context.Context, s *mr.Stream) error
}

// A resource is an mr.MemoryResource, with the generic functions that the test calls on it and on its memory.
type resource interface {
	kind() mr.Kind
	makeBuffer(size int, s *mr.Stream) (buffer, error)
	allocate(l mr.Layout, s *mr.Stream) (uintptr, error)
	deallocate(addr uintptr, l mr.Layout, s *mr.Stream) error
	trim() error
	export(addr uintptr, s *mr.Stream) (*ipc.Exported, error)
	addressOf(b buffer) uintptr
	view(dev *mr.Device, addr uintptr, size int) memory
	copyTo(dst mr.View[byte, device.Ptr], src memory, s *mr.Stream) error
}

// A typed is the resource for one pointer type.
type typed[P mr.Pointer] struct{ r mr.MemoryResource[P] }

func (typed[P]) kind() mr.Kind { return P(0).Kind() }

func (t typed[P]) makeBuffer(size int, s *mr.Stream) (buffer, error) {
	return mr.Make[byte](t.r, size, s)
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

// A passThrough is an adaptor as a user would write it: it has the two methods and Upstream, and nothing else.
type passThrough[P mr.Pointer] struct{ upstream mr.MemoryResource[P] }

func (a passThrough[P]) Upstream() mr.MemoryResource[P] { return a.upstream }

func (a passThrough[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	return a.upstream.Allocate(l, s)
}

func (a passThrough[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return a.upstream.Deallocate(p, l, s)
}
