package ctest

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/testkit/cbuild"
)

// Packaged returns the path of a file or folder of a library that .ci/install-drivers installs. It skips the test if
// that is missing.
func Packaged(t testing.TB, library, path string) string {
	t.Helper()
	root := os.Getenv("GPUMR_TEST_LIBRARIES")
	if root == "" {
		t.Skipf(`%s is missing: eval "$(.ci/install-drivers DIR)" installs it, and sets GPUMR_TEST_LIBRARIES`, library)
	}
	path = filepath.Join(root, library, path)
	_, err := os.Stat(path)
	require.NoError(t, err)
	return path
}

// Include returns the compiler's flag for a folder of the project's own headers.
func Include(t testing.TB, dir string) string {
	t.Helper()
	absolute, err := filepath.Abs(dir)
	require.NoError(t, err)
	return "-I" + absolute
}

// A Library is a shared library that the process has loaded for good.
type Library struct {
	t      testing.TB
	handle uintptr
}

// Build compiles the sources in a folder, with warnings as errors, and loads the result. It skips the test if there is
// no compiler.
func Build(t testing.TB, dir string, flags ...string) Library {
	t.Helper()
	flags = append([]string{"-Wall", "-Wextra", "-Werror"}, flags...)
	binary, err := cbuild.Library{Name: filepath.Base(dir), Sources: os.DirFS(dir), Flags: flags}.Compile()
	if errors.Is(err, cbuild.ErrNoCompiler) {
		t.Skip(err)
	}
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "test.so")
	require.NoError(t, os.WriteFile(file, binary, 0o700))
	handle, err := purego.Dlopen(file, purego.RTLD_NOW|purego.RTLD_LOCAL)
	require.NoError(t, err)
	return Library{t, handle}
}

// Call calls one of the library's functions. Convert pointers in the argument list itself.
//
//go:uintptrescapes
func (l Library) Call(name string, args ...uintptr) uintptr {
	function, err := purego.Dlsym(l.handle, name)
	require.NoError(l.t, err)
	return Call(function, args...)
}

// Call calls a C function by its address. Convert pointers in the argument list itself.
//
//go:uintptrescapes
func Call(function uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(function, args...)
	return result
}

// Text returns a C string, or "" for NULL.
func Text(address uintptr) string { return unix.BytePtrToString((*byte)(raw.Pointer(address))) }
