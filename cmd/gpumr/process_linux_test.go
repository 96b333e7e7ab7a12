package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testtraces"
)

func TestTheLargestTraceTakesLittleHostMemory(t *testing.T) {
	path := testtraces.Path(t, "replay/lm-41g-mixed-forward.csv.gz")
	cmd := process(t, "replay", "--json", "--device=sim", "--resource=pool", path, "-")
	_, err := cmd.StdinPipe() // it stays silent, so the process waits after the first file
	require.NoError(t, err)
	startAndRead(t, cmd)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
	require.NoError(t, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kib int
	_, err = fmt.Sscan(peak, &kib)
	require.NoError(t, err)
	require.Less(t, kib*1024, 500_000_000)
}
