//go:build cgo

package onnxmr_test

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/onnxfile"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/pool"
)

const heads, tokens, width = 16, 128, 1024

// attention returns a function that runs an operator which allocates for each head, inside its parallel loops.
func attention(t *testing.T, options *ort.SessionOptions) func() ([]byte, error) {
	var g onnxfile.Graph
	g.AddInput("x", onnxfile.Float16)
	g.AddInput("last", onnxfile.Int32)
	g.AddInput("length", onnxfile.Int32)
	g.AddOutput("y", onnxfile.Float16)
	g.AddNode(onnxfile.Node{
		Operator:   "com.microsoft:GroupQueryAttention",
		Attributes: map[string]int{"num_heads": heads, "kv_num_heads": heads},
		Inputs:     []string{"x", "x", "x", "", "", "last", "length"}, Outputs: []string{"y", "keys", "values"},
	})
	random, x, y := rand.New(rand.NewPCG(1, 1)), make([]byte, 2*tokens*width), make([]byte, 2*tokens*width)
	for i := range x {
		x[i] = byte(random.IntN(0x3c)) // so each float16 is under 1
	}
	shape, one := ort.NewShape(1, tokens, width), ort.NewShape(1)
	values := []ort.Value{
		must.Get(ort.NewCustomDataTensor(shape, x, ort.TensorElementDataTypeFloat16)),
		must.Get(ort.NewTensor(one, []int32{tokens - 1})), must.Get(ort.NewTensor(one, []int32{tokens})),
		must.Get(ort.NewCustomDataTensor(shape, y, ort.TensorElementDataTypeFloat16)),
	}
	session, err := ort.NewAdvancedSessionWithONNXData(g.Model(), []string{"x", "last", "length"}, []string{"y"},
		values[:3], values[3:], options)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, session.Destroy())
		for _, value := range values {
			assert.NoError(t, value.Destroy())
		}
	})
	return func() ([]byte, error) {
		clear(y)
		err := session.Run()
		return slices.Clone(y), err
	}
}

// An exception in a parallel loop would give a wrong result, a hang or a crash.
func TestScratchThatIsRefusedInAParallelLoopComesFromTheHeap(t *testing.T) {
	for _, dynamicBlockBase := range []string{"0", "4"} {
		t.Run("dynamic_block_base="+dynamicBlockBase, func(t *testing.T) {
			inBothModes(t, func(t *testing.T, options func() *ort.SessionOptions, _ bool) {
				var granted atomic.Int64
				faults := adapt.Faults{Allocate: func(int, mr.Layout) error {
					if granted.Add(-1) < 0 {
						return mr.ErrOutOfMemory
					}
					return nil
				}}
				p, ours := hostPool(t, pool.Options{}), options()
				require.NoError(t, ours.SetIntraOpNumThreads(3))
				require.NoError(t, ours.AddSessionConfigEntry("session.dynamic_block_base", dynamicBlockBase))
				want := must.Get(attention(t, ours)())
				a := use(t, adapt.Inject(p, faults), ours, cmr.Options{})
				run := attention(t, ours)

				failed, overdrawn := 0, 0
				for limit := int64(0); limit == 0 || granted.Load() < 0; limit++ {
					granted.Store(limit)
					if got, err := run(); err != nil {
						require.ErrorIs(t, a.Explain(err), mr.ErrOutOfMemory)
						failed++
					} else if require.True(t, slices.Equal(want, got), "after %d blocks", limit); granted.Load() < 0 {
						overdrawn++
					}
					require.Zero(t, p.Stats().Blocks.Current)
				}
				assert.GreaterOrEqual(t, failed, 3, "tensors are still refused")
				assert.GreaterOrEqual(t, overdrawn, heads-1)
			})
		})
	}
}

func TestScratchFromTheHeapDoesNotWaitForRoomAndIsFreed(t *testing.T) {
	startRuntime(t)
	p, ours := hostPool(t, pool.Options{}), newOptions(t)
	require.NoError(t, ours.SetIntraOpNumThreads(3))
	var refusals atomic.Int64
	const largestScratch = 128 << 10 // every tensor is larger, bar a few of some bytes
	faults := adapt.Faults{Allocate: func(_ int, l mr.Layout) error {
		if l.Size < 1<<10 || l.Size > largestScratch {
			return nil
		}
		refusals.Add(1)
		return mr.ErrOutOfMemory
	}}
	use(t, adapt.Inject(p, faults), ours, cmr.Options{WaitForRoom: time.Hour})
	run, library := attention(t, ours), buildABI(t)
	want, before := must.Get(run()), int(library.Call("heap_in_use"))
	for range 20 {
		require.True(t, slices.Equal(want, must.Get(run())))
	}
	assert.GreaterOrEqual(t, refusals.Load(), int64(21*heads))
	assert.Less(t, int(library.Call("heap_in_use"))-before, 2*mib)
}
