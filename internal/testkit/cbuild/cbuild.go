// Package cbuild compiles C and C++ sources into shared libraries for tests, such as those that stand in for vendors'
// drivers. It runs $CC, or else cc, and involves no cgo.
package cbuild

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
)

// ErrNoCompiler means that this machine cannot build the libraries: it is not Linux, or it has no C compiler.
var ErrNoCompiler = errors.New("no C compiler")

// A Library is a shared library in source form.
type Library struct {
	Name    string   // the file name without ".so"
	Sources fs.FS    // every .c and .cpp file in it is compiled, at any depth; other files can be included
	Flags   []string // added to the compiler's arguments
}

// Private returns the path of a copy of the library that lasts until the test ends. Each copy that a process loads has
// its own global variables. Private skips the test if there is no compiler.
func (l Library) Private(t testing.TB) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), l.Name+".so")
	if err := l.WriteFile(file); errors.Is(err, ErrNoCompiler) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	return file
}

// WriteFile writes the library to file. It compiles only if the user's cache has no build of the same sources.
func (l Library) WriteFile(file string) error {
	cached, err := l.cachePath()
	if err != nil {
		return err
	}
	if binary, err := os.ReadFile(cached); err == nil {
		return os.WriteFile(file, binary, 0o755)
	}
	binary, err := l.Compile()
	if err != nil {
		return err
	}
	_ = publish(cached, binary) // Without a cache the next build is merely slower.
	return os.WriteFile(file, binary, 0o755)
}

// Compile builds the library afresh and returns its bytes. Use it when Flags name headers that can change.
func (l Library) Compile() ([]byte, error) {
	command, err := compiler()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "cbuild")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := os.CopyFS(dir, l.Sources); err != nil {
		return nil, err
	}
	output := l.Name + ".so"
	command = append(command, "-shared", "-fPIC", "-pthread", "-o", output)
	err = l.eachFile(func(name string, _ []byte) {
		if ext := path.Ext(name); ext == ".c" || ext == ".cpp" {
			command = append(command, name)
		}
	})
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(command[0], slices.Concat(command[1:], l.Flags)...)
	cmd.Dir = dir
	if messages, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compiling %s: %w\n%s", output, err, messages)
	}
	return os.ReadFile(filepath.Join(dir, output))
}

// compiler returns the compiler's path and any arguments that $CC gives it.
func compiler() ([]string, error) {
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("%w: the test libraries build only on Linux", ErrNoCompiler)
	}
	command := strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CC")), "cc"))
	program, err := exec.LookPath(command[0])
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoCompiler, err)
	}
	command[0] = program
	return command, nil
}

// cachePath names the build by all that goes into it. It is empty if the user has no cache: a shared temporary
// folder would let another user plant code there.
func (l Library) cachePath() (string, error) {
	command, err := compiler()
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	fmt.Fprintf(hash, "%s %q %q\n", runtime.GOARCH, command, l.Flags)
	err = l.eachFile(func(name string, text []byte) { fmt.Fprintf(hash, "%q %d\n%s", name, len(text), text) })
	cache, _ := os.UserCacheDir()
	if err != nil || cache == "" {
		return "", err
	}
	return filepath.Join(cache, "gpumr", fmt.Sprintf("%s-%.12x.so", l.Name, hash.Sum(nil))), nil
}

func (l Library) eachFile(visit func(name string, text []byte)) error {
	return fs.WalkDir(l.Sources, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := fs.ReadFile(l.Sources, name)
		visit(name, text)
		return err
	})
}

// publish creates file by renaming, so that a concurrent process sees all of it or nothing.
func publish(file string, data []byte) error {
	if file == "" {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	partial, err := os.CreateTemp(filepath.Dir(file), "partial")
	if err != nil {
		return err
	}
	defer os.Remove(partial.Name())
	_, err = partial.Write(data)
	if err := errors.Join(err, partial.Close()); err != nil {
		return err
	}
	return os.Rename(partial.Name(), file)
}
