package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testtraces"
)

// replayThenBlock starts the command, and returns once it has replayed a file and waits for a silent standard input.
func replayThenBlock(t *testing.T, path string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0],
		"replay", "--json", "--device=sim", "--resource=pool", path, "-")
	cmd.Env = append(os.Environ(), "GPUMR_TEST_MAIN=1")
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return cmd
}

func TestCtrlCStopsAReadThatBlocks(t *testing.T) {
	cmd := replayThenBlock(t, tempFile(t, "log.csv", smallLog))
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	require.Error(t, cmd.Wait())
	require.Equal(t, exitInterrupted, cmd.ProcessState.ExitCode())
}

func TestTheLargestTraceTakesLittleHostMemory(t *testing.T) {
	cmd := replayThenBlock(t, testtraces.Path(t, "replay/lm-41g-mixed-forward.csv.gz"))
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
	require.NoError(t, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kib int
	_, err = fmt.Sscan(peak, &kib)
	require.NoError(t, err)
	require.Less(t, kib*1024, 500_000_000)
}
