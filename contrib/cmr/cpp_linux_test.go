//go:build cgo

package cmr_test

import (
	"errors"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// scenes are the tests in a folder of C++.
type scenes struct{ ctest.Library }

func buildScenes(t *testing.T, dir string, flags ...string) scenes {
	common := []string{"-std=c++17", ctest.Include(t, "."), ctest.Include(t, "testdata"), "-lstdc++"}
	return scenes{ctest.Build(t, "testdata/"+dir, append(common, flags...)...)}
}

// play returns the text of the exception that a scene has ended with, if any.
func (s scenes) play(name string, c *cAllocator, stream driver.Stream) string {
	return ctest.Text(s.Call(name, uintptr(unsafe.Pointer(c)), uintptr(stream)))
}

func assertRefusal(t *testing.T, a *cmr.Allocator, exception string) {
	t.Helper()
	assert.True(t, strings.HasPrefix(exception, "bad_alloc: "), exception)
	assert.ErrorAs(t, a.Explain(errors.New(exception)), new(*mr.OutOfMemoryError))
}

func TestStandardContainers(t *testing.T) {
	cpp := buildScenes(t, "pmr")
	p := newPool(t, host.New(), pool.Options{MaxSize: 16 * mib})
	a, c := open(t, p, cmr.Options{})
	assert.Empty(t, cpp.play("containers", c, 0))
	assert.Greater(t, p.Stats().Blocks.Added, 100)
	assertRefusal(t, a, cpp.play("too_much", c, 0))
	assert.Empty(t, cpp.play("each_file_has_its_default_stream", c, 0))

	dev, gpu := mrtest.Device(t)
	_, onDevice := open(t, device.New(dev), cmr.Options{})
	assert.Contains(t, cpp.play("one_vector", onDevice, 0), "not device memory")

	s, staging := mrtest.Stream(t, dev), newPool(t, pinned.New(dev), pool.Options{})
	a, c = open(t, staging, cmr.Options{})
	require.NoError(t, a.UseStream(s))
	defer gpu.Hold(s.Handle())()
	assert.Empty(t, cpp.play("one_vector", c, s.Handle()))
	assert.Equal(t, 1024, staging.Stats().Pending, "the free follows the stream")
}

func TestThrustsVectorsAndSort(t *testing.T) {
	cpp := buildScenes(t, "thrust", "-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP",
		"-isystem", ctest.Packaged(t, "cuda", "include/cccl"))
	p := newPool(t, host.New(), pool.Options{})
	_, c := open(t, p, cmr.Options{})
	assert.Empty(t, cpp.play("sort_vectors", c, 0))
	assert.GreaterOrEqual(t, p.Stats().Blocks.Added, 3, "two vectors, and the sort's scratch")

	tight, c := open(t, adapt.Limit(p, 500_000), cmr.Options{}) // the first vector fits
	assertRefusal(t, tight, cpp.play("sort_vectors", c, 0))
}

func TestRMMsVectorsOnTheFakeDriver(t *testing.T) {
	g := testgpu.Fake(t, fakegpu.CUDA, fakegpu.Config{})
	cpp := buildScenes(t, "rmm", "-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP", g.Fake.Path(),
		"-DSPDLOG_ACTIVE_LEVEL=SPDLOG_LEVEL_OFF", "-isystem", ctest.Packaged(t, "rmm", "include"),
		"-isystem", ctest.Packaged(t, "cuda", "targets/x86_64-linux/include"))
	dev, ours := g.Device(0), g.Stream(0)
	p := newPool(t, device.New(dev), pool.Options{MaxSize: 16 * mib})
	a, c := open(t, p, cmr.Options{})
	require.NoError(t, a.UseStream(ours))
	foreign, destroy := foreignStream(t, dev)
	defer destroy()
	require.NoError(t, dev.Do(func() error {
		for _, handle := range []driver.Stream{0, perThreadStream, ours.Handle(), foreign} {
			assert.Empty(t, cpp.play("vectors", c, handle), "stream %#x", handle)
			assertRefusal(t, a, cpp.play("too_much", c, handle))
		}
		return nil
	}))
	assert.Equal(t, 4*3, p.Stats().Blocks.Added)

	_, onHost := open(t, host.New(), cmr.Options{})
	assert.Contains(t, cpp.play("vectors", onHost, 0), "not plain host memory")
}
