package pool

// A free leaves the fast path if it is bad, or if the block needs a fence now: the CPU can touch it, its stream may
// vanish or is being captured, or it is on loan to another process. Every free of a private pool leaves it.

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// deallocate is the slow path. It takes the lock.
func (e *engine) deallocate(addr int, l mr.Layout, s *mr.Stream) error {
	if err := l.Check(); err != nil || addr == 0 && l.Size == 0 {
		return err
	}
	if e.backing == nil {
		return errNotMade
	}
	if err := e.dev.Accepts(e.kind, s); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	id, err := e.find(addr, l)
	if err != nil {
		return err
	}
	if err := e.free(id, s); err != nil {
		return err
	}
	e.drainIfClosed()
	return nil
}

// find returns the live block that a caller names.
func (e *engine) find(addr int, l mr.Layout) (blocks.ID, error) {
	id := e.table.Find(addr)
	if id == 0 {
		return 0, fmt.Errorf("%w: %#x is not the start of a live block of the pool", mr.ErrInvalidPointer, uint(addr))
	}
	if made := layoutOf(e.table.At(id)); !made.Matches(l) {
		return 0, fmt.Errorf("%w: %#x was allocated as %+v, not %+v", mr.ErrInvalidLayout, addr, made, l)
	}
	return id, nil
}

func (e *engine) free(id blocks.ID, s *mr.Stream) (err error) {
	if err := e.noteGraphs(s); err != nil {
		return err
	}
	ln, lent := e.laneOf(s), e.loans[id]
	forGraph := s.Capturing() && (e.private == nil || !e.lazy)
	var f mr.Fence
	if !ln.unfenced || forGraph || lent != nil {
		if f, err = fenceOn(s); err != nil {
			return err
		}
	}

	e.noteCaptured(id, s)
	e.table.Hold(id)
	switch {
	case lent != nil:
		lent.freed = &heldBlock{id, f}
	case forGraph:
		e.held = append(e.held, heldBlock{id, f})
	case s != nil && !e.lazy:
		ln.queue = append(ln.queue, heldBlock{id, f})
	default:
		ln.noteFence(f)
		size := e.table.At(id).Size
		e.table.Put(id, ln.heap.Young())
		if ln.receives {
			e.receive(ln, size)
		}
		return nil
	}
	e.stats.Pending += e.table.At(id).Size
	return nil
}

// drainIfClosed finishes the work of Close once the last block is freed.
// The caller's job is done, so a failure is left for the next Close to retry and report.
func (e *engine) drainIfClosed() {
	if e.closed && e.table.Count.Current == 0 {
		_ = e.trim(context.Background(), 0)
	}
}
