package pool

// Chunks come from an upstream resource, and go back to it whole. Blocks never merge across them.

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// chunkUnit is the driver's own granularity: a smaller chunk would take as much of the device.
	chunkUnit = 2 << 20
	// A chunk is a sixteenth of the pool, up to a limit, so that chunks are few and what the last one wastes is small.
	chunkShare, largestSharedChunk = 16, 256 << 20
)

type chunks struct {
	*engine
	list []*chunk // by address

	// These call the upstream without its pointer type. An owner below the pool ends a chunk by calling end.
	allocateChunk func(l mr.Layout, s *mr.Stream, end func(*mr.Stream) error) (int, error)
	freeChunk     func(addr int, l mr.Layout, s *mr.Stream) error
}

type chunk struct {
	addr     int
	layout   mr.Layout
	segment  blocks.Segment
	captured bool // a graph may use its free blocks
}

// initChunks initializes the engine with a backing of chunks from upstream, and returns that backing.
func (p *typedEngine[P]) initChunks(upstream mr.MemoryResource[P], opts Options) (*chunks, error) {
	if upstream == nil {
		return nil, errors.New("the pool's upstream is nil")
	}
	below := mr.PropertiesOf(upstream)
	if err := p.init(mr.DeviceOf(upstream), P(0).Kind(), opts); err != nil {
		return nil, err
	}
	p.calls.freeWaits = below.FreeWaits == mr.WaitsForDevice
	p.properties.Ending = below.Ending
	p.properties.Fills = below.Fills && p.reusesAtOnce // otherwise it takes its chunks in host order
	c := &chunks{engine: &p.engine}
	c.allocateChunk = func(l mr.Layout, s *mr.Stream, end func(*mr.Stream) error) (int, error) {
		var ptr P
		ticket := mr.TicketFor(upstream)
		err := p.dev.Housekeep(func() (err error) {
			ptr, err = upstream.Allocate(l, s)
			return err
		})
		if err != nil {
			return 0, err
		}
		return int(ptr), ticket.ClaimWith(ptr, end)
	}
	c.freeChunk = func(addr int, l mr.Layout, s *mr.Stream) error { return upstream.Deallocate(P(addr), l, s) }
	p.upstream, p.backing = upstream, c
	return c, nil
}

// preferredSize returns the size of chunk for r if memory is plentiful. Requests tend to repeat, so the chunk holds a
// whole number of them.
func (c *chunks) preferredSize(r *request) int {
	if r.want == 0 || c.keepsWhole(r) {
		return r.size
	}
	share := min(c.stats.Reserved.Current/chunkShare, largestSharedChunk)
	size := max(r.size, share/r.size*r.size)
	if c.opts.ChunkSize > 0 {
		size = units.RoundUp(max(size, c.opts.ChunkSize), blocks.Unit)
	} else {
		size = units.RoundUp(size, chunkUnit)
	}
	if limit := c.opts.MaxSplitSize; limit > 0 {
		size = max(r.size, min(size, (limit-1)&^(blocks.Unit-1)))
	}
	return size
}

func (c *chunks) grow(r request) (blocks.ID, error) {
	for size := c.preferredSize(&r); ; size = r.size {
		room, err := c.room()
		if err != nil {
			return 0, err
		}
		if size = min(size, room&^(blocks.Unit-1)); size < r.size {
			return 0, errFull
		}
		id, err := c.addChunk(size, &r)
		if size == r.size || !errors.Is(err, mr.ErrOutOfMemory) {
			return id, err
		}
	}
}

func (c *chunks) addChunk(size int, r *request) (id blocks.ID, err error) {
	ch := &chunk{layout: mr.Layout{Size: size}}
	if r.align > mr.DefaultAlign {
		ch.layout.Align = r.align
	}
	// The upstream may order the chunk behind work on the stream, which the cache's next fence then covers. A volatile
	// stream has no such fence, a graph may run on any stream, and the rest of a chunk that the CPU can touch is idle
	// at once. So in those cases the pool asks for memory that any stream can use.
	s := r.stream
	if s.Volatile() || c.private != nil || !c.reusesAtOnce {
		s = nil
	}
	var addr int
	end := func(ownerStream *mr.Stream) error { return c.endChunk(ch, ownerStream) }
	c.callUpstream(size, func() {
		if addr, err = c.allocateChunk(ch.layout, s, end); err == nil {
			c.segmentChanged(addr, size, true)
		}
	})
	if err != nil {
		return 0, err
	}
	ch.addr = addr
	c.stats.Reserved.Add(size)
	c.stats.Segments.Add(1)
	return c.insert(ch), nil
}

