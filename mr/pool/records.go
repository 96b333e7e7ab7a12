package pool

// The engine's blocks.Table holds only a block's place and layout. A block with an export or a claim also has a record
// in engine.records, and a flag in its tag that sends its free to the slow path. In a pool whose blocks an owner can
// end, every live block has a record.

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// An address is a pointer of the pool's own kind, whichever that is.
type address uintptr

func (address) Kind() mr.Kind { return mr.DeviceMemory }

// A blockNote is what a record adds to a block.
type blockNote struct {
	stream *mr.Stream // that it was allocated on
	graph  mr.Fence   // of the capture that it was allocated in, if any
	heldBy mr.Fence   // of a graph that used the block before a restore brought it back
}

func (e *engine) record(id blocks.ID, note blockNote) {
	b := e.table.At(id)
	b.Tag |= tagRecorded
	e.records.Add(address(b.Addr), layoutOf(b), note)
}

// Export implements [mr.Exporter]. If the block is freed before the export ends, it stays pending until then.
func (e *engine) Export(addr driver.Addr, until mr.Fence) ([]mr.Mapping, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.ready(); err != nil {
		return nil, err
	}
	id := e.blockContaining(int(addr))
	b := *e.table.At(id)
	if g := e.growableAt(int(addr)); g != nil { // it always has a record
		if g.layout.Size == 0 {
			return nil, fmt.Errorf("%w: the block at %#x is empty", mr.ErrInvalidLayout, uintptr(addr))
		}
		b = blocks.Block{Addr: g.base, Want: g.layout.Size, Tag: tagRecorded}
	} else if id == 0 {
		return nil, fmt.Errorf("%w: %#x is in no live block of the pool", mr.ErrInvalidPointer, uintptr(addr))
	}
	pages, err := e.backing.mappings(b.Addr, b.Want)
	if err != nil {
		return nil, err
	}
	if b.Tag&tagRecorded == 0 {
		e.record(id, blockNote{})
	}
	if _, note, _ := e.records.Lookup(address(addr)); e.private != nil &&
		e.private.graphs.Overwrites(driver.Addr(b.Addr), b.Want, note.graph) {
		return nil, errSharedWithGraph
	}
	e.exports++
	until.OnRelease(func() error {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.exports--
		e.finishClose()
		return nil
	})
	_, err = e.records.Export(addr, until)
	return pages, err
}

var errSharedWithGraph = fmt.Errorf("%w: another graph of the private pool may overwrite the block", mr.ErrUnsupported)

// Uses implements [mr.UseReporter].
func (e *engine) Uses(addr driver.Addr) (mr.Fence, error) { return e.records.Uses(addr) }

// Claim implements [mr.Owner]. A pool ends blocks when an owner below it ends their chunk, and at [Private.Restore].
func (e *engine) Claim(c mr.Claim) error {
	e.mu.Lock() // a block that Restore has found unclaimed must stay so
	defer e.mu.Unlock()
	return e.records.Claim(c)
}

// endChunk is called, without the lock, by an owner below that is ending a chunk. It ends the blocks in the chunk, and
// gives the chunk back behind the work on them. The chunk stays if a block does, or a graph or an export holds one.
func (c *chunks) endChunk(ch *chunk, ownerStream *mr.Stream) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.has(ch) {
		return nil
	}
	live := c.liveIn(ch)
	c.unlocked(func() {
		for _, b := range live {
			err = errors.Join(err, c.endBlock(address(b.Addr), ownerStream))
		}
	})
	if err != nil || !c.has(ch) || c.usedByGraphs() || len(c.liveIn(ch)) > 0 {
		return err
	}
	var uses mr.Uses
	for id := range c.table.Blocks(ch.segment) {
		if owner := c.table.At(id).Owner; owner.Free() {
			f, err := c.fenceOf(owner)
			if err != nil {
				return err
			}
			uses.AddFence(f)
		}
	}
	inChunk := func(b *blocks.Block) bool { return b.Size > 0 && c.chunkAt(b.Addr) == ch }
	for b, f := range c.pending.All() {
		if inChunk(c.table.At(b.id)) {
			uses.AddFence(f)
		}
	}
	if all, _ := uses.Fence(nil); all.Held() { // it has no streams, whose fences might fail
		return nil
	}
	on, err := uses.EndStream(c.dev, c.kind, nil, ownerStream)
	if err != nil {
		return err
	}
	c.takePending(inChunk)
	return c.giveBack(ch, on)
}

// endBlock has a block's claimant free the block, or frees an unclaimed block itself. It is called without the lock.
func (e *engine) endBlock(p address, ownerStream *mr.Stream) error {
	if handled, err := e.records.End(p, ownerStream); handled {
		return err
	}
	block, note, _ := e.records.Lookup(p)
	on, err := new(mr.Uses).EndStream(e.dev, e.kind, note.stream, ownerStream)
	if err != nil {
		return err
	}
	// It is the pool that may have found the work on the block's own stream complete, and not the program.
	return e.dev.Housekeep(func() error { return e.deallocate(int(block.Ptr), block.Layout, on) })
}
