package pool

// Launching a graph does not repeat its allocations. To capture a new graph that follows an earlier one, a program
// first puts the pool back as that one left it. A checkpoint is the list of blocks that were live.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// A Checkpoint records which blocks of a [Private] pool were live, but not their contents.
type Checkpoint struct {
	pool *engine
	live []blocks.Block // by address
}

// Live returns the pool's live blocks in address order.
func (p *Private[P]) Live() (live []mr.Block[P]) {
	for _, b := range p.records.Blocks() {
		live = append(live, mr.Block[P]{Ptr: P(b.Ptr), Layout: b.Layout})
	}
	return live
}

func (e *engine) liveIn(ch *chunk) (live []blocks.Block) {
	for id := range e.table.Blocks(ch.segment) {
		if b := e.table.At(id); b.Owner == blocks.Live {
			live = append(live, *b)
		}
	}
	return live
}

// Checkpoint records the live blocks. It fails while a block is exported.
func (p *Private[P]) Checkpoint() (Checkpoint, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := Checkpoint{pool: &p.engine}
	if err := p.checkRestorable(c); err != nil {
		return Checkpoint{}, err
	}
	for _, ch := range p.private.chunks.list {
		c.live = append(c.live, p.liveIn(ch)...)
	}
	p.private.checkpointed = true
	return c, nil
}

func (e *engine) checkRestorable(c Checkpoint) error {
	switch {
	case e.closed:
		return e.ready()
	case !e.reusesAtOnce:
		return fmt.Errorf("%w: only pools of device memory have checkpoints", mr.ErrUnsupported)
	case e.exports > 0:
		return errors.New("a block of the private pool is exported")
	case c.pool != e:
		return errors.New("the checkpoint is not of this pool")
	}
	for _, b := range c.live {
		if e.table.BlockAt(b.Addr) == 0 || e.private.chunks.chunkAt(b.Addr).end() < b.End() {
			return fmt.Errorf("%w: the checkpoint's chunk at %#x has been given back", mr.ErrInvalidPointer, b.Addr)
		}
	}
	return nil
}

