package main

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/trace"
)

// smallLog peaks at 5 MiB, on line 3.
const smallLog = `Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.000001,allocate,0x1000000,2097152,0
1,00:00:00.000002,allocate,0x2000000,3145728,0
1,00:00:00.000003,free,0x1000000,2097152,0
`

// TestMain lets a test start this binary as the command.
func TestMain(m *testing.M) {
	if os.Getenv("GPUMR_TEST_MAIN") != "" {
		main()
	}
	os.Exit(m.Run())
}

type output struct {
	status         int
	stdout, stderr string
}

func gpumr(t *testing.T, stdin string, args ...string) output {
	t.Helper()
	var stdout, stderr strings.Builder
	status := newApp(strings.NewReader(stdin), &stdout, &stderr).run(t.Context(), args)
	return output{status, stdout.String(), stderr.String()}
}

// replayOnSim runs replay on the simulator with one warm pass.
func replayOnSim(t *testing.T, stdin string, args ...string) output {
	t.Helper()
	return gpumr(t, stdin, append([]string{"replay", "--device", "sim", "--warm-time", "0"}, args...)...)
}

// decoded returns the lines of a run that succeeded.
func decoded[T any](t *testing.T, out output) (lines []T) {
	t.Helper()
	require.Zero(t, out.status, out.stderr)
	for text := range strings.Lines(out.stdout) {
		var line T
		require.NoError(t, json.Unmarshal([]byte(text), &line))
		lines = append(lines, line)
	}
	require.NotEmpty(t, lines)
	return lines
}

func written(t *testing.T, tr *trace.Trace, format trace.Format) string {
	t.Helper()
	var file strings.Builder
	require.NoError(t, tr.Write(t.Context(), &file, format))
	return file.String()
}

func tempFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestHelpVersionAndCompletion(t *testing.T) {
	for _, cmd := range newApp(nil, nil, nil).rootCommand().Commands() {
		require.Contains(t, gpumr(t, "", cmd.Name(), "--help").stdout, "Examples:\n  gpumr "+cmd.Name())
	}
	for line, want := range map[string]string{
		"":                                "Available Commands",
		"--version":                       "gpumr version ",
		"completion bash":                 "__start_gpumr",
		"__complete replay --resource pa": "paged\n",
		"__complete replay --device s":    "sim\n",
		"__complete convert --to s":       "snapshot\n",
	} {
		out := gpumr(t, "", strings.Fields(line)...)
		require.Zero(t, out.status, line)
		require.Contains(t, out.stdout, want)
	}
}

func TestABadCommandLineNamesTheCause(t *testing.T) {
	for line, want := range map[string]string{
		"repaly":                              "replay",
		"devices extra":                       `"extra"`,
		"replay --capacty 4GiB":               "--capacty",
		"replay --resource pool,pol":          `"pol"`,
		"replay --warm-time -1s":              `"-1s"`,
		"replay --prices=":                    "name a price file",
		"replay --prices - -":                 "only once",
		"stats --trace-device -1":             `"-1"`,
		"stats - -":                           "only once",
		"convert -":                           "-o",
		"convert -o out.txt":                  "--to",
		"convert -o out.csv --to minimalloc":  `"minimalloc"`,
		"convert one.csv two.csv -o both.csv": "at most 1",
	} {
		out := gpumr(t, smallLog, strings.Fields(line)...)
		require.Equal(t, exitUsage, out.status, line)
		require.Contains(t, out.stderr, want)
		require.Contains(t, out.stderr, "--help")
		require.Empty(t, out.stdout)
	}
}

func TestDevicesSaysWhyOneIsAbsent(t *testing.T) {
	out := gpumr(t, "", "devices")
	require.Zero(t, out.status)
	require.Regexp(t, `(?m)^sim:0 +Simulated GPU, 80 GiB`, out.stdout)
	require.Regexp(t, `(?m)^cuda( +absent: .+|:0 )`, out.stdout)

	gpu := sim.New(sim.Config{Devices: 2, OptIn: true, NoAsyncPools: true})
	gpu.Inject(sim.Fault{Call: sim.CallOpen})
	require.Regexp(t, `(?s)^sim:0 +unusable: .*\nsim:1 .*paging: opt-in; async pools: no\n$`, describeBackend(gpu))
}

