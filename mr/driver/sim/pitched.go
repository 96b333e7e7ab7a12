package sim

// A pitched copy is one piece of work with an operand for each row, so every check sees the rows and not the padding.

import (
	"github.com/gpumr/gpumr/internal/pitched"
	"github.com/gpumr/gpumr/mr/driver"
)

func (d *device) CopyPitched(dst, src driver.Addr, shape driver.Rows, on driver.Stream) error {
	return d.onStream(CallCopyPitched, shape.Width*shape.Height, on, func(s *stream) error {
		return d.gpu.copyRows(s, dst, src, d.physical, d.physical, shape)
	})
}

func (d *device) CopyPeerPitched(
	dst driver.Addr, dstDevice driver.Device, src driver.Addr, srcDevice driver.Device, shape driver.Rows,
	on driver.Stream,
) error {
	return d.onStream(CallCopyPeerPitched, shape.Width*shape.Height, on, func(s *stream) error {
		dstPhysical, err := d.deviceHolding(dst, dstDevice)
		if err != nil {
			return err
		}
		srcPhysical, err := d.deviceHolding(src, srcDevice)
		if err != nil {
			return err
		}
		return d.gpu.copyRows(s, dst, src, dstPhysical, srcPhysical, shape)
	})
}

func (g *GPU) copyRows(
	s *stream, dst, src driver.Addr, dstPhysical, srcPhysical *physicalDevice, shape driver.Rows,
) error {
	dstExtent, srcExtent, err := pitched.Extents(shape)
	if err != nil {
		return g.misuse(driver.ErrInvalidLayout, "%v", err)
	}
	read, err := g.rowsOf(operand{Range: Range{src, srcExtent}, by: srcPhysical}, shape.Width, shape.SrcPitch)
	if err != nil {
		return err
	}
	written, err := g.rowsOf(
		operand{Range: Range{dst, dstExtent}, by: dstPhysical, writes: true}, shape.Width, shape.DstPitch)
	if err != nil {
		return err
	}
	if pitched.Overlap(dst, src, shape) {
		return g.misuse(driver.ErrInvalidPointer, "the rows at %#x and at %#x overlap", dst, src)
	}
	rows := len(read)
	return g.submit(s, func(v []view) {
		g.touch(func() {
			for row := range rows {
				v[rows+row].copyFrom(v[row])
			}
		})
	}, append(read, written...)...)
}

// rowsOf cuts the whole extent of one side of a copy into its rows. As on real drivers, the extent must lie in one
// allocation, or in mappings that have no gap.
func (g *GPU) rowsOf(whole operand, width, pitch int) (rows []operand, err error) {
	whole.copied, whole.row, whole.pad = true, true, pitch-width
	if _, err := g.resolve(whole); err != nil {
		return nil, err
	}
	for at, row := 0, whole; at < whole.Size; at += pitch {
		row.Range = Range{whole.Addr + driver.Addr(at), width}
		rows = append(rows, row)
	}
	return rows, nil
}

func (d *device) ReadPitched(dst []byte, src driver.Addr, shape driver.Rows) error {
	return d.transferRows(CallReadPitched, dst, src, shape, view.read)
}

func (d *device) WritePitched(dst driver.Addr, src []byte, shape driver.Rows) error {
	return d.transferRows(CallWritePitched, src, dst, shape, view.write)
}

func (d *device) transferRows(c Call, host []byte, addr driver.Addr, shape driver.Rows, move func(view, []byte)) error {
	return d.serve(c, shape.Width*shape.Height, func() error {
		g, writes := d.gpu, c == CallWritePitched
		if writes {
			shape.DstPitch, shape.SrcPitch = shape.SrcPitch, shape.DstPitch // so the host's side is always Dst
		}
		hostExtent, extent, err := pitched.Extents(shape)
		if err == nil {
			err = pitched.CheckSlice(len(host), hostExtent)
		}
		if err != nil {
			return g.misuse(driver.ErrInvalidLayout, "%v", err)
		}
		whole := operand{Range: Range{addr, extent}, by: d.physical, writes: writes}
		rows, err := g.rowsOf(whole, shape.Width, shape.SrcPitch)
		if err != nil {
			return err
		}
		views, err := g.useOnHost(rows...)
		for row, v := range views {
			move(v, host[row*shape.DstPitch:][:shape.Width])
		}
		return err
	})
}
