//go:build !linux

package fakegpu

import "errors"

// load fails, since the fake is built only on Linux.
func load(string) (func(string) (uintptr, error), error) { return nil, errors.ErrUnsupported }
