package metal

import (
	"slices"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/objc"
)

// stagingLimit bounds the shared buffer through which Go memory reaches a private one.
const stagingLimit = 16 << 20

func (d *device) Read(dst []byte, src driver.Addr) error { return d.transfer("Read", dst, src, false) }

func (d *device) Write(dst driver.Addr, src []byte) error { return d.transfer("Write", src, dst, true) }

func (d *device) transfer(call string, host []byte, addr driver.Addr, write bool) error {
	visible, err := d.checkTransfer(call, addr, len(host), nil)
	switch {
	case err != nil || len(host) == 0:
		return err
	case !visible:
		return d.stage(call, host, addr, write)
	case write:
		copy(raw.Slice[byte](addr, len(host)), host)
	default:
		copy(host, raw.Slice[byte](addr, len(host)))
	}
	return nil
}

// checkTransfer refuses a bad shape, or a range that is not in one buffer. It reports whether the CPU can touch that.
func (d *device) checkTransfer(call string, addr driver.Addr, size int, badShape error) (visible bool, err error) {
	if badShape != nil {
		return false, fail(call, driver.ErrInvalidLayout, "%v", badShape)
	}
	if size == 0 {
		return false, nil
	}
	err = d.working(call, func() error {
		at, err := d.buffers.find(call, addr, size)
		visible = err == nil && at.kind.HostVisible()
		return err
	})
	return visible, err
}

// stage moves bytes between Go memory and a private buffer.
func (d *device) stage(call string, host []byte, addr driver.Addr, write bool) error {
	return d.withStaging(call, addr, len(host), func(staging place, window []byte) error {
		for part := range slices.Chunk(host, len(window)) {
			if write {
				copy(window, part)
			}
			err := d.runNow(call, addr, len(part), func(b *batch, at place) error {
				if write {
					return d.encodeCopy(b, at, staging, len(part))
				}
				return d.encodeCopy(b, staging, at, len(part))
			})
			if err != nil {
				return err
			}
			if !write {
				copy(part, window)
			}
			addr += driver.Addr(len(part))
		}
		return nil
	})
}

// withStaging lends f a shared buffer for a transfer of size bytes at addr, or of stagingLimit at a time. The buffer is
// exempt from the memory fraction, so that results can be read from a full device.
func (d *device) withStaging(
	call string, addr driver.Addr, size int, f func(staging place, window []byte) error,
) error {
	d.transferMu.Lock()
	defer d.transferMu.Unlock()
	defer d.objc.Push().Pop()

	staging := place{offset: int(addr % word)} // the same remainder on both sides lets a blit do the bulk
	err := d.working(call, func() (err error) {
		staging.buffer, err = d.newBuffer(driver.PinnedMemory, staging.offset+min(size, stagingLimit), storageShared)
		return err
	})
	if err != nil {
		return err
	}
	defer staging.object.Release()
	return f(staging, raw.Slice[byte](staging.object.Send("contents"), staging.size)[staging.offset:])
}

// runNow runs what encode makes of a range on the transfer stream, and waits. Nothing else is on that stream and it
// waits for no other, so the batch is committed at once.
func (d *device) runNow(call string, addr driver.Addr, size int, encode func(*batch, place) error) error {
	var commands objc.Object
	err := d.working(call, func() error {
		at, err := d.buffers.find(call, addr, size)
		if err == nil && d.transfers == nil {
			d.transfers, err = d.newStream()
		}
		if err != nil {
			return err
		}
		b, err := d.openBatch(d.transfers)
		if err != nil {
			return err
		}
		if err := encode(b, at); err != nil {
			d.transfers.open = nil
			b.release()
			return err
		}
		commands = b.object.Retain()
		d.seal(d.transfers)
		return nil
	})
	if err != nil {
		return err
	}
	commands.Send("waitUntilCompleted")
	commands.Release()
	return d.locked(call, func() error {
		d.reap(d.transfers)
		return d.lost
	})
}