// insert adds a chunk to the list and the block table, and returns its one block, which is held.
func (c *chunks) insert(ch *chunk) (id blocks.ID) {
	ch.segment, id = c.table.AddSegment(ch.addr, ch.layout.Size)
	c.list = slices.Insert(c.list, c.indexAfter(ch.addr), ch)
	return id
}

// indexAfter returns the number of chunks that start at or below addr.
func (c *chunks) indexAfter(addr int) int {
	i, _ := slices.BinarySearchFunc(c.list, addr+1, func(ch *chunk, addr int) int { return cmp.Compare(ch.addr, addr) })
	return i
}

// chunkAt returns the chunk of a block.
func (c *chunks) chunkAt(addr int) *chunk { return c.list[c.indexAfter(addr)-1] }

func (c *chunks) reclaimAndGrow(r request) (blocks.ID, error) {
	if !c.calls.freeWaits && c.anyIdle() {
		c.stats.Retries++
		if err := c.shrink(0); err != nil {
			return 0, err
		}
	}
	return c.grow(r)
}

// Chunks are plain allocations, which cannot move, and which the upstream exports and grants to peers.

func (*chunks) canMoveBusy(*mr.Stream) bool             { return false }
func (*chunks) mappings(int, int) ([]mr.Mapping, error) { return nil, nil }
func (*chunks) pageSize() int                           { return 0 }
func (*chunks) grantPeer(*mr.Device) error              { return nil }
func (*chunks) compact(*mr.Stream)                      {}

func (c *chunks) shrinkWaits() bool { return c.calls.freeWaits && c.anyIdle() }

// isIdle reports whether a chunk is one idle block.
func (c *chunks) isIdle(ch *chunk) bool {
	b := c.table.At(c.table.First(ch.segment))
	return b.Owner == c.idle.heap.Young() && b.Right == 0
}

func (c *chunks) anyIdle() bool { return !c.usedByGraphs() && slices.ContainsFunc(c.list, c.isIdle) }

func (c *chunks) shrink(keep int) (err error) {
	var idle []*chunk
	for _, ch := range c.list {
		if c.isIdle(ch) {
			idle = append(idle, ch)
		}
	}
	// Small chunks are the least useful.
	slices.SortStableFunc(idle, func(a, b *chunk) int { return cmp.Compare(a.layout.Size, b.layout.Size) })
	for _, ch := range idle {
		if c.stats.Reserved.Current <= keep || c.usedByGraphs() {
			break
		}
		if c.has(ch) && c.isIdle(ch) { // checked again, since giveBack releases the lock
			err = errors.Join(err, c.giveBack(ch, nil))
		}
	}
	c.leaveParent()
	return err
}

func (c *chunks) has(ch *chunk) bool {
	i := c.indexAfter(ch.addr)
	return i > 0 && c.list[i-1] == ch
}

// giveBack frees a chunk, none of whose blocks is live or pending, on a stream that follows the work on all of them.
func (c *chunks) giveBack(ch *chunk, s *mr.Stream) (err error) {
	// The chunk leaves the table first: the upstream may hand out its address again before it returns.
	i := c.indexAfter(ch.addr)
	c.list = slices.Delete(c.list, i-1, i)
	c.table.RemoveSegment(ch.segment)
	gone := false
	defer func() {
		if gone {
			c.stats.Reserved.Remove(ch.layout.Size)
			c.stats.Segments.Remove(1)
		} else {
			f, _ := s.ReuseFence()
			c.holdUntil(f, c.insert(ch), s)
			_ = c.collectPending(false) // which makes the chunk idle again, if no work uses it
		}
	}()
	c.callUpstream(0, func() {
		c.segmentChanged(ch.addr, ch.layout.Size, false)
		if err = c.freeChunk(ch.addr, ch.layout, s); err != nil {
			c.segmentChanged(ch.addr, ch.layout.Size, true)
		}
	})
	gone = err == nil
	return err
}

func (c *chunks) releasable(run blocks.Run) int {
	if run.Whole {
		return run.End - run.Addr
	}
	return 0
}

func (c *chunks) segments() []blocks.Segment {
	segments := make([]blocks.Segment, len(c.list))
	for i, ch := range c.list {
		segments[i] = ch.segment
	}
	return segments
}
