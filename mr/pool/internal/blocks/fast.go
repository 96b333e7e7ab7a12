package blocks

// This file is the fast path. Take and Free do what the steps of edit.go would, but call nothing that is not inlined,
// and leave the free block that they last changed open.

// Take makes a live block of size bytes, rounded up to the unit, from the front of a good fit in h. The caller asked
// for want bytes. It returns the address, or 0 if constant time did not find one; [Table.From] may still.
func (t *Table) Take(h *Heap, size, want int, tag Tag) int {
	if t.unused == 0 {
		return 0
	}
	size = (size + Unit - 1) &^ (Unit - 1)
	s, c := t.slab(), classOf(size)
	id := h.lists[c]
	if s.at(id).Size < size {
		c = h.above(c) % classes
		id = h.lists[c]
	}

	// In unsigned arithmetic, a block that is too small, or none, leaves more over than any that fits.
	b, open := s.at(id), s.at(h.open)
	if uint(open.Size-size) <= uint(b.Size-size) && open.Size >= size {
		id, b = h.open, open
	} else if id == 0 {
		return 0
	} else {
		s.at(b.next).prev = 0
		h.setHead(c, b.next)
		if b.Size != size {
			if h.open != 0 {
				h.push(s, h.open, open, classOf(open.Size))
			}
			h.open = id
		}
	}

	addr := b.Addr
	if b.Size != size {
		b.Addr, b.Size = addr+size, b.Size-size
		front, left := t.unused, b.Left
		f := s.at(front)
		t.unused = f.next
		f.Addr, f.Size, f.Left, f.Right = addr, size, left, id
		s.at(left).Right, b.Left = front, front
		id, b = front, f
	} else if id == h.open {
		h.open = 0
	}

	head := t.bucket(addr)
	b.next, *head = *head, id
	b.Owner, b.Want, b.Tag = Live, want, tag
	t.Count.add(1)
	t.Bytes.add(size)
	t.Wanted.add(want)
	return addr
}

// TakeAligned is [Table.Take] for an alignment above the unit.
func (t *Table) TakeAligned(h *Heap, size, want, align int, tag Tag) int {
	size = (size + Unit - 1) &^ (Unit - 1)
	s, c := t.slab(), classOf(size)
	if t.unused == 0 || s.at(t.unused).next == 0 { // it may split a block twice
		return 0
	}
	fits := func(b *Block) bool { return b.Size-(-b.Addr&(align-1)) >= size }
	id := h.lists[c]
	if !fits(s.at(id)) {
		if id = h.lists[h.above(c)%classes]; id != 0 && !fits(s.at(id)) {
			id = h.lists[h.above(classOf(size+align))%classes]
		}
	}
	b, open := s.at(id), s.at(h.open)
	if fits(open) && (id == 0 || open.Size <= b.Size) {
		id, b = h.open, open
	} else if id == 0 {
		return 0
	} else {
		h.unlink(s, b)
		if h.open != 0 {
			h.push(s, h.open, open, classOf(open.Size))
		}
	}

	if padding := -b.Addr & (align - 1); padding != 0 {
		front := t.splitFront(id, b, padding)
		s.at(front).Owner = b.Owner
		h.push(s, front, s.at(front), classOf(padding))
	}
	if h.open = 0; b.Size != size {
		h.open, id = id, t.splitFront(id, b, size)
		b = s.at(id)
	}
	t.Publish(id, want, tag)
	return b.Addr
}

// splitFront makes a block of the first size bytes of b, in a record that is known to be unused, and returns it.
func (t *Table) splitFront(id ID, b *Block, size int) ID {
	s, front := t.slab(), t.unused
	f := s.at(front)
	t.unused = f.next
	f.Addr, f.Size, f.Left, f.Right = b.Addr, size, b.Left, id
	s.at(b.Left).Right = front
	b.Addr, b.Size, b.Left = b.Addr+size, b.Size-size, front
	return front
}

// BetterFit returns whichever of h and the common heap has the better fit for want bytes.
func (t *Table) BetterFit(h *Heap, want int) *Heap {
	size := (want + Unit - 1) &^ (Unit - 1)
	excess := func(h *Heap) uint {
		c := classOf(size)
		if t.At(h.lists[c]).Size < size {
			c = h.above(c) % classes
		}
		return min(uint(t.At(h.lists[c]).Size-size), uint(t.At(h.open).Size-size))
	}
	if h == &t.common || excess(&t.common) < excess(h) {
		return &t.common
	}
	return h
}

// Free moves the live block at addr into h, if it was made for want bytes and has the tag.
func (t *Table) Free(h *Heap, addr, want int, tag Tag) bool {
	s, link := t.slab(), t.bucket(addr)
	id := *link
	b := s.at(id)
	for b.Addr != addr && id != 0 {
		link = &b.next
		id = *link
		b = s.at(id)
	}
	if b.Want != want || b.Tag != tag || id == 0 {
		return false
	}
	*link = b.next
	t.subtract(b.Size, want)

	open, owner := h.open, h.young
	if gone := b.Left; s.at(gone).Owner == owner {
		left := s.at(gone)
		if gone == open {
			open = 0
		} else {
			h.unlink(s, left)
		}
		b.Addr, b.Size, b.Left = left.Addr, left.Size+b.Size, left.Left
		s.at(b.Left).Right = id
		t.recycle(gone, left)
	}
	if gone := b.Right; s.at(gone).Owner == owner {
		right := s.at(gone)
		if gone == open {
			open = 0
		} else {
			h.unlink(s, right)
		}
		b.Size, b.Right = b.Size+right.Size, right.Right
		s.at(b.Right).Left = id
		t.recycle(gone, right)
	}
	b.Owner, h.open = owner, id
	if open != 0 {
		h.push(s, open, s.at(open), classOf(s.at(open).Size))
	}
	return true
}

func (s *Sum) add(n int) {
	s.Added += n
	if s.Current += n; s.Current > s.Peak {
		s.Peak = s.Current
	}
}

// Adjust changes the sums for a block that changes size, or that the table does not hold.
func (c *Counts) Adjust(count, bytes, wanted int) {
	c.Count.change(count)
	c.Bytes.change(bytes)
	c.Wanted.change(wanted)
}

func (s *Sum) change(n int) {
	s.add(max(n, 0))
	s.Current += min(n, 0)
}

func (c *Counts) subtract(size, want int) {
	c.Count.Current--
	c.Bytes.Current -= size
	c.Wanted.Current -= want
}
