package mr

import (
	"errors"

	"github.com/gpumr/gpumr/mr/driver"
)

// The kinds of failure, for [errors.Is]. A failed driver call is also a [driver.Error].
var (
	// ErrOutOfMemory is a refusal by the device, a pool or a limit. See [OutOfMemoryError].
	ErrOutOfMemory = driver.ErrOutOfMemory
	// ErrInvalidLayout is a bad size, alignment, length or element type, or a free with another layout.
	ErrInvalidLayout = driver.ErrInvalidLayout
	// ErrInvalidPointer is a pointer that is foreign, interior or already freed.
	ErrInvalidPointer = driver.ErrInvalidPointer
	// ErrWrongDevice is a stream, event or buffer of another device or back end.
	ErrWrongDevice = driver.ErrWrongDevice
	// ErrClosed is the use of something closed or freed.
	ErrClosed = driver.ErrClosed
	// ErrCapturing is a call that cannot be made while a stream is captured into a graph.
	ErrCapturing = driver.ErrCapturing
	// ErrDeviceLost means that the device's context is dead for the life of the process.
	ErrDeviceLost = driver.ErrDeviceLost
	// ErrNoDevice is a missing back end, library or device.
	ErrNoDevice = driver.ErrNoDevice
	// ErrUnsupported is a feature that the device or resource lacks. It matches [errors.ErrUnsupported] too.
	ErrUnsupported = driver.ErrUnsupported
	// ErrOverwritten is a read of a buffer whose contents a graph has overwritten with its scratch.
	ErrOverwritten = errors.New("the buffer has been overwritten")
	// ErrAsleep is an allocation from a pool that is asleep, or a copy, fill or graph launch that uses its memory.
	ErrAsleep = errors.New("the pool is asleep")
	// ErrLiveBlocks is a Close that found blocks still live. They stay valid, and can be freed.
	ErrLiveBlocks = errors.New("closed with live blocks")
)

// An UnfinishedError comes from a copy or a fill in host order that queued its work, and then could not wait for it.
// A buffer's free follows that work by itself. A bare block must be freed on Stream, or its next owner may be
// overwritten.
type UnfinishedError struct {
	Stream *Stream // where the work is queued; it may be closed
	Err    error   // why the wait failed
}

// Error gives the cause.
func (e *UnfinishedError) Error() string { return "the work may still be running: " + e.Err.Error() }

// Unwrap returns Err.
func (e *UnfinishedError) Unwrap() error { return e.Err }
