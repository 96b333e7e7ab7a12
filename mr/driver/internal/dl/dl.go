// Package dl loads C libraries at run time and finds their symbols, without cgo.
// Call a symbol with purego.SyscallN.
package dl

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
)

// A Library is a loaded C library. It is never unloaded, since drivers leave threads and exit handlers behind.
type Library struct {
	path   string
	handle uintptr
}

// Open loads the first of the paths that loads. A bare name is searched for as the system does, but on Windows only in
// the system folder. The error gives each reason on one line; later paths that fail as the first did are left out.
func Open(paths ...string) (*Library, error) {
	if len(paths) == 0 {
		return nil, errors.New("no library to load")
	}
	var reasons []string
	var firstCause string
	for _, path := range paths {
		// To the loader an empty path is the program itself, and a NUL ends the path early.
		if path == "" || strings.ContainsRune(path, 0) {
			reasons = append(reasons, fmt.Sprintf("%q is not a library's path", path))
			continue
		}
		handle, err := open(path)
		if err == nil {
			return &Library{path: path, handle: handle}, nil
		}
		cause := strings.TrimPrefix(err.Error(), path+": ")
		if cause != firstCause {
			reasons = append(reasons, path+": "+cause)
		}
		firstCause = cmp.Or(firstCause, cause)
	}
	return nil, errors.New(strings.Join(reasons, "; "))
}

// Path returns the path that the library was loaded by.
func (l *Library) Path() string { return l.path }

// Symbol returns the address of an exported name, which is never 0.
func (l *Library) Symbol(name string) (uintptr, error) {
	if !strings.ContainsRune(name, 0) {
		if addr, err := find(l.handle, name); err == nil && addr != 0 {
			return addr, nil
		}
	}
	return 0, fmt.Errorf("%s has no symbol %s", l.path, name)
}
