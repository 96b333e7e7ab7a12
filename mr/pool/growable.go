package pool

// A growable block has a reservation of addresses to itself, outside the pool's range and its block table: a thousand
// blocks that may each grow to a GiB would not fit in there. Pieces are mapped from its start as far as it needs them.
//
// A piece is given back only whole, so its size depends on where it lies: about a sixteenth of what comes before it.
// Whatever length the block then grows or shrinks to, the last piece wastes little, and the pieces are few.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// A piece of a growable block is 1/growableShare of the bytes before it, or up to a quarter while that is no more
	// than smallGrowablePiece.
	growableShare, smallGrowablePiece = 16, 4 << 20
)

// growables is the paged backing's account of its growable blocks.
type growables struct {
	all   spans.Map[*growable] // by their reservations
	freed []*growable          // those that have no live block, oldest first
	roomy []*growable          // those that may have whole pieces to spare

	// Growable blocks pay for their pieces with the idle ones of the pool's range, until the range turns out to need
	// them.
	tookIdle, heapNeedsIdle bool
	paidAhead               int // what has been given back beyond the need, since a piece goes whole
}

// A growable is a reservation, with the block that lives there or did.
type growable struct {
	base, span int
	layout     mr.Layout // empty once the block has been freed
	mapped     int       // the bytes from base on that have pieces
	growingTo  int       // the size that a call under way is finding pieces for, or 0

	work      mr.Uses // what may still use the mapped bytes beyond the size
	holds     mr.Uses // the open graphs and exports that may use those before heldTo
	heldTo    int
	awaited   bool // the pool's pending queue has a fence on all of work
	listed    bool // it is in growables.roomy
	inherited bool // its spare pieces are from the block before, so this one will probably want them too
}

func (g *growable) block() mr.Block[address] {
	return mr.Block[address]{Ptr: address(g.base), Layout: g.layout}
}

func (g *growable) addWork(f mr.Fence) {
	g.work.AddFence(f)
	g.awaited = false
}

// allocated returns the bytes that count as the block's.
func (g *growable) allocated() int { return units.RoundUp(g.layout.Size, blocks.Unit) }

// growableAt returns the live growable block whose room holds addr, or nil.
func (e *engine) growableAt(addr int) *growable {
	if p := e.pagedBacking(); p != nil {
		if g, found := p.growables.all.At(addr); found && addr < g.Lo+g.Value.layout.Room {
			return g.Value
		}
	}
	return nil
}

// allocateGrowable is the slow path of Allocate for a layout with room. It takes the lock.
func (p *pages) allocateGrowable(l mr.Layout, s *mr.Stream) (_ int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.ready(); err != nil {
		return 0, err
	}
	defer p.finishClose()
	g := p.reuseGrowable(l, s)
	if g == nil {
		if g, err = p.reserveGrowable(l); err != nil {
			return 0, err
		}
	}
	// Until the block is live, it is among neither the live nor the freed, so nobody else takes its addresses.
	if err := p.back(g, l.Size, s); err != nil {
		p.growables.freed = append(p.growables.freed, g)
		return 0, err
	}
	p.setLayout(g, l)
	p.table.Adjust(1, 0, 0)
	p.records.Add(address(g.base), l, blockNote{})
	p.detector.Allocated(driver.Addr(g.base), l.Size, s)
	return g.base, nil
}

// reuseGrowable returns one of the last blocks to have been freed, if s can use its addresses and pieces at once.
func (p *pages) reuseGrowable(l mr.Layout, s *mr.Stream) *growable {
	freed, span := p.growables.freed, units.RoundUp(l.Room, p.size)
	for i := len(freed) - 1; i >= max(len(freed)-leastReach, 0); i-- {
		g := freed[i]
		if g.span < span || g.span/2 > span || g.base%l.Alignment() != 0 || g.needs() > 0 {
			continue
		}
		if busy, err := g.work.Beyond(s); err == nil && busy == (mr.Fence{}) {
			p.growables.freed, g.inherited = slices.Delete(freed, i, i+1), true
			return g
		}
	}
	return nil
}

func (p *pages) reserveGrowable(l mr.Layout) (*growable, error) {
	g := &growable{span: units.RoundUp(l.Room, p.size)}
	reserve := func() (err error) {
		defer p.beginCall(0, 0)()
		var base driver.Addr
		p.unlocked(func() { base, err = p.pager.Reserve(g.span, max(p.size, l.Align)) })
		g.base = int(base)
		return err
	}
	if len(p.growables.freed) > leastReach { // none of them fits, and their addresses must not pile up
		_ = p.unreserveFreed() // Trim reports a failure
	}
	err := reserve()
	if err != nil && len(p.growables.freed) > 0 && p.releaseSpare(context.Background(), maxBlock, true) == nil {
		err = reserve()
	}
	switch {
	case errors.Is(err, mr.ErrOutOfMemory):
		p.stats.Failures++
		return nil, &mr.OutOfMemoryError{
			Layer: "address space", Requested: l.Room, Err: fmt.Errorf("addresses ran out, not memory: %w", err),
		}
	case err != nil:
		return nil, err
	}
	p.growables.all.Put(g.base, g.base+g.span, g)
	p.residency.Add(driver.Addr(g.base), g.span)
	return g, nil
}

