package sparse_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

func TestBytesAgreeWithAnArray(t *testing.T) {
	const size = 200_000 // several pieces
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	var b sparse.Bytes
	model, got := bytes.Repeat(sparse.Junk[:], size/4), make([]byte, size)
	for step := range 400 {
		n := random.IntN([]int{10, 1000, size / 2}[min(2, step/100)])
		at, from := random.IntN(size-n), random.IntN(size-n)
		switch random.IntN(5) {
		case 0:
			p := sparse.Pattern{byte(step), 1, 2, 3}
			b.Fill(at, n, p)
			copy(model[at:at+n], bytes.Repeat(p[:], n))
		case 1:
			_, _ = source.Read(got[:n])
			b.Write(at, got[:n])
			copy(model[at:], got[:n])
		case 2:
			b.Read(from, got[:n]) // which is often a pattern, or several
			b.Write(at, got[:n])
			copy(model[at:], got[:n])
		case 3: // doubling, as a wide fill does
			for unit, filled := 1+n%13, 0; unit+filled < n; filled = 2*filled + unit {
				length := min(unit+filled, n-unit-filled)
				b.Copy(at+unit+filled, &b, at, length)
				copy(model[at+unit+filled:], model[at:at+length])
			}
		default:
			b.Copy(at, &b, from, n)
			copy(model[at:], model[from:from+n])
		}
		require.Equal(t, -1, b.Mismatch(at, model[at:at+n]), "step %d", step)
		b.Read(from, got[from:])
		require.True(t, bytes.Equal(model[from:], got[from:]), "step %d", step)
	}
}
