package adapt

import "github.com/gpumr/gpumr/mr"

// Align raises the alignment of blocks of at least threshold bytes to align, a power of two. Smaller blocks, and those
// that ask for more, keep their own.
func Align[P mr.Pointer](r mr.MemoryResource[P], align, threshold int) mr.MemoryResource[P] {
	least := mr.Layout{Size: threshold, Align: align}
	if err := least.Check(); err != nil {
		return unusable[P]{err}
	}
	return &aligned[P]{decorator: decorator[P]{orMissing(r)}, least: least, owned: mr.PropertiesOf(r).Owned()}
}

type aligned[P mr.Pointer] struct {
	decorator[P]
	least mr.Layout
	owned bool // an owner below may end the blocks
	liveBlocks[P, struct{}]
}

func (a *aligned[P]) raise(l mr.Layout) mr.Layout {
	if l.Size >= a.least.Size && l.Alignment() < a.least.Alignment() {
		l.Align = a.least.Align
	}
	return l
}

func (a *aligned[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	ticket := ticketIf(a.owned, a.upstream)
	p, err := a.upstream.Allocate(a.raise(l), s)
	if err != nil {
		return 0, err
	}
	return a.add(a, ticket, p, l, s, struct{}{})
}

func (a *aligned[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return a.table.Free(p, l, func(struct{}, mr.Uses) error { return a.upstream.Deallocate(p, a.raise(l), s) })
}
