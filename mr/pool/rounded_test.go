package pool_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// One stream allocates and another frees. Each request takes a block of a thousand times its size.
func TestAStreamThatOnlyFreesGivesUpBlocksByTheirRoundedSize(t *testing.T) {
	dev, _ := mrtest.Device(t)
	f := must.Get(pool.NewFixed(device.New(dev), pool.FixedOptions{}))
	producer, consumer, l := mrtest.Stream(t, dev), mrtest.Stream(t, dev), mr.Layout{Size: kib}
	for range 5000 {
		require.NoError(t, f.Deallocate(must.Get(f.Allocate(l, producer)), l, consumer))
		require.NoError(t, consumer.Synchronize(t.Context()))
	}
	stats, _ := mr.StatsOf(f)
	assert.Equal(t, 128*mib, stats.Reserved.Peak)
	require.NoError(t, f.Close())
}
