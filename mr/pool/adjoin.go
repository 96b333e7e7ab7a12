package pool

// A private pool over a paged pool has its chunks placed side by side, so that its blocks merge across them as they do
// in the parent. Graphs that are captured from small to large then need only as much as the largest.
//
// The chunks still come through the upstream, so every layer in between sees and charges them. Beside that call, the
// private pool tells the parent where it wants a chunk of that size. If another block is in the way, the chunks start
// afresh in the top quarter of the parent's addresses, where the parent's own growth does not go.

import (
	"errors"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// pagedBacking returns the pool's backing if that is paged. It needs no lock.
func (e *engine) pagedBacking() *pages {
	p, _ := e.backing.(*pages)
	return p
}

// growInPlace takes a chunk for r that later ones can adjoin, or that adjoins the last. It returns 0 and no error if an
// ordinary chunk should be tried.
func (c *chunks) growInPlace(r *request) (blocks.ID, error) {
	last := c.last
	if c.parent == nil || last == nil || !c.has(last) || c.keepsWhole(r) || r.align > blocks.Unit ||
		last.captured && !r.stream.Capturing() {
		return 0, nil
	}
	_, tail := c.freeTail(last, r)
	whole := units.RoundUp(c.preferredSize(r), c.parent.size)
	id, err := c.addChunkAt(last.end(), units.RoundUp(max(whole-tail, 1), c.parent.size), r)
	if id == 0 && err == nil && c.cached() >= r.size/4 { // with so much free, merging is likely to pay
		id, err = c.addChunkAt(0, whole, r)
	}
	if errors.Is(err, mr.ErrOutOfMemory) { // a chunk of just r's size may still fit
		err = nil
	}
	return id, err
}

// freeTail returns the first of the blocks at a chunk's end that r can use at once, or 0, and their bytes.
func (c *chunks) freeTail(ch *chunk, r *request) (first blocks.ID, size int) {
	cache, last := c.cacheOf(r.stream), c.table.BlockAt(ch.end()-1)
	for id := last; c.usableWithoutWait(c.table.At(id).Owner, cache); id = c.table.At(id).Left {
		first, size = id, size+c.table.At(id).Size
	}
	return first, size
}

// addChunkAt takes a chunk that the parent places at addr, or with 0 in a place of its own, and returns a held block
// for r. It returns 0 if the parent cannot do so, or if another goroutine has got in the way.
func (c *chunks) addChunkAt(addr, size int, r *request) (blocks.ID, error) {
	if size > c.room(false) {
		return 0, nil
	}
	var withdraw func()
	if c.unlocked(func() { withdraw = c.parent.expect(addr, size) }); withdraw == nil {
		return 0, nil
	}
	defer withdraw()
	if size > c.room(false) {
		return 0, nil
	}
	ch, err := c.takeChunk(r, mr.Layout{Size: size}, nil, shareable(size-r.size, r))
	if err != nil {
		return 0, err
	}
	if i := c.indexAfter(addr - 1); ch.addr == addr && i > 0 && c.list[i-1].end() == addr {
		ch = c.list[i-1]
		c.adjoin(ch, size)
	} else if c.table.Put(c.insert(ch), c.idle.heap.Young()); size < r.size {
		// By itself it is too small. No graph has used it yet, and later the pool could not give it back.
		return 0, c.giveBack(ch, nil)
	}
	c.last = ch
	first, _ := c.freeTail(ch, r)
	cache := c.cacheOf(r.stream)
	q := r.search(func(o blocks.Owner) bool { return c.usableWithoutWait(o, cache) })
	site := c.table.SiteFrom(first, c.table.At(first).Addr, &q)
	if site.First == 0 || c.launchMayOverwrite(site.Addr, r.stream) {
		return 0, nil
	}
	return c.table.Fuse(c.table.Claim(nil, site, &q)), nil
}

// adjoin adds an idle allocation of size bytes to the end of a chunk.
func (c *chunks) adjoin(ch *chunk, size int) {
	c.table.Put(c.table.Append(c.table.BlockAt(ch.end()-1), size), c.idle.heap.Young())
	ch.parts = append(ch.parts, chunkPart{ch.end(), size})
	ch.layout.Size += size
}

// separateIfIdle returns a chunk that is just the given part, or nil if the part has gone or is not idle. Chunks are
// split for nothing else, since a checkpoint's block may span their parts.
func (c *chunks) separateIfIdle(part chunkPart) *chunk {
	if c.indexAfter(part.addr) == 0 {
		return nil
	}
	ch := c.chunkAt(part.addr)
	i := slices.Index(ch.parts, part)
	if i < 0 || !c.isIdle(ch, part) {
		return nil
	}
	if i+1 < len(ch.parts) {
		c.splitChunk(ch, i+1)
	}
	if i > 0 {
		return c.splitChunk(ch, i)
	}
	return ch
}

// splitChunk returns a new chunk that has a chunk's parts from index i on.
func (c *chunks) splitChunk(ch *chunk, i int) *chunk {
	addr := ch.parts[i].addr
	rest := &chunk{
		addr: addr, layout: mr.Layout{Size: ch.end() - addr}, parts: slices.Clone(ch.parts[i:]),
		segment: c.table.SplitSegment(addr),
	}
	ch.parts, ch.layout.Size = ch.parts[:i], addr-ch.addr
	c.list = slices.Insert(c.list, c.indexAfter(addr), rest)
	return rest
}

// mappings returns the pieces under a block of a chunk with several parts, since the parent knows only of the part in
// which the block starts. The upstream exports any other block.
func (c *chunks) mappings(addr, size int) ([]mr.Mapping, error) {
	if len(c.chunkAt(addr).parts) < 2 {
		return nil, nil
	}
	c.parent.mu.Lock()
	defer c.parent.mu.Unlock()
	return c.parent.mappings(addr, size)
}

// An expectedChunk is a request on the nil stream that a private pool is about to make, and where it wants the block.
type expectedChunk struct{ addr, size int }

// expect has the next request of size bytes on the nil stream placed at addr, or with 0 in a place of its own, until
// withdraw is called. It returns nil if that place is taken. Both functions take the lock.
func (p *pages) expect(addr, size int) (withdraw func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = p.collect(nil, reachFor(size)) // a failure only leaves less to choose from
	if addr == 0 {
		addr = p.placeApart()
	}
	r := request{size: size, align: blocks.Unit}
	if p.closed || p.table.SiteFrom(p.table.BlockAt(addr), addr, p.searchFor(&r)).First == 0 {
		return nil
	}
	chunk := &expectedChunk{addr, size}
	p.expected = append(p.expected, chunk)
	p.leaveFastPath(p.idle)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.expected = slices.DeleteFunc(p.expected, func(other *expectedChunk) bool { return other == chunk })
	}
}

