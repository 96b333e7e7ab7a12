package mr_test

import (
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMixingKindsOfMemoryDoesNotCompile(t *testing.T) {
	source, err := os.ReadFile("testdata/misuse/misuse.go")
	require.NoError(t, err)
	var want, got []string
	for i, line := range strings.Split(string(source), "\n") {
		if strings.HasSuffix(strings.TrimSpace(line), "// refused") {
			want = append(want, strconv.Itoa(i+1))
		}
	}
	output, err := exec.Command("go", "build", "./testdata/misuse").CombinedOutput()
	require.Error(t, err)
	for _, match := range regexp.MustCompile(`(?m)^\S*misuse\.go:(\d+):`).FindAllStringSubmatch(string(output), -1) {
		got = append(got, match[1])
	}
	assert.Equal(t, want, got, string(output))
}

func TestProbesNameTheMissingImport(t *testing.T) {
	output, err := exec.Command("go", "run", "./testdata/unlinked").CombinedOutput()
	require.NoError(t, err, string(output))
	assert.Equal(t, `0 no device: no GPU back end is linked: import _ "github.com/gpumr/gpumr/mr/driver/all"
false device "hip": no device: back end "hip" is not linked: import _ "github.com/gpumr/gpumr/mr/driver/hip"
false
`, string(output))
}
