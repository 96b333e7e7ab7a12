package pool

// Chunks come from an upstream resource, and go back to it whole. Blocks never merge across them, but see adjoin.go.

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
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
	list          []*chunk // by address
	last          *chunk   // the newest, which may have gone since
	parent        *pages   // set in a private pool over a paged one
	orderedBelow  bool     // the upstream has a use for a request's stream
	stopShrinking func()   // ends the goroutine that waits to give back chunks; nil if there is none

	// These call the upstream without its pointer type. An owner below the pool ends a chunk by calling end.
	allocateChunk func(l mr.Layout, s *mr.Stream, briefly bool, end func(*mr.Stream) error) (int, error)
	freeChunk     func(addr int, l mr.Layout, s *mr.Stream) error
}

type chunk struct {
	addr     int
	layout   mr.Layout
	parts    []chunkPart // in address order; there is only one unless others have been adjoined
	segment  blocks.Segment
	captured bool // a graph may use its free blocks
}

// A chunkPart is one allocation of the upstream's.
type chunkPart struct{ addr, size int }

func (ch *chunk) end() int { return ch.addr + ch.layout.Size }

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
	if below.FreeWaits != mr.WaitsForNothing && p.kind == mr.DeviceMemory && p.dev != nil { // no pool is below
		p.leaveMargin()
	}
	p.properties.Ending = below.Ending
	p.properties.Fills = below.Fills && p.reusesAtOnce // otherwise it takes its chunks in host order
	c := &chunks{engine: &p.engine, orderedBelow: below.ReusesInStreamOrder || below.Fills}
	c.allocateChunk = func(l mr.Layout, s *mr.Stream, briefly bool, end func(*mr.Stream) error) (int, error) {
		var ptr P
		ticket := mr.TicketFor(upstream)
		err := p.dev.Housekeep(func() (err error) {
			if briefly {
				ptr, err = allocateBriefly(upstream, l, s)
			} else {
				ptr, err = upstream.Allocate(l, s)
			}
			return err
		})
		if err != nil {
			return 0, err
		}
		return int(ptr), ticket.ClaimWith(ptr, end)
	}
	c.freeChunk = func(addr int, l mr.Layout, s *mr.Stream) error {
		p.detector.Forget(driver.Addr(addr), l.Size)
		return upstream.Deallocate(P(addr), l, s)
	}
	p.upstream, p.backing = upstream, c
	return c, nil
}

// preferredSize returns the size of chunk for r if memory is plentiful. Requests tend to repeat, so the chunk holds a
// whole number of them.
func (c *chunks) preferredSize(r *request) int {
	if r.want == 0 || c.keepsWhole(r) {
		return r.size
	}
	poolSize := c.stats.Reserved.Current
	if c.orderedBelow { // the rest of each chunk is one stream's, so busy streams would feed each other's chunks
		poolSize = c.table.Bytes.Current
	}
	share := min(poolSize/chunkShare, largestSharedChunk, c.roomAhead())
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

func (c *chunks) grow(r *request) (blocks.ID, error) {
	if id, err := c.growInPlace(r); id != 0 || err != nil {
		return id, err
	}
	return c.growWithin(r, false)
}

func (c *chunks) growWithin(r *request, withMargin bool) (blocks.ID, error) {
	for size := c.preferredSize(r); ; size = r.size {
		if size = min(size, c.room(withMargin)&^(blocks.Unit-1)); size < r.size {
			return 0, errFull
		}
		id, err := c.addChunk(size, r)
		r.upstreamRefused = errors.Is(err, mr.ErrOutOfMemory)
		if size == r.size || !r.upstreamRefused {
			return id, err
		}
	}
}

func (c *chunks) addChunk(size int, r *request) (blocks.ID, error) {
	l := mr.Layout{Size: size}
	if r.align > mr.DefaultAlign {
		l.Align = r.align
	}
	// The upstream may order the chunk behind work on the stream, which the cache's next fence then covers. A volatile
	// stream has no such fence, a graph may run on any stream, and the rest of a chunk that the CPU can touch is idle
	// at once. So in those cases the pool asks for memory that any stream can use, as it does if that costs nothing.
	s, spare := r.stream, 0
	if s == nil || s.Volatile() || c.private != nil || !c.reusesAtOnce || !c.orderedBelow {
		s, spare = nil, shareable(size-r.size, r)
	}
	ch, err := c.takeChunk(r, l, s, spare)
	if err != nil {
		return 0, err
	}
	c.last = ch
	return c.cut(c.insert(ch), r, c.ownerOfRest(r, s != nil)), nil
}

// takeChunk takes a chunk for r from the upstream, on r's stream or the nil one. Of its bytes, spare will be idle.
func (c *chunks) takeChunk(r *request, l mr.Layout, s *mr.Stream, spare int) (*chunk, error) {
	if err := c.ready(); err != nil { // the steps before may have released the lock
		return nil, err
	}
	ch := &chunk{layout: l}
	var addr int
	var err error
	end := func(ownerStream *mr.Stream) error { return c.endChunk(ch, ownerStream) }
	defer c.beginCall(l.Size, spare)()
	c.unlocked(func() {
		if addr, err = c.allocateChunk(l, s, s != r.stream && r.stream.AllocatesWithContext(), end); err == nil {
			c.segmentChanged(addr, l.Size, true)
		}
	})
	if err != nil {
		return nil, err
	}
	ch.addr, ch.parts = addr, []chunkPart{{addr, l.Size}}
	c.noteReserved(l.Size)
	c.follow(sleepStateAt(c.dev, addr), l.Size)
	return ch, nil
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

func (c *chunks) has(ch *chunk) bool {
	i := c.indexAfter(ch.addr)
	return i > 0 && c.list[i-1] == ch
}

// chunkAt returns the chunk of a block.
func (c *chunks) chunkAt(addr int) *chunk { return c.list[c.indexAfter(addr)-1] }

func (c *chunks) reclaimAndGrow(r *request, withMargin bool) (blocks.ID, error) {
	before := c.stats.Reserved.Current
	if !c.calls.freeWaits {
		if err := c.shrink(context.Background(), 0); err != nil {
			return 0, err
		}
	} else if withMargin && c.room(false) < r.size && r.size <= min(c.room(true), c.deviceFree()) {
		c.shrinkIfDeviceIsIdle(0, maxBlock) // a request that is refused leaves this to its wait function
	}
	if c.stats.Reserved.Current < before {
		c.stats.Retries++
	} else if r.upstreamRefused {
		return 0, errFull // it would only refuse again
	}
	return c.growWithin(r, withMargin)
}

// Chunks are plain allocations, which cannot move, and which the upstream exports and grants to peers.

func (*chunks) canMoveBusy(*mr.Stream) bool { return false }
func (*chunks) pageSize() int               { return 0 }
func (*chunks) grantPeer(*mr.Device) error  { return nil }
func (*chunks) compact(*mr.Stream)          {}

func (c *chunks) segments() []blocks.Segment {
	segments := make([]blocks.Segment, len(c.list))
	for i, ch := range c.list {
		segments[i] = ch.segment
	}
	return segments
}
