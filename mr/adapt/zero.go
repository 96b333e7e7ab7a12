package adapt

import (
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr"
)

// Zero clears every block as it is handed out, so that no caller sees another's bytes. Put it above the pool: below, it
// clears only new chunks.
//
// Device memory is cleared by work queued on the stream, and memory that the CPU can touch is cleared at once. So a
// managed pool that reuses blocks before their work is done must be [Cast] to device memory first.
func Zero[P mr.Pointer](r mr.MemoryResource[P]) mr.MemoryResource[P] {
	return &zeroed[P]{passThrough[P]{orMissing(r)}, mr.DeviceOf(r)}
}

type zeroed[P mr.Pointer] struct {
	passThrough[P]
	dev *mr.Device
}

func (z *zeroed[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	p, err := z.MemoryResource.Allocate(l, s)
	if err != nil || l.Size == 0 {
		return p, err
	}
	if err := fillNew(z.dev, p, l.Size, 0, s); err != nil {
		return 0, rollBack(err, z.MemoryResource, p, l, s)
	}
	return p, nil
}

// fillNew fills memory that has just been allocated on s. The CPU may use what it can touch as soon as Allocate
// returns, so a queued fill would come too late.
func fillNew[P mr.Pointer](dev *mr.Device, p P, size int, value byte, s *mr.Stream) error {
	if p.Kind().HostVisible() {
		fillBytes(raw.Slice[byte](p, size), value)
		return nil
	}
	view, err := mr.ViewOf[byte](dev, p, size)
	if err != nil {
		return err
	}
	return view.Fill(value, s)
}

func fillBytes(memory []byte, value byte) {
	if value == 0 {
		clear(memory)
		return
	}
	for filled := copy(memory, []byte{value}); filled < len(memory); {
		filled += copy(memory[filled:], memory[:filled])
	}
}
