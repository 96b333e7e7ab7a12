package pool

// A chunk goes back to the upstream once all of it is idle.

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

func (c *chunks) shrinkWaits() bool { return c.calls.freeWaits && c.anyIdle(maxBlock) }

// isIdle reports whether a part of a chunk lies within one idle block.
func (c *chunks) isIdle(ch *chunk, part chunkPart) bool {
	id := c.table.First(ch.segment)
	if part.addr != ch.addr {
		id = c.table.BlockAt(part.addr)
	}
	return c.table.At(id).Owner == c.idle.heap.Young() && c.table.At(id).End() >= part.addr+part.size
}

// idleParts yields the parts of fewer than size bytes that could be given back now.
func (c *chunks) idleParts(size int) iter.Seq[chunkPart] {
	return func(yield func(chunkPart) bool) {
		if c.usedByGraphs() {
			return
		}
		for _, ch := range c.list {
			for _, part := range ch.parts {
				if part.size < size && c.isIdle(ch, part) && !yield(part) {
					return
				}
			}
		}
	}
}

func (c *chunks) anyIdle(size int) bool {
	for range c.idleParts(size) {
		return true
	}
	return false
}

func (c *chunks) shrink(ctx context.Context, keep int) error {
	return c.shrinkHeeding(ctx, keep, maxBlock)
}

// shrinkHeeding is shrinkBelow that returns when ctx ends, even from a free that is waiting for the device. That free
// then finishes by itself.
func (c *chunks) shrinkHeeding(ctx context.Context, keep, size int) (err error) {
	if ctx.Done() == nil || !c.shrinkWaits() || c.stats.Reserved.Current <= keep {
		return c.shrinkBelow(ctx, keep, size)
	}
	result := make(chan error, 1)
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		result <- c.shrinkBelow(ctx, keep, size)
	}()
	c.unlocked(func() {
		select {
		case err = <-result:
		case <-ctx.Done():
			err = ctx.Err()
		}
	})
	return err
}

// shrinkBelow is shrink for the chunks of fewer than size bytes.
func (c *chunks) shrinkBelow(ctx context.Context, keep, size int) (err error) {
	// Small chunks are the least useful.
	bySize := func(a, b chunkPart) int { return cmp.Compare(a.size, b.size) }
	for _, part := range slices.SortedStableFunc(c.idleParts(size), bySize) {
		if c.stats.Reserved.Current <= keep || c.usedByGraphs() {
			break
		}
		if ctx.Err() != nil {
			return errors.Join(err, ctx.Err())
		}
		if ch := c.separateIfIdle(part); ch != nil { // checked again, since giveBack releases the lock
			err = errors.Join(err, c.giveBack(ch, nil))
		}
	}
	c.leaveParent()
	return err
}

// giveBack frees a chunk, none of whose blocks is live or pending, on a stream that follows the work on all of them.
func (c *chunks) giveBack(ch *chunk, s *mr.Stream) (err error) {
	// The chunk leaves the table first: the upstream may hand out its address again before it returns.
	i := c.indexAfter(ch.addr)
	c.list = slices.Delete(c.list, i-1, i)
	c.table.RemoveSegment(ch.segment)
	gone, source := false, sleepStateAt(c.dev, ch.addr)
	c.calls.outgoing += ch.layout.Size
	defer c.beginCall(0, 0)()
	defer func() {
		if c.calls.outgoing -= ch.layout.Size; gone {
			c.noteReleased(ch.layout.Size)
			c.follow(source, -ch.layout.Size)
		} else {
			f, _ := s.ReuseFence()
			c.holdUntil(f, c.insert(ch), s)
			_ = c.collectPending(leastReach) // which makes the chunk idle again, if no work uses it
		}
	}()
	c.unlocked(func() {
		c.segmentChanged(ch.addr, ch.layout.Size, false)
		if err = c.freeChunk(ch.addr, ch.layout, s); err != nil {
			c.segmentChanged(ch.addr, ch.layout.Size, true)
		}
	})
	gone = err == nil
	return err
}

func (c *chunks) releasable(run blocks.Run) (size int) {
	if run.Whole {
		return run.End - run.Addr
	}
	if c.parent != nil && run.End-run.Addr >= c.parent.size {
		for _, part := range c.chunkAt(run.Addr).parts {
			if part.addr >= run.Addr && part.addr+part.size <= run.End {
				size += part.size
			}
		}
	}
	return size
}
