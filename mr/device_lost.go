package mr

// A lost device runs no more work, so a resource takes its fences for complete. But such a fence also stood for the
// work of other devices that its stream had waited for, and that work goes on. So each device remembers what its
// streams have waited for elsewhere, and once it is lost that takes the place of its fences.

import (
	"errors"
	"maps"
	"slices"
	"sync"
)

// awaitedWork has the latest fence of each stream of another device that a device's streams have waited for.
type awaitedWork struct {
	mu      sync.Mutex // guards the fields below; no other lock is taken under it
	latest  map[*timeline]Fence
	pruneAt int // the length at which the fences that have passed are next dropped
}

func (w *awaitedWork) add(f Fence) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.latest == nil {
		w.latest = map[*timeline]Fence{}
	}
	if len(w.latest) >= w.pruneAt {
		maps.DeleteFunc(w.latest, func(_ *timeline, old Fence) bool { return old.passed() })
		w.pruneAt = 2*len(w.latest) + fewUses
	}
	if w.latest[f.line].mark < f.mark {
		w.latest[f.line] = f.reuse()
	}
}

func (w *awaitedWork) fences() []Fence {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.latest))
}

// noteAwaited records that a stream of d waits for a simple fence.
func (d *Device) noteAwaited(f Fence) {
	if !f.passed() && f.line.dev != d {
		d.awaited.add(f)
	}
}

// noteAwaitedEvent records that a stream of d waits for an event. That may be recorded again, so a fence on its stream
// stands for it. A volatile stream cannot be asked for one, and the wait is valid even if the stream refuses.
func (d *Device) noteAwaitedEvent(e *Event) {
	on := e.recordedOn.Load()
	if on == nil || on.dev == d || on.volatile {
		return
	}
	f, _ := on.ReuseFence()
	for _, part := range appendQueued(nil, []Fence{f}) {
		d.noteAwaited(part)
	}
}

// survivingWork returns fences on the unfinished work that a lost device had waited for, on devices that are not lost.
func (d *Device) survivingWork() (work []Fence) {
	lost := []*Device{d}
	for i := 0; i < len(lost); i++ {
		for _, f := range lost[i].awaited.fences() {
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
