package rangeset

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSetAgreesWithABitmap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var set Set
	var model [512]byte
	for range 10_000 {
		lo, size := random.Uint64N(480), 1+random.Uint64N(24)
		run := bytes.Repeat([]byte{1}, int(size))
		require.Equal(t, bytes.HasPrefix(model[lo:], run), set.Covers(lo, lo+size))
		first, ok := set.FirstFit(size)
		want := bytes.Index(model[:], run)
		require.Equal(t, want >= 0, ok)
		require.EqualValues(t, max(want, 0), first)

		if random.IntN(2) == 0 {
			set.Add(lo, lo+size)
			copy(model[lo:], run)
		} else {
			set.Remove(lo, lo+size)
			clear(model[lo : lo+size])
		}
	}
}
