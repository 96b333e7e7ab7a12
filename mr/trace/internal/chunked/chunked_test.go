package chunked

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestListKeepsOrderAcrossChunks(t *testing.T) {
	var l List[int]
	want := []int{-1}
	for i := range 2*chunkLen + 1 {
		require.Equal(t, i, l.Append(i*3))
		require.Equal(t, i/2*3, *l.At(i / 2))
		want = append(want, i*3)
	}
	require.Equal(t, want, l.Drain([]int{-1}))
	require.Zero(t, l.Len())
}
