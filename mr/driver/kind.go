package driver

import "fmt"

// Kind says where memory lives and who can touch it.
type Kind uint8

// The kinds of memory.
const (
	DeviceMemory  Kind = iota + 1 // on one GPU, out of the CPU's reach
	ManagedMemory                 // migrates between the host and the GPUs
	PinnedMemory                  // page-locked host memory that GPUs can address
	HostMemory                    // plain host memory, unknown to the driver
)

// HostVisible reports whether the CPU can touch memory of this kind.
func (k Kind) HostVisible() bool { return k != DeviceMemory }

// String returns "device", "managed", "pinned" or "host".
func (k Kind) String() string {
	switch k {
	case DeviceMemory:
		return "device"
	case ManagedMemory:
		return "managed"
	case PinnedMemory:
		return "pinned"
	case HostMemory:
		return "host"
	}
	return fmt.Sprintf("Kind(%d)", uint8(k))
}
