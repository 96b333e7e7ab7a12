package mr

import (
	"cmp"
	"runtime"
	"sync/atomic"
	"weak"

	"github.com/gpumr/gpumr/internal/callsite"
)

// A Leak is a buffer that the garbage collector found unreachable and not freed.
type Leak struct {
	Kind  Kind
	Size  int
	Stack Stack // where it was made
}

var leakReporter atomic.Pointer[func(Leak)]

// ReportLeaks has report called, from another goroutine, for each buffer made from now on that is collected without
// being freed. It replaces an earlier function; nil turns reports off. Each buffer then costs a call stack.
//
// Buffers that an arena or a scope will end are not reported.
//
// The memory is never freed: a kernel, or whoever kept the raw pointer, may still use it.
func ReportLeaks(report func(Leak)) {
	if report == nil {
		leakReporter.Store(nil)
		return
	}
	leakReporter.Store(&report)
}

// watchForLeak has the buffer reported if it is collected unfreed, and returns the claimant to give to an owner.
// That must then not keep the buffer alive, so it falls back on a copy.
func watchForLeak[P Pointer](a *allocation, r MemoryResource[P]) claimant {
	report := leakReporter.Load()
	if report == nil || a.layout().Empty() {
		return a
	}
	current, u := a.ensureResizable(), a.usage.Load()
	u.leakWatch = runtime.AddCleanup(a, func(leak Leak) {
		if leak.Size = int(current.size.Load()); leakReporter.Load() == report {
			(*report)(leak)
		}
	}, Leak{Kind: a.source.kind(), Stack: callsite.Capture()})
	original := weak.Make(a)
	spare := &allocation{
		source: &Buffer[byte, P]{resource: r}, dev: a.dev, home: a.home, addr: a.addr, size: a.size,
	}
	spare.usage.Store(u)
	return claimantFunc(func(s *Stream) error {
		if u.returned.Load() { // a layer in between still holds the block
			return nil
		}
		return cmp.Or(original.Value(), spare).end(s)
	})
}
