//go:build unix

package metal

import "golang.org/x/sys/unix"

// reserve sets aside addresses that fault when touched, and cost no memory.
func reserve(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
}

func unreserve(addresses []byte) error { return unix.Munmap(addresses) }
