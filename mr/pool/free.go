package pool

// A free leaves the fast path if it is bad, or if the block needs a fence now: the CPU can touch it, its stream may
// vanish or is being captured, or it has been exported. Every free of a private pool leaves it.

import (
	"context"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// deallocate is the slow path. It takes the lock.
func (e *engine) deallocate(addr int, l mr.Layout, s *mr.Stream) error {
	if err := l.Check(); err != nil || addr == 0 && l.Size == 0 {
		return err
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
	return id, blockOf[address](e.table.At(id)).CheckFree(address(addr), l)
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
		if uses.AddFence(note.heldBy); !e.lazy { // the CPU would fill it for one graph while another may write to it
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
	// A closed stream that has no lane would never come back for the block.
	cached := others == mr.Fence{} && (e.lazy || s == nil) && (scratch || !s.Capturing()) &&
		(!s.Closed() || e.byStream[s] != nil)
	var f mr.Fence
	if !cached || !e.laneOf(s).unfenced {
		if f, err = uses.Fence(s); err != nil {
			return err
		}
	}
	e.noteFreed(id, s, f)
	e.table.Hold(id)
	if !cached {
		e.holdUntil(f, id, s)
		return nil
	}
	ln, size := e.laneOf(s), e.table.At(id).Size
	ln.noteFence(f)
	e.table.Put(id, ln.heap.Young())
	if ln.receives {
		e.receive(ln, size)
	}
	return nil
}

// drainIfClosed finishes the work of Close once the last block is freed.
// The caller's job is done, so a failure is left for the next Close to retry and report.
func (e *engine) drainIfClosed() {
	if e.closed && e.table.Count.Current == 0 {
		_ = e.trim(context.Background(), 0)
	}
}
