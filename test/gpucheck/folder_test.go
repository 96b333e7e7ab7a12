//go:build linux

package gpucheck

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestKernelAssembles(t *testing.T) {
	ptxas := os.Getenv("GPUMR_TEST_PTXAS")
	if ptxas == "" {
		t.Skip("GPUMR_TEST_PTXAS does not name NVIDIA's assembler")
	}
	for _, gpu := range []string{"sm_52", "sm_90", "sm_120"} {
		binary := filepath.Join(t.TempDir(), gpu)
		output, err := exec.Command(ptxas, "-arch="+gpu, "-o", binary, "spin.ptx").CombinedOutput()
		assert.NoError(t, err, "%s: %s", gpu, output)
	}
}

// The script picks tests by the start of their names, so a new name could go unrun.
func TestScriptRunsEveryCheck(t *testing.T) {
	script, err := os.ReadFile("run")
	require.NoError(t, err)
	stages := regexp.MustCompile(`-test.run='(.*?)'`).FindAllSubmatch(script, -1)
	files, err := filepath.Glob("*_test.go")
	require.NoError(t, err)
	for _, file := range files {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, test := range regexp.MustCompile(`(?m)^func (Test\w+)\(t `).FindAllSubmatch(source, -1) {
			picked := false
			for _, stage := range stages {
				picked = picked || regexp.MustCompile(string(stage[1])).Match(test[1])
			}
			assert.Equal(t, file != "folder_test.go", picked, "%s", test[1])
		}
	}
}
