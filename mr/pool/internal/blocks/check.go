package blocks

import (
	"errors"
	"fmt"
)

// Check returns an error if the table's links, lists, bitmaps or counts disagree. It is for tests.
func (t *Table) Check() error {
	var faults []error
	expect := func(ok bool, rule string, of any) {
		if !ok {
			faults = append(faults, fmt.Errorf("%s: %+v", rule, of))
		}
	}

	listed := map[ID]bool{}
	for _, h := range append([]*Heap{&t.gaps}, t.heaps...) {
		if h.open != 0 {
			listed[h.open] = true
			expect(t.heapOf(t.At(h.open).Owner) == h, "the open block is in its owner's heap", h.open)
		}
		for word, occupied := range h.occupied {
			expect((occupied != 0) == (h.summary>>word&1 != 0), "the summary follows the bitmap", word)
		}
		for c, id := range h.lists {
			if (id != 0) != (h.occupied[c/64]>>(c%64)&1 != 0) {
				expect(false, "the bitmap follows the lists", c)
			}
			for prev := ID(0); id != 0; prev, id = id, t.At(id).next {
				b := t.At(id)
				listed[id] = true
				expect(b.prev == prev, "lists link both ways", b)
				expect(int(b.class) == c && classOf(b.Size) == uint(c), "a block is in its class", b)
				expect(b.Owner >= Gap && t.heapOf(b.Owner) == h, "a block is in its owner's heap", b)
			}
		}
	}

	var count, bytes, wanted int
	for i := range t.records {
		id, b := ID(i*recordSize), &t.records[i]
		if b.Owner == edge {
			continue
		}
		left := t.At(b.Left)
		expect(b.Size > 0 && (b.Addr|b.Size)%Unit == 0, "a block is whole units", b)
		expect(left.Right == id && left.End() == b.Addr, "blocks tile their segment", b)
		expect(b.Right == 0 || t.At(b.Right).Left == id, "neighbours link both ways", b)
		expect((b.Owner >= Gap) == listed[id], "free blocks and gaps are listed", b)
		expect(b.Owner < Gap || left.Owner != b.Owner, "neighbours of one owner are merged", b)
		expect((b.Owner == Live) == (t.Find(b.Addr) == id), "live blocks can be found", b)
		if b.Owner == Live {
			count, bytes, wanted = count+1, bytes+b.Size, wanted+b.Want
		}
	}
	expect(count == t.Count.Current && bytes == t.Bytes.Current && wanted == t.Wanted.Current,
		"the counts add up", t.Counts)
	return errors.Join(faults...)
}
