package driver

import (
	"errors"
	"fmt"
)

// The kinds of failure, for [errors.Is]. Package mr has the same values, and says when each occurs.
var (
	ErrOutOfMemory    = errors.New("out of memory")
	ErrInvalidLayout  = errors.New("invalid layout")
	ErrInvalidPointer = errors.New("invalid pointer")
	ErrWrongDevice    = errors.New("wrong device")
	ErrClosed         = errors.New("closed")
	ErrCapturing      = errors.New("stream is capturing")
	ErrDeviceLost     = errors.New("device lost")
	ErrNoDevice       = errors.New("no device")
	ErrUnsupported    = fmt.Errorf("%w", errors.ErrUnsupported)
)

// Error is a failed call into a vendor's driver.
type Error struct {
	Backend string // such as "cuda"
	Call    string // such as "cuMemAlloc_v2"
	Code    int    // the vendor's number, or 0
	Text    string // the vendor's name for it, or a description
	Err     error  // the sentinel that it matches, or nil
}

// Error names the back end, the call and the cause.
func (e *Error) Error() string {
	text := fmt.Sprintf("%s: %s: %s", e.Backend, e.Call, e.Text)
	if e.Code != 0 {
		text += fmt.Sprintf(" (%d)", e.Code)
	}
	return text
}

// Unwrap returns the sentinel.
func (e *Error) Unwrap() error { return e.Err }
