package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

func TestStatsOfAFileAndOfStandardInput(t *testing.T) {
	path := tempFile(t, "log", smallLog)
	lines := decoded[map[string]any](t, gpumr(t, smallLog, "stats", "--json", path, "-"))
	require.Len(t, lines, 2)
	for i, name := range []string{path, "stdin"} {
		want := map[string]any{"trace": name, "allocations": 2., "frees": 1., "peak_live": 5. * mib}
		require.Subset(t, lines[i], want)
	}
	require.Regexp(t,
		`(?s)^stdin \(RMM log\)\n.*peak live +5 MiB\n +live at the end +3 MiB in 1 block\n +peak reserved +unknown\n$`,
		gpumr(t, smallLog, "stats").stdout)
}

func TestABadFileIsNamedAndDoesNotStopTheOthers(t *testing.T) {
	bad := tempFile(t, "bad.csv", strings.Replace(smallLog, "3145728", "lots", 1))
	for _, out := range []output{gpumr(t, smallLog, "stats", bad, "-"), replayOnSim(t, smallLog, bad, "-")} {
		require.Equal(t, exitFailure, out.status)
		require.Regexp(t, `bad\.csv.*line 3.*"lots"`, out.stderr)
		require.Contains(t, out.stdout, "stdin")
	}
	cut := gpumr(t, smallLog+"1,00:00:00.000004,fr", "stats")
	require.Zero(t, cut.status)
	require.Contains(t, cut.stderr, "warning: stdin: line 5")
}

func TestTheDeviceWithinATraceCanBePicked(t *testing.T) {
	const profile = `{"traceEvents": [
{"name": "[memory]", "ts": 1, "args": {"Device Type": 1, "Device Id": 0, "Addr": 512, "Bytes": 512}},
{"name": "[memory]", "ts": 2, "args": {"Device Type": 1, "Device Id": 3, "Addr": 512, "Bytes": 1024}},
{"name": "[memory]", "ts": 3, "args": {"Device Type": 1, "Device Id": 3, "Addr": 4096, "Bytes": 1024}}]}`
	busiest := gpumr(t, profile, "stats", "--json")
	require.EqualValues(t, 2048, decoded[statsLine](t, busiest)[0].PeakLive)
	require.Contains(t, busiest.stderr, "taking 3")
	picked := replayOnSim(t, profile, "--json", "--trace-device", "0", "-")
	require.EqualValues(t, 512, decoded[replayLine](t, picked)[0].PeakLive)
	require.Equal(t, exitFailure, gpumr(t, profile, "stats", "--trace-device", "2").status)
}

func TestConvertChoosesTheFormatByNameOrFlag(t *testing.T) {
	dir := t.TempDir()
	for name, format := range map[string]trace.Format{
		"a.csv": trace.RMMLog, "a.CSV.gz": trace.RMMLog,
		"a.pickle": trace.PyTorchSnapshot, "a.pkl.gz": trace.PyTorchSnapshot,
	} {
		path := filepath.Join(dir, name)
		require.Equal(t, output{}, gpumr(t, smallLog, "convert", "-o", path))
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, strings.HasSuffix(name, ".gz"), data[0] == 0x1f)
		back := decoded[statsLine](t, gpumr(t, string(data), "stats", "--json"))[0]
		require.Equal(t, format, back.Format)
		require.EqualValues(t, 5*mib, back.PeakLive)
	}
	piped := gpumr(t, smallLog, "convert", "--to", "snapshot", "-o", "-").stdout
	require.Contains(t, gpumr(t, piped, "stats").stdout, "PyTorch memory snapshot")
}

func TestConvertLosesNothingWhenItFails(t *testing.T) {
	path := tempFile(t, "log.csv", smallLog)
	require.Contains(t, gpumr(t, "", "convert", path, "-o", path).stderr, "is the input")
	require.Equal(t, exitFailure, gpumr(t, "no trace", "convert", "-o", path).status)
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, smallLog, string(text))
}

func TestARedirectedInputIsNotReplacedEither(t *testing.T) {
	path := tempFile(t, "log.csv", smallLog)
	for _, command := range []string{"convert", "report"} {
		stdin, err := os.Open(path)
		require.NoError(t, err)
		var stderr strings.Builder
		require.Equal(t, exitUsage, newApp(stdin, nil, &stderr).run(t.Context(), []string{command, "-o", path}))
		require.Contains(t, stderr.String(), "is the input")
		require.NoError(t, stdin.Close())
	}
}

// This is what -o /dev/stdout comes to when the shell appends to a file.
func TestAnOutputThatIsStandardOutputIsNotReplaced(t *testing.T) {
	path := tempFile(t, "all.csv", "earlier\n")
	stdout, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	require.NoError(t, err)
	defer stdout.Close()
	a := newApp(strings.NewReader(smallLog), stdout, stdout)
	require.Zero(t, a.run(t.Context(), []string{"convert", "-o", path}))
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Regexp(t, "^earlier\nThread,", string(text))
}

func TestAnOutputWithNoPlaceFailsBeforeTheWork(t *testing.T) {
	dir := t.TempDir()
	for _, path := range []string{dir, filepath.Join(dir, "missing", "out.html")} {
		out := gpumr(t, "no trace", "report", "-o", path)
		require.Equal(t, exitFailure, out.status)
		require.Contains(t, out.stderr, path)
	}
}
