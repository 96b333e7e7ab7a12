package adapt

import (
	"cmp"
	"fmt"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
)

// Align raises the alignment of blocks of at least threshold bytes to align, a power of two. Smaller blocks, and those
// that ask for more, keep their own. A growable block goes by its room.
func Align[P mr.Pointer](r mr.MemoryResource[P], align, threshold int) mr.MemoryResource[P] {
	least := mr.Layout{Size: threshold, Align: align}
	if err := least.Check(); err != nil {
		return unusable[P]{err}
	}
	owned := mr.PropertiesOf(r).Owned()
	return &aligned[P]{
		decorator: decorator[P]{orMissing(r)}, least: least, owned: owned, recordsAll: owned || !mr.CanLookup(r),
	}
}

// An aligned adaptor records only the blocks whose layout it could not tell from the upstream's. The usual request
// names no alignment, and passes straight through.
type aligned[P mr.Pointer] struct {
	decorator[P]
	least      mr.Layout
	owned      bool // an owner below may end the blocks
	recordsAll bool // it is owned, or the upstream cannot look blocks up
	liveBlocks[P, struct{}]
	recorded atomic.Int64 // the number of blocks in the table
}

func (a *aligned[P]) raise(l mr.Layout) mr.Layout {
	if max(l.Size, l.Room) >= a.least.Size && !l.Empty() && l.Alignment() < a.least.Alignment() {
		l.Align = a.least.Align
	}
	return l
}

func (a *aligned[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if l.Align == 0 && !l.Empty() && !a.recordsAll {
		return a.upstream.Allocate(a.raise(l), s)
	}
	if err := l.Check(); err != nil || l.Empty() {
		return 0, err
	}
	ticket := ticketIf(a.owned, a.upstream)
	p, err := a.upstream.Allocate(a.raise(l), s)
	if err != nil {
		return 0, err
	}
	a.recorded.Add(1)
	if p, err = a.add(a, ticket, p, l, s, struct{}{}); err != nil {
		a.recorded.Add(-1)
	}
	return p, err
}

func (a *aligned[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if a.isRecorded(p) {
		err := a.table.Free(p, l, func(struct{}, mr.Uses) error { return a.upstream.Deallocate(p, a.raise(l), s) })
		if err == nil && p != 0 {
			a.recorded.Add(-1)
		}
		return err
	}
	if l.Align != 0 && !l.Empty() {
		block, _ := a.Lookup(p)
		if err := cmp.Or(l.Check(), block.CheckFree(p, l)); err != nil {
			return err
		}
	}
	return a.upstream.Deallocate(p, a.raise(l), s)
}

var errCrossesThreshold = fmt.Errorf("%w: the block's new size has another alignment", mr.ErrUnsupported)

func (a *aligned[P]) Resize(c mr.Resizing[P]) error {
	raised := c
	if raised.Layout = a.raise(c.Layout); raised.Resized() != a.raise(c.Resized()) {
		return errCrossesThreshold
	}
	if a.isRecorded(c.Ptr) {
		return a.resize(c, func() error { return raised.PassTo(a.upstream) })
	}
	return raised.PassTo(a.upstream)
}

func (a *aligned[P]) isRecorded(p P) bool {
	if a.recordsAll || a.recorded.Load() == 0 {
		return a.recordsAll
	}
	_, found := a.liveBlocks.Lookup(p)
	return found
}

// Lookup implements [mr.Finder].
func (a *aligned[P]) Lookup(p P) (mr.Block[P], bool) {
	if a.isRecorded(p) {
		return a.liveBlocks.Lookup(p)
	}
	block, found := mr.Lookup(a.upstream, p)
	if plain := (mr.Layout{Size: block.Layout.Size, Room: block.Layout.Room}); block.Layout == a.raise(plain) {
		block.Layout = plain
	}
	return block, found
}
