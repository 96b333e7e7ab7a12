package blocks

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

// Each heap has one block, and together they form one run, as when many streams have each freed a block.
func TestASearchAmongManyHeapsDoesNotWalkTheirRunForEach(t *testing.T) {
	const count = 2000
	var table Table
	table.Init()
	var heaps []*Heap
	_, id := table.AddSegment(base, count*Unit)
	for i := range count {
		heaps = append(heaps, table.NewHeap())
		block := id
		if i < count-1 {
			id = table.Split(block, base+(i+1)*Unit)
		}
		table.Put(block, heaps[i].Young())
	}
	search := func(heaps []*Heap, units int) (found bool, steps int) {
		q := Search{Size: units * Unit, Align: Unit, Usable: func(Owner) bool { steps++; return true }}
		return table.BestSiteAmong(slices.Values(heaps), &q).First != 0, steps
	}

	found, steps := search(heaps[1000:1016], 2)
	assert.True(t, found)
	assert.Less(t, steps, count/10, "a few heaps need only what is near them")
	for _, units := range []int{2, count, count + 1} {
		found, steps = search(heaps, units)
		assert.Equal(t, units <= count, found, units)
		assert.Less(t, steps, 3*count, units)
	}
}
