package mr

// A BlockTable is a hash table with linear probing. A block of at least 2^k bytes and under 2^(k+1) is in size class k,
// and is hashed by its address with the low k bits dropped. A pointer into its middle then differs from that key by at
// most two, so the same table finds a block by any address in it, with three probes for each size class in use.
// A growable block goes by its room, not its size.

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr/driver"
)

// A BlockTable holds a resource's live blocks, each with a note of the resource's own, its [Uses] and its [Claim].
// It words the errors for bad frees and keeps the figures. The zero BlockTable is empty. Once it has grown, adding and
// freeing make no Go allocation.
type BlockTable[P Pointer, Note any] struct {
	mu           sync.Mutex // guards the fields below
	slots        []tableSlot[P, Note]
	count        int    // of the slots in use, at most three quarters of them
	classes      uint64 // a bit for each size class that has been used since the table was last empty
	blocks, live Gauge
	ended        endedBlocks
}

// A tableSlot is empty if its layout is.
type tableSlot[P Pointer, Note any] struct {
	Block[P]
	note     Note
	uses     *Uses    // nil until there is one
	claimant claimant // nil if there is none
	ticket   uint64   // the last that had been issued when the block was added
}

func sizeClass(size int) int { return bits.Len(uint(size)) - 1 }

// firstSlot returns where probing starts for a key, by Fibonacci hashing.
func (t *BlockTable[P, Note]) firstSlot(key uint64, class int) int {
	return int((key + uint64(class)<<56) * 0x9E3779B97F4A7C15 >> bits.LeadingZeros64(uint64(len(t.slots)-1)))
}

func (t *BlockTable[P, Note]) firstSlotOf(b Block[P]) int {
	class := sizeClass(b.Layout.extent())
	return t.firstSlot(uint64(b.Ptr)>>class, class)
}

func (t *BlockTable[P, Note]) nextSlot(i int) int { return (i + 1) & (len(t.slots) - 1) }

// Add records a block that has just been allocated. Its layout is not empty.
func (t *BlockTable[P, Note]) Add(p P, l Layout, note Note) {
	t.mu.Lock()
	t.insert(&tableSlot[P, Note]{Block: Block[P]{p, l}, note: note, ticket: lastTicket.Load()})
	t.blocks.Add(1)
	t.live.Add(l.Size)
	t.mu.Unlock()
}

func (t *BlockTable[P, Note]) insert(slot *tableSlot[P, Note]) {
	if 4*(t.count+1) > 3*len(t.slots) {
		old := t.slots
		t.slots, t.count = make([]tableSlot[P, Note], max(4, 2*len(old))), 0
		for i := range old {
			if !old[i].Layout.Empty() {
				t.insert(&old[i])
			}
		}
	}
	i := t.firstSlotOf(slot.Block)
	for !t.slots[i].Layout.Empty() {
		i = t.nextSlot(i)
	}
	t.slots[i], t.count, t.classes = *slot, t.count+1, t.classes|1<<sizeClass(slot.Layout.extent())
}

// remove empties a slot, and moves up the later ones that probing would no longer reach.
func (t *BlockTable[P, Note]) remove(hole int) {
	mask := len(t.slots) - 1
	for i := t.nextSlot(hole); !t.slots[i].Layout.Empty(); i = t.nextSlot(i) {
		if (i-t.firstSlotOf(t.slots[i].Block))&mask >= (i-hole)&mask {
			t.slots[hole], hole = t.slots[i], i
		}
	}
	t.slots[hole] = tableSlot[P, Note]{}
	if t.count--; t.count == 0 {
		t.classes = 0
	}
}

// find returns the slot of a block, or -1.
func (t *BlockTable[P, Note]) find(b Block[P]) int {
	if t.count > 0 && !b.Layout.Empty() {
		for i := t.firstSlotOf(b); !t.slots[i].Layout.Empty(); i = t.nextSlot(i) {
			if t.slots[i].Ptr == b.Ptr && t.slots[i].Layout.Matches(b.Layout) {
				return i
			}
		}
	}
	return -1
}

// holding returns the slot of the block that p points into, or nil.
func (t *BlockTable[P, Note]) holding(p P) *tableSlot[P, Note] {
	for classes := t.classes; classes != 0; classes &= classes - 1 {
		class := bits.TrailingZeros64(classes)
		for back := range uint64(3) {
			for i := t.firstSlot(uint64(p)>>class-back, class); !t.slots[i].Layout.Empty(); i = t.nextSlot(i) {
				if p-t.slots[i].Ptr < P(t.slots[i].Layout.extent()) {
					return &t.slots[i]
				}
			}
		}
	}
	return nil
}

// Free checks the arguments of a Deallocate, and has free carry it out, with no lock held. The block leaves the table
// first, since its address may be handed out again before free returns, and comes back if free fails.
// If free is nil, the block is only forgotten.
func (t *BlockTable[P, Note]) Free(p P, l Layout, free func(Note, Uses) error) error {
	if err := l.Check(); err != nil || p == 0 && l.Empty() {
		return err
	}
	t.mu.Lock()
	i := t.find(Block[P]{p, l})
	if i < 0 {
		defer t.mu.Unlock()
		return t.mismatch(p, l)
	}
	slot := t.slots[i]
	t.remove(i)
	t.blocks.Remove(1)
	t.live.Remove(l.Size)
	t.mu.Unlock()
	if free == nil {
		return nil
	}
	err := free(slot.note, slot.copyOfUses())
	if err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.insert(&slot)
		t.blocks.Restore(1)
		t.live.Restore(l.Size)
	}
	return err
}

