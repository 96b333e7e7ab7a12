package gpuapi

import (
	"structs"

	"github.com/gpumr/gpumr/mr/driver"
)

// The numbers and structs here are the same in CUDA and HIP 6, but for pointerFacts and those of pitched copies.

const (
	streamNonBlocking = 1

	legacyStream    driver.Stream = 1
	perThreadStream driver.Stream = 2

	eventNoTiming     = 2
	eventInterprocess = 4

	hostPortable      = 1
	hostMapped        = 2
	hostWriteCombined = 4
	hostReadOnly      = 8

	attachGlobal = 1
	attachHost   = 2

	allocationPinned   = 1
	locationDevice     = 1
	handleDescriptor   = 1
	accessReadWrite    = 3
	granularityMinimum = 0

	poolReleaseThreshold = 4
	poolReservedNow      = 5
	poolReservedPeak     = 6

	captureRelaxed = 2
	captureNone    = 0

	pointerMemoryType = 2
	pointerIsManaged  = 8
	memoryTypeHost    = 1
	memoryTypeDevice  = 2
	memoryTypeUnified = 4 // CUDA's

	lazyPeerAccess = 1
	copyByAddress  = 4 // HIP's hipMemcpyDefault
)

type location struct {
	_    structs.HostLayout
	kind int32
	id   int32
}

type accessDesc struct {
	_        structs.HostLayout
	location location
	flags    int32
}

type allocProp struct {
	_           structs.HostLayout
	kind        int32
	handleTypes int32
	location    location
	_           uintptr
	_           uint8
	rdma        bool // CUDA's gpuDirectRDMACapable
	_           [6]uint8
}

type poolProps struct {
	_           structs.HostLayout
	kind        int32
	handleTypes int32
	location    location
	_           [9]uint64
}

// ipcHandle is a struct because only a struct can be passed by value.
type ipcHandle struct{ Token driver.Token }

// pointerFacts is HIP's hipPointerAttribute_t.
type pointerFacts struct {
	_          structs.HostLayout
	memoryType int32
	_          int32
	_          [2]uint64
	isManaged  int32
	_          uint32
}

// copy2D is CUDA's CUDA_MEMCPY2D. HIP's call takes plain arguments.
type copy2D struct {
	_             structs.HostLayout
	src, dst      side2D
	width, height uintptr
}

type side2D struct {
	_            structs.HostLayout
	_            [2]uintptr // x and y
	memoryType   int32
	host, device uintptr
	_            uintptr // an array
	pitch        uintptr
}

// copy3DPeer is CUDA's CUDA_MEMCPY3D_PEER. Its calls for peers have no form with two dimensions.
type copy3DPeer struct {
	_                    structs.HostLayout
	src, dst             side3D
	width, height, depth uintptr
}

type side3D struct {
	_                      structs.HostLayout
	_                      [4]uintptr // x, y, z and the level of detail
	memoryType             int32
	_, device, _           uintptr // between a host pointer and an array
	context, pitch, height uintptr
}

func onDevice(ordinal int) location { return location{kind: locationDevice, id: int32(ordinal)} }
