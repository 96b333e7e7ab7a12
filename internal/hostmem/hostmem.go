// Package hostmem maps anonymous memory outside Go's heap.
package hostmem

import (
	"fmt"

	"github.com/gpumr/gpumr/mr/driver"
)

// Map returns size zeroed bytes, aligned to a page. The system backs them when they are first touched.
func Map(size int) (driver.Addr, error) {
	if size <= 0 {
		return 0, fmt.Errorf("map %d bytes of host memory: %w", size, driver.ErrInvalidLayout)
	}
	addr, err := systemMap(uintptr(size))
	if err != nil {
		return 0, fmt.Errorf("map %d bytes of host memory: %w: %w", size, driver.ErrOutOfMemory, err)
	}
	return driver.Addr(addr), nil
}

// Unmap takes back what Map returned for that size.
func Unmap(addr driver.Addr, size int) error {
	if err := systemUnmap(uintptr(addr), uintptr(size)); err != nil {
		return fmt.Errorf("unmap %d bytes of host memory at %#x: %w: %w", size, addr, driver.ErrInvalidPointer, err)
	}
	return nil
}
