package pool

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// Lookup returns the live block that holds ptr. That takes constant time for a block's start, and otherwise
// logarithmic time on average.
func (p *typedEngine[P]) Lookup(ptr P) (mr.Block[P], bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	id := p.blockContaining(int(ptr))
	if id != 0 {
		return blockOf[P](p.table.At(id)), true
	}
	if g := p.growableAt(int(ptr)); g != nil {
		return mr.Block[P]{Ptr: P(g.base), Layout: g.layout}, true
	}
	return mr.Block[P]{}, false
}

func blockOf[P mr.Pointer](b *blocks.Block) mr.Block[P] {
	return mr.Block[P]{Ptr: P(b.Addr), Layout: layoutOf(b)}
}

// blockContaining returns the live block that addr points into, or 0.
func (e *engine) blockContaining(addr int) blocks.ID {
	id := e.table.BlockAt(addr)
	if b := e.table.At(id); b.Owner != blocks.Live || addr >= b.Addr+b.Want {
		return 0
	}
	return id
}

// InSegment implements [mr.SegmentFinder].
func (e *engine) InSegment(addr driver.Addr) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p := e.pagedBacking(); p != nil {
		if g, found := p.growables.all.At(int(addr)); found {
			return int(addr) < g.Lo+g.Value.mapped
		}
	}
	id := e.table.BlockAt(int(addr))
	return id != 0 && e.table.At(id).Owner != blocks.Gap
}

// InSegment implements [mr.SegmentFinder].
func (a *Arena[P]) InSegment(addr driver.Addr) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.hasChunk && P(addr)-a.base < P(a.layout.Size)
}
