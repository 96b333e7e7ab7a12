//go:build cgo

package onnxmr_test

import (
	"math"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/contrib/internal/mlp"
	"github.com/gpumr/gpumr/contrib/onnxmr"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pool"
)

const mib = 1 << 20

var model = sync.OnceValue(func() []byte { return mlp.Model(512, 512, 512) })

// startRuntime gives a test an environment of its own.
func startRuntime(t testing.TB) {
	t.Helper()
	ort.SetSharedLibraryPath(ctest.Packaged(t, "onnxruntime", "lib/libonnxruntime.so"))
	require.NoError(t, ort.InitializeEnvironment(ort.WithLogLevelFatal()))
	t.Cleanup(func() {
		if ort.IsInitialized() {
			assert.NoError(t, ort.DestroyEnvironment())
		}
	})
}

func buildABI(t testing.TB) ctest.Library {
	return ctest.Build(t, "testdata/abi", ctest.Include(t, "."), "-ldl",
		"-isystem", ctest.Packaged(t, "onnxruntime", "include/onnxruntime/core/session"))
}

func newOptions(t testing.TB) *ort.SessionOptions {
	t.Helper()
	options, err := ort.NewSessionOptions()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, options.Destroy()) })
	require.NoError(t, options.SetIntraOpNumThreads(1))
	require.NoError(t, options.SetLogSeverityLevel(ort.LoggingLevelFatal))
	return options
}

func hostPool(t testing.TB, opts pool.Options) *pool.Pool[host.Ptr] {
	t.Helper()
	p, err := pool.New(host.New(), opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

// use checks, when the test ends, that the runtime has freed every block once.
func use[P mr.HostPointer](
	t testing.TB, r mr.MemoryResource[P], options *ort.SessionOptions, opts cmr.Options,
) *onnxmr.Allocator {
	t.Helper()
	a, err := onnxmr.Use(r, options, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

func load(model []byte, options *ort.SessionOptions) (*ort.DynamicAdvancedSession, error) {
	return ort.NewDynamicAdvancedSessionWithONNXData(model, []string{mlp.Input}, []string{mlp.Output}, options)
}

func newSession(t testing.TB, options *ort.SessionOptions) *ort.DynamicAdvancedSession {
	t.Helper()
	return newSessionOf(t, model(), options)
}

func newSessionOf(t testing.TB, model []byte, options *ort.SessionOptions) *ort.DynamicAdvancedSession {
	t.Helper()
	session, err := load(model, options)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, session.Destroy()) })
	return session
}

// features returns a batch that differs from those of other sizes.
func features(batch int) []float32 {
	values := make([]float32, batch*mlp.InputWidth)
	for i := range values {
		values[i] = float32(math.Sin(float64(i + batch)))
	}
	return values
}

// infer leaves it to the runtime to allocate the output.
func infer(session *ort.DynamicAdvancedSession, values []float32, options *ort.RunOptions) ([]float32, error) {
	input, err := ort.NewTensor(ort.NewShape(int64(len(values)/mlp.InputWidth), mlp.InputWidth), values)
	if err != nil {
		return nil, err
	}
	defer input.Destroy()
	outputs := []ort.Value{nil}
	if err := session.RunWithOptions([]ort.Value{input}, outputs, options); err != nil {
		return nil, err
	}
	defer outputs[0].Destroy()
	return outputs[0].(*ort.Tensor[float32]).GetData(), nil
}

func mustInfer(t testing.TB, session *ort.DynamicAdvancedSession, batch int) []float32 {
	t.Helper()
	scores, err := infer(session, features(batch), nil)
	require.NoError(t, err)
	require.Len(t, scores, batch*mlp.OutputWidth)
	return scores
}
