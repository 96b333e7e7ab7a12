package blocks

// A heap is two-level segregated fit (TLSF): a list of free blocks for each class of sizes, a bitmap of the lists
// that are not empty, and a bitmap of that bitmap's words. Two bit scans find the next class with a block in it.
//
// One block of a heap may be open: free, but on no list. It is the block that was last split or merged, which is often
// the next one to be. Leaving it off the lists skips most of the work on lists and bitmaps.

import (
	"iter"
	"math"
	"math/bits"
)

const (
	classBits = 5 // 32 classes between powers of two, so a class spans at most 3% of its sizes
	classes   = 64 << classBits
)

// classOf returns the class of a size. A float64 is already a logarithm followed by a linear fraction, so the class is
// a few of its bits. The exponent's low six bits rise without wrapping for all sizes from 2 up.
func classOf(size int) uint {
	return uint(math.Float64bits(float64(size))>>(52-classBits)) % classes
}

// A Heap holds free blocks in two generations, which do not merge with each other. Frees join the young one.
type Heap struct {
	young    Owner
	open     ID
	summary  uint64
	occupied [classes / 64]uint64
	lists    [classes]ID
}

// Common returns the table's first heap, which everyone may draw on besides their own.
func (t *Table) Common() *Heap { return &t.common }

// NewHeap adds an empty heap to the table.
func (t *Table) NewHeap() *Heap {
	h := &Heap{young: firstHeap + Owner(2*len(t.heaps))}
	t.heaps = append(t.heaps, h)
	return h
}

// HeapIndex says which of the table's heaps, in order of creation, holds the blocks of a free owner.
func (o Owner) HeapIndex() int { return int(o-firstHeap) / 2 }

// Young returns the owner of blocks freed since the last [Heap.Age].
func (h *Heap) Young() Owner { return h.young }

// Old returns the owner of blocks freed before that.
func (h *Heap) Old() Owner { return h.young ^ 1 }

// Age makes the young generation the old one, which must be empty.
func (h *Heap) Age() { h.young ^= 1 }

// Empty reports whether the heap has no block.
func (h *Heap) Empty() bool { return h.summary|uint64(h.open) == 0 }

// above returns the lowest occupied class above c, or 0.
func (h *Heap) above(c uint) uint {
	word := c / 64
	if rest := h.occupied[word%(classes/64)] & (^uint64(1) << (c % 64)); rest != 0 {
		return word*64 + uint(bits.TrailingZeros64(rest))
	}
	rest := h.summary & (^uint64(1) << (word % 64))
	if rest == 0 {
		return 0
	}
	word = uint(bits.TrailingZeros64(rest))
	return word*64 + uint(bits.TrailingZeros64(h.occupied[word%(classes/64)]))
}

// push puts a block at the head of the list for class c.
func (h *Heap) push(s slab, id ID, b *Block, c uint) {
	head := h.lists[c%classes]
	h.lists[c%classes] = id
	b.prev, b.next, b.class = 0, head, uint16(c)
	s.at(head).prev = id
	h.occupied[c%classes/64] |= 1 << (c % 64)
	h.summary |= 1 << (c / 64 % 64)
}

// unlink takes a block off its list.
func (h *Heap) unlink(s slab, b *Block) {
	s.at(b.next).prev = b.prev
	if b.prev != 0 {
		s.at(b.prev).next = b.next
	} else {
		h.setHead(uint(b.class), b.next)
	}
}

// setHead makes next the head of the list for class c, and clears the bitmaps' bits if that empties the list.
func (h *Heap) setHead(c uint, next ID) {
	c %= classes
	if h.lists[c] = next; next == 0 {
		if h.occupied[c/64] ^= 1 << (c % 64); h.occupied[c/64] == 0 {
			h.summary ^= 1 << (c / 64)
		}
	}
}

