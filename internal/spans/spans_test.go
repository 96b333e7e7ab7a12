package spans_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/spans"
)

func TestMapAgreesWithAnArray(t *testing.T) {
	const size = 200
	random := rand.New(rand.NewPCG(1, 2))
	someRange := func() (int, int) {
		lo := random.IntN(size)
		return lo, min(size, lo+random.IntN(30))
	}
	var m spans.Map[int]
	model := make([]int, size) // 0 is a gap
	require.True(t, m.Empty())
	for step := 1; step <= 5000; step++ {
		lo, hi := someRange()
		var change func(int) int
		switch random.IntN(3) {
		case 0:
			change = func(int) int { return step }
			m.Put(lo, hi, step)
		case 1:
			change = func(int) int { return 0 }
			m.Delete(lo, hi)
		default:
			change = func(v int) int { return v + 1 }
			m.Update(lo, hi, change)
		}
		for i := lo; i < hi; i++ {
			model[i] = change(model[i])
		}

		lo, hi = someRange()
		got := make([]int, hi-lo)
		for s := range m.Within(lo, hi) {
			for i := s.Lo; i < s.Hi; i++ {
				got[i-lo] += s.Value
			}
		}
		require.Equal(t, model[lo:hi], got)

		at, found := m.At(lo)
		require.Equal(t, model[lo], at.Value)
		require.Equal(t, model[lo] != 0, found)

		all, length := slices.Collect(m.All()), 1+random.IntN(20)
		require.True(t, slices.IsSortedFunc(all, func(a, b spans.Span[int]) int { return a.Lo - b.Lo }))
		var highest spans.Span[int]
		for _, s := range all {
			if s.Lo <= lo {
				highest = s
			}
		}
		below, found := m.AtOrBelow(lo)
		require.Equal(t, highest, below)
		require.Equal(t, highest.Hi > 0, found)

		want := slices.IndexFunc(all, func(s spans.Span[int]) bool { return s.Hi-s.Lo >= length })
		fit, found := m.FirstFit(length)
		if require.Equal(t, want >= 0, found); found {
			require.Equal(t, all[want], fit)
		}
	}
	require.False(t, m.Empty())
}
