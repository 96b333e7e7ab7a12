//go:build linux

package gpucheck

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr/driver/sim"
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

// The stages pick tests by their names, so a new name could go unrun. Other files test the check itself.
func TestEveryCheckIsInAStage(t *testing.T) {
	files, err := filepath.Glob("*_test.go")
	require.NoError(t, err)
	for _, file := range files {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		ofTheCheck := strings.HasSuffix(file, "folder_test.go") || strings.HasSuffix(file, "control_test.go")
		for _, test := range regexp.MustCompile(`(?m)^func (Test\w+)\(t `).FindAllSubmatch(source, -1) {
			picks := func(s stage) bool { return regexp.MustCompile(s.tests).Match(test[1]) }
			assert.Equal(t, !ofTheCheck, slices.ContainsFunc(stages, picks), "%s", test[1])
		}
	}
}

func TestTheStagesEndWithinFiveMinutes(t *testing.T) {
	var sum time.Duration
	for _, s := range stages {
		sum += s.limit
	}
	assert.Less(t, sum, 5*time.Minute)
}

// runOnFake runs this program as the GPU check, with a fake for the vendor's library.
func runOnFake(t *testing.T, flavour fakegpu.Flavour, config fakegpu.Config, args ...string) (status int, output string) {
	config.Capacity = cmp.Or(config.Capacity, largeFake.Capacity)
	cmd := exec.CommandContext(t.Context(), must.Get(os.Executable()), args...)
	cmd.Env = append(os.Environ(), flavour.Env()+"="+fakegpu.Load(t, flavour).Path(), config.Env(),
		outEnv+"="+t.TempDir(), "GORACE=atexit_sleep_ms=0")
	text, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, err)
	return cmd.ProcessState.ExitCode(), string(text)
}

func TestEachPlantedFlawFailsTheCheck(t *testing.T) {
	for _, c := range []struct {
		flaw        fakegpu.Flaw
		stage, says string
	}{
		{fakegpu.KeepsMemory, "limits", "the memory did not come back"},
		{fakegpu.Spills, "limits", "did not refuse|more was granted"},
		{fakegpu.WrongRefusal, "limits", "unknown internal error"},
		{fakegpu.ShortCopy, "limits", "the copy missed offset 0x100000000"},
		{fakegpu.ShortFill, "limits", "the fill missed offset 0x100000000"},
		{fakegpu.LateEvents, "limits", "short waits end late"},
		{fakegpu.HidesFailedCapture, "driver", "a capture that had failed gave a graph"},
		{fakegpu.Misaligns, "driver", "are misaligned"},
		{fakegpu.CopiesPadding, "driver", "touched the padding"},
		{fakegpu.KeepsMemory, "elastic", "did not come back"},
		{fakegpu.HastyPool, "reuse", "wrote into the next owner's block"},
	} {
		for _, flavour := range fakegpu.Flavours() {
			t.Run(fmt.Sprint(c.flaw, "/", flavour), func(t *testing.T) {
				t.Parallel()
				status, output := runOnFake(t, flavour, fakegpu.Config{Flaw: c.flaw}, string(flavour)+":0", c.stage)
				assert.Equal(t, exitFailed, status)
				assert.Regexp(t, c.says, output)
				assert.Contains(t, output, "FAILED: "+c.stage)
			})
		}
	}
}

func TestAStageThatProvesNothingDoesNotPass(t *testing.T) {
	status, output := runOnFake(t, fakegpu.HIP, fakegpu.Config{Flaw: fakegpu.CannotHold}, "hip:0",
		"device", "driver", "contract", "reuse", "sharing")
	assert.Equal(t, exitUnproven, status, output)
	assert.Contains(t, output, "NOT PROVED: TestReuseTooEarlyIsDetected")
	assert.Contains(t, output, "INCOMPLETE; not proved: driver contract reuse sharing\n")

	status, output = runOnFake(t, fakegpu.CUDA, fakegpu.Config{}, "sim", "sharing")
	assert.Zero(t, status, "the simulator has a second device, if no second process: %s", output)
	assert.Equal(t, stageUnproven, new(proofTally).verdict(), "nothing at all applied")
}

func TestWhatADeviceLacksDoesNotCountAgainstIt(t *testing.T) {
	small := fakegpu.Config{Devices: 1, Capacity: 2 * gib}
	status, output := runOnFake(t, fakegpu.CUDA, small, "cuda:0", "sharing", "reuse")
	assert.Zero(t, status, output)
	assert.Contains(t, output, "not applicable: there is no second device")
	assert.Contains(t, output, "GPU check on cuda:0, only sharing and reuse, passed\n")

	status, output = runOnFake(t, fakegpu.CUDA, fakegpu.Config{Devices: 1, Platform: sim.Integrated}, "cuda:0", "sharing")
	assert.Zero(t, status, output)
	assert.Contains(t, output, "not applicable: ipc: export: cuda: cuIpcGetMemHandle")
}

func TestAHoldThatNobodyReleasesEndsByItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var releases atomic.Int32
		release, expired := releaseWithin(time.Second, func() { releases.Add(1) })
		release()
		time.Sleep(time.Minute)
		assert.False(t, expired())

		release, expired = releaseWithin(time.Second, func() { releases.Add(1) })
		time.Sleep(time.Minute)
		assert.EqualValues(t, 2, releases.Load())
		release()
		assert.True(t, expired())
		assert.EqualValues(t, 2, releases.Load())
	})
}

func TestTheCheckSaysWhyItCannotStart(t *testing.T) {
	for says, args := range map[string][]string{"no device is named": {"--help"}, `no stage "resue"`: {"cuda:0", "resue"}} {
		status, output := runOnFake(t, fakegpu.CUDA, fakegpu.Config{}, args...)
		assert.Equal(t, exitUsage, status)
		assert.Contains(t, output, says)
	}
	status, output := runOnFake(t, fakegpu.CUDA, fakegpu.Config{}, "cuda:7")
	assert.Equal(t, exitFailed, status)
	assert.Contains(t, output, "FAILED: device\n")
	assert.NotContains(t, output, "##### driver")
}
