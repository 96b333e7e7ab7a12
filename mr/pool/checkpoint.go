package pool

// Launching a graph does not repeat its allocations. To capture a new graph that follows an earlier one, a program
// first puts the pool back as that one left it. A checkpoint is the list of blocks that were live.

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// A Checkpoint records which blocks of a [Private] pool were live, but not their contents.
type Checkpoint struct {
	pool *engine
	live map[*chunk][]blocks.Block // by address
}

// Live returns the pool's live blocks in address order.
func (p *Private[P]) Live() []mr.Block[P] {
	e := p.pool().engine()
	e.mu.Lock()
	defer e.mu.Unlock()
	return liveBlocks[P](e)
}

func liveBlocks[P mr.Pointer](e *engine) (live []mr.Block[P]) {
	if e.backing == nil {
		return nil
	}
	for _, ch := range e.chunks().list {
		for _, b := range e.liveIn(ch) {
			live = append(live, blockOf[P](&b))
		}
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

// Checkpoint records the live blocks. It fails while a block is pending or on loan.
func (p *Private[P]) Checkpoint() (Checkpoint, error) {
	e := p.pool().engine()
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.settled(); err != nil {
		return Checkpoint{}, err
	}
	c := Checkpoint{pool: e, live: map[*chunk][]blocks.Block{}}
	for _, ch := range e.chunks().list {
		if live := e.liveIn(ch); live != nil {
			c.live[ch] = live
		}
	}
	return c, nil
}

// settled returns an error unless every block is plainly live or free.
func (e *engine) settled() error {
	if err := e.ready(); err != nil {
		return err
	}
	if !e.lazy {
		return fmt.Errorf("%w: only pools of device memory have checkpoints", mr.ErrUnsupported)
	}
	if err := e.collectHeld(); err != nil {
		return err
	}
	if e.stats.Pending > 0 || len(e.loans) > 0 {
		return errors.New("a block of the private pool is pending or on loan")
	}
	return nil
}

// Restore frees every live block on s, and then allocates the checkpoint's blocks there, at their old addresses.
// It returns both lists in address order; a block may be in both. It fails, changing nothing, if a trim has given back
// memory that the checkpoint needs. Call it outside a capture.
func (p *Private[P]) Restore(c Checkpoint, s *mr.Stream) (freed, created []mr.Block[P], err error) {
	e := p.pool().engine()
	if err := errors.Join(e.dev.Accepts(e.kind, s), s.Ready()); err != nil {
		return nil, nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.settled(); err != nil {
		return nil, nil, err
	}
	if c.pool != e {
		return nil, nil, errors.New("the checkpoint is not of this pool")
	}
	for ch := range c.live {
		if !e.chunks().has(ch) {
			return nil, nil, fmt.Errorf("%w: the checkpoint's chunk at %#x has been given back",
				mr.ErrInvalidPointer, ch.addr)
		}
	}
	if err := e.orderAfterAll(s); err != nil {
		return nil, nil, err
	}
	freed = liveBlocks[P](e)
	for _, ch := range e.chunks().list {
		e.rebuild(ch, c.live[ch], e.laneOf(s).heap.Young())
	}
	return freed, liveBlocks[P](e), nil
}

// orderAfterAll makes every free block safe for s's lane to own.
func (e *engine) orderAfterAll(s *mr.Stream) error {
	own := e.laneOf(s)
	if err := e.collect(own, true); err != nil {
		return err
	}
	for _, ln := range e.all {
		if ln == own || !e.holdsAny(ln) {
			continue
		}
		if !e.canWaitFor(ln.heap.Young(), s) {
			return fmt.Errorf("the pool is still in use on stream %d, which the given stream cannot wait for",
				ln.stream.ID())
		}
		if _, err := e.waitFor(ln.heap.Young(), s); err != nil {
			return err
		}
	}
	f, err := fenceOn(s)
	if err == nil {
		own.noteFence(f)
	}
	return err
}

// rebuild tiles a chunk afresh with the given live blocks, and gives the rest to an owner.
func (e *engine) rebuild(ch *chunk, live []blocks.Block, rest blocks.Owner) {
	e.table.RemoveSegment(ch.segment)
	var id blocks.ID
	ch.segment, id = e.table.AddSegment(ch.addr, ch.layout.Size)
	e.table.Put(id, rest)
	for _, b := range live {
		id = e.table.Cut(id, b.Addr, b.End(), rest)
		e.table.Publish(id, b.Want, b.Tag)
		id = e.table.At(id).Right
	}
}
