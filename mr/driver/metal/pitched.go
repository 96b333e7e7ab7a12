package metal

// A blit between buffers has one dimension, so a pitched copy is one dispatch of a kernel.

import (
	"cmp"

	"github.com/gpumr/gpumr/internal/pitched"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

// A rowsJob is the argument of the kernel copy_rows, laid out as in its source.
type rowsJob struct{ dst, src, dstPitch, srcPitch, width, height, unit, lanes, stride int }

func (d *device) CopyPitched(dst, src driver.Addr, shape driver.Rows, on driver.Stream) error {
	dstExtent, srcExtent, err := pitched.Extents(shape)
	if err != nil {
		return fail("Copy", driver.ErrInvalidLayout, "%v", err)
	}
	return d.submit(opCopy, on, dst, dstExtent, func(b *batch, to place) error {
		from, err := d.buffers.find("Copy", src, srcExtent)
		if err != nil {
			return err
		}
		if pitched.Overlap(dst, src, shape) {
			return fail("Copy", driver.ErrInvalidPointer, "the rows at %#x overlap those at %#x", dst, src)
		}
		return d.encodeRows(b, to, from, shape)
	})
}

// encodeRows encodes a copy whose shape is valid and not empty, with at most commandLimit bytes in each command.
func (d *device) encodeRows(b *batch, to, from place, shape driver.Rows) error {
	return inBands(shape, commandLimit, func(dst, src int, band driver.Rows) error {
		if band.Height == 1 {
			return d.encodeCopy(b, to.plus(dst), from.plus(src), band.Width)
		}
		j := rowsJob{
			dst: to.offset + dst, src: from.offset + src, dstPitch: band.DstPitch, srcPitch: band.SrcPitch,
			width: band.Width, height: band.Height, unit: 1,
		}
		if (j.dst|j.src|j.dstPitch|j.srcPitch|j.width)%word == 0 {
			j.unit = word
		}
		const mostThreads = maxGroups * groupThreads
		j.lanes = min(j.width/j.unit, mostThreads)
		j.stride = min(j.height, mostThreads/j.lanes)
		groups := groupsFor(j.lanes * j.stride)
		return d.encodeKernel(b, "copy_rows", raw.Bytes([]rowsJob{j}), groups, to.buffer, from.buffer)
	})
}

// inBands cuts a copy into bands of whole rows, and gives each to visit with its offsets. A band has at most limit
// bytes, unless it is one row.
func inBands(shape driver.Rows, limit int, visit func(dst, src int, band driver.Rows) error) error {
	band, most := shape, max(limit/shape.Width, 1)
	for row := 0; row < shape.Height; row += most {
		band.Height = min(most, shape.Height-row)
		if err := visit(row*shape.DstPitch, row*shape.SrcPitch, band); err != nil {
			return err
		}
	}
	return nil
}

func (d *device) ReadPitched(dst []byte, src driver.Addr, shape driver.Rows) error {
	const call = "Read"
	hostExtent, extent, err := pitched.Extents(shape)
	visible, err := d.checkTransfer(call, src, extent, cmp.Or(err, pitched.CheckSlice(len(dst), hostExtent)))
	switch {
	case err != nil || extent == 0:
		return err
	case visible:
		pitched.Copy(dst, raw.Slice[byte](src, extent), shape)
		return nil
	case shape.Width > stagingLimit:
		return pitched.EachRow(shape, func(to, from int) error {
			return d.Read(dst[to:][:shape.Width], src+driver.Addr(from))
		})
	}
	return d.withStaging(call, src, shape.Width*shape.Height, func(staging place, window []byte) error {
		return inBands(shape, len(window), func(to, from int, band driver.Rows) error {
			in, out := throughStaging(band)
			_, size, _ := pitched.Extents(in)
			err := d.runNow(call, src+driver.Addr(from), size, func(b *batch, at place) error {
				return d.encodeRows(b, staging, at, in)
			})
			if err == nil {
				pitched.Copy(dst[to:], window, out)
			}
			return err
		})
	})
}

func (d *device) WritePitched(dst driver.Addr, src []byte, shape driver.Rows) error {
	const call = "Write"
	extent, hostExtent, err := pitched.Extents(shape)
	visible, err := d.checkTransfer(call, dst, extent, cmp.Or(err, pitched.CheckSlice(len(src), hostExtent)))
	switch {
	case err != nil || extent == 0:
		return err
	case visible:
		pitched.Copy(raw.Slice[byte](dst, extent), src, shape)
		return nil
	case shape.Width > stagingLimit:
		return pitched.EachRow(shape, func(to, from int) error {
			return d.Write(dst+driver.Addr(to), src[from:][:shape.Width])
		})
	}
	return d.withStaging(call, dst, shape.Width*shape.Height, func(staging place, window []byte) error {
		return inBands(shape, len(window), func(to, from int, band driver.Rows) error {
			in, out := throughStaging(band)
			size, _, _ := pitched.Extents(out)
			pitched.Copy(window, src[from:], in)
			return d.runNow(call, dst+driver.Addr(to), size, func(b *batch, at place) error {
				return d.encodeRows(b, at, staging, out)
			})
		})
	})
}

// throughStaging returns the shapes of a copy into the staging buffer and out of it. Rows have no padding there.
func throughStaging(shape driver.Rows) (in, out driver.Rows) {
	in, out = shape, shape
	in.DstPitch, out.SrcPitch = shape.Width, shape.Width
	return in, out
}