// From yields the blocks of h that have at least size bytes, by rising class. It lists the open block first, which
// changes the next fit. The loop may remove the block that it is given, but no other block of h.
func (t *Table) From(h *Heap, size int) iter.Seq[ID] {
	return func(yield func(ID) bool) {
		t.listOpen(h)
		for c := classOf(max(size, Unit)); c != 0; c = h.above(c) {
			for id := h.lists[c]; id != 0; {
				b := t.At(id)
				next := b.next
				if b.Size >= size && !yield(id) {
					return
				}
				id = next
			}
		}
	}
}

// Descending yields the blocks of h that have at least size bytes, by falling class. The loop must not change h.
func (t *Table) Descending(h *Heap, size int) iter.Seq[ID] {
	return func(yield func(ID) bool) {
		t.listOpen(h)
		for word := bits.Len64(h.summary) - 1; word >= 0; word-- {
			for left := h.occupied[word]; left != 0; left &^= 1 << (bits.Len64(left) - 1) {
				c := uint(word*64 + bits.Len64(left) - 1)
				if c < classOf(max(size, Unit)) {
					return
				}
				for id := h.lists[c]; id != 0; id = t.At(id).next {
					if t.At(id).Size >= size && !yield(id) {
						return
					}
				}
			}
		}
	}
}

// Largest returns a block of h's highest class, or 0.
func (t *Table) Largest(h *Heap) ID {
	for id := range t.Descending(h, 0) {
		return id
	}
	return 0
}

// listOpen puts a heap's open block on its list.
func (t *Table) listOpen(h *Heap) {
	if open := h.open; open != 0 {
		h.open = 0
		h.push(t.slab(), open, t.At(open), classOf(t.At(open).Size))
	}
}

// all yields the blocks of h in no set order. Unlike [Table.From] it leaves the heap as it is, so that reading a pool's
// figures does not change where later blocks go. The loop must not change h.
func (t *Table) all(h *Heap) iter.Seq[ID] {
	return func(yield func(ID) bool) {
		if h.open != 0 && !yield(h.open) {
			return
		}
		for c := classOf(Unit); c != 0; c = h.above(c) {
			for id := h.lists[c]; id != 0; id = t.At(id).next {
				if !yield(id) {
					return
				}
			}
		}
	}
}

// Size returns the bytes in h.
func (t *Table) Size(h *Heap) int {
	total := 0
	for id := range t.all(h) {
		total += t.At(id).Size
	}
	return total
}

// SizeUpTo is [Table.Size] in constant time. If h has more than limit bytes, or many blocks, it returns more than
// limit.
func (t *Table) SizeUpTo(h *Heap, limit int) int {
	const manyBlocks = 64
	total, count := 0, 0
	for id := range t.From(h, 0) {
		if total, count = total+t.At(id).Size, count+1; total > limit || count > manyBlocks {
			return max(total, limit+1)
		}
	}
	return total
}

// A Run is a longest row of free neighbours, whatever their owners.
type Run struct {
	Addr, End int
	Whole     bool // it is all of its segment
}

// Runs yields every run, and changes nothing.
func (t *Table) Runs() iter.Seq[Run] { return t.RunsWith(nil) }

// RunsWith yields the runs that there would be if some held blocks were free.
func (t *Table) RunsWith(held map[ID]bool) iter.Seq[Run] {
	free := func(id ID) bool { return t.At(id).Owner.Free() || held[id] }
	return func(yield func(Run) bool) {
		yieldIfFirst := func(id ID) bool {
			first, last := t.At(id), t.At(id)
			if free(first.Left) {
				return true
			}
			for free(last.Right) {
				last = t.At(last.Right)
			}
			return yield(Run{first.Addr, last.End(), t.At(first.Left).Owner == edge && last.Right == 0})
		}
		for _, h := range t.heaps {
			for id := range t.all(h) {
				if !yieldIfFirst(id) {
					return
				}
			}
		}
		for id := range held {
			if !yieldIfFirst(id) {
				return
			}
		}
	}
}
