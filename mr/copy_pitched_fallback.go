package mr

import (
	"github.com/gpumr/gpumr/internal/pitched"
	"github.com/gpumr/gpumr/mr/driver"
)

// pitchedCopier returns the device's own pitched copies if it has them, and otherwise ones that go row by row.
func pitchedCopier(d driver.Device) driver.PitchedCopier {
	if copier, ok := d.(driver.PitchedCopier); ok {
		return copier
	}
	return rowByRow{d}
}

type rowByRow struct{ device driver.Device }

func (r rowByRow) CopyPitched(dst, src driver.Addr, shape driver.Rows, s driver.Stream) error {
	return pitched.EachRow(shape, func(to, from int) error {
		return r.device.Copy(dst+driver.Addr(to), src+driver.Addr(from), shape.Width, s)
	})
}

func (r rowByRow) ReadPitched(dst []byte, src driver.Addr, shape driver.Rows) error {
	return pitched.EachRow(shape, func(to, from int) error {
		return r.device.Read(dst[to:][:shape.Width], src+driver.Addr(from))
	})
}

func (r rowByRow) WritePitched(dst driver.Addr, src []byte, shape driver.Rows) error {
	return pitched.EachRow(shape, func(to, from int) error {
		return r.device.Write(dst+driver.Addr(to), src[from:][:shape.Width])
	})
}

// copyBetweenDevices queues the copy on a stream of lead: in one call if its driver can, and otherwise row by row.
func (x pitchedAccess) copyBetweenDevices(lead *Device, on driver.Stream) error {
	dst, src := x.dst, x.src
	if copier, ok := lead.driver.(driver.PitchedPeerCopier); ok {
		return copier.CopyPeerPitched(dst.addr, dst.dev.driver, src.addr, src.dev.driver, x.shape, on)
	}
	linker, err := feature[driver.PeerLinker](lead, "copies between devices")
	if err != nil {
		return err
	}
	return pitched.EachRow(x.shape, func(to, from int) error {
		return linker.CopyPeer(
			dst.addr+driver.Addr(to), dst.dev.driver, src.addr+driver.Addr(from), src.dev.driver, x.shape.Width, on)
	})
}
