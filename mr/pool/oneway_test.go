package pool_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// Whenever the receiving stream is idle at one miss and busy at the next, a fence taken only then comes too late.
func TestOneWayFlowToAStreamThatIsSometimesIdleStaysBounded(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	p, err := pool.New(device.New(dev), pool.Options{})
	require.NoError(t, err)
	defer p.Close()
	r, l := mrtest.Watch(p), mr.Layout{Size: 128 << 10}
	from, to := mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	for round := range 2000 {
		release := func() {}
		if round/37%2 == 0 {
			release = gpu.Hold(to.Handle())
		}
		block, err := r.Allocate(l, from)
		release()
		require.NoError(t, err)
		require.NoError(t, to.WaitStream(from))
		require.NoError(t, r.Deallocate(block, l, to))
		require.NoError(t, to.Synchronize(t.Context()))
	}
	require.LessOrEqual(t, p.Stats().Reserved.Peak, 4<<20)
}
