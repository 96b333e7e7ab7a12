// Package testtraces finds the real traces that tests and benchmarks read. They are not in the repository.
package testtraces

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Path returns the path of a file under $GPUMR_TRACES, such as "replay/attention.csv.gz".
// It skips the test if the variable is not set.
func Path(tb testing.TB, name string) string {
	tb.Helper()
	dir := os.Getenv("GPUMR_TRACES")
	if dir == "" {
		tb.Skip("set GPUMR_TRACES to the folder of real traces")
	}
	return filepath.Join(dir, filepath.FromSlash(name))
}

// Expected decodes the independently computed figures of each trace into a T, keyed by the name that Path takes.
func Expected[T any](tb testing.TB) map[string]T {
	tb.Helper()
	data, err := os.ReadFile(Path(tb, "expected.json"))
	require.NoError(tb, err)
	var figures map[string]T
	require.NoError(tb, json.Unmarshal(data, &figures))
	require.NotEmpty(tb, figures)
	return figures
}
