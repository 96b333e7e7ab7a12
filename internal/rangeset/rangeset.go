// Package rangeset has a set of addresses, kept as maximal ranges in a treap. Every operation takes O(log n).
package rangeset

import "math/rand/v2"

// A Set is a set of addresses. The zero value is empty. Ranges are half-open and must not be empty.
type Set struct{ root *node }

type node struct {
	lo, hi      uint64
	widest      uint64 // of the ranges in this subtree
	priority    uint32 // random, so that no input can unbalance the tree; no result depends on it
	left, right *node
}

// Add adds [lo, hi).
func (s *Set) Add(lo, hi uint64) {
	below, lo, hi, above := s.cut(lo, hi)
	s.root = join(join(below, leaf(lo, hi)), above)
}

// Remove removes [lo, hi).
func (s *Set) Remove(lo, hi uint64) {
	below, first, last, above := s.cut(lo, hi)
	s.root = join(join(below, leaf(first, lo)), join(leaf(hi, last), above))
}

// Covers reports whether all of [lo, hi) is in the set.
func (s *Set) Covers(lo, hi uint64) bool {
	n := s.root.floor(lo)
	return n != nil && hi <= n.hi
}

// FirstFit returns the lowest address at which the set covers size bytes.
func (s *Set) FirstFit(size uint64) (lo uint64, ok bool) {
	for n := s.root; n.fits(size); {
		switch {
		case n.left.fits(size):
			n = n.left
		case n.hi-n.lo >= size:
			return n.lo, true
		default:
			n = n.right
		}
	}
	return 0, false
}

// cut drops the ranges that touch [lo, hi). It returns the trees on either side, and the extent of those ranges
// together with [lo, hi).
func (s *Set) cut(lo, hi uint64) (below *node, first, last uint64, above *node) {
	if n := s.root.floor(lo); n != nil && n.hi >= lo {
		lo = n.lo
	}
	if n := s.root.floor(hi); n != nil {
		hi = max(hi, n.hi)
	}
	below, rest := split(s.root, lo)
	_, above = split(rest, hi)
	return below, lo, hi, above
}

func leaf(lo, hi uint64) *node {
	if lo == hi {
		return nil
	}
	return &node{lo: lo, hi: hi, widest: hi - lo, priority: rand.Uint32()}
}

func (n *node) fits(size uint64) bool { return n != nil && n.widest >= size }

// floor returns the last range that starts at or before addr.
func (n *node) floor(addr uint64) (last *node) {
	for n != nil {
		if n.lo <= addr {
			last, n = n, n.right
		} else {
			n = n.left
		}
	}
	return last
}

func (n *node) with(left, right *node) *node {
	n.left, n.right, n.widest = left, right, n.hi-n.lo
	if left.fits(n.widest) {
		n.widest = left.widest
	}
	if right.fits(n.widest) {
		n.widest = right.widest
	}
	return n
}

// split parts the ranges that start before addr from the rest.
func split(n *node, addr uint64) (below, rest *node) {
	if n == nil {
		return nil, nil
	}
	if n.lo < addr {
		below, rest = split(n.right, addr)
		return n.with(n.left, below), rest
	}
	below, rest = split(n.left, addr)
	return below, n.with(rest, n.right)
}

func join(below, above *node) *node {
	switch {
	case below == nil:
		return above
	case above == nil:
		return below
	case below.priority > above.priority:
		return below.with(below.left, join(below.right, above))
	}
	return above.with(join(below, above.left), above.right)
}
