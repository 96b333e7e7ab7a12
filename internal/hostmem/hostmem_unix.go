//go:build unix

package hostmem

import (
	"golang.org/x/sys/unix"

	"github.com/gpumr/gpumr/internal/raw"
)

func systemMap(size uintptr) (uintptr, error) {
	p, err := unix.MmapPtr(-1, 0, nil, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return uintptr(p), err
}

func systemUnmap(addr, size uintptr) error { return unix.MunmapPtr(raw.Pointer(addr), size) }
