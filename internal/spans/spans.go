// Package spans maps disjoint ranges of integers to values.
//
// A Map is a treap ordered by position. Each node knows the longest span below it, so that a first fit takes
// logarithmic time, like every other operation.
package spans

import (
	"iter"
	"math"
	"math/rand/v2"
)

// A Span gives a value to the positions from Lo up to, but not including, Hi.
type Span[V any] struct {
	Lo, Hi int
	Value  V
}

// A Map holds spans that do not overlap. The zero Map is empty. It must not change during an iteration.
type Map[V any] struct{ root *node[V] }

type node[V any] struct {
	Span[V]
	left, right *node[V]
	longest     int
	priority    uint32
}

// Empty reports whether m has no span.
func (m *Map[V]) Empty() bool { return m.root == nil }

// At returns the span that holds a position.
func (m *Map[V]) At(position int) (Span[V], bool) {
	if n := m.root.find(position); n != nil {
		return n.Span, true
	}
	return Span[V]{}, false
}

// AtOrBelow returns the highest span that starts at or below a position.
func (m *Map[V]) AtOrBelow(position int) (highest Span[V], found bool) {
	for n := m.root; n != nil; {
		if n.Lo <= position {
			highest, found, n = n.Span, true, n.right
		} else {
			n = n.left
		}
	}
	return highest, found
}

// FirstFit returns the lowest span of at least the given length.
func (m *Map[V]) FirstFit(length int) (Span[V], bool) {
	for n := m.root; n != nil && n.longest >= length; {
		switch {
		case n.left != nil && n.left.longest >= length:
			n = n.left
		case n.Hi-n.Lo >= length:
			return n.Span, true
		default:
			n = n.right
		}
	}
	return Span[V]{}, false
}

// All yields every span in order.
func (m *Map[V]) All() iter.Seq[Span[V]] { return m.Within(math.MinInt, math.MaxInt) }

// Within yields in order the spans that overlap a range, cut down to it.
func (m *Map[V]) Within(lo, hi int) iter.Seq[Span[V]] {
	return func(yield func(Span[V]) bool) {
		if lo < hi {
			m.root.visit(lo, hi, yield)
		}
	}
}

// Put gives a range one value, in place of what it had.
func (m *Map[V]) Put(lo, hi int, value V) {
	if lo < hi {
		below, above := m.without(lo, hi)
		m.root = join(join(below, newNode(lo, hi, value)), above)
	}
}

// Delete empties a range.
func (m *Map[V]) Delete(lo, hi int) {
	if lo < hi {
		m.root = join(m.without(lo, hi))
	}
}

// Update replaces each value in a range with what change makes of it. Gaps count as the zero value.
func (m *Map[V]) Update(lo, hi int, change func(V) V) {
	for lo < hi {
		next := Span[V]{Hi: hi}
		for s := range m.Within(lo, hi) {
			if next = s; s.Lo > lo {
				next = Span[V]{Hi: s.Lo}
			}
			break
		}
		m.Put(lo, next.Hi, change(next.Value))
		lo = next.Hi
	}
}

// A Set holds positions as maximal ranges. The zero Set is empty.
type Set struct{ Map[struct{}] }

// Add puts a range in the set, and merges it with the ranges that it touches.
func (s *Set) Add(lo, hi int) {
	if below, ok := s.At(lo - 1); ok {
		lo = below.Lo
	}
	if above, ok := s.At(hi); ok {
		hi = above.Hi
	}
	s.Put(lo, hi, struct{}{})
}

// without returns the trees on either side of a range.
func (m *Map[V]) without(lo, hi int) (below, above *node[V]) {
	below, rest := cut(m.root, lo)
	_, above = cut(rest, hi)
	return below, above
}

func newNode[V any](lo, hi int, value V) *node[V] {
	return &node[V]{Span: Span[V]{lo, hi, value}, longest: hi - lo, priority: rand.Uint32()}
}

func (n *node[V]) find(position int) *node[V] {
	for n != nil && (position < n.Lo || position >= n.Hi) {
		if position < n.Lo {
			n = n.left
		} else {
			n = n.right
		}
	}
	return n
}

func (n *node[V]) visit(lo, hi int, yield func(Span[V]) bool) bool {
	switch {
	case n == nil:
		return true
	case hi <= n.Lo:
		return n.left.visit(lo, hi, yield)
	case lo >= n.Hi:
		return n.right.visit(lo, hi, yield)
	}
	return (lo >= n.Lo || n.left.visit(lo, hi, yield)) &&
		yield(Span[V]{max(lo, n.Lo), min(hi, n.Hi), n.Value}) &&
		(hi <= n.Hi || n.right.visit(lo, hi, yield))
}

// refresh works out longest again after a change to the node or its children.
func (n *node[V]) refresh() *node[V] {
	n.longest = n.Hi - n.Lo
	if n.left != nil {
		n.longest = max(n.longest, n.left.longest)
	}
	if n.right != nil {
		n.longest = max(n.longest, n.right.longest)
	}
	return n
}

// cut parts a tree at a position, and with it the span that lies across that position.
func cut[V any](root *node[V], at int) (below, above *node[V]) {
	across := root.find(at)
	if across == nil || across.Lo == at {
		return split(root, at)
	}
	tail := newNode(at, across.Hi, across.Value)
	across.Hi = at
	below, above = split(root, at) // passes through across, and so refreshes it
	return below, join(tail, above)
}

func split[V any](n *node[V], at int) (below, above *node[V]) {
	if n == nil {
		return nil, nil
	}
	if n.Lo < at {
		n.right, above = split(n.right, at)
		return n.refresh(), above
	}
	below, n.left = split(n.left, at)
	return below, n.refresh()
}

func join[V any](below, above *node[V]) *node[V] {
	switch {
	case below == nil:
		return above
	case above == nil:
		return below
	case below.priority > above.priority:
		below.right = join(below.right, above)
		return below.refresh()
	}
	above.left = join(below, above.left)
	return above.refresh()
}
