// Package callsite captures call stacks, and tells the user's frames from the library's.
package callsite

import (
	"runtime"
	"slices"
	"strings"
)

const (
	module = "github.com/gpumr/gpumr/"
	// maxDepth leaves room for a tall stack of adaptors below a useful part of the user's stack.
	maxDepth = 48
)

// Capture returns the return addresses of its caller's stack, innermost first.
func Capture() []uintptr {
	var pcs [maxDepth]uintptr
	return slices.Clone(pcs[:runtime.Callers(2, pcs[:])])
}

// Frames resolves a stack, dropping the library's own frames from its inner end. If C has called the library, it drops
// cgo's frames too, so that the stack begins where Go called C. On a thread of C's own, nothing is left.
func Frames(pcs []uintptr) []runtime.Frame {
	var frames []runtime.Frame
	for rest, more := runtime.CallersFrames(pcs), len(pcs) > 0; more; {
		var frame runtime.Frame
		frame, more = rest.Next()
		if len(frames) > 0 || !inLibrary(frame) && !inCgo(frame) {
			frames = append(frames, frame)
		}
	}
	return frames
}

// libraryPackages are the beginnings of the names of the library's functions, after the module's path.
var libraryPackages = []string{"mr.", "mr/", "internal/", "contrib/cmr.", "contrib/internal/room."}

func inLibrary(f runtime.Frame) bool {
	path, ours := strings.CutPrefix(f.Function, module)
	return ours && !strings.HasSuffix(f.File, "_test.go") &&
		slices.ContainsFunc(libraryPackages, func(prefix string) bool { return strings.HasPrefix(path, prefix) })
}

// inCgo takes in all of the runtime, whose frames between C and a callback have many names.
func inCgo(f runtime.Frame) bool {
	return strings.HasPrefix(f.Function, "runtime.") || strings.HasPrefix(f.Function, "_cgoexp_") ||
		strings.Contains(f.Function, "._Cfunc_")
}
