package mr

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumr/gpumr/internal/pitched"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Pitched is a view of rows with padding between them, such as an image, or a block of a matrix. Its copies take one
// driver call, and neither read nor write the padding. The zero Pitched is empty.
type Pitched[T any, P Pointer] struct {
	view                 View[T, P] // from the start of the first row to the end of the last
	width, height, pitch int
}

// PitchedOf returns the start of r as height rows of width elements. Each row begins pitch elements after the one
// before it. The last row needs no padding.
func PitchedOf[T any, P Pointer](r Range[T, P], width, height, pitch int) (Pitched[T, P], error) {
	whole := viewOf(r)
	extent, err := extentWithin(whole.len, width, height, pitch)
	if err != nil {
		return Pitched[T, P]{}, err
	}
	view, err := whole.Slice(0, extent)
	return Pitched[T, P]{view, width, height, pitch}, err
}

// extentWithin returns how many elements some rows reach over, or an error if that is more than length.
func extentWithin(length, width, height, pitch int) (int, error) {
	extent, ok := pitched.Extent(width, height, pitch)
	switch {
	case width < 0 || height < 0:
		return 0, fmt.Errorf("%w: there cannot be %d rows of %d elements", ErrInvalidLayout, height, width)
	case pitch < width:
		return 0, fmt.Errorf("%w: pitch %d is less than the width, %d", ErrInvalidLayout, pitch, width)
	case !ok || extent > length:
		return 0, fmt.Errorf("%w: %d rows of %d at pitch %d do not fit in %d elements",
			ErrInvalidLayout, height, width, pitch, length)
	}
	return extent, nil
}

// Width returns the number of elements in a row.
func (p Pitched[T, P]) Width() int { return p.width }

// Height returns the number of rows.
func (p Pitched[T, P]) Height() int { return p.height }

// Pitch returns the number of elements from the start of one row to the start of the next.
func (p Pitched[T, P]) Pitch() int { return p.pitch }

// View returns all from the start of the first row to the end of the last, for the pointer and the uses of a kernel.
func (p Pitched[T, P]) View() View[T, P] { return p.view }

// Crop returns height rows of width elements, from column x of row y on.
func (p Pitched[T, P]) Crop(x, y, width, height int) (Pitched[T, P], error) {
	if min(x, y, width, height) < 0 || width > p.width-x || height > p.height-y {
		return Pitched[T, P]{}, fmt.Errorf("%w: %d by %d elements at (%d, %d) are outside %d by %d",
			ErrInvalidLayout, width, height, x, y, p.width, p.height)
	}
	rest := p.view
	if width > 0 && height > 0 {
		rest, _ = rest.Slice(y*p.pitch+x, rest.len) // the bounds are right, and PitchedOf reports a freed buffer
	}
	return PitchedOf(rest, width, height, p.pitch)
}

// CopyPitched is [Copy] for rows. The two sides have the same width and height, and any pitches. They may lie in one
// buffer, as long as no row of one overlaps a row of the other.
func CopyPitched[T any, D, S Pointer](dst Pitched[T, D], src Pitched[T, S], s *Stream) error {
	if dst.width != src.width || dst.height != src.height {
		return fmt.Errorf("%w: cannot copy %d by %d elements into %d by %d",
			ErrInvalidLayout, src.width, src.height, dst.width, dst.height)
	}
	shape, contiguous := dst.shape(dst.pitch, src.pitch)
	if contiguous {
		return Copy(dst.view, src.view, s)
	}
	return pitchedAccess{dst.view.region(), src.view.region(), shape}.copy(s)
}

// Upload is [View.Upload] for rows that begin every pitch elements of src, such as the Pix and Stride of an image.RGBA.
// The slice may go on after the last row.
func (p Pitched[T, P]) Upload(ctx context.Context, src []T, pitch int, s *Stream) error {
	extent, err := extentWithin(len(src), p.width, p.height, pitch)
	if err != nil {
		return err
	}
	shape, contiguous := p.shape(p.pitch, pitch)
	if contiguous {
		return p.view.Upload(ctx, src[:extent], s)
	}
	return pitchedAccess{dst: p.view.region().through(s.Device()), shape: shape}.write(ctx, raw.Bytes(src), s)
}

// Download is [View.Download] into rows that begin every pitch elements of dst. The rest of dst stays as it is.
func (p Pitched[T, P]) Download(ctx context.Context, dst []T, pitch int, s *Stream) error {
	extent, err := extentWithin(len(dst), p.width, p.height, pitch)
	if err != nil {
		return err
	}
	shape, contiguous := p.shape(pitch, p.pitch)
	if contiguous {
		return p.view.Download(ctx, dst[:extent], s)
	}
	return pitchedAccess{src: p.view.region().through(s.Device()), shape: shape}.read(ctx, raw.Bytes(dst), s)
}

