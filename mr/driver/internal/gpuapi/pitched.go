package gpuapi

// Both vendors may refuse a pitched copy whose rows they would copy one by one. CUDA documents that for some pitches
// within a device, and HIP checks the rows against the one mapping in which they begin. Such a refusal queues nothing,
// so the copy is halved until its parts are accepted, and a single row goes as a plain copy.

import (
	"cmp"

	"github.com/gpumr/gpumr/internal/pitched"
	"github.com/gpumr/gpumr/mr/driver"
)

// A side is the destination or the source of a pitched copy.
type side struct {
	addr     uintptr
	pageable bool
	context  *context // set on both sides of a copy that uses CUDA's calls for peers
}

// CopyPitched implements [driver.PitchedCopier].
func (d *Device) CopyPitched(dst, src driver.Addr, shape driver.Rows, s driver.Stream) error {
	return d.copyRows(side{addr: uintptr(dst)}, side{addr: uintptr(src)}, shape, s)
}

// CopyPeerPitched implements [driver.PitchedPeerCopier].
func (d *Device) CopyPeerPitched(
	dst driver.Addr, dstDevice driver.Device, src driver.Addr, srcDevice driver.Device, shape driver.Rows,
	s driver.Stream,
) error {
	to, from, err := d.peerContexts(dstDevice, srcDevice, s)
	if err != nil {
		return err
	}
	return d.copyRows(side{addr: uintptr(dst), context: to}, side{addr: uintptr(src), context: from}, shape, s)
}

func (d *Device) copyRows(dst, src side, shape driver.Rows, s driver.Stream) error {
	extent, _, err := pitched.Extents(shape)
	if err != nil || extent == 0 {
		return d.refuseShape(err)
	}
	return d.run(func(t *thread) error { return queueRows(t, dst, src, shape, s) })
}

// ReadPitched implements [driver.PitchedCopier].
func (d *Device) ReadPitched(dst []byte, src driver.Addr, shape driver.Rows) error {
	extent, _, err := pitched.Extents(shape)
	return d.transferRows(dst, extent, err, func(t *thread, host uintptr, s driver.Stream) error {
		return queueRows(t, side{addr: host, pageable: true}, side{addr: uintptr(src)}, shape, s)
	})
}

// WritePitched implements [driver.PitchedCopier].
func (d *Device) WritePitched(dst driver.Addr, src []byte, shape driver.Rows) error {
	_, extent, err := pitched.Extents(shape)
	return d.transferRows(src, extent, err, func(t *thread, host uintptr, s driver.Stream) error {
		return queueRows(t, side{addr: uintptr(dst)}, side{addr: host, pageable: true}, shape, s)
	})
}

// transferRows is transfer for a copy that may fail with some of its rows queued, which must then be waited for too.
func (d *Device) transferRows(
	memory []byte, extent int, badShape error, queue func(t *thread, host uintptr, s driver.Stream) error,
) error {
	if err := cmp.Or(badShape, pitched.CheckSlice(len(memory), extent)); err != nil {
		return d.refuseShape(err)
	}
	var queueErr error
	err := d.transfer(memory[:extent], func(t *thread, host uintptr, s driver.Stream) error {
		queueErr = queue(t, host, s)
		return nil
	})
	return cmp.Or(queueErr, err)
}

// refuseShape turns what is wrong with a shape, if anything, into the back end's error.
func (d *Device) refuseShape(err error) error {
	if err == nil {
		return nil
	}
	return d.lib.refuse("pitched copy", driver.ErrInvalidLayout, "%v", err)
}

// queueRows queues a copy whose shape is valid and not empty.
func queueRows(t *thread, dst, src side, shape driver.Rows, s driver.Stream) error {
	if shape.Height == 1 && dst.context != nil {
		return t.call(copyPeerAsync,
			dst.addr, dst.context.name(), src.addr, src.context.name(), uintptr(shape.Width), uintptr(s))
	} else if shape.Height == 1 {
		return queueCopy(t, dst.addr, src.addr, shape.Width, s)
	}
	if max(shape.DstPitch, shape.SrcPitch) <= t.context.maxPitch {
		if err := callPitched(t, dst, src, shape, s); codeOf(err) != codeInvalidValue {
			return err
		}
	}
	upper, lower := shape, shape
	upper.Height /= 2
	lower.Height -= upper.Height
	if err := queueRows(t, dst, src, upper, s); err != nil {
		return err
	}
	dst.addr += uintptr(upper.Height * shape.DstPitch)
	src.addr += uintptr(upper.Height * shape.SrcPitch)
	return queueRows(t, dst, src, lower, s)
}

func callPitched(t *thread, dst, src side, shape driver.Rows, s driver.Stream) error {
	width, height := uintptr(shape.Width), uintptr(shape.Height)
	dstPitch, srcPitch := uintptr(shape.DstPitch), uintptr(shape.SrcPitch)
	switch {
	case t.lib.copyKind:
		return t.call(copy2DKindAsync, dst.addr, dstPitch, src.addr, srcPitch, width, height, copyByAddress, uintptr(s))
	case dst.context != nil:
		t.scratch.copyPeer = copy3DPeer{
			src: src.in3D(srcPitch, height), dst: dst.in3D(dstPitch, height), width: width, height: height, depth: 1,
		}
		return t.call(copy3DPeerAsync, address(&t.scratch.copyPeer), uintptr(s))
	}
	t.scratch.copy = copy2D{src: src.in2D(srcPitch), dst: dst.in2D(dstPitch), width: width, height: height}
	return t.call(copy2DAsync, address(&t.scratch.copy), uintptr(s))
}

func (s side) in2D(pitch uintptr) side2D {
	if s.pageable {
		return side2D{memoryType: memoryTypeHost, host: s.addr, pitch: pitch}
	}
	return side2D{memoryType: memoryTypeUnified, device: s.addr, pitch: pitch}
}

func (s side) in3D(pitch, height uintptr) side3D {
	return side3D{memoryType: memoryTypeDevice, device: s.addr, context: s.context.name(), pitch: pitch, height: height}
}
