package pool

// Moves while the pool still has room to grow. Where single blocks are a large share of all that is live, one hole that
// is a little too small can cost half as much memory again. So such a request takes the free pieces from the holes, and
// the pool grows only by the rest.
//
// A loop might need the same moves in every round, and pay the driver for ever. So each new piece earns a few moves,
// and a pool that has spent them grows instead, which ends the need.

import "github.com/gpumr/gpumr/internal/units"

const (
	movesPerPiece = 2
	// A request is worth moves if it is 1/largeShare of what is live, and they save 1/savedShare of what is reserved.
	largeShare, savedShare = 4, 16
	// A move strands part of a page at each end of its hole. That is little beside smallestHole, and it does not matter
	// while the room left is farFactor times what is reserved.
	smallestHole, farFactor = 64 << 20, 16
	// A block of hugeBlock bytes or more that is half as large as all that is live comes in hugeParts pieces. Small
	// blocks in the hole that it leaves then keep only some of them from moving.
	hugeBlock, hugeParts = 128 << 20, 4
)

// planEarlyMoves plans a growth of need bytes with moved pieces if that is worth it, and reports whether it has.
func (p *pages) planEarlyMoves(g *growth, need int) bool {
	r, reserved := g.request, p.stats.Reserved.Current
	if p.moveCredit <= 0 || r.size < p.table.Bytes.Current/largeShare || need < reserved/savedShare ||
		need < smallestHole && p.room(false) < farFactor*reserved {
		return false
	}
	donors := p.donorsFor(r, need)
	if totalSize(donors) < max(reserved/savedShare, 1) {
		return false
	}
	p.supply(g, donors, need)
	p.moveCredit -= len(g.donors())
	return true
}

// movablePieceSize returns the largest size of piece for r that lets most of its memory move later.
func (p *pages) movablePieceSize(r *request) int {
	if r.size < max(hugeBlock, p.table.Bytes.Current/2) {
		return maxBlock
	}
	return units.RoundUp(r.size/hugeParts, p.size) + p.size // a block need not start at a page
}