// mismatch returns the error for a pointer and a layout that name no block.
func (t *BlockTable[P, Note]) mismatch(p P, l Layout) error {
	if slot := t.holding(p); slot != nil {
		return slot.CheckFree(p, l)
	}
	return Block[P]{}.CheckFree(p, l)
}

// Resize checks that a resizing names a live block, and has resize carry it out, with no lock held. If that succeeds,
// the block has the new size, and the note as resize has left it. If resize is nil, only the size is changed.
func (t *BlockTable[P, Note]) Resize(c Resizing[P], resize func(Note, Uses) (Note, error)) error {
	t.mu.Lock()
	i := t.find(c.Block)
	if i < 0 {
		defer t.mu.Unlock()
		return t.mismatch(c.Ptr, c.Layout)
	}
	note, uses := t.slots[i].note, t.slots[i].copyOfUses()
	// Bytes that a shrink gives up may be handed out again before it returns, so they leave the table first.
	if c.Change() < 0 {
		t.setSize(c.Block, c.Size, note)
	}
	t.mu.Unlock()

	var err error
	changed := note
	if resize != nil {
		changed, err = resize(note, uses)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	listed := c.Block
	listed.Layout.Size = min(c.Layout.Size, c.Size)
	if err != nil {
		t.setSize(listed, c.Layout.Size, note)
		return err
	}
	t.setSize(listed, c.Size, changed)
	t.live.Change(c.Change())
	return nil
}

// setSize changes a block's slot but not the figures. The block has gone only if its user freed it during the resizing.
func (t *BlockTable[P, Note]) setSize(b Block[P], size int, note Note) {
	if i := t.find(b); i >= 0 {
		slot := t.slots[i]
		t.remove(i)
		slot.Layout.Size, slot.note = size, note
		t.insert(&slot)
	}
}

func (slot *tableSlot[P, Note]) copyOfUses() Uses {
	if slot.uses == nil {
		return Uses{addr: driver.Addr(slot.Ptr)}
	}
	return slot.uses.clone()
}

// Lookup returns the live block that holds p, with its note.
func (t *BlockTable[P, Note]) Lookup(p P) (block Block[P], note Note, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if slot := t.holding(p); slot != nil {
		return slot.Block, slot.note, true
	}
	return block, note, false
}

// Blocks returns the live blocks in address order.
func (t *BlockTable[P, Note]) Blocks() []Block[P] {
	return t.blocksWhere(func(*tableSlot[P, Note]) bool { return true })
}

func (t *BlockTable[P, Note]) blocksWhere(wanted func(*tableSlot[P, Note]) bool) (blocks []Block[P]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.slots {
		if slot := &t.slots[i]; !slot.Layout.Empty() && wanted(slot) {
			blocks = append(slices.Grow(blocks, t.count-len(blocks)), slot.Block)
		}
	}
	slices.SortFunc(blocks, func(a, b Block[P]) int { return cmp.Compare(a.Ptr, b.Ptr) })
	return blocks
}

// EditUses calls edit, under the table's lock, with the uses of the live block that p points into.
func (t *BlockTable[P, Note]) EditUses(p P, edit func(*Uses) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	slot := t.holding(p)
	if slot == nil {
		return errInNoBlock(driver.Addr(p))
	}
	if slot.uses == nil {
		slot.uses = new(slot.copyOfUses())
	}
	return edit(slot.uses)
}

// Uses does the work of a [UseReporter].
func (t *BlockTable[P, Note]) Uses(addr driver.Addr) (Fence, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if slot := t.holding(P(addr)); slot != nil && slot.uses != nil {
		return slot.uses.Beyond(nil)
	}
	return Fence{}, nil
}

// Export does the work of an [Exporter] whose blocks lie in no pages of its own.
func (t *BlockTable[P, Note]) Export(addr driver.Addr, until Fence) ([]Mapping, error) {
	return nil, t.EditUses(P(addr), func(uses *Uses) error {
		uses.AddFence(until)
		return nil
	})
}

// Stats returns the figures Blocks and Live.
func (t *BlockTable[P, Note]) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	return Stats{Blocks: t.blocks, Live: t.live}
}

// ResetStats starts some figures afresh.
func (t *BlockTable[P, Note]) ResetStats(which Reset) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.blocks.reset(which)
	t.live.reset(which)
}

// CheckFree returns an error unless Deallocate(p, l) names this block, which is the live one that p points into, or
// the zero Block if there is none.
func (b Block[P]) CheckFree(p P, l Layout) error {
	switch {
	case b.Ptr != p || b.Layout.Empty():
		return fmt.Errorf("%w: %#x is not the start of a live block", ErrInvalidPointer, uintptr(p))
	case !b.Layout.Matches(l):
		return fmt.Errorf("%w: %#x was allocated as %+v, not %+v", ErrInvalidLayout, uintptr(p), b.Layout, l)
	}
	return nil
}

func errInNoBlock(addr driver.Addr) error {
	return fmt.Errorf("%w: %#x is in no live block", ErrInvalidPointer, uintptr(addr))
}

// CheckClose returns the error of a Close that finds these figures: one that matches [ErrLiveBlocks] and names what
// was closed, or nil if nothing is live. The number of blocks may be unknown.
func (s Stats) CheckClose(what string) error {
	if s.Live.Current <= 0 && s.Blocks.Current <= 0 {
		return nil
	}
	size := units.Format(s.Live.Current)
	if s.Blocks.Current == 0 {
		return liveBlocksError(fmt.Sprintf("the %s was closed with %s still live", what, size))
	}
	return liveBlocksError(fmt.Sprintf("the %s was closed with %d live block(s), %s in all",
		what, s.Blocks.Current, size))
}

type liveBlocksError string

func (e liveBlocksError) Error() string { return string(e) }
func (liveBlocksError) Unwrap() error   { return ErrLiveBlocks }
