package project

import (
	"debug/elf"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const version = "v0.1.0"

// TestAnotherModuleCanUseTheLibrary touches no network: our dependencies come from the module cache.
func TestAnotherModuleCanUseTheLibrary(t *testing.T) {
	if os.Getenv("GPUMR_TEST_RELEASE") == "" {
		t.Skip("set GPUMR_TEST_RELEASE=1 on Linux; it needs git and takes a minute")
	}
	run(t, root, nil, "go", "mod", "download")
	run(t, root, nil, "go", "mod", "graph") // fetches the go.mod files of their dependencies
	downloads := func(cache string) string { return "file://" + filepath.Join(cache, "cache", "download") }
	ourCache := downloads(strings.TrimSpace(run(t, root, nil, "go", "env", "GOMODCACHE")))
	environment := func(cache, proxy string, more ...string) []string {
		return append(more, "GOMODCACHE="+cache, "GOPROXY="+proxy, "GOSUMDB=off", "CGO_ENABLED=0",
			"GOFLAGS=-mod=mod -modcacherw -trimpath", "GIT_ALLOW_PROTOCOL=file")
	}

	gitCache := t.TempDir()
	fromGit := environment(gitCache, ourCache, "GONOPROXY="+module, "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+tagged(t)+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module)
	fromZip := environment(t.TempDir(), downloads(gitCache)+","+ourCache) // the zip that the first download made
	example, err := os.ReadFile(filepath.Join(root, "examples", "compose", "main.go"))
	require.NoError(t, err)

	for _, env := range [][]string{fromGit, fromZip} {
		assert.Contains(t, run(t, program(t, string(example)), env, "go", "run", "."), "1048576 elements")
	}

	t.Run("the installed command runs from any folder", func(t *testing.T) {
		bin := t.TempDir()
		run(t, program(t, string(example)), append(fromZip, "GOBIN="+bin), "go", "install", module+"/cmd/gpumr")
		assert.Contains(t, run(t, t.TempDir(), nil, filepath.Join(bin, "gpumr"), "replay", "--device", "sim"), "paged")
	})

	t.Run("a program with only the simulator is static", func(t *testing.T) {
		dir := program(t, strings.Replace(string(example), "driver/all", "driver/sim", 1))
		run(t, dir, fromZip, "go", "build", "-o", "static")
		binary, err := elf.Open(filepath.Join(dir, "static"))
		require.NoError(t, err)
		defer binary.Close()
		assert.Nil(t, binary.Section(".interp"))
	})
}

// tagged returns a git repository that holds the working tree as a release.
func tagged(t *testing.T) string {
	tree, err := filepath.Abs(root)
	require.NoError(t, err)
	repository := t.TempDir()
	run(t, repository, nil, "git", "init", "--quiet", "--bare")
	git := []string{"--git-dir", repository, "--work-tree", tree, "-c", "user.name=test", "-c", "user.email=test@invalid"}
	for _, step := range [][]string{{"add", "."}, {"commit", "--quiet", "-m", "release"}, {"tag", version}} {
		run(t, tree, nil, "git", append(git, step...)...)
	}
	return repository
}

// program returns the folder of a new module that requires the library.
func program(t *testing.T, source string) string {
	dir := t.TempDir()
	manifest := "module user\n\ngo 1.26.0\n\nrequire " + module + " " + version + "\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.mod"), []byte(manifest), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(source), 0o600))
	return dir
}
