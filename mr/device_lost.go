package mr

// A lost device runs no more work, so a resource takes its fences for complete. But such a fence also stood for the
// work of other devices that its stream had waited for, and that work goes on. So each device remembers what its
// streams have waited for elsewhere, and once it is lost that takes the place of its fences.

import (
	"errors"
	"slices"
)

// noteAwaited records that a stream of d waits for a simple fence.
func (d *Device) noteAwaited(f Fence) {
	if f.line.dev != d && !f.passed() {
		d.awaited.add(f.reuse())
	}
}

// survivingWork returns fences on the unfinished work that a lost device had waited for, on devices that are not lost.
func (d *Device) survivingWork() (work []Fence) {
	lost := []*Device{d}
	for i := 0; i < len(lost); i++ {
		awaited, _ := lost[i].awaited.state()
		for _, f := range awaited {
			f = f.askable()
			switch done, err := f.line.reached(f.mark); {
			case errors.Is(err, ErrDeviceLost):
				if !slices.Contains(lost, f.line.dev) {
					lost = append(lost, f.line.dev)
				}
			case !done:
				work = append(work, f)
			}
		}
	}
	return work
}

// waitForSurvivors makes s wait for the work that a lost device had waited for. The caller holds s's gate.
func (s *Stream) waitForSurvivors(lost *Device) error {
	for _, f := range lost.survivingWork() {
		if err := f.line.holdBack(s, f); err != nil {
			return err
		}
	}
	return nil
}
