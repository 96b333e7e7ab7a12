package metal

import (
	"errors"

	"github.com/ebitengine/purego"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/internal/dl"
)

// TraceMode says what a trace shows. Combine the flags with |.
type TraceMode uint8

// The flags of a trace, which needs at least one of the first two.
const (
	// TraceIntervals spans each copy, fill and [Encode], from when it is queued until it is seen to have finished.
	TraceIntervals TraceMode = 1 << iota
	// TraceEvents marks each of those, and each buffer's allocation and free.
	TraceEvents
	// TraceWait makes each copy, fill and [Encode] wait for its work, so that an interval is that operation's alone.
	TraceWait
)

// StartTrace emits signposts for the Points of Interest track of Instruments, until [StopTrace].
// Starting twice is an error.
func StartTrace(dev driver.Device, mode TraceMode) error {
	return with("StartTrace", dev, func(d *device) error {
		switch {
		case mode&(TraceIntervals|TraceEvents) == 0 || mode >= TraceWait<<1:
			return fail("StartTrace", nil, "mode %d is not TraceIntervals, TraceEvents or both", mode)
		case d.trace.mode != 0:
			return fail("StartTrace", nil, "a trace is already running")
		case d.trace.missing != nil:
			return fail("StartTrace", driver.ErrUnsupported, "%v", d.trace.missing)
		}
		d.trace.mode = mode
		return nil
	})
}

// StopTrace ends the trace, if one is running. Intervals that have begun still end when their work does.
func StopTrace(dev driver.Device) error {
	return with("StopTrace", dev, func(d *device) error {
		d.trace.mode = 0
		return nil
	})
}

// An operation's number is its signposts' code.
type operation uintptr

const (
	opAlloc operation = iota + 1
	opFree
	opCopy
	opFill
	opEncode
)

func (op operation) String() string {
	return [...]string{opAlloc: "Alloc", opFree: "Free", opCopy: "Copy", opFill: "Fill", opEncode: "Encode"}[op]
}

// signposts are the kdebug_signpost functions. Their successor, os_signpost, is a set of macros whose strings must
// lie in a Mach-O image's own sections, which is out of reach without a C compiler.
type signposts struct {
	point, start, stop uintptr
	missing            error
}

func loadSignposts(path string) signposts {
	library, err := dl.Open(path)
	if err != nil {
		return signposts{missing: err}
	}
	point, noPoint := library.Symbol("kdebug_signpost")
	start, noStart := library.Symbol("kdebug_signpost_start")
	stop, noStop := library.Symbol("kdebug_signpost_end")
	return signposts{point, start, stop, errors.Join(noPoint, noStart, noStop)}
}

// tracer gives each signpost a serial number, an address and a size.
type tracer struct {
	signposts
	mode   TraceMode
	serial uintptr
}

type interval struct {
	op     operation
	serial uintptr
}

func (t *tracer) emit(function uintptr, op operation, addr driver.Addr, size int) {
	t.serial++
	purego.SyscallN(function, uintptr(op), t.serial, uintptr(addr), uintptr(size), 0)
}

func (t *tracer) event(op operation, addr driver.Addr, size int) {
	if t.mode&TraceEvents != 0 {
		t.emit(t.point, op, addr, size)
	}
}

// begin appends an interval to those that are open.
func (t *tracer) begin(open []interval, op operation, addr driver.Addr, size int) []interval {
	if t.mode&TraceIntervals == 0 {
		return open
	}
	t.emit(t.start, op, addr, size)
	return append(open, interval{op, t.serial})
}

func (t *tracer) end(open []interval) {
	for _, each := range open {
		purego.SyscallN(t.stop, uintptr(each.op), each.serial, 0, 0, 0)
	}
}
