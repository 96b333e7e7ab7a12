package sim

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/mr/driver"
)

// maxFindings keeps a fault in a loop from flooding the test's log.
const maxFindings = 20

type findings struct {
	first []error
	more  int
}

func (f *findings) add(err error) {
	if len(f.first) < maxFindings {
		f.first = append(f.first, err)
	} else {
		f.more++
	}
}

func (f *findings) err() error {
	if f.more > 0 {
		return fmt.Errorf("%w\nand %d more", errors.Join(f.first...), f.more)
	}
	return errors.Join(f.first...)
}

// Err returns the misuse and the races seen so far, or nil.
// Running out of memory, an absent feature and an injected fault are no misuse.
func (g *GPU) Err() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.findings.err()
}

// TakeErr returns what Err would and forgets it, for a test that misuses the simulator on purpose.
func (g *GPU) TakeErr() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	err := g.findings.err()
	g.findings = findings{}
	return err
}

// refuse returns the error of a call that fails through no fault of the caller.
func (g *GPU) refuse(sentinel error, format string, args ...any) error {
	call := g.call.String()
	if g.call == AnyCall {
		call = "kernel"
	}
	return &driver.Error{Backend: name, Call: call, Text: fmt.Sprintf(format, args...), Err: sentinel}
}

// misuse returns the error of a call that breaks the rules, and remembers it.
func (g *GPU) misuse(sentinel error, format string, args ...any) error {
	err := g.refuse(sentinel, format, args...)
	g.findings.add(fmt.Errorf("%w%v", err, callers()))
	return err
}

// report remembers a fault that a real driver would not notice, so the call goes on.
// A repeat is left out, since each layer that is watched finds the same fault.
func (g *GPU) report(format string, args ...any) {
	err := fmt.Errorf("sim: "+format, args...)
	if !slices.ContainsFunc(g.findings.first, func(old error) bool { return old.Error() == err.Error() }) {
		g.findings.add(err)
	}
}

// A site is a call stack, deep enough to reach through a stack of adaptors. A nil site prints as nothing.
type site []uintptr

func callers() site {
	var stack [256]uintptr
	return slices.Clone(stack[:runtime.Callers(3, stack[:])])
}

// site returns the caller's stack, if races are being detected.
func (g *GPU) site() site {
	if !g.config.Races {
		return nil
	}
	return callers()
}

// String names the first frame outside the library, or else its outermost one.
func (s site) String() string {
	if s == nil {
		return ""
	}
	var found runtime.Frame
	for frames, more := runtime.CallersFrames(s), true; more; {
		var f runtime.Frame
		f, more = frames.Next()
		pkg, _, _ := strings.Cut(f.Function, ".")
		if f.Function == "" || pkg == "runtime" || pkg == "sync" || pkg == "testing" {
			continue // these start goroutines and run callbacks, and so explain nothing
		}
		if found = f; !inLibrary(f) {
			break
		}
	}
	return fmt.Sprintf(" at %s:%d", found.File, found.Line)
}

const module = "github.com/gpumr/gpumr/"

func inLibrary(f runtime.Frame) bool {
	ours := strings.HasPrefix(f.Function, module+"mr") || strings.HasPrefix(f.Function, module+"internal/")
	return ours && !strings.HasSuffix(f.File, "_test.go")
}

func (s site) orElse(text string) string { return cmp.Or(s.String(), text) }