// Restore frees every live block on s, and then allocates the checkpoint's blocks there, at their old addresses.
// It returns both lists in address order; a block may be in both. Call it outside a capture.
//
// A buffer goes as by [mr.Buffer.Free], through the layers above the pool, even if it was live at the checkpoint. The
// new blocks are bare ones of the pool itself, and are freed on it directly.
//
// With a nil stream, it waits for the streams that the bare blocks were allocated on.
//
// It fails, changing nothing, if a trim has given back memory that the checkpoint needs. If an open graph uses another
// block in that memory, and no capture has allocated there, it fails with [mr.ErrCapturing] and has ended the buffers.
// So it does, with another error, if a layer above keeps a block, or another goroutine makes a buffer meanwhile.
func (p *Private[P]) Restore(c Checkpoint, s *mr.Stream) (freed, created []mr.Block[P], err error) {
	if err := errors.Join(p.dev.Accepts(p.kind, s), s.Ready()); err != nil {
		return nil, nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	prepare := func() error {
		if err := p.checkRestorable(c); err != nil {
			return err
		}
		return p.orderAfterAllFrees(s)
	}
	if err := prepare(); err != nil {
		return nil, nil, err
	}
	freed = p.Live()
	var plan spans.Map[placement]
	p.unlocked(func() {
		if err = p.records.EndAll(s, nil); err == nil && s == nil {
			err = p.awaitBareBlocks()
		}
	})
	if err == nil {
		err = p.followBareBlocks(&plan, s)
	}
	if err == nil {
		err = prepare()
	}
	if err == nil {
		err = p.restore(c, &plan, s)
	}
	if err != nil {
		return nil, nil, err
	}
	return freed, p.Live(), nil
}

// orderAfterAllFrees makes s wait for the work on every free or pending block, so that s's cache may own them all. It
// leaves out the blocks whose fences a graph or an export holds.
func (e *engine) orderAfterAllFrees(s *mr.Stream) error {
	own := e.cacheOf(s)
	if err := e.collect(own, everyCache); err != nil {
		return err
	}
	for _, cache := range e.caches {
		if cache == own || !e.hasBusyBlocks(cache) {
			continue
		}
		if !e.canWaitFor(cache.heap.Young(), s) {
			return fmt.Errorf("the pool is still in use on stream %d, which the given stream cannot wait for",
				cache.stream.ID())
		}
		if _, err := e.waitFor(cache.heap.Young(), s); err != nil {
			return err
		}
	}
	if err := s.WaitFor(e.pending.Fence()); err != nil {
		return err
	}
	f, err := s.ReuseFence()
	if err == nil {
		own.noteFence(f)
		e.private.graphs.Follow(f)
	}
	return err
}

// A placement is a block that a restored chunk has: a live one, or one that is pending.
type placement struct {
	blocks.Block
	heldBy mr.Fence // a graph that still uses it though it has been freed, and the work before that free
}

// awaitBareBlocks waits for the streams that the unclaimed blocks were allocated on. It is called without the lock.
func (e *engine) awaitBareBlocks() (err error) {
	var all mr.Uses
	e.records.EndUnclaimed(func(_ mr.Block[address], note blockNote, _ mr.Uses) (ended bool) {
		on, failure := new(mr.Uses).EndStream(e.dev, e.kind, note.stream, nil)
		err = cmp.Or(err, failure, all.Add(on))
		return false
	})
	idle, failure := all.Fence(nil)
	if err = cmp.Or(err, failure); err != nil {
		return err
	}
	return idle.Wait(context.Background())
}

// followBareBlocks makes s wait for the streams that the live blocks were allocated on, and plans to keep those that a
// graph holds. It fails if a block is still claimed.
func (e *engine) followBareBlocks(plan *spans.Map[placement], s *mr.Stream) (err error) {
	bare := 0
	e.records.EndUnclaimed(func(b mr.Block[address], note blockNote, uses mr.Uses) (ended bool) {
		bare++
		uses.AddFence(note.heldBy)
		after, failure := uses.EndStream(e.dev, e.kind, note.stream, s)
		switch {
		case failure != nil:
		case note.heldBy.Held():
			held := placement{Block: *e.table.At(e.table.Find(int(b.Ptr)))}
			held.Owner = blocks.Held
			held.heldBy, failure = after.ReuseFence()
			plan.Put(held.Addr, held.End(), held)
		case after != note.stream:
			failure = s.WaitStream(after)
		}
		err = cmp.Or(err, failure)
		return false // nothing is freed until the restore is sure to succeed
	})
	if bare < e.table.Count.Current {
		return errors.New("a layer above the private pool still holds one of its blocks")
	}
	return err
}

// restore rebuilds every chunk with the checkpoint's blocks, and those that graphs hold. The caller has ended the
// claimed blocks, and has made s follow all that no graph holds. Where a checkpoint's block takes the place of a held
// one, s is made to follow the work that has been queued on that.
func (e *engine) restore(c Checkpoint, plan *spans.Map[placement], s *mr.Stream) error {
	for pending, f := range e.pending.All() {
		if b := e.table.At(pending.id); f.Held() {
			plan.Put(b.Addr, b.End(), placement{*b, f})
		}
	}
	for _, b := range c.live {
		ch := e.private.chunks.chunkAt(b.Addr)
		var graphs mr.Uses
		for held := range plan.Within(b.Addr, b.End()) {
			// Graphs that share memory overwrite each other's blocks anyway, like the branches of a graph tree.
			if !ch.captured && (held.Value.Addr != b.Addr || held.Value.Size != b.Size) {
				return fmt.Errorf("%w: an open graph uses memory at %#x that the checkpoint needs",
					mr.ErrCapturing, held.Lo)
			}
			graphs.AddFence(held.Value.heldBy)
		}
		heldBy, _ := graphs.Fence(nil) // it has no streams, whose fences might fail
		queued := heldBy.Queued()
		if done, _ := queued.Done(); !done {
			if err := s.WaitFor(queued); err != nil {
				return err
			}
		}
		plan.Put(b.Addr, b.End(), placement{b, heldBy})
	}
	e.records.EndUnclaimed(func(b mr.Block[address], note blockNote, _ mr.Uses) bool {
		_ = e.dev.Housekeep(func() error { // it was the pool that made s follow the block's work
			e.tellFreed(e.table.At(e.table.Find(int(b.Ptr))), s, note.heldBy)
			return nil
		})
		return true
	})
	e.takePending(func(*blocks.Block) bool { return true })
	for _, ch := range e.private.chunks.list {
		e.rebuild(ch, plan, s)
	}
	return nil
}

// rebuild tiles a chunk afresh with the planned blocks. s's cache gets the rest.
func (e *engine) rebuild(ch *chunk, plan *spans.Map[placement], s *mr.Stream) {
	rest := e.cacheOf(s).heap.Young()
	e.markDue(e.cacheOf(s))
	e.table.RemoveSegment(ch.segment)
	var id blocks.ID
	ch.segment, id = e.table.AddSegment(ch.addr, ch.layout.Size)
	e.table.Put(id, rest)
	for span := range plan.Within(ch.addr, ch.addr+ch.layout.Size) {
		id = e.table.Cut(id, span.Lo, span.Hi, rest)
		if b := span.Value; b.Owner == blocks.Held {
			e.holdUntil(b.heldBy, id, nil)
		} else {
			e.table.Publish(id, b.Want, b.Tag)
			e.record(id, blockNote{stream: s, heldBy: b.heldBy})
			e.detector.Adopt(driver.Addr(span.Lo), b.Want)
		}
		id = e.table.At(id).Right
	}
}