// apartFrom returns the address from which the range is left to private pools. A short range has no such part.
func (p *pages) apartFrom() int {
	if p.span < rangeFactor/2*p.dev.Info().Memory {
		return p.base + p.span
	}
	return p.base + p.span/4*3
}

// placeApart returns the middle of the largest gap in the private pools' part of the range, or 0.
func (p *pages) placeApart() (addr int) {
	largest := 0
	for id := range p.table.From(p.table.Gaps(), 0) {
		gap := p.table.At(id)
		if from := max(gap.Addr, p.apartFrom()); gap.End()-from > largest {
			largest, addr = gap.End()-from, max((from+gap.End())/2&^(p.size-1), gap.Addr)
		}
	}
	return addr
}

// placeExpected holds a block for r where a private pool wants it, if one does. Idle pieces move there if they fit, so
// that the chunk uses the memory that an ordinary one would have.
func (p *pages) placeExpected(r *request) (blocks.ID, error) {
	i := slices.IndexFunc(p.expected, func(c *expectedChunk) bool { return c.size == r.want })
	if i < 0 || r.stream != nil {
		return 0, nil
	}
	addr := p.expected[i].addr
	p.expected = slices.Delete(p.expected, i, i+1)
	if err := errors.Join(p.askFreeMemory(r.size), p.ready()); err != nil || addr%r.align != 0 {
		return 0, err
	}
	q := p.searchFor(r)
	site := p.table.SiteFrom(p.table.BlockAt(addr), addr, q)
	g := p.claim(r, site, q)
	if g == nil {
		return 0, nil
	}
	g.exact = true // what juts out would be the parent's, and in the way of the next chunk
	p.supply(g, p.donorsFor(r, site.Unmapped), site.Unmapped)
	if g.created > p.room(false) { // a soft limit is no reason to refuse, since any other place would take more
		p.table.Unclaim(g.parts)
		return 0, nil
	}
	id, err := p.populate(g)
	if errors.Is(err, mr.ErrOutOfMemory) {
		return 0, p.ready()
	}
	return id, err
}
