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

// Frames resolves a stack, dropping the library's own frames from its inner end.
func Frames(pcs []uintptr) []runtime.Frame {
	var frames []runtime.Frame
	for rest, more := runtime.CallersFrames(pcs), len(pcs) > 0; more; {
		var frame runtime.Frame
		frame, more = rest.Next()
		if len(frames) > 0 || !inLibrary(frame) {
			frames = append(frames, frame)
		}
	}
	return frames
}

func inLibrary(f runtime.Frame) bool {
	path, ours := strings.CutPrefix(f.Function, module)
	return ours && !strings.HasSuffix(f.File, "_test.go") &&
		(strings.HasPrefix(path, "mr.") || strings.HasPrefix(path, "mr/") || strings.HasPrefix(path, "internal/"))
}
