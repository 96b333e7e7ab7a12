package blocks

// This file has the small steps. A block passes through the Held state between any two others:
//
//	AddSegment -> Held       Held -> Put -> free or Gap       Held -> Publish -> Live
//	free, Gap or Live -> Hold or Cut -> Held                  Held -> RemoveSegment

import "iter"

// A Segment is a range of addresses whose blocks never merge with another's. It is the ID of an empty header block.
type Segment ID

// AddSegment adds a segment and returns it with its one block, which is held.
func (t *Table) AddSegment(addr, size int) (Segment, ID) {
	header, id := t.newRecord(), t.newRecord()
	*t.At(header) = Block{Addr: addr, Right: id}
	*t.At(id) = Block{Addr: addr, Size: size, Left: header, Owner: Held}
	t.index.segments.Put(addr, addr+1, Segment(header))
	return Segment(header), id
}

// Append lengthens a segment, whose last block is given, and returns the new part as a held block.
func (t *Table) Append(last ID, size int) ID {
	id := t.newRecord()
	*t.At(id) = Block{Addr: t.At(last).End(), Size: size, Left: last, Owner: Held}
	t.At(last).Right = id
	return id
}

// SplitSegment ends a segment at addr, and returns the rest as another. Addr must lie within a free block, or between
// two blocks.
func (t *Table) SplitSegment(addr int) Segment {
	first := t.BlockAt(addr)
	front, owner := first, t.At(first).Owner
	within := t.At(first).Addr < addr
	if within {
		t.Hold(front)
		first = t.Split(front, addr)
	}
	segment, placeholder := t.AddSegment(addr, 0)
	t.recycle(placeholder, t.At(placeholder))
	t.At(t.At(first).Left).Right = 0
	t.At(ID(segment)).Right, t.At(first).Left = first, ID(segment)
	if within {
		t.Put(front, owner)
		t.Put(first, owner)
	}
	return segment
}

// RemoveSegment forgets a segment, none of whose blocks may be live.
func (t *Table) RemoveSegment(s Segment) {
	for id := range t.Blocks(s) {
		t.Hold(id)
		t.recycle(id, t.At(id))
	}
	t.index.segments.Delete(t.At(ID(s)).Addr, t.At(ID(s)).Addr+1)
	t.recycle(ID(s), t.At(ID(s)))
}

// Blocks yields a segment's blocks by address. The loop may remove the block that it is given.
func (t *Table) Blocks(s Segment) iter.Seq[ID] {
	return func(yield func(ID) bool) {
		for id := t.At(ID(s)).Right; id != 0; {
			next := t.At(id).Right
			if !yield(id) {
				return
			}
			id = next
		}
	}
}

// Gaps returns the heap of the blocks whose owner is [Gap].
func (t *Table) Gaps() *Heap { return &t.gaps }

func (t *Table) heapOf(o Owner) *Heap {
	if o == Gap {
		return &t.gaps
	}
	return t.heaps[o.HeapIndex()]
}

// Hold sets a block aside, whatever its state.
func (t *Table) Hold(id ID) {
	b := t.At(id)
	switch b.Owner {
	case Held:
	case Live:
		link := t.bucket(b.Addr)
		for *link != id {
			link = &t.At(*link).next
		}
		*link = b.next
		t.subtract(b.Size, b.Want)
	default:
		if h := t.heapOf(b.Owner); h.open == id {
			h.open = 0
		} else {
			h.unlink(t.slab(), b)
		}
	}
	b.Owner = Held
}

// Put gives a held block to a free owner or to [Gap], and merges it with that owner's neighbours.
func (t *Table) Put(id ID, o Owner) {
	if left := t.At(id).Left; t.At(left).Owner == o {
		t.Hold(left)
		t.Join(left)
		id = left
	}
	if right := t.At(id).Right; t.At(right).Owner == o {
		t.Hold(right)
		t.Join(id)
	}
	b := t.At(id)
	b.Owner = o
	t.heapOf(o).push(t.slab(), id, b, classOf(b.Size))
}

// Publish makes a held block live.
func (t *Table) Publish(id ID, want int, tag Tag) {
	b := t.At(id)
	head := t.bucket(b.Addr)
	b.next, *head = *head, id
	b.Owner, b.Want, b.Tag = Live, want, tag
	t.Count.add(1)
	t.Bytes.add(b.Size)
	t.Wanted.add(want)
}

// Join adds to a held block its right neighbour, which is held too.
func (t *Table) Join(id ID) {
	b := t.At(id)
	gone := b.Right
	right := t.At(gone)
	b.Size, b.Right = b.Size+right.Size, right.Right
	t.At(b.Right).Left = id
	t.recycle(gone, right)
}

// Split ends a held block at addr, and returns the rest as another.
func (t *Table) Split(id ID, addr int) ID {
	rest := t.newRecord()
	b := t.At(id)
	*t.At(rest) = Block{Addr: addr, Size: b.End() - addr, Left: id, Right: b.Right, Owner: Held}
	t.At(b.Right).Left = rest
	b.Size, b.Right = addr-b.Addr, rest
	return rest
}

// Cut holds the part of a block that lies between two addresses, and puts the parts outside to o.
func (t *Table) Cut(id ID, from, to int, o Owner) ID {
	t.Hold(id)
	if from > t.At(id).Addr {
		front := id
		id = t.Split(front, from)
		t.Put(front, o)
	}
	if to < t.At(id).End() {
		t.Put(t.Split(id, to), o)
	}
	return id
}

// MoveAll gives all the blocks of one free owner to another, of a different heap.
func (t *Table) MoveAll(from, to Owner) {
	for id := range t.From(t.heapOf(from), 0) {
		if t.At(id).Owner == from {
			t.Hold(id)
			t.Put(id, to)
		}
	}
}

// First returns a segment's lowest block.
func (t *Table) First(s Segment) ID { return t.At(ID(s)).Right }
