//go:build cgo

package dlpack

import (
	"fmt"

	"github.com/gpumr/gpumr/mr"
)

// A deviceType is a DLDeviceType.
type deviceType int32

const (
	cpu         deviceType = 1
	cuda        deviceType = 2
	cudaHost    deviceType = 3
	rocm        deviceType = 10
	rocmHost    deviceType = 11
	extension   deviceType = 12
	cudaManaged deviceType = 13
)

// A location is a DLDevice.
type location struct {
	kind    deviceType
	ordinal int // 0 unless the memory is on one GPU
}

func (l location) String() string {
	names := map[deviceType]string{
		cpu: "the CPU", cuda: "CUDA", cudaHost: "CUDA's pinned memory", cudaManaged: "CUDA's managed memory",
		rocm: "ROCm", rocmHost: "ROCm's pinned memory", extension: "the simulator",
	}
	if names[l.kind] == "" {
		return fmt.Sprintf("DLPack's device type %d", l.kind)
	}
	return fmt.Sprintf("%s (device %d)", names[l.kind], l.ordinal)
}

// locate returns what DLPack calls a kind of memory of a device, which may be nil.
func locate(kind mr.Kind, dev *mr.Device) (location, error) {
	var backend string
	if dev != nil {
		backend = dev.Backend().Name()
	}
	switch {
	case backend == "cuda" && kind == mr.DeviceMemory:
		return location{cuda, dev.Info().Ordinal}, nil
	case backend == "cuda" && kind == mr.ManagedMemory:
		return location{kind: cudaManaged}, nil
	case backend == "cuda" && kind == mr.PinnedMemory:
		return location{kind: cudaHost}, nil
	case backend == "hip" && kind == mr.PinnedMemory:
		return location{kind: rocmHost}, nil
	case backend == "hip" && kind != mr.HostMemory: // DLPack has no name for HIP's managed memory
		return location{rocm, dev.Info().Ordinal}, nil
	case kind.HostVisible():
		return location{kind: cpu}, nil
	case dev == nil:
		return location{}, fmt.Errorf("%w: device memory needs its device", mr.ErrWrongDevice)
	case backend == "sim":
		return location{extension, dev.Info().Ordinal}, nil
	}
	// For Metal it wants the buffer object, where ours is an address.
	return location{}, fmt.Errorf("%w: DLPack has no address for the device memory of %v", mr.ErrUnsupported, dev)
}

// checkIs returns an error unless the memory at a location is sure to be of the given kind and device.
func (l location) checkIs(kind mr.Kind, dev *mr.Device) error {
	ours, err := locate(kind, dev)
	if err != nil {
		return err
	}
	var fits bool
	switch kind {
	case mr.HostMemory:
		fits = l.kind == cpu || l.kind == cudaHost || l.kind == rocmHost
	case mr.DeviceMemory:
		fits = l == ours || l.kind == cudaManaged && ours.kind == cuda
	default: // where these have no name of their own, they cannot be told from plain host or device memory
		fits = l.kind == ours.kind && ours.kind != cpu && ours.kind != rocm
	}
	if !fits {
		return fmt.Errorf("%w: a tensor on %v is not %v memory of %v", mr.ErrWrongDevice, l, kind, dev)
	}
	return nil
}