// setLayout changes a block's layout, and the figures for its bytes.
func (p *pages) setLayout(g *growable, l mr.Layout) {
	allocated, size := g.allocated(), g.layout.Size
	g.layout = l
	p.surplus -= g.allocated() - allocated
	p.table.Adjust(0, g.allocated()-allocated, l.Size-size)
}

func (p *pages) setMapped(g *growable, mapped int) {
	p.surplus, g.mapped = p.surplus+mapped-g.mapped, mapped
}

func (p *pages) growGrowable(g *growable, size int, s *mr.Stream) error {
	return p.records.Resize(resizing(g.base, g.layout, size), func(note blockNote, _ mr.Uses) (blockNote, error) {
		err := p.back(g, size, s)
		if err == nil {
			p.detector.Resized(driver.Addr(g.base), g.layout.Size, size, s)
			p.setLayout(g, mr.Layout{Size: size, Align: g.layout.Align, Room: g.layout.Room})
		}
		return note, err
	})
}

// back sees that the first size bytes of a reservation have pieces, and that work on s may use them.
func (p *pages) back(g *growable, size int, s *mr.Stream) error {
	if size <= g.layout.Size {
		return p.ready()
	}
	g.growingTo = size
	defer func() { g.growingTo = 0 }()
	r := &request{want: size - g.layout.Size, stream: s}
	if err := p.followSpareWork(g, r); err != nil || size <= g.mapped {
		return errors.Join(err, p.ready())
	}
	lacking := func() int { return units.RoundUp(size, p.size) - g.mapped }
	_, end := p.growablePieces(g.mapped, size, g.span)
	p.payForGrowable(end - g.mapped)
	return p.mapWithRetries(r, lacking, func() error {
		if err := p.ready(); err != nil {
			return err
		}
		// The last piece reaches beyond the need only as far as there is room to spare.
		furthest := min(g.span, g.mapped+max(lacking(), p.roomAhead()&^(p.size-1)))
		err := p.mapGrowable(g, size, furthest)
		if needed := g.mapped + lacking(); errors.Is(err, mr.ErrOutOfMemory) && furthest > needed {
			err = p.mapGrowable(g, size, needed)
		}
		return err
	})
}

// mapGrowable maps pieces until a reservation has size bytes, and no further than furthest.
func (p *pages) mapGrowable(g *growable, size, furthest int) error {
	sizes, end := p.growablePieces(g.mapped, size, furthest)
	err := p.mapNew(g.base+g.mapped, sizes)
	if err == nil {
		p.setMapped(g, end)
	}
	return err
}

// growablePieces returns the sizes of the pieces that take a reservation from one mapped size to another, and where
// they end, which is no further than furthest.
func (p *pages) growablePieces(from, to, furthest int) (sizes []int, end int) {
	for end = from; end < to; end += sizes[len(sizes)-1] {
		size := max(end/growableShare, min(end/4, smallGrowablePiece)) &^ (p.size - 1)
		sizes = append(sizes, min(max(size, p.size), furthest-end))
	}
	return sizes, end
}

// followSpareWork orders r's stream after the work on the bytes that a block had before, or refuses r if only the host
// could wait for that.
func (p *pages) followSpareWork(g *growable, r *request) error {
	if !g.holds.Empty() { // a graph's launches may use the bytes, though they were freed
		g.addWork(fenceOn(&g.holds).Queued())
	}
	busy, err := g.work.Beyond(r.stream)
	switch {
	case err != nil || busy == (mr.Fence{}):
		return err
	case r.stream == nil:
		return &mr.OutOfMemoryError{Layer: "pool", Requested: r.want, Pending: r.want, Wait: busy.Wait}
	}
	p.stats.StreamWaits++
	return r.stream.WaitFor(busy)
}

func (p *pages) shrinkGrowable(g *growable, size int, s *mr.Stream) error {
	return p.records.Resize(resizing(g.base, g.layout, size), func(note blockNote, exports mr.Uses) (blockNote, error) {
		return note, p.cutOff(g, mr.Layout{Size: size, Align: g.layout.Align, Room: g.layout.Room}, exports, s)
	})
}

func (p *pages) freeGrowable(g *growable, s *mr.Stream) error {
	return p.records.Free(address(g.base), g.layout, func(_ blockNote, exports mr.Uses) error {
		err := p.cutOff(g, mr.Layout{}, exports, s)
		if err == nil {
			p.table.Adjust(-1, 0, 0)
			p.growables.freed = append(p.growables.freed, g)
		}
		return err
	})
}

// cutOff gives a block a smaller layout. The bytes beyond are spare once the work on s and the exports are done.
func (p *pages) cutOff(g *growable, l mr.Layout, exports mr.Uses, s *mr.Stream) error {
	f, err := exports.Fence(s)
	if err != nil {
		return err
	}
	if f.Held() {
		g.holds.AddFence(f)
		g.heldTo = max(g.heldTo, g.allocated(), 1) // the addresses are held even if there are no bytes
	} else {
		g.addWork(f)
	}
	p.detector.Resized(driver.Addr(g.base), g.layout.Size, l.Size, s, f)
	p.setLayout(g, l)
	p.listRoomy(g)
	g.inherited = false
	return nil
}
