//go:build !windows && !((linux || darwin) && (amd64 || arm64))

package dl

import (
	"errors"
	"runtime"
)

var errNoLoader = errors.New("C libraries cannot be loaded on " + runtime.GOOS)

func open(string) (uintptr, error) { return 0, errNoLoader }

func find(uintptr, string) (uintptr, error) { return 0, errNoLoader }
