package cuclient

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
)

func TestACgoBindingUsesOurMemory(t *testing.T) {
	include, stub := os.Getenv("GPUMR_TEST_CUDA_INCLUDE"), os.Getenv("GPUMR_TEST_CUDA_STUB")
	if include == "" || stub == "" {
		t.Skip("set GPUMR_TEST_CUDA_INCLUDE and GPUMR_TEST_CUDA_STUB to the toolkit's headers and its stub libcuda.so")
	}
	fake, err := os.ReadFile(fakegpu.Load(t, fakegpu.CUDA).Path()) // skips if there is no C compiler
	require.NoError(t, err)

	// The client is linked with the toolkit's stub, and finds the fake under the driver's name when it runs. Binding is
	// lazy, since the fake lacks most of what the binding could call.
	dir := t.TempDir()
	client, library := filepath.Join(dir, "client"), filepath.Join(dir, "libcuda.so.1")
	require.NoError(t, os.WriteFile(library, fake, 0o700))
	// Go may amend a copy of the client's module files, so that they need not follow each change to the library's.
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/client")))
	build := exec.CommandContext(t.Context(), "go", "build", "-C", "testdata/client", "-o", client, "-buildvcs=false",
		"-mod=mod", "-modfile", filepath.Join(dir, "go.mod"), "-ldflags", "-w -extldflags=-Wl,-z,lazy")
	build.Env = append(os.Environ(), "CGO_ENABLED=1", "CPATH="+include, "LIBRARY_PATH="+filepath.Dir(stub))
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)

	for scene, want := range map[string]string{
		"their-context": "our context is theirs: true\ntheir kernel stored: 42 <nil>\n",
		"their-stream":  "reused while busy: false\nreused once their stream is gone: true\n",
		"stream-zero":   "filled on stream 0: 7 <nil>\ndriver calls to free and allocate: 0\n",
		"our-context":   "inside Do their kernel stored: 9 <nil>\nthe thread's context afterwards: 0x0\n",
	} {
		t.Run(scene, func(t *testing.T) {
			run := exec.CommandContext(t.Context(), client, scene, library)
			run.Env = []string{"LD_LIBRARY_PATH=" + dir}
			output, err := run.CombinedOutput()
			assert.NoError(t, err)
			assert.Equal(t, want, string(output))
		})
	}
}
