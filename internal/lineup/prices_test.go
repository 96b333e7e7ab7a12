package lineup_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/trace"
)

func TestACallCostsTheSameUnderEitherName(t *testing.T) {
	for _, calls := range []lineup.Calls{
		{"Alloc": 1, "NewPage": 2, "Map": 2, "Grant": 2, "Record": 100},
		{"cudaMalloc": 1, "cuMemCreate": 2, "cuMemMap": 2, "cuMemSetAccess": 2, "cudaEventRecord": 100},
	} {
		require.Equal(t, (3*87+24)*time.Microsecond, calls.ModelledTime())
		require.Equal(t, []int{3, 107}, []int{calls.Allocations(), calls.Total()})
		require.True(t, calls.Modelled())
	}
	require.False(t, lineup.Calls{"AllocAsync": 1}.Modelled())
}

func TestTheColdPassIncludesMakingTheResource(t *testing.T) {
	upFront := lineup.Resource{Open: func(dev *mr.Device, _ int) (lineup.Memory, io.Closer, error) {
		p, err := pool.New(device.New(dev), pool.Options{InitialSize: 64 * units.MiB})
		return p, p, err
	}}
	tr := &trace.Trace{Slots: 1, Streams: []uint64{1}, Events: []trace.Event{{Size: 8 * units.MiB}}}
	result, err := lineup.Target{}.Replay(t.Context(), tr, upFront, trace.ReplayOptions{WarmPasses: 1})
	require.NoError(t, err)
	require.Equal(t, 1, result.ColdCalls["Alloc"])
	require.NotContains(t, result.ColdCalls, "Open")
	require.Empty(t, result.WarmCalls)
}
