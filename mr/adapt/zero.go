package adapt

import (
	"fmt"

	"github.com/gpumr/gpumr/mr"
)

// Zero clears every block as it is handed out, so that no caller sees another's bytes. Put it above the pool: below, it
// clears only new chunks. The bytes that a block gains in place are cleared too.
//
// Device memory is cleared by work queued on the stream, and so is that of a pool with the Scratch option. Other memory
// that the CPU can touch is cleared before Allocate returns. Where the CPU and the GPU cannot use managed memory at
// once, the driver does that, and waits for no stream.
func Zero[P mr.Pointer](r mr.MemoryResource[P]) mr.MemoryResource[P] {
	return &zeroed[P]{passThrough[P]{orMissing(r)}, newFiller(r)}
}

type zeroed[P mr.Pointer] struct {
	passThrough[P]
	filler[P]
}

func (z *zeroed[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	ticket := ticketIf(z.properties.Owned(), z.MemoryResource)
	p, err := z.MemoryResource.Allocate(l, s)
	if err != nil || l.Empty() {
		return p, err
	}
	if err := ticket.ClaimWith(p, keepWhileFilling); err != nil {
		return 0, err
	}
	if err = z.fill(p, l.Size, 0, s); err == nil {
		err = ticket.Claim(z, p, l, s)
	}
	if err != nil {
		return 0, rollBack(err, z.MemoryResource, p, l, s)
	}
	return p, nil
}

func (z *zeroed[P]) Resize(c mr.Resizing[P]) error {
	if err := c.PassTo(z.MemoryResource); err != nil || c.Change() <= 0 {
		return err
	}
	if err := z.fill(c.Ptr+P(c.Layout.Size), c.Change(), 0, c.Stream); err != nil {
		return rollBackGrowth(err, z.MemoryResource, c)
	}
	return nil
}

func (z *zeroed[P]) Properties() mr.Properties { return z.properties }

// keepWhileFilling is the claim on a block that is being filled. If an owner below took the block back meanwhile, the
// fill could land on its next user. The block stays, the final claim fails, and the layer frees the block itself.
func keepWhileFilling(*mr.Stream) error { return nil }

// A filler fills the new blocks of one resource.
type filler[P mr.Pointer] struct {
	dev        *mr.Device
	properties mr.Properties // of the resource with the filling on top
}

func newFiller[P mr.Pointer](r mr.MemoryResource[P]) filler[P] {
	f := filler[P]{mr.DeviceOf(r), mr.PropertiesOf(r)}
	// Where the CPU may use a block as soon as Allocate returns, a queued fill would come too late.
	f.properties.Fills = !P(0).Kind().HostVisible() || f.properties.ReusesInStreamOrder
	return f
}

// barsCPU reports whether P is managed memory that the CPU may not touch while dev runs a kernel.
func barsCPU[P mr.Pointer](dev *mr.Device) bool {
	return P(0).Kind() == mr.ManagedMemory && dev.Info().ExclusiveManaged
}

// through returns the filler for a block of dev's streams. The resource may name no device, and yet need the driver.
func (f filler[P]) through(dev *mr.Device) filler[P] {
	if f.dev == nil && barsCPU[P](dev) {
		f.dev = dev
	}
	return f
}

// fill fills memory that has just been allocated on s.
func (f filler[P]) fill(p P, size int, value byte, s *mr.Stream) error {
	dev := f.through(s.Device()).dev
	if !f.properties.Fills || s == nil && p.Kind().HostVisible() {
		s = nil
		if !barsCPU[P](dev) {
			dev = nil // such a view is filled by the CPU
		}
	}
	if dev == nil && s == nil && !p.Kind().HostVisible() {
		return fmt.Errorf("%w: a block cannot be filled with no stream when its resource names no device", mr.ErrNoDevice)
	}
	view, err := mr.ViewOf[byte](dev, p, size)
	if err != nil {
		return err
	}
	return view.Fill(value, s)
}
