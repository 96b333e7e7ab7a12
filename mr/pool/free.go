package pool

// A free takes the slow path if its arguments are bad, or if the block needs a fence now: the CPU can touch the block,
// its stream is volatile or is being captured, or it has a record. So does every free in a private pool, and every free
// whose stream cache is not in the fast path's table.

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// deallocate is the slow path of Deallocate. It takes the lock.
func (e *engine) deallocate(addr int, l mr.Layout, s *mr.Stream) error {
	if err := l.Check(); err != nil || addr == 0 && l.Empty() {
		return err
	}
	if err := e.dev.Accepts(e.kind, s); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	id, g, err := e.find(addr, l)
	switch {
	case err != nil:
		return err
	case g != nil:
		err = e.pagedBacking().freeGrowable(g, s)
	default:
		err = e.free(id, s)
	}
	if err != nil {
		return err
	}
	if s.Capturing() {
		e.dev.ResidencyOf(driver.Addr(addr)).NoteCapture(s)
	}
	e.finishClose()
	return nil
}

// find returns the live block that starts at addr, which is either in the table or growable. It returns an error if
// there is none, or l is not its layout.
func (e *engine) find(addr int, l mr.Layout) (blocks.ID, *growable, error) {
	id := e.table.Find(addr)
	if id == 0 {
		if g := e.growableAt(addr); g != nil && g.growingTo > 0 {
			return 0, g, fmt.Errorf("%w: the block at %#x is being resized by another call", mr.ErrInvalidPointer, addr)
		} else if g != nil {
			return 0, g, g.block().CheckFree(address(addr), l)
		}
	}
	return id, nil, blockOf[address](e.table.At(id)).CheckFree(address(addr), l)
}

func (e *engine) free(id blocks.ID, s *mr.Stream) error {
	graph, err := e.noteGraphs(s)
	if err != nil {
		return err
	}
	b := e.table.At(id)
	if b.Tag&tagRecorded == 0 {
		return e.freeBehind(id, s, mr.Uses{}, false)
	}
	return e.records.Free(address(b.Addr), layoutOf(b), func(note blockNote, uses mr.Uses) error {
		uses.AddFence(note.heldBy)
		if !e.reusesAtOnce { // the CPU would fill it for one graph while another may write to it
			uses.AddFence(note.graph)
		}
		return e.freeBehind(id, s, uses, graph != mr.Fence{} && note.graph == graph)
	})
}

// freeBehind frees a block behind the work on s and its other uses. If s is capturing, the graph keeps the block,
// unless it is that graph's own scratch.
func (e *engine) freeBehind(id blocks.ID, s *mr.Stream, uses mr.Uses, scratch bool) error {
	others, err := uses.Beyond(nil)
	if err != nil {
		return err
	}
	// A closed stream that has no cache would never come back for the block.
	cached := others == mr.Fence{} && (e.reusesAtOnce || s == nil) && (scratch || !s.Capturing()) &&
		(!s.Closed() || e.byStream[s] != nil)
	var f mr.Fence
	if !cached || !e.cacheOf(s).unfenced {
		if f, err = uses.Fence(s); err != nil {
			return err
		}
	}
	e.noteFreed(id, s, f)
	e.tellFreed(e.table.At(id), s, f)
	e.table.Hold(id)
	if !cached {
		e.holdUntil(f, id, s)
		return nil
	}
	cache, size := e.cacheOf(s), e.table.At(id).Size
	cache.noteFence(f)
	e.table.Put(id, cache.heap.Young())
	if cache.credit -= size; cache.credit < 0 {
		e.noteCreditSpent(cache)
	}
	return nil
}

// finishClose gives back a closed pool's memory if no block is live any more. The caller's own job is done, so a
// failure is left for the next Close to retry and report.
func (e *engine) finishClose() {
	if e.closed && e.table.Count.Current == 0 {
		_ = e.trim(context.Background(), 0)
	}
}
