package scale

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

// callsPerRefusal fills a device with a block for each of about n requests, whose streams are closed but still busy
// when the blocks are freed. It returns the driver calls of a refusal then.
func callsPerRefusal(t *testing.T, n int, opts caching.Options) int {
	gpu := sim.New(sim.Config{Capacity: n * block.Size})
	dev := must.Get(mr.OpenDriver(gpu, 0))
	a := must.Get(caching.New(dev, opts))
	defer func() {
		gpu.ReleaseAll()
		require.NoError(t, a.Close())
		require.NoError(t, dev.Close())
	}()
	blocks := map[*mr.Stream]device.Ptr{}
	for range n {
		s := must.Get(dev.NewStream())
		if p, err := a.Allocate(block, s); err == nil {
			blocks[s] = p
		}
	}
	for s, p := range blocks {
		gpu.Hold(s.Handle())
		require.NoError(t, s.Close())
		require.NoError(t, a.Deallocate(p, block, s))
	}
	const refusals = 200
	calls := gpu.Calls()
	for range refusals {
		_, err := a.Allocate(block, nil)
		require.ErrorIs(t, err, mr.ErrOutOfMemory)
	}
	return (gpu.Calls() - calls) / refusals
}

func TestACachingAllocatorsRefusalMakesNoMoreDriverCallsWithMoreStreams(t *testing.T) {
	for name, opts := range map[string]caching.Options{
		"pages":    {Backing: caching.Pages},
		"chunks":   {Backing: caching.Chunks},
		"async":    {Backing: caching.Async},
		"fraction": {MemoryFraction: 0.5, Device: pool.Options{Headroom: mib}},
	} {
		t.Run(name, func(t *testing.T) { flat(t, callsPerRefusal(t, 50, opts), callsPerRefusal(t, 500, opts)) })
	}
}
