package mr

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

// Copy queues a copy on s between two ranges of equal length that do not overlap. They may be of any kinds, and on
// different devices of one back end. With a nil stream, or plain host memory, it returns when the copy is done.
func Copy[T any, D, S Pointer](dst Range[T, D], src Range[T, S], s *Stream) error {
	to, from := viewOf(dst), viewOf(src)
	if err := sameLength(to.len, from.len); err != nil {
		return err
	}
	return copyRegion(to.region(), from.region(), s)
}

// Upload copies a Go slice of equal length into the view, after the work queued on s, and returns when that is done.
// For a copy that does not wait, use [Copy] from pinned memory.
func (v View[T, P]) Upload(ctx context.Context, src []T, s *Stream) error {
	if err := sameLength(v.len, len(src)); err != nil {
		return err
	}
	return v.region().write(ctx, raw.Bytes(src), s)
}

// Download copies the view into a Go slice of equal length, after the work queued on s, and returns when that is done.
func (v View[T, P]) Download(ctx context.Context, dst []T, s *Stream) error {
	if err := sameLength(len(dst), v.len); err != nil {
		return err
	}
	return v.region().read(ctx, raw.Bytes(dst), s)
}

// At downloads one element.
func (v View[T, P]) At(ctx context.Context, i int, s *Stream) (T, error) {
	element := make([]T, 1)
	one, err := v.Slice(i, i+1)
	if err == nil {
		err = one.Download(ctx, element, s)
	}
	return element[0], err
}

func sameLength(dst, src int) error {
	if dst != src {
		return fmt.Errorf("%w: cannot copy %d elements into %d", ErrInvalidLayout, src, dst)
	}
	return nil
}

// A region is a view without its types.
type region struct {
	addr  driver.Addr
	size  int
	kind  Kind
	dev   *Device
	owner *allocation
}

func (r region) bytes() []byte { return raw.Slice[byte](r.addr, r.size) }

func (r region) read(ctx context.Context, dst []byte, s *Stream) error {
	return r.fromHost(ctx, s,
		func() { copy(dst, r.bytes()) },
		func(d driver.Device) error { return d.Read(dst, r.addr) })
}

func (r region) write(ctx context.Context, src []byte, s *Stream) error {
	return r.fromHost(ctx, s,
		func() { copy(r.bytes(), src) },
		func(d driver.Device) error { return d.Write(r.addr, src) })
}

// fromHost waits for s and then touches the region. Waiting first keeps the long part cancellable: a queued copy
// could not be abandoned while it still points to Go memory.
func (r region) fromHost(ctx context.Context, s *Stream, direct func(), throughDriver func(driver.Device) error) error {
	if err := r.owner.check(); err != nil || r.size == 0 {
		return err
	}
	if err := r.dev.Accepts(r.kind, s); err != nil {
		return err
	}
	if err := s.Synchronize(ctx); err != nil {
		return err
	}
	if err := r.owner.check(); err != nil {
		return err
	}
	if r.onlyOnHost() {
		direct()
		return nil
	}
	dev := cmp.Or(r.dev, s.Device())
	return dev.use(func() error { return throughDriver(dev.driver) })
}

// onlyOnHost reports whether the CPU can touch the region and no driver is known to.
func (r region) onlyOnHost() bool {
	return r.kind == HostMemory || r.dev == nil && r.kind.HostVisible()
}

func copyRegion(dst, src region, s *Stream) error {
	if err := cmp.Or(dst.owner.check(), src.owner.check()); err != nil || dst.size == 0 {
		return err
	}
	sameSpace := dst.dev == nil || src.dev == nil || dst.dev.backend == src.dev.backend
	switch {
	case !sameSpace:
		return fmt.Errorf("%w: cannot copy from %v to %v; go through a Go slice", ErrWrongDevice, src.dev, dst.dev)
	case dst.addr < src.addr+driver.Addr(src.size) && src.addr < dst.addr+driver.Addr(dst.size):
		return fmt.Errorf("%w: the source and the destination of a copy overlap", ErrInvalidLayout)
	case src.onlyOnHost():
		return dst.write(context.Background(), src.bytes(), s)
	case dst.onlyOnHost():
		return src.read(context.Background(), dst.bytes(), s)
	}
	// The stream belongs to the device memory's device; between two devices, to either.
	lead, other := dst, src
	if src.kind == DeviceMemory && (dst.kind != DeviceMemory || src.dev.Same(s.Device())) {
		lead, other = src, dst
	}
	return lead.queue(s, other.owner, func(d driver.Device, on driver.Stream) error {
		if other.kind != DeviceMemory || other.dev == nil || lead.dev == nil || other.dev.Same(lead.dev) {
			return d.Copy(dst.addr, src.addr, dst.size, on)
		}
		linker, err := feature[driver.PeerLinker](lead.dev, "copies between devices")
		if err != nil {
			return err
		}
		return linker.CopyPeer(dst.addr, dst.dev.driver, src.addr, src.dev.driver, dst.size, on)
	})
}

// queue puts work on s that uses the region and, if it is not nil, another allocation.
// For the nil stream it makes one, and waits.
func (r region) queue(s *Stream, also *allocation, work func(driver.Device, driver.Stream) error) error {
	if s == nil {
		private, err := r.dev.NewStream()
		if err != nil {
			return err
		}
		defer private.close(true)
		err = r.queue(private, also, work)
		// The caller cannot wait for this stream, and takes the work to be over, so a passing fault needs a second try.
		if private.Synchronize(context.Background()) != nil {
			err = errors.Join(err, private.Synchronize(context.Background()))
		}
		return err
	}
	if err := r.dev.Accepts(r.kind, s); err != nil {
		return err
	}
	err := s.enqueue(func() error { return work(s.dev.driver, s.handle) })
	if errors.Is(err, ErrClosed) {
		return err
	}
	// Even after an error: part of the work may be queued.
	return errors.Join(err, r.owner.note(s), also.note(s))
}
