package blocks

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBlockAtAgreesWithAWalkWhileBlocksAndSegmentsComeAndGo(t *testing.T) {
	const places, size = 6, 256 << 10 // neighbouring segments touch
	var table Table
	table.Init()
	h, random := table.NewHeap(), rand.New(rand.NewPCG(1, 2))
	var segments [places]Segment
	walk := func(addr int) ID {
		for _, segment := range segments {
			for id := range table.Blocks(segment) {
				if b := table.At(id); segment != 0 && b.Addr <= addr && addr < b.End() {
					return id
				}
			}
		}
		return 0
	}
	for range 20_000 {
		addr := base - size/2 + random.IntN((places+1)*size)
		id, place := table.BlockAt(addr), random.IntN(places)
		require.Equal(t, walk(addr), id)
		switch b := *table.At(id); {
		case segments[place] == 0 && random.IntN(200) == 0:
			segments[place], id = table.AddSegment(base+place*size, size)
			table.Put(id, h.Young())
		case segments[place] != 0 && random.IntN(2000) == 0:
			for _, id := range slices.Collect(table.Blocks(segments[place])) {
				table.Hold(id)
			}
			table.RemoveSegment(segments[place])
			segments[place] = 0
		case b.Owner == Live:
			require.True(t, table.Free(h, b.Addr, b.Want, 0))
		default:
			take(&table, h, 1+random.IntN(2000))
		}
	}
	assert.NoError(t, table.Check())
}

func TestBlockAtPassesFewBlocksHoweverManyAreLive(t *testing.T) {
	for _, n := range []int{1000, 100_000} {
		table, h, _ := newTable(n * Unit)
		for range n {
			take(table, h, Unit)
		}
		random := rand.New(rand.NewPCG(1, 2))
		const searches = 200_000
		for range searches / 2 {
			addr := base + random.IntN(n)*Unit
			require.Equal(t, addr, table.At(table.BlockAt(addr+1)).Addr)
			require.Zero(t, table.BlockAt(addr+n*Unit))
			require.True(t, table.Free(h, addr, Unit, 0))
			require.Equal(t, addr, take(table, h, Unit))
		}
		assert.Less(t, table.index.steps, searches*landmarkGap, n)
		assert.LessOrEqual(t, len(slices.Collect(table.index.landmarks.All())), n)
	}
}
