//go:build (linux || windows) && (amd64 || arm64)

package gpuapi

import "github.com/ebitengine/purego"

const platformSupported = true

// ccall calls a C function that returns a code. Whatever the arguments point to is on the heap, and kept alive.
func ccall(fn uintptr, args []uintptr) code {
	result, _, _ := purego.SyscallN(fn, args...)
	return code(result)
}

// ccallWithHandle calls fn(out, handle, flags). Where a struct goes depends on the platform, which only the slower
// RegisterFunc knows. A function that takes no flags ignores them.
func ccallWithHandle(fn, out uintptr, handle ipcHandle, flags uint32) code {
	var call func(uintptr, ipcHandle, uint32) int32
	purego.RegisterFunc(&call, fn)
	return code(call(out, handle, flags))
}
