package pool

import (
	"sort"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// Lookup returns the live block that holds ptr. That takes constant time for a block's start, and otherwise a walk
// along its segment.
func (p *typedEngine[P]) Lookup(ptr P) (mr.Block[P], bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	id := p.blockContaining(int(ptr))
	if id == 0 {
		return mr.Block[P]{}, false
	}
	return blockOf[P](p.table.At(id)), true
}

func blockOf[P mr.Pointer](b *blocks.Block) mr.Block[P] {
	return mr.Block[P]{Ptr: P(b.Addr), Layout: layoutOf(b)}
}

// blockContaining returns the live block that addr points into, or 0.
func (e *engine) blockContaining(addr int) blocks.ID {
	if id := e.table.Find(addr); id != 0 {
		return id
	}
	segments := e.backing.segments()
	after := sort.Search(len(segments), func(i int) bool { return e.table.At(e.table.First(segments[i])).Addr > addr })
	if after == 0 {
		return 0
	}
	for id := range e.table.Blocks(segments[after-1]) {
		if b := e.table.At(id); addr < b.End() {
			if b.Owner == blocks.Live && addr < b.Addr+b.Want {
				return id
			}
			break
		}
	}
	return 0
}
