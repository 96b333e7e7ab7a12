package blocks

// The fast path keeps no order by address but the links between neighbours. So a search for the block at an address
// walks those links, from the nearest landmark below it, and leaves a new landmark after every few steps.
//
// Nothing tells the landmarks when blocks merge or move. A landmark is checked when it is used, and dropped if its
// record no longer starts at its address. A long walk thus passes only blocks that have been made since the last, or
// whose landmarks have been freed, and a search takes logarithmic time on average over those calls.

import "github.com/gpumr/gpumr/internal/spans"

// landmarkGap is the number of blocks between two landmarks.
const landmarkGap = 16

// An addressIndex holds IDs by the address at which they start, each in a span of one byte.
type addressIndex struct {
	segments  spans.Map[Segment]
	landmarks spans.Map[ID]
	placed    int // the landmarks that have been placed since there were none
	steps     int // counts the blocks that searches have passed
}

// BlockAt returns the block that holds addr, whatever its owner, or 0 if addr is in no segment.
func (t *Table) BlockAt(addr int) ID {
	if id := t.Find(addr); id != 0 {
		return id
	}
	segment, found := t.index.segments.AtOrBelow(addr)
	if !found {
		return 0
	}
	id := t.landmarkBetween(segment.Lo, addr)
	if id == 0 {
		id = t.First(segment.Value)
	}
	for passed := 1; id != 0 && t.At(id).End() <= addr; id, passed = t.At(id).Right, passed+1 {
		if t.index.steps++; passed%landmarkGap == 0 {
			t.index.landmarks.Put(t.At(id).Addr, t.At(id).Addr+1, id)
			t.index.placed++
		}
	}
	return id
}

// landmarkBetween returns the block of the highest sound landmark from lo up to and including hi, or 0.
func (t *Table) landmarkBetween(lo, hi int) ID {
	if t.index.placed > len(t.records)/4 { // most are stale, and lie where no search has come since
		t.index.landmarks, t.index.placed = spans.Map[ID]{}, 0
	}
	for {
		landmark, found := t.index.landmarks.AtOrBelow(hi)
		if !found || landmark.Lo < lo {
			return 0
		}
		if b := t.At(landmark.Value); b.Owner != edge && b.Addr == landmark.Lo {
			return landmark.Value
		}
		t.index.landmarks.Delete(landmark.Lo, landmark.Hi)
	}
}
