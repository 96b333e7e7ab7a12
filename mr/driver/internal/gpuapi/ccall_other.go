//go:build !((linux || windows) && (amd64 || arm64))

package gpuapi

// No library is loaded on these platforms, so there is nothing to call.
const platformSupported = false

func ccall(uintptr, []uintptr) code { return codeUnsupported }

func ccallWithHandle(uintptr, uintptr, ipcHandle, uint32) code { return codeUnsupported }
