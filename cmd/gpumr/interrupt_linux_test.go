package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/trace"
)

// stuckDriver is a back end whose Open says so on standard output, and never returns.
type stuckDriver struct{ *sim.GPU }

func (stuckDriver) Name() string { return "stuck" }

func (stuckDriver) Open(int) (driver.Device, error) {
	fmt.Println("stuck")
	select {}
}

func init() {
	if os.Getenv("GPUMR_TEST_MAIN") != "" {
		driver.Register(stuckDriver{sim.New(sim.Config{})})
	}
}

// process returns the command as a process that has yet to start.
func process(t *testing.T, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env = append(os.Environ(), "GPUMR_TEST_MAIN=1")
	return cmd
}

// startAndRead starts a process and reads one line of its output. It reads no more, so the pipe fills.
func startAndRead(t *testing.T, cmd *exec.Cmd) {
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
}

func requireEndsAfterOneCtrlC(t *testing.T, cmd *exec.Cmd) {
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	require.Error(t, cmd.Wait())
	require.Equal(t, exitInterrupted, cmd.ProcessState.ExitCode())
}

func TestOneCtrlCEndsTheCommand(t *testing.T) {
	t.Parallel()
	small := tempFile(t, "small.csv", smallLog)
	large := tempFile(t, "large.csv", written(t, trace.GenerateTraining(12), trace.RMMLog))
	for name, args := range map[string][]string{
		"a silent standard input": {"stats", small, "-"},
		"a driver call":           {"replay", "--device=stuck", small},
		"passes without end":      {"replay", "--device=sim", "--warm-time=1000h", small},
		// The page is one write of more than a pipe holds. Standard error is the same pipe.
		"a full pipe": {"report", "--resource=pool", large, "-o-"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cmd := process(t, args...)
			_, err := cmd.StdinPipe()
			require.NoError(t, err)
			startAndRead(t, cmd)
			requireEndsAfterOneCtrlC(t, cmd)
		})
	}
	t.Run("an output that nobody opens", func(t *testing.T) {
		t.Parallel()
		fifo := filepath.Join(t.TempDir(), "out.csv")
		require.NoError(t, syscall.Mkfifo(fifo, 0o600))
		cmd := process(t, "convert", tempFile(t, "cut.csv", smallLog+"1,00:"), "-o", fifo)
		startAndRead(t, cmd) // the warning of the last row
		requireEndsAfterOneCtrlC(t, cmd)
	})
}
