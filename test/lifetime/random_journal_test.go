package lifetime

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// A journal holds the operations of one seed, and its first failure. Kernels write to it from their own goroutines.
type journal struct {
	seed uint64

	mu      sync.Mutex // guards the fields below
	lines   []string
	failure string
}

// logf adds a line to the log, and returns the line's number.
func (j *journal) logf(format string, args ...any) int {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.failure == "" {
		j.lines = append(j.lines, fmt.Sprintf(format, args...))
	}
	return len(j.lines)
}

// recordf records a failure, unless there has been one.
func (j *journal) recordf(format string, args ...any) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.failure == "" {
		j.failure = fmt.Sprintf(format, args...)
	}
}

// failf records a failure and ends the present step.
func (j *journal) failf(format string, args ...any) {
	j.recordf(format, args...)
	runtime.Goexit()
}

func (j *journal) recordPanic() {
	if cause := recover(); cause != nil {
		j.recordf("panic: %v\n%s", cause, debug.Stack())
	}
}

func (j *journal) failed() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.failure != ""
}

// succeeded reports whether err is nil. It ends the step with a failure if err is none of the permitted errors.
func (j *journal) succeeded(err error, permitted ...error) bool {
	if err == nil {
		return true
	}
	if !slices.ContainsFunc(permitted, func(target error) bool { return errors.Is(err, target) }) {
		j.failf("unexpected error: %v", err)
	}
	j.refused(err)
	return false
}

// refused logs an error that the model permits.
func (j *journal) refused(err error) { j.logf("  refused: %.100q", err) }

// check ends the step with a failure if err is not nil.
func (j *journal) check(err error) { j.succeeded(err) }

// compare records a failure unless the bytes that the given line of the log read are the wanted ones.
func (j *journal) compare(line int, got []byte, want content) {
	if !want.known || bytes.Count(got, []byte{want.value}) == len(got) {
		return
	}
	at := slices.IndexFunc(got, func(b byte) bool { return b != want.value })
	j.recordf("wrong bytes: line %d read %#02x at offset %d, want %#02x", line, got[at], at, want.value)
}

func (j *journal) report() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	var report strings.Builder
	fmt.Fprintf(&report, "seed %d: %s\n", j.seed, j.failure)
	fmt.Fprintf(&report, "replay with -run Random -random.seed %d -random.stacks 1 -random.ops %d\n",
		j.seed, *opsPerStack)
	for i, line := range j.lines {
		fmt.Fprintf(&report, "%4d  %s\n", i+1, line)
	}
	return report.String()
}

// abort ends the tests with the log and every goroutine's stack, since a call that hangs cannot be abandoned.
func (j *journal) abort() {
	j.recordf("the last call hangs")
	debug.SetTraceback("all")
	panic(j.report())
}
