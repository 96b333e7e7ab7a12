package mr

import (
	"fmt"
	"runtime"
	"time"

	"github.com/gpumr/gpumr/internal/callsite"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Record is one thing that happened to a resource. Logs, histories, leak tracking and profiles are all made of them.
type Record struct {
	Action Action
	Time   time.Time
	Kind   Kind
	Device int // the ordinal, or -1 for none
	Addr   driver.Addr
	Layout Layout
	Stream StreamID
	Label  string // the label in force, or an annotation's text
	Stack  Stack  // nil unless asked for
	Err    error  // why it failed
}

// Action says what a [Record] records.
type Action uint8

// The actions. A free is recorded before it starts and an allocation after it returns, so that records replay in order.
const (
	Allocated Action = iota + 1
	Freed
	AllocateFailed
	FreeFailed // takes back the Freed record that has the same address and time
	Annotated

	// A [SegmentChange] of the pool below, for the sinks that ask for those.
	SegmentAllocated
	SegmentFreed
	SegmentMapped
	SegmentUnmapped
)

// String returns the action as logs spell it.
func (a Action) String() string {
	switch a {
	case Allocated:
		return "allocate"
	case Freed:
		return "free"
	case AllocateFailed:
		return "allocate failure"
	case FreeFailed:
		return "free failure"
	case Annotated:
		return "annotate"
	case SegmentAllocated:
		return "segment allocate"
	case SegmentFreed:
		return "segment free"
	case SegmentMapped:
		return "segment map"
	case SegmentUnmapped:
		return "segment unmap"
	}
	return fmt.Sprintf("Action(%d)", uint8(a))
}

// A Stack is a call stack, as from [runtime.Callers].
type Stack []uintptr

// Frames resolves the stack, innermost first, from the call into this library outwards.
func (s Stack) Frames() []runtime.Frame { return callsite.Frames(s) }

// String names the call into this library, as "function (file:line)".
func (s Stack) String() string {
	frames := s.Frames()
	if len(frames) == 0 {
		return "unknown call site"
	}
	return fmt.Sprintf("%s (%s:%d)", frames[0].Function, frames[0].File, frames[0].Line)
}