// shape returns in bytes a copy of p's rows between two pitches, unless a plain copy does the same. With two rows or
// more a pitch lies within its memory, so it cannot overflow.
func (p Pitched[T, P]) shape(dstPitch, srcPitch int) (shape driver.Rows, contiguous bool) {
	size := sizeOf[T]()
	if size == 0 {
		return driver.Rows{}, false // the two sides may differ in length, which a plain copy would refuse
	}
	if p.width == 0 || p.height <= 1 || dstPitch == p.width && srcPitch == p.width {
		return driver.Rows{}, true
	}
	shape = driver.Rows{Width: p.width * size, Height: p.height, DstPitch: dstPitch * size, SrcPitch: srcPitch * size}
	return shape, false
}

// A pitchedAccess is an [access] to rows. A region reaches from its first row to its last, or is zero for a Go slice.
type pitchedAccess struct {
	dst, src region
	shape    driver.Rows
}

// row returns one row of a region. The zero region has only itself.
func (x pitchedAccess) row(r region, offset int) region {
	if r.size > 0 {
		r.addr, r.size = r.addr+driver.Addr(offset), x.shape.Width
	}
	return r
}

// run has perform carry out the copy as an access to the last row of each side, which reaches as far into its buffer
// as all of them do. The other rows matter only to the account of the bytes that graphs overwrite, in which the padding
// must count as neither read nor written.
func (x pitchedAccess) run(s *Stream, perform func(access) error) error {
	last := access{x.row(x.dst, x.dst.size-x.shape.Width), x.row(x.src, x.src.size-x.shape.Width)}
	if err := last.check(); err != nil {
		return err
	}
	eachRow := func(r region, visit func(dst, src int) error) error {
		if r.owner.sharedUsage() == nil {
			return nil
		}
		last.lock()
		defer last.unlock()
		return pitched.EachRow(x.shape, visit)
	}
	if err := eachRow(x.src, func(_, src int) error { return x.row(x.src, src).checkReadable(s) }); err != nil {
		return err
	}
	if err := perform(last); err != nil {
		return err
	}
	return eachRow(x.dst, func(dst, _ int) error {
		x.row(x.dst, dst).noteWritten(s)
		return nil
	})
}

// read copies the source's rows to the host.
func (x pitchedAccess) read(ctx context.Context, dst []byte, s *Stream) error {
	direct := func() { pitched.Copy(dst, x.src.bytes(), x.shape) }
	return x.run(s, func(last access) error {
		return last.onHost(ctx, x.src, s, direct, func(d driver.Device) error {
			return pitchedCopier(d).ReadPitched(dst, x.src.addr, x.shape)
		})
	})
}

// write copies from the host to the destination's rows.
func (x pitchedAccess) write(ctx context.Context, src []byte, s *Stream) error {
	direct := func() { pitched.Copy(x.dst.bytes(), src, x.shape) }
	return x.run(s, func(last access) error {
		return last.onHost(ctx, x.dst, s, direct, func(d driver.Device) error {
			return pitchedCopier(d).WritePitched(x.dst.addr, src, x.shape)
		})
	})
}

func (x pitchedAccess) copy(s *Stream) error {
	x.dst, x.src = x.dst.through(cmp.Or(s.Device(), x.src.dev)), x.src.through(cmp.Or(s.Device(), x.dst.dev))
	dst, src := x.dst, x.src
	if err := (access{dst, src}).check(); err != nil || dst.size == 0 {
		return err
	}
	switch {
	case dst.dev != nil && src.dev != nil && dst.dev.backend != src.dev.backend:
		return fmt.Errorf("%w: cannot copy from %v to %v; go through a Go slice", ErrWrongDevice, src.dev, dst.dev)
	case pitched.Overlap(dst.addr, src.addr, x.shape):
		return fmt.Errorf("%w: the rows of the source and of the destination overlap", ErrInvalidLayout)
	case src.onlyOnHost():
		return x.write(context.Background(), src.bytes(), s)
	case dst.onlyOnHost():
		return x.read(context.Background(), dst.bytes(), s)
	}
	lead, other := dst, src // as in copyRegion
	if src.kind == DeviceMemory && (dst.kind != DeviceMemory || src.dev.Same(s.Device())) {
		lead, other = src, dst
	}
	return x.run(s, func(last access) error {
		return last.onStream(lead, s, func(d driver.Device, on driver.Stream) error {
			if other.kind != DeviceMemory || other.dev == nil || lead.dev == nil || other.dev.Same(lead.dev) {
				return pitchedCopier(d).CopyPitched(dst.addr, src.addr, x.shape, on)
			}
			return x.copyBetweenDevices(lead.dev, on)
		})
	})
}
