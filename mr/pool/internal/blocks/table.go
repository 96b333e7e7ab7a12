// Package blocks does a pool's bookkeeping: which addresses are in use, which are free, and for whom.
// It never touches the memory that it describes, knows nothing of streams, and takes no lock.
//
// A [Table] holds segments of address space, each tiled by blocks that know their neighbours. Every block has an
// [Owner]. Live blocks are in a hash table, by address. Free blocks are in a [Heap], by size, and merge with
// neighbours of the same owner. [Table.Take] and [Table.Free] are the fast path, and take constant time; the
// methods in edit.go are the small steps from which a pool builds everything else.
//
// Blocks lie in one slice that holds no pointers, so the collector never scans it.
package blocks

import (
	"math/bits"
	"slices"
	"unsafe"
)

// Unit divides every block's address and size.
const Unit = 256

// An ID names a block by its byte offset in the table, which saves a multiplication at each use.
// The zero ID is a block of no size that stands for "none": it can be read and linked to like any other.
type ID uint32

// An Owner says what state a block is in, or else which heap it is free in.
type Owner uint32

// The owners of blocks that are not free.
const (
	edge      Owner = iota // the zero block, a segment's header, or an unused record
	Live                   // handed out
	Held                   // set aside by the pool; merges with nothing
	Gap                    // addresses with no memory behind them
	firstHeap              // from here on, two owners for each heap
)

// Free reports whether blocks of this owner are in a heap.
func (o Owner) Free() bool { return o >= firstHeap }

// A Block is a range of addresses. Only the table changes it.
type Block struct {
	Addr, Size  int
	Want        int // of a live block: the size that was asked for
	Left, Right ID  // its neighbours by address
	prev, next  ID  // its list in a heap; next also chains a hash bucket, and the unused records
	Owner       Owner
	class       uint16 // of a free block: its list
	Tag         Tag
}

// End returns the first address after the block.
func (b *Block) End() int { return b.Addr + b.Size }

// A Tag is the pool's own note on a live or held block.
type Tag uint16

const (
	recordSize = int(unsafe.Sizeof(Block{}))
	maxRecords = (1<<32 - 1) / recordSize
)

// Table is a set of blocks. Call [Table.Init] first.
type Table struct {
	Counts

	records []Block
	unused  ID   // the first record that describes no block
	buckets []ID // live blocks by address; a power of two, and at least twice as many as there are records
	shift   uint8
	heaps   []*Heap
	common  Heap
	gaps    Heap
	index   addressIndex
}

// Counts are running sums over live blocks. They are all that the fast path pays for statistics.
type Counts struct {
	Count, Bytes, Wanted Sum
}

// A Sum is an amount that rises and falls. Its user may reset the peak and the total.
type Sum struct {
	Current, Peak, Added int
}

// Init readies an empty table.
func (t *Table) Init() {
	t.records = make([]Block, 1)
	t.gaps.young, t.common.young = Gap, firstHeap
	t.heaps = []*Heap{&t.common}
	t.grow()
}

// At returns a block. The pointer is good until the next call that can split one.
func (t *Table) At(id ID) *Block { return t.slab().at(id) }

// Full reports whether the table holds as many live blocks as it safely can: some 22 million, which leaves IDs for
// the free blocks between them.
func (t *Table) Full() bool { return t.Count.Current > maxRecords/4 }

// slab is the start of the records, in a form that stays in a register and needs no bounds check.
// IDs come only from the table itself, so they are always in range.
type slab struct{ start unsafe.Pointer }

func (t *Table) slab() slab { return slab{unsafe.Pointer(unsafe.SliceData(t.records))} }

func (s slab) at(id ID) *Block { return (*Block)(unsafe.Add(s.start, id)) }

// bucket returns the head of the chain for addr, by Fibonacci hashing.
func (t *Table) bucket(addr int) *ID {
	i := uint64(addr) * 0x9E3779B97F4A7C15 >> (t.shift & 63)
	return (*ID)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(t.buckets)), i*uint64(unsafe.Sizeof(ID(0)))))
}

// Find returns the live block that starts at addr, or 0.
func (t *Table) Find(addr int) ID {
	id := *t.bucket(addr)
	for id != 0 && t.At(id).Addr != addr {
		id = t.At(id).next
	}
	return id
}

// newRecord returns an unused record, and may move all the others.
func (t *Table) newRecord() ID {
	if t.unused == 0 {
		t.grow()
	}
	id := t.unused
	t.unused = t.At(id).next
	return id
}

func (t *Table) recycle(id ID, b *Block) {
	b.Owner = edge
	b.next, t.unused = t.unused, id
}

// grow adds records, and buckets to match, so that inserting a live block never has to check the load.
func (t *Table) grow() {
	old := len(t.records)
	t.records = slices.Grow(t.records, 64)
	t.records = t.records[:min(cap(t.records), maxRecords)]
	for i := len(t.records) - 1; i >= old; i-- {
		t.recycle(ID(i*recordSize), &t.records[i])
	}

	order := bits.Len(uint(2*len(t.records) - 1))
	if 1<<order == len(t.buckets) {
		return
	}
	t.buckets, t.shift = make([]ID, 1<<order), uint8(64-order)
	for i := range t.records[:old] {
		if b := &t.records[i]; b.Owner == Live {
			head := t.bucket(b.Addr)
			b.next, *head = *head, ID(i*recordSize)
		}
	}
}
