package cbuild_test

import (
	"debug/elf"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/cbuild"
)

// defining returns a library whose header names its one function.
func defining(name string, flags ...string) cbuild.Library {
	return cbuild.Library{Name: "libsample", Flags: flags, Sources: fstest.MapFS{
		"c/sample.c": {Data: []byte("#include \"name.h\"\nint NAME(void) { return 1; }\n")},
		"c/name.h":   {Data: []byte("#define NAME " + name + "\n")},
	}}
}

func symbols(t *testing.T, file string) (names []string) {
	library, err := elf.Open(file)
	require.NoError(t, err)
	defer library.Close()
	table, err := library.DynamicSymbols()
	require.NoError(t, err)
	for _, symbol := range table {
		names = append(names, symbol.Name)
	}
	return names
}

func TestCacheFollowsSourcesAndFlags(t *testing.T) {
	cache := t.TempDir()
	t.Setenv("XDG_CACHE_HOME", cache)
	assert.Contains(t, symbols(t, defining("first").Private(t)), "first")

	builds, err := filepath.Glob(filepath.Join(cache, "gpumr", "*"))
	require.NoError(t, err)
	require.Len(t, builds, 1)
	require.NoError(t, os.WriteFile(builds[0], []byte("cached"), 0o600))
	again, err := os.ReadFile(defining("first").Private(t))
	require.NoError(t, err)
	assert.Equal(t, "cached", string(again))

	assert.Contains(t, symbols(t, defining("second").Private(t)), "second")
	assert.Contains(t, symbols(t, defining("first", "-Dfirst=third").Private(t)), "third")
}

func TestConcurrentBuildsAreWhole(t *testing.T) {
	defining("probe").Private(t)
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	files := []string{t.TempDir() + "/a.so", t.TempDir() + "/b.so", t.TempDir() + "/c.so"}
	var builds sync.WaitGroup
	for _, file := range files {
		builds.Go(func() { assert.NoError(t, defining("shared").WriteFile(file)) })
	}
	builds.Wait()
	for _, file := range files {
		assert.Contains(t, symbols(t, file), "shared")
	}
}

func TestBuildsWithoutACache(t *testing.T) {
	t.Setenv("HOME", "")
	for _, cache := range []string{"", os.DevNull} {
		t.Setenv("XDG_CACHE_HOME", cache)
		assert.Contains(t, symbols(t, defining("uncached").Private(t)), "uncached")
	}
}

func TestErrorsQuoteTheCompiler(t *testing.T) {
	defining("probe").Private(t)
	assert.ErrorContains(t, defining("not a name").WriteFile(t.TempDir()+"/a.so"), "sample.c")
}

func TestMissingCompiler(t *testing.T) {
	t.Setenv("CC", "no-such-compiler")
	assert.ErrorIs(t, defining("f").WriteFile(t.TempDir()+"/a.so"), cbuild.ErrNoCompiler)
}
