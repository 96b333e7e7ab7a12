package adapt_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// The adaptor raises all three layouts to the same one, and records only those that name an alignment.
func TestAlignTellsApartLayoutsThatItRaisesAlike(t *testing.T) {
	dev, _ := mrtest.Device(t)
	p := must.Get(pool.New(device.New(dev), pool.Options{}))
	r := adapt.Align(p, 4096, 0)
	layouts := []mr.Layout{{Size: 100}, {Size: 100, Align: 16}, {Size: 100, Align: 4096}}
	var blocks []device.Ptr
	for _, l := range layouts {
		blocks = append(blocks, must.Get(r.Allocate(l, nil)))
	}
	for i, block := range blocks {
		assert.Zero(t, block%4096)
		found, _ := mr.Lookup(r, block+1)
		assert.Equal(t, mr.Block[device.Ptr]{Ptr: block, Layout: layouts[i]}, found)
		for j, l := range layouts {
			if j != i {
				require.ErrorIs(t, r.Deallocate(block, l, nil), mr.ErrInvalidLayout, "%d freed as %d", i, j)
			}
		}
	}
	for _, block := range blocks {
		require.NoError(t, mr.Free(r, block, nil))
	}
	require.NoError(t, p.Close())
}
