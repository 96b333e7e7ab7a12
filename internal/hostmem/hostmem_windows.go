package hostmem

import "golang.org/x/sys/windows"

func systemMap(size uintptr) (uintptr, error) {
	return windows.VirtualAlloc(0, size, windows.MEM_COMMIT|windows.MEM_RESERVE, windows.PAGE_READWRITE)
}

func systemUnmap(addr, _ uintptr) error { return windows.VirtualFree(addr, 0, windows.MEM_RELEASE) }
