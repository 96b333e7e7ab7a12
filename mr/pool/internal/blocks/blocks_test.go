package blocks

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/units"
)

const (
	base = 1 << 40
	page = 1 << 20
)

// newTable returns a table with one segment, all free in one heap.
func newTable(size int) (*Table, *Heap, Segment) {
	t := new(Table)
	t.Init()
	h := t.NewHeap()
	segment, id := t.AddSegment(base, size)
	t.Put(id, h.Young())
	return t, h, segment
}

// take allocates as a pool does: the fast path, then the thorough one.
func take(t *Table, h *Heap, want int) int {
	if addr := t.Take(h, want, want, 0); addr != 0 {
		return addr
	}
	size := units.RoundUp(want, Unit)
	for id := range t.From(h, size) {
		addr, owner := t.At(id).Addr, t.At(id).Owner
		t.Publish(t.Cut(id, addr, addr+size, owner), want, 0)
		return addr
	}
	return 0
}

// layout tiles a new segment with blocks of the given owners and sizes.
func layout(t *Table, owners []Owner, sizes []int) {
	total := 0
	for _, size := range sizes {
		total += size
	}
	_, id := t.AddSegment(base, total)
	for i, owner := range owners {
		rest := ID(0)
		if i < len(owners)-1 {
			rest = t.Split(id, t.At(id).Addr+sizes[i])
		}
		if owner != Held {
			t.Put(id, owner)
		}
		id = rest
	}
}

func TestClassesRiseWithSize(t *testing.T) {
	for size := Unit; size < 1<<61; size += max(size/50, Unit) {
		require.LessOrEqual(t, classOf(size), classOf(size+max(size/50, Unit)), size)
		require.Less(t, classOf(size), classOf(size+max(size/16, Unit)), size)
	}
}

func TestRandomUseNeverOverlapsAndMergesBack(t *testing.T) {
	const size = 64 << 20
	table, first, segment := newTable(size)
	heaps := []*Heap{first, table.NewHeap()}
	random := rand.New(rand.NewPCG(1, 2))
	type span struct{ addr, want int }
	var live []span
	for step := range 20_000 {
		h := heaps[random.IntN(2)]
		switch choice := random.IntN(100); {
		case choice < 52:
			want := 1 + random.IntN(1<<random.IntN(21))
			addr := take(table, h, want)
			if addr == 0 {
				continue
			}
			require.False(t, slices.ContainsFunc(live, func(s span) bool {
				return addr < s.addr+s.want && s.addr < addr+want
			}))
			live = append(live, span{addr, want})
		case choice < 99 && len(live) > 0:
			i := random.IntN(len(live))
			require.True(t, table.Free(h, live[i].addr, live[i].want, 0))
			live = slices.Delete(live, i, i+1)
		default:
			table.MoveAll(heaps[1].Old(), first.Young())
			heaps[1].Age()
		}
		if step%200 == 0 {
			require.NoError(t, table.Check())
		}
	}

	for _, s := range live {
		require.True(t, table.Free(first, s.addr, s.want, 0))
	}
	table.MoveAll(heaps[1].Old(), first.Young())
	table.MoveAll(heaps[1].Young(), first.Young())
	assert.True(t, heaps[1].Empty())
	assert.Len(t, slices.Collect(table.Blocks(segment)), 1)
	assert.Equal(t, size, table.Size(first))
	assert.Equal(t, []Run{{base, base + size, true}}, slices.Collect(table.Runs()))
	table.RemoveSegment(segment)
	assert.True(t, first.Empty())
	assert.NoError(t, table.Check())
}

func TestFreeRefusesWhatTakeDidNotGive(t *testing.T) {
	table, h, _ := newTable(page)
	addr := table.Take(h, 1000, 1000, 0)
	assert.False(t, table.Free(h, addr+Unit, 1000, 0), "interior")
	assert.False(t, table.Free(h, addr, 1024, 0), "another size")
	assert.False(t, table.Free(h, 0, 0, 0), "the zero block")
	table.At(table.Find(addr)).Tag = 1
	assert.False(t, table.Free(h, addr, 1000, 0), "tagged")
	table.At(table.Find(addr)).Tag = 0
	assert.True(t, table.Free(h, addr, 1000, 0))
	assert.False(t, table.Free(h, addr, 1000, 0), "twice")
	assert.NoError(t, table.Check())
}

func TestMetadataIsSmallAndPointerFree(t *testing.T) {
	for field := range reflect.TypeFor[Block]().Fields() {
		assert.LessOrEqual(t, field.Type.Kind(), reflect.Uint64, field.Name)
	}
	table, h, _ := newTable(1 << 40)
	for count := 1; count <= 200_000; count++ {
		take(table, h, Unit)
		if count >= 1000 && table.Footprint() > 128*count {
			require.Failf(t, "too much metadata", "%d bytes for %d blocks", table.Footprint(), count)
		}
	}
}

func TestSiteFillsFewestPagesAndCanBeUndone(t *testing.T) {
	table := new(Table)
	table.Init()
	mine, theirs := table.NewHeap().Young(), table.NewHeap().Young()
	layout(table,
		[]Owner{Gap, Held, mine, Gap, mine, Held, theirs, Gap},
		[]int{8 * page, page / 2, 3 * page / 2, 2 * page, page, page, 4 * page, 8 * page})
	q := &Search{Size: 4 * page, Align: Unit, Page: page, Usable: func(o Owner) bool { return o != theirs }}

	site := table.BestSite(Site{}, table.Gaps(), q)
	assert.Equal(t, base+17*page/2, site.Addr)
	assert.Equal(t, 2*page, site.Unmapped)

	table.Unclaim(table.Claim(nil, site, q))
	require.NoError(t, table.Check())
	site = table.BestSite(Site{}, table.Gaps(), q)
	b := table.At(table.Fuse(table.Claim(nil, site, q)))
	assert.Equal(t, [2]int{base + 17*page/2, 4 * page}, [2]int{b.Addr, b.Size})
	assert.NoError(t, table.Check())
}

func TestSiteHonoursAlignment(t *testing.T) {
	table := new(Table)
	table.Init()
	h := table.NewHeap()
	layout(table, []Owner{Held, h.Young(), h.Old()}, []int{Unit, page, page})
	q := &Search{Size: page, Align: page, Usable: Owner.Free}
	assert.Equal(t, base+page, table.BestSite(Site{}, h, q).Addr)
	q.Align = 2 * page
	assert.Zero(t, table.BestSite(Site{}, h, q).First)
}

func TestCheckSeesDamage(t *testing.T) {
	table, h, _ := newTable(page)
	table.At(table.Find(table.Take(h, 1, 1, 0))).Size += Unit
	assert.ErrorContains(t, table.Check(), "tile")
}

func TestTakeAlignedKeepsTheTableSound(t *testing.T) {
	var table Table
	table.Init()
	h, random := table.NewHeap(), rand.New(rand.NewPCG(1, 2))
	_, id := table.AddSegment(Unit, 1<<30)
	table.Put(id, h.Young())
	sizes := map[int]int{}
	var live []int
	for range 2000 {
		if len(live) == 20 {
			i := random.IntN(len(live))
			require.True(t, table.Free(h, live[i], sizes[live[i]], 0))
			live = slices.Delete(live, i, i+1)
		}
		size, align := 1+random.IntN(1<<16), 512<<random.IntN(8)
		addr := table.TakeAligned(h, size, size, align, 0)
		require.NotZero(t, addr)
		require.Zero(t, addr%align)
		require.NoError(t, table.Check())
		live, sizes[addr] = append(live, addr), size
	}
}
