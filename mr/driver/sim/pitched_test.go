package sim_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
)

var threeRows = driver.Rows{Width: 4, Height: 3, DstPitch: 8, SrcPitch: 4}

func TestPitchedCopiesRaceOnTheirRowsAlone(t *testing.T) {
	r := racing(t)
	x, y := r.alloc(24), r.alloc(12)
	r.ok(r.CopyPitched(x, y, threeRows, r.a), r.CopyPitched(x+4, y, threeRows, r.b), r.gpu.Err())
	r.sync(r.b)
	r.ok(r.WritePitched(x+4, make([]byte, 12), threeRows), r.gpu.Err())
	r.ok(r.CopyPitched(x+1, y, threeRows, r.b))
	require.Equal(t, 1, strings.Count(r.gpu.TakeErr().Error(), "race on"))
	r.ok(r.ReadPitched(make([]byte, 20), x+8, threeRows))
	r.reported("race on 4 bytes")
}

func TestPitchedCopiesSpanMappingsButNotAllocations(t *testing.T) {
	r := racing(t)
	base, _ := r.mapped(2)
	x, y := r.alloc(256), r.alloc(256)
	r.ok(r.Write(x, []byte("abcdefghijkl")), r.CopyPitched(base+page-10, x, threeRows, r.a))
	r.sync(r.a)
	require.Equal(t, "efgh", string(r.read(base+page-2, 4)))
	require.Equal(t, x+256, y)
	r.misused(r.CopyPitched(y-4, base, threeRows, r.a), "out of bounds")
	r.misused(r.CopyPitched(x, x+8, threeRows, r.a), "overlap")
	r.misused(r.CopyPitched(x, y, driver.Rows{Width: 4, Height: 2}, r.a), "from pitch 0")
	r.misused(r.ReadPitched(make([]byte, 19), x, threeRows), "the slice has 19")
}
