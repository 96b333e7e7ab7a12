package main

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fragmenting leaves a hole of 64 MiB and then asks for 96 MiB, with 160 MiB live at most.
const fragmenting = `Thread,Time,Action,Pointer,Size,Stream
1,00:00:01.000000,allocate,0x10000000,67108864,0x1
1,00:00:02.000000,allocate,0x20000000,67108864,0x1
1,00:00:03.000000,free,0x10000000,67108864,0x1
1,00:00:04.000000,allocate,0x30000000,100663296,0x1
`

func runReport(ctx context.Context, stdin string, args ...string) (status int, stdout, stderr string) {
	var out, messages strings.Builder
	status = newApp(strings.NewReader(stdin), &out, &messages).run(ctx, append([]string{"report"}, args...))
	return status, out.String(), messages.String()
}

// reportData is the part of a page's data that the command decides.
type reportData struct {
	Name, ReplayedOn string
	Advice           []string
	Peak             int64
	Allocators       []struct {
		Name, About, Error string
		PeakReserved       int64
		MinCapacity        int
		Reserved           []struct{}
		Map                *struct{}
	}
}

func dataOfReport(t *testing.T, page string) (data reportData) {
	match := regexp.MustCompile(`"application/json">([^<]*)`).FindStringSubmatch(page)
	require.NotNil(t, match)
	require.NoError(t, json.Unmarshal([]byte(match[1]), &data))
	return data
}

func TestReportComparesThePools(t *testing.T) {
	dir := t.TempDir()
	in, out := filepath.Join(dir, "log.csv"), filepath.Join(dir, "out.html")
	require.NoError(t, os.WriteFile(in, []byte(fragmenting), 0o600))
	status, stdout, stderr := runReport(t.Context(), "", in, "-o", out)
	require.Zero(t, status, stderr)
	assert.Empty(t, stdout+stderr)

	page, err := os.ReadFile(out)
	require.NoError(t, err)
	data := dataOfReport(t, string(page))
	assert.Equal(t, "log.csv", data.Name)
	assert.EqualValues(t, 160<<20, data.Peak)
	assert.Contains(t, data.ReplayedOn, "simulated")
	require.Greater(t, len(data.Allocators), 2)
	for _, a := range data.Allocators[1:] {
		assert.NotNil(t, a.Map, a.Name)
		assert.NotEmpty(t, a.Reserved, a.Name)
		assert.GreaterOrEqual(t, a.PeakReserved, data.Peak, a.Name)
		assert.GreaterOrEqual(t, int64(a.MinCapacity), data.Peak, a.Name)
	}
}

func TestReportSaysWhatWouldHaveFitted(t *testing.T) {
	status, page, stderr := runReport(t.Context(), fragmenting, "--resource=direct,pool", "--capacity=100MiB", "-o-")
	require.Zero(t, status, stderr)
	assert.Contains(t, stderr, "warning: pool: line 3")
	allocators := dataOfReport(t, page).Allocators
	require.Len(t, allocators, 3)
	direct, pool := allocators[1], allocators[2]
	assert.Contains(t, direct.About, "a real driver takes more")
	assert.Equal(t, 160<<20, direct.MinCapacity)
	assert.Contains(t, pool.Error, "out of memory")
	assert.GreaterOrEqual(t, pool.MinCapacity, 160<<20)
}

func TestAFailedReportLeavesTheOldFile(t *testing.T) {
	dir := t.TempDir()
	out := filepath.Join(dir, "out.html")
	require.NoError(t, os.WriteFile(out, []byte("old"), 0o600))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for message, c := range map[string]struct {
		ctx    context.Context
		args   []string
		status int
	}{
		"name the file":    {t.Context(), nil, exitUsage},
		"is the input":     {t.Context(), []string{out, "-o", out}, exitUsage},
		"unknown resource": {t.Context(), []string{"--resource=none", "-o", out}, exitUsage},
		"absent.csv":       {t.Context(), []string{filepath.Join(dir, "absent.csv"), "-o", out}, exitFailure},
		"nonesuch":         {t.Context(), []string{"--device=nonesuch", "-o", out}, exitFailure},
		"interrupted":      {cancelled, []string{"-o", out}, exitInterrupted},
	} {
		status, _, stderr := runReport(c.ctx, fragmenting, c.args...)
		assert.Equal(t, c.status, status, message)
		assert.Contains(t, stderr, message)
	}
	content, err := os.ReadFile(out)
	require.NoError(t, err)
	assert.Equal(t, "old", string(content))
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
}
