package minheap_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/minheap"
)

func TestTheLeastKeyComesFirstAfterAnyChanges(t *testing.T) {
	var h minheap.Heap[string]
	entries, keys := make([]minheap.Entry[string], 40), map[*minheap.Entry[string]]int{}
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		if e := &entries[random.IntN(len(entries))]; len(keys) > 0 && random.IntN(2) == 0 {
			h.Remove(e)
			delete(keys, e)
		} else {
			keys[e] = random.IntN(100) - 50
			h.Set(e, keys[e])
		}
		if len(keys) > 0 {
			require.Equal(t, slices.Min(slices.Collect(maps.Values(keys))), h.Min().Key())
			require.Contains(t, keys, h.Min())
		}
	}
	for e := range keys {
		h.Remove(e)
	}
	require.Nil(t, h.Min())
}
