package mr

import (
	"errors"
	"slices"

	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

// A BlockWatcher tells the simulator's race detector the bounds and lifetimes of a sub-allocator's blocks, which no
// driver call shows. The built-in pools and arenas each have one.
//
// It is nil on every other device, and its methods then do nothing. They make no driver call and run no other code, so
// call them under the lock that hands the blocks out: the detector must hear of a free before the next allocation.
type BlockWatcher struct{ watcher witness.Watcher }

// NewBlockWatcher returns a watcher for a resource with the given properties, or nil unless d detects races.
func (d *Device) NewBlockWatcher(of Properties) *BlockWatcher {
	if d == nil || d.witness == nil {
		return nil
	}
	if watcher := d.witness.NewWatcher(of.ReusesInStreamOrder); watcher != nil {
		return &BlockWatcher{watcher}
	}
	return nil
}

// Allocated says that a block has been handed out for work on s.
func (w *BlockWatcher) Allocated(addr driver.Addr, size int, s *Stream) {
	if w != nil {
		w.watcher.Resized(addr, 0, size, orderOf(s, nil))
	}
}

// Freed says that a block has been freed behind the work on s and before the fences. If one of those is
// [Fence.Held], or s is capturing, graphs may go on using the block.
func (w *BlockWatcher) Freed(addr driver.Addr, size int, s *Stream, after ...Fence) {
	if w != nil {
		w.Resized(addr, size, 0, s, after...)
	}
}

// Resized says that a block has changed size in place. The bytes that it loses count as by [BlockWatcher.Freed].
func (w *BlockWatcher) Resized(addr driver.Addr, from, to int, s *Stream, after ...Fence) {
	if w == nil {
		return
	}
	if to < from && s.Closed() && !s.volatile && s.standIn == nil {
		after, s = append(slices.Clip(after), s.line.latest()), nil
	}
	order := orderOf(s, after)
	order.Held = order.Held || from == 0 // a graph may have used the block before it shrank to nothing
	w.watcher.Resized(addr, from, to, order)
}

// orderOf describes the work on s and before some fences, with no driver call.
func orderOf(s *Stream, after []Fence) (order witness.Order) {
	if s != nil && s.standIn != nil {
		after = append(slices.Clip(after), s.standsFor())
	} else if s != nil {
		order = witness.Order{Device: s.dev.driver, Stream: s.handle, Closed: s.Closed, Held: s.Capturing()}
	}
	for _, f := range appendQueued(nil, after) {
		if f.stamp != nil {
			order.After = append(order.After, f.stamp)
		}
	}
	for _, f := range after {
		if _, why := f.holder(); why != nil {
			order.Held, order.Exported = true, order.Exported || !errors.Is(why, errGraphOpen)
		}
	}
	return order
}

// Adopt says that the resource takes over a block that is in use already, with its contents: one that a checkpoint
// brings back, or one of the upstream's whose free it is about to put off.
func (w *BlockWatcher) Adopt(addr driver.Addr, size int) {
	if w != nil {
		w.watcher.Adopt(addr, size)
	}
}

// Forget says that the memory of some freed blocks is about to go back to the upstream.
func (w *BlockWatcher) Forget(addr driver.Addr, size int) {
	if w != nil {
		w.watcher.Forget(addr, size)
	}
}
