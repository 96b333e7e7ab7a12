package gpuapi

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// installed returns a path that .ci/install-drivers provides.
func installed(t *testing.T, variable string) string {
	t.Helper()
	path := os.Getenv(variable)
	if path == "" {
		t.Skipf("%s is not set: see .ci/install-drivers", variable)
	}
	return path
}

// findings is what testdata/probe prints.
type findings struct {
	Devices              int
	Error                string
	NoDevice             bool
	Missing, WrongSuffix []string
}

func TestRealLibraries(t *testing.T) {
	stub, cuda := installed(t, "GPUMR_TEST_CUDA_STUB"), installed(t, "GPUMR_TEST_CUDA_REAL")
	hip := installed(t, "GPUMR_TEST_HIP_REAL")
	probe := buildProbe(t, false)

	t.Run("cuda", func(t *testing.T) {
		// The last two are controls, which show that the probe can find fault.
		found := probe(t, CUDA, cuda, append(names(CUDA), "cuAbsent", "cuMemAlloc"))
		assert.True(t, found.NoDevice, found.Error)
		assert.Contains(t, found.Error, "cuda: cuInit: ")
		assert.Equal(t, []string{"cuAbsent"}, found.Missing)
		assert.Equal(t, []string{"cuMemAlloc"}, found.WrongSuffix)
	})
	t.Run("stub", func(t *testing.T) {
		found := probe(t, CUDA, stub, names(CUDA))
		assert.True(t, found.NoDevice, found.Error)
		assert.Contains(t, found.Error, "the toolkit's stub")
		assert.Empty(t, found.Missing)
	})
	t.Run("hip", func(t *testing.T) {
		found := probe(t, HIP, hip, append(names(HIP), "hipAbsent"))
		assert.True(t, found.NoDevice, found.Error)
		assert.Contains(t, found.Error, "hip: hipInit: ")
		assert.Equal(t, []string{"hipAbsent"}, found.Missing)
	})
}

func names(v *Vendor) (all []string) {
	for _, f := range functions {
		if name := v.symbol(f); name != "" {
			all = append(all, name)
		}
	}
	return all
}

// buildProbe returns a function that loads a library in a process of its own. That takes nothing from this one: not
// its instrumentation, environment or folder, and not root, as whom cuInit creates device files.
func buildProbe(t *testing.T, race bool) func(t *testing.T, v *Vendor, library string, symbols []string) findings {
	t.Helper()
	folder := publicFolder(t)
	program := filepath.Join(folder, "probe")
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-cover=false",
		fmt.Sprint("-race=", race), "-o", program, "./testdata/probe")
	if !race {
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
	}
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NoError(t, os.Chmod(program, 0o755))

	return func(t *testing.T, v *Vendor, library string, symbols []string) (found findings) {
		t.Helper()
		var stdout, stderr bytes.Buffer
		child := exec.CommandContext(t.Context(), program, append([]string{v.name, library}, symbols...)...)
		child.Dir, child.Stdout, child.Stderr = folder, &stdout, &stderr
		// Hiding the devices gives the same answer on a machine that has some.
		child.Env = []string{
			"HOME=" + folder, "GOTRACEBACK=system", "GORACE=atexit_sleep_ms=0",
			"CUDA_VISIBLE_DEVICES=-1", "ROCR_VISIBLE_DEVICES=-1",
		}
		if os.Geteuid() == 0 {
			const nobody = 65534
			child.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		}
		err := child.Run()
		if err == nil {
			err = json.Unmarshal(stdout.Bytes(), &found)
		}
		require.NoError(t, err, "probing %s, which everyone must be able to read\nstdout:\n%s\nstderr:\n%s",
			library, &stdout, &stderr)
		return found
	}
}

// publicFolder returns a folder that every user can enter, which t.TempDir does not, nor perhaps $TMPDIR.
func publicFolder(t *testing.T) string {
	t.Helper()
	parent := ""
	if os.Geteuid() == 0 {
		parent = "/tmp"
	}
	folder, err := os.MkdirTemp(parent, "gpumr-probe")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(folder)) })
	require.NoError(t, os.Chmod(folder, 0o755))
	return folder
}