func TestUsersTextStaysText(t *testing.T) {
	require.Equal(t, `é\x1b[2J\r\n\u202e\u009b'�`, plain("é\x1b[2J\r\n\u202e\u009b'\xff"))
	for _, out := range []output{
		gpumr(t, "", "stats", "missing\x1b[2J\ngpumr: forged"),
		gpumr(t, strings.Replace(smallLog, "free", "\x1b[2J", 1), "stats"),
		replayOnSim(t, "our_call,microseconds\n\x1b[2J,1", "--prices=-"),
		replayOnSim(t, smallLog, "-", "--prices",
			tempFile(t, "\u009b2J.csv", "our_call,microseconds,source\nMap,1,\"\x1b[2J\ngpumr: forged\"")),
		gpumr(t, "", "replay", "--\x1b[2J"),
		gpumr(t, "", "stats", tempFile(t, "\u009b2J.csv", smallLog)),
		replayOnSim(t, "", "--capacity", "1MiB", tempFile(t, "\u009b2J.csv", smallLog)),
	} {
		text := out.stdout + out.stderr
		require.Contains(t, text, "2J")
		require.False(t, strings.ContainsAny(text, "\x1b\u009b"), "%q", text)
		require.NotContains(t, text, "\ngpumr: forged")
	}
}

func TestProgressShowsOnATerminalAndIsWiped(t *testing.T) {
	var screen strings.Builder
	a := newApp(strings.NewReader(smallLog), &screen, &screen)
	a.progress = &progress{terminal: &screen}
	require.Zero(t, a.run(t.Context(), strings.Fields("replay --device sim --resource pool --warm-time 0 -")))
	require.Regexp(t, `\rreading: .*\rreplaying on pool: pass 2, 100%\r {31,}\r\nstdin\n`, screen.String())
	require.Empty(t, replayOnSim(t, smallLog, "-").stderr, "there is none elsewhere")
}

// onWrite is a terminal that calls a function.
type onWrite func(text string)

func (f onWrite) Write(p []byte) (int, error) {
	f(string(p))
	return len(p), nil
}

func TestAnInterruptLeavesNoPartialOutput(t *testing.T) {
	old := tempFile(t, "old.csv", "as it was")
	replay := strings.Fields("replay --json --device sim --warm-time 0 --min-capacity -")
	for stage, args := range map[string][]string{
		"reading":            {"stats"},
		"replaying on paged": replay,
		"trying devices":     replay,
		"repeating":          replay,
		"writing":            {"convert", "-o", old},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		var stdout, stderr strings.Builder
		a := newApp(strings.NewReader(smallLog), &stdout, &stderr)
		a.progress = &progress{terminal: onWrite(func(text string) {
			if strings.Contains(text, stage) {
				cancel()
			}
		})}
		require.Equal(t, output{exitInterrupted, "", "gpumr: interrupted\n"},
			output{a.run(ctx, args), stdout.String(), stderr.String()}, stage)
		cancel()
	}
	left, err := filepath.Glob(filepath.Join(filepath.Dir(old), "*"))
	require.NoError(t, err)
	require.Equal(t, []string{old}, left)
	text, err := os.ReadFile(old)
	require.NoError(t, err)
	require.Equal(t, "as it was", string(text))
}

func TestAnOutputThatFailsIsAFailure(t *testing.T) {
	reader, closed := io.Pipe()
	require.NoError(t, reader.Close())
	for _, line := range []string{"devices", "stats", "replay --device sim", "replay --json --resource pool -"} {
		var stderr strings.Builder
		a := newApp(strings.NewReader(smallLog), closed, &stderr)
		require.Equal(t, exitFailure, a.run(t.Context(), strings.Fields(line)))
		require.Contains(t, stderr.String(), "closed pipe")
	}
}
