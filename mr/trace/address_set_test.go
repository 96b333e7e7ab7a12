package trace

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAddressSetAgreesWithAnArray(t *testing.T) {
	const longest = 20
	random := rand.New(rand.NewPCG(1, 2))
	var set addressSet
	model := make([]byte, 200+longest)
	someSpan := func() span { return span{random.Uint64N(200), 1 + random.Int64N(longest)} }
	for range 2000 {
		s, present := someSpan(), byte(random.IntN(2))
		if copy(model[s.addr:], bytes.Repeat([]byte{present}, int(s.size))); present == 1 {
			set.add(s)
		} else {
			set.remove(s)
		}

		s = someSpan()
		whole := bytes.Repeat([]byte{1}, int(s.size))
		require.Equal(t, bytes.HasPrefix(model[s.addr:], whole), set.covers(s))
		addr, ok := set.firstFit(s.size)
		require.Equal(t, bytes.Contains(model, whole), ok)
		require.EqualValues(t, max(bytes.Index(model, whole), 0), addr)
	}
}
