package mr

import (
	"runtime"
	"sync/atomic"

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
// The memory is never freed: a kernel, or whoever kept the raw pointer, may still use it.
func ReportLeaks(report func(Leak)) {
	if report == nil {
		leakReporter.Store(nil)
		return
	}
	leakReporter.Store(&report)
}

func (a *allocation) watchForLeak(size int) {
	if report := leakReporter.Load(); report != nil && size > 0 {
		a.leakWatch = runtime.AddCleanup(a, func(leak Leak) {
			if leakReporter.Load() == report {
				(*report)(leak)
			}
		}, Leak{Kind: a.kind, Size: size, Stack: callsite.Capture()})
	}
}
