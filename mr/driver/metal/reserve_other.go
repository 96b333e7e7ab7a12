//go:build !unix

package metal

import "errors"

// No device opens on these systems, so nothing is ever reserved.

func reserve(int) ([]byte, error) { return nil, errors.ErrUnsupported }

func unreserve([]byte) error { return errors.ErrUnsupported }
