package blocks

// This file is the fast path. Take and Free do what the steps of edit.go would, but call nothing that is not inlined,
// and leave a block on its list when it shrinks or grows within its class, as a large one mostly does.

// Take makes a live block of want bytes, rounded up to the unit, from the front of a good fit in h or in the
// common heap. It returns the address, or 0 if constant time did not find one; [Table.From] may still.
func (t *Table) Take(h *Heap, want int, tag Tag) int {
	size := (want + Unit - 1) &^ (Unit - 1)
	if !t.common.Empty() {
		h = t.closer(h, size)
	}
	s, c := t.slab(), classOf(size)
	id := h.lists[c]
	b := s.at(id)
	if b.Size < size {
		if c = h.above(c) % classes; c == 0 {
			return 0
		}
		id = h.lists[c]
		b = s.at(id)
	}

	addr := b.Addr
	if rest := b.Size - size; rest == 0 {
		s.at(b.next).prev = 0
		h.behead(c, b.next)
	} else {
		if t.unused == 0 {
			return 0
		}
		b.Addr, b.Size = addr+size, rest
		if to := classOf(rest); to != c {
			s.at(b.next).prev = 0
			h.behead(c, b.next)
			h.push(s, id, b, to)
		}
		front := t.unused
		f := s.at(front)
		t.unused = f.next
		f.Addr, f.Size, f.Left, f.Right = addr, size, b.Left, id
		s.at(b.Left).Right, b.Left = front, front
		id, b = front, f
	}

	head := t.bucket(addr)
	b.next, *head = *head, id
	b.Owner, b.Want, b.Tag = Live, want, tag
	t.Count.add(1)
	t.Bytes.add(size)
	t.Wanted.add(want)
	return addr
}

// closer returns whichever of h and the common heap has the better fit.
func (t *Table) closer(h *Heap, size int) *Heap {
	fit := func(h *Heap) uint {
		c := classOf(size)
		if t.At(h.lists[c]).Size < size {
			c = h.above(c)
		}
		return c - 1 // so that no fit is the worst
	}
	if h == &t.common || fit(&t.common) < fit(h) {
		return &t.common
	}
	return h
}

// Free moves the live block at addr into h, if it was made for want bytes and has the tag.
func (t *Table) Free(h *Heap, addr, want int, tag Tag) bool {
	s, link := t.slab(), t.bucket(addr)
	id := *link
	b := s.at(id)
	for b.Addr != addr {
		if id == 0 {
			return false
		}
		link = &b.next
		id = *link
		b = s.at(id)
	}
	if b.Want != want || b.Tag != tag || id == 0 {
		return false
	}
	*link = b.next
	t.subtract(b.Size, want)

	if left := s.at(b.Left); left.Owner == h.young {
		gone := b.Left
		h.unlink(s, left)
		b.Addr, b.Size, b.Left = left.Addr, left.Size+b.Size, left.Left
		s.at(b.Left).Right = id
		t.recycle(gone, left)
	}
	if right := s.at(b.Right); right.Owner == h.young {
		kept := b.Right
		right.Addr, right.Size, right.Left = b.Addr, b.Size+right.Size, b.Left
		s.at(b.Left).Right = kept
		t.recycle(id, b)
		if c := classOf(right.Size); c != uint(right.class) {
			h.unlink(s, right)
			h.push(s, kept, right, c)
		}
		return true
	}
	b.Owner = h.young
	h.push(s, id, b, classOf(b.Size))
	return true
}

func (s *Sum) add(n int) {
	s.Added += n
	if s.Current += n; s.Current > s.Peak {
		s.Peak = s.Current
	}
}

func (c *Counts) subtract(size, want int) {
	c.Count.Current--
	c.Bytes.Current -= size
	c.Wanted.Current -= want
}
