package torture

import (
	"bytes"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// A block is a live allocation. Its stream is ordered after all its uses.
type block struct {
	mr.Block[device.Ptr]
	stream *mr.Stream
	value  byte // what every byte holds, or 0 if that is unknown
}

func (b *block) write(value byte, s *mr.Stream) error {
	b.stream, b.value = s, 0
	err := s.Device().Driver().Fill(driver.Addr(b.Ptr), value, b.Layout.Size, s.Handle())
	if err == nil {
		b.value = value
	}
	return err
}

// ends are where a neighbour's overlap would show.
func (b block) ends() []sim.Range {
	n := min(b.Layout.Size, 16)
	return []sim.Range{sim.RangeOf(b.Ptr, n), sim.RangeOf(b.Ptr+device.Ptr(b.Layout.Size-n), n)}
}

// check queues a kernel that compares the block with its value. The simulator reports a kernel's panic.
func (b block) check(gpu *sim.GPU, s *mr.Stream) error {
	return gpu.Launch(s.Handle(), sim.Kernel{Reads: b.ends(), Run: func(reads, _ [][]byte) {
		for _, data := range reads {
			if b.value != 0 && bytes.Count(data, []byte{b.value}) != len(data) {
				panic(fmt.Sprintf("%+v holds %x, though its owner wrote %#x", b.Block, data, b.value))
			}
		}
	}})
}

// watchdog ends the tests with every goroutine's stack, unless it is reset or stopped in time.
func watchdog(t testing.TB) *time.Timer {
	return time.AfterFunc(patience, func() {
		stacks := make([]byte, 1<<20)
		panic(fmt.Sprintf("%s hangs:\n%s", t.Name(), stacks[:runtime.Stack(stacks, true)]))
	})
}

// patience is far more than any step takes on the busiest machine.
const patience = 2 * time.Minute
