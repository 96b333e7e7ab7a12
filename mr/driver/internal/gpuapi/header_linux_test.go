package gpuapi

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/cbuild"
	"github.com/gpumr/gpumr/mr/driver"
)

// compile builds C source against the real cuda.h.
func compile(t *testing.T, source string) error {
	t.Helper()
	_, err := cbuild.Library{
		Name:    "header",
		Sources: fstest.MapFS{"check.c": {Data: []byte("#include <stddef.h>\n#include <cuda.h>\n" + source)}},
		Flags:   []string{"-I", installed(t, "GPUMR_TEST_CUDA_INCLUDE")},
	}.Compile()
	if errors.Is(err, cbuild.ErrNoCompiler) {
		t.Skip(err)
	}
	return err
}

func staticAssert(condition string) string {
	return fmt.Sprintf("_Static_assert(%s, %q);\n", condition, condition)
}

func TestHeaderCheckCanFail(t *testing.T) {
	assert.ErrorContains(t, compile(t, staticAssert("CU_EVENT_INTERPROCESS == 5")), "CU_EVENT_INTERPROCESS == 5")
}

func TestSignaturesMatchTheHeader(t *testing.T) {
	var source strings.Builder
	for _, f := range functions {
		name := CUDA.symbol(f)
		if name == "" {
			continue
		}
		require.Contains(t, parameters, f, name)
		assert.Len(t, strings.Split(parameters[f], ","), f.arity, name)
		source.WriteString(staticAssert(
			fmt.Sprintf("__builtin_types_compatible_p(__typeof__(%s), CUresult(%s))", name, parameters[f])))
	}
	require.NoError(t, compile(t, source.String()))
}

func TestNumbersAndLayoutsMatchTheHeader(t *testing.T) {
	var source strings.Builder
	for expression, ours := range numbers {
		source.WriteString(staticAssert(fmt.Sprintf("(size_t)(%s) == %d", expression, ours)))
	}
	for _, table := range []map[code]failure{commonFailures, cudaFailures} {
		for c := range table {
			if c == 36 {
				continue // added after 12.9
			}
			require.Contains(t, errorNames, c)
			source.WriteString(staticAssert(fmt.Sprintf("CUDA_ERROR_%s == %d", errorNames[c], c)))
		}
	}
	require.NoError(t, compile(t, source.String()))
}

// parameters are the arguments that the Go code passes, in its order.
var parameters = map[*function]string{
	initialize:        "unsigned",
	getVersion:        "int*",
	deviceCount:       "int*",
	deviceAttribute:   "int*, CUdevice_attribute, int",
	deviceName:        "char*, int, int",
	deviceUUID:        "CUuuid*, int",
	deviceMemory:      "size_t*, int",
	primaryRetain:     "CUcontext*, int",
	primaryRelease:    "int",
	primaryState:      "int, unsigned*, int*",
	contextPush:       "CUcontext",
	contextPop:        "CUcontext*",
	contextCurrent:    "CUcontext*",
	getDevice:         "int*",
	memInfo:           "size_t*, size_t*",
	memAlloc:          "CUdeviceptr*, size_t",
	memFree:           "CUdeviceptr",
	memRange:          "CUdeviceptr*, size_t*, CUdeviceptr",
	managedAlloc:      "CUdeviceptr*, size_t, unsigned",
	managedAdvise:     "CUdeviceptr, size_t, CUmem_advise, int",
	managedPrefetch:   "CUdeviceptr, size_t, int, CUstream",
	managedAttach:     "CUstream, CUdeviceptr, size_t, unsigned",
	hostAlloc:         "void**, size_t, unsigned",
	hostFree:          "void*",
	hostRegister:      "void*, size_t, unsigned",
	hostUnregister:    "void*",
	hostDeviceAddr:    "CUdeviceptr*, void*, unsigned",
	pointerAttributes: "unsigned, CUpointer_attribute*, void**, CUdeviceptr",
	copyAsync:         "CUdeviceptr, CUdeviceptr, size_t, CUstream",
	copyPeerAsync:     "CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream",
	copy2DAsync:       "const CUDA_MEMCPY2D*, CUstream",
	copy3DPeerAsync:   "const CUDA_MEMCPY3D_PEER*, CUstream",
	fillBytes:         "CUdeviceptr, unsigned char, size_t, CUstream",
	fillWords:         "CUdeviceptr, unsigned, size_t, CUstream",
	peerCanAccess:     "int*, int, int",
	peerEnable:        "CUcontext, unsigned",
	streamCreate:      "CUstream*, unsigned, int",
	streamDestroy:     "CUstream",
	streamSynchronize: "CUstream",
	streamWait:        "CUstream, CUevent, unsigned",
	streamOwner:       "CUstream, CUcontext*",
	eventCreate:       "CUevent*, unsigned",
	eventDestroy:      "CUevent",
	eventRecord:       "CUevent, CUstream",
	eventQuery:        "CUevent",
	eventElapsed:      "float*, CUevent, CUevent",
	poolCreate:        "CUmemoryPool*, const CUmemPoolProps*",
	poolDefault:       "CUmemoryPool*, int",
	poolDestroy:       "CUmemoryPool",
	poolSet:           "CUmemoryPool, CUmemPool_attribute, void*",
	poolGet:           "CUmemoryPool, CUmemPool_attribute, void*",
	poolTrim:          "CUmemoryPool, size_t",
	poolAlloc:         "CUdeviceptr*, size_t, CUmemoryPool, CUstream",
	poolFree:          "CUdeviceptr, CUstream",
	pageGranularity:   "size_t*, const CUmemAllocationProp*, CUmemAllocationGranularity_flags",
	addressReserve:    "CUdeviceptr*, size_t, size_t, CUdeviceptr, unsigned long long",
	addressFree:       "CUdeviceptr, size_t",
	pageCreate:        "CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long",
	pageRelease:       "CUmemGenericAllocationHandle",
	pageMap:           "CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long",
	pageGrant:         "CUdeviceptr, size_t, const CUmemAccessDesc*, size_t",
	pageUnmap:         "CUdeviceptr, size_t",
	captureMode:       "CUstreamCaptureMode*",
	captureStatus:     "CUstream, CUstreamCaptureStatus*",
	captureBegin:      "CUstream, CUstreamCaptureMode",
	captureEnd:        "CUstream, CUgraph*",
	graphInstantiate:  "CUgraphExec*, CUgraph, unsigned long long",
	graphDestroy:      "CUgraph",
	execLaunch:        "CUgraphExec, CUstream",
	execDestroy:       "CUgraphExec",
	memExport:         "CUipcMemHandle*, CUdeviceptr",
	memImport:         "CUdeviceptr*, CUipcMemHandle, unsigned",
	memClose:          "CUdeviceptr",
	eventExport:       "CUipcEventHandle*, CUevent",
	eventImport:       "CUevent*, CUipcEventHandle",
	pageExport:        "void*, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long",
	pageImport:        "CUmemGenericAllocationHandle*, void*, CUmemAllocationHandleType",
}

const dst2D, dst3D = unsafe.Offsetof(copy2D{}.dst), unsafe.Offsetof(copy3DPeer{}.dst)

// numbers maps an expression in C to our value for it.
var numbers = map[string]uintptr{
	"CU_STREAM_NON_BLOCKING":                   streamNonBlocking,
	"CU_STREAM_LEGACY":                         uintptr(legacyStream),
	"CU_STREAM_PER_THREAD":                     uintptr(perThreadStream),
	"CU_EVENT_DISABLE_TIMING":                  eventNoTiming,
	"CU_EVENT_INTERPROCESS":                    eventInterprocess,
	"CU_MEMHOSTALLOC_PORTABLE":                 hostPortable,
	"CU_MEMHOSTALLOC_DEVICEMAP":                hostMapped,
	"CU_MEMHOSTALLOC_WRITECOMBINED":            hostWriteCombined,
	"CU_MEMHOSTREGISTER_PORTABLE":              hostPortable,
	"CU_MEMHOSTREGISTER_DEVICEMAP":             hostMapped,
	"CU_MEMHOSTREGISTER_READ_ONLY":             hostReadOnly,
	"CU_MEM_ATTACH_GLOBAL":                     attachGlobal,
	"CU_MEM_ATTACH_HOST":                       attachHost,
	"+CU_MEM_ATTACH_GLOBAL":                    uintptr(driver.ToAllStreams),
	"+CU_MEM_ATTACH_HOST":                      uintptr(driver.ToHost),
	"CU_MEM_ATTACH_SINGLE":                     uintptr(driver.ToOneStream),
	"CU_MEM_ADVISE_SET_READ_MOSTLY":            uintptr(driver.ReadMostly),
	"CU_MEM_ADVISE_UNSET_READ_MOSTLY":          uintptr(driver.UnsetReadMostly),
	"CU_MEM_ADVISE_SET_PREFERRED_LOCATION":     uintptr(driver.PreferredLocation),
	"CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION":   uintptr(driver.UnsetPreferredLocation),
	"CU_MEM_ADVISE_SET_ACCESSED_BY":            uintptr(driver.AccessedBy),
	"CU_MEM_ADVISE_UNSET_ACCESSED_BY":          uintptr(driver.UnsetAccessedBy),
	"-CU_DEVICE_CPU":                           -driver.CPU,
	"CU_MEM_ALLOCATION_TYPE_PINNED":            allocationPinned,
	"CU_MEM_LOCATION_TYPE_DEVICE":              locationDevice,
	"CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR": handleDescriptor,
	"CU_MEM_ACCESS_FLAGS_PROT_READWRITE":       accessReadWrite,
	"CU_MEM_ALLOC_GRANULARITY_MINIMUM":         granularityMinimum,
	"CU_MEMPOOL_ATTR_RELEASE_THRESHOLD":        poolReleaseThreshold,
	"CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT":     poolReservedNow,
	"CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH":        poolReservedPeak,
	"CU_STREAM_CAPTURE_MODE_RELAXED":           captureRelaxed,
	"CU_STREAM_CAPTURE_STATUS_NONE":            captureNone,
	"CU_POINTER_ATTRIBUTE_MEMORY_TYPE":         pointerMemoryType,
	"CU_POINTER_ATTRIBUTE_IS_MANAGED":          pointerIsManaged,
	"CU_MEMORYTYPE_HOST":                       memoryTypeHost,
	"CU_MEMORYTYPE_DEVICE":                     memoryTypeDevice,
	"CU_MEMORYTYPE_UNIFIED":                    memoryTypeUnified,
	"CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS":       lazyPeerAccess,

	"CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY":                              CUDA.attributes.managed,
	"CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS":                   CUDA.attributes.concurrentManaged,
	"CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED":         CUDA.attributes.paging,
	"CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED":                      CUDA.attributes.pools,
	"CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": CUDA.attributes.descriptors,
	"CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED":                         CUDA.attributes.sharedEvents,
	"CU_DEVICE_ATTRIBUTE_MAX_PITCH":                                   CUDA.attributes.maxPitch,
	"CU_DEVICE_ATTRIBUTE_INTEGRATED":                                  CUDA.attributes.integrated,
	"CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED":     CUDA.attributes.rdma,

	"sizeof(CUresult)":            unsafe.Sizeof(codeSuccess),
	"sizeof(CUdeviceptr)":         unsafe.Sizeof(driver.Addr(0)),
	"sizeof(CUuuid)":              unsafe.Sizeof(scratch{}.uuid),
	"sizeof(CUpointer_attribute)": unsafe.Sizeof(scratch{}.queries[0]),
	"sizeof(CUstreamCaptureMode)": unsafe.Sizeof(thread{}.mode),
	"sizeof(CUipcMemHandle)":      unsafe.Sizeof(ipcHandle{}),
	"sizeof(CUipcEventHandle)":    unsafe.Sizeof(ipcHandle{}),

	"sizeof(CUmemLocation)":         unsafe.Sizeof(location{}),
	"offsetof(CUmemLocation, type)": unsafe.Offsetof(location{}.kind),
	"offsetof(CUmemLocation, id)":   unsafe.Offsetof(location{}.id),

	"sizeof(CUmemAccessDesc)":             unsafe.Sizeof(accessDesc{}),
	"offsetof(CUmemAccessDesc, location)": unsafe.Offsetof(accessDesc{}.location),
	"offsetof(CUmemAccessDesc, flags)":    unsafe.Offsetof(accessDesc{}.flags),

	"sizeof(CUmemAllocationProp)":                         unsafe.Sizeof(allocProp{}),
	"offsetof(CUmemAllocationProp, type)":                 unsafe.Offsetof(allocProp{}.kind),
	"offsetof(CUmemAllocationProp, requestedHandleTypes)": unsafe.Offsetof(allocProp{}.handleTypes),
	"offsetof(CUmemAllocationProp, location)":             unsafe.Offsetof(allocProp{}.location),

	"offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)": unsafe.Offsetof(allocProp{}.rdma),

	"sizeof(CUmemPoolProps)":                unsafe.Sizeof(poolProps{}),
	"offsetof(CUmemPoolProps, allocType)":   unsafe.Offsetof(poolProps{}.kind),
	"offsetof(CUmemPoolProps, handleTypes)": unsafe.Offsetof(poolProps{}.handleTypes),
	"offsetof(CUmemPoolProps, location)":    unsafe.Offsetof(poolProps{}.location),

	"sizeof(CUDA_MEMCPY2D)":                  unsafe.Sizeof(copy2D{}),
	"offsetof(CUDA_MEMCPY2D, srcMemoryType)": unsafe.Offsetof(side2D{}.memoryType),
	"offsetof(CUDA_MEMCPY2D, srcHost)":       unsafe.Offsetof(side2D{}.host),
	"offsetof(CUDA_MEMCPY2D, srcDevice)":     unsafe.Offsetof(side2D{}.device),
	"offsetof(CUDA_MEMCPY2D, srcPitch)":      unsafe.Offsetof(side2D{}.pitch),
	"offsetof(CUDA_MEMCPY2D, srcXInBytes)":   unsafe.Offsetof(copy2D{}.src),
	"offsetof(CUDA_MEMCPY2D, dstXInBytes)":   unsafe.Offsetof(copy2D{}.dst),
	"offsetof(CUDA_MEMCPY2D, WidthInBytes)":  unsafe.Offsetof(copy2D{}.width),
	"offsetof(CUDA_MEMCPY2D, Height)":        unsafe.Offsetof(copy2D{}.height),

	"offsetof(CUDA_MEMCPY2D, dstMemoryType)": dst2D + unsafe.Offsetof(side2D{}.memoryType),
	"offsetof(CUDA_MEMCPY2D, dstHost)":       dst2D + unsafe.Offsetof(side2D{}.host),
	"offsetof(CUDA_MEMCPY2D, dstDevice)":     dst2D + unsafe.Offsetof(side2D{}.device),
	"offsetof(CUDA_MEMCPY2D, dstPitch)":      dst2D + unsafe.Offsetof(side2D{}.pitch),

	"sizeof(CUDA_MEMCPY3D_PEER)":                  unsafe.Sizeof(copy3DPeer{}),
	"offsetof(CUDA_MEMCPY3D_PEER, srcMemoryType)": unsafe.Offsetof(side3D{}.memoryType),
	"offsetof(CUDA_MEMCPY3D_PEER, srcDevice)":     unsafe.Offsetof(side3D{}.device),
	"offsetof(CUDA_MEMCPY3D_PEER, srcContext)":    unsafe.Offsetof(side3D{}.context),
	"offsetof(CUDA_MEMCPY3D_PEER, srcPitch)":      unsafe.Offsetof(side3D{}.pitch),
	"offsetof(CUDA_MEMCPY3D_PEER, srcHeight)":     unsafe.Offsetof(side3D{}.height),
	"offsetof(CUDA_MEMCPY3D_PEER, srcXInBytes)":   unsafe.Offsetof(copy3DPeer{}.src),
	"offsetof(CUDA_MEMCPY3D_PEER, dstXInBytes)":   unsafe.Offsetof(copy3DPeer{}.dst),
	"offsetof(CUDA_MEMCPY3D_PEER, WidthInBytes)":  unsafe.Offsetof(copy3DPeer{}.width),
	"offsetof(CUDA_MEMCPY3D_PEER, Height)":        unsafe.Offsetof(copy3DPeer{}.height),
	"offsetof(CUDA_MEMCPY3D_PEER, Depth)":         unsafe.Offsetof(copy3DPeer{}.depth),

	"offsetof(CUDA_MEMCPY3D_PEER, dstMemoryType)": dst3D + unsafe.Offsetof(side3D{}.memoryType),
	"offsetof(CUDA_MEMCPY3D_PEER, dstDevice)":     dst3D + unsafe.Offsetof(side3D{}.device),
	"offsetof(CUDA_MEMCPY3D_PEER, dstContext)":    dst3D + unsafe.Offsetof(side3D{}.context),
	"offsetof(CUDA_MEMCPY3D_PEER, dstPitch)":      dst3D + unsafe.Offsetof(side3D{}.pitch),
	"offsetof(CUDA_MEMCPY3D_PEER, dstHeight)":     dst3D + unsafe.Offsetof(side3D{}.height),
}

var errorNames = map[code]string{
	codeInvalidValue: "INVALID_VALUE", codeOutOfMemory: "OUT_OF_MEMORY", codeBusy: "DEVICE_UNAVAILABLE",
	codeNotFound: "NOT_FOUND", codeNotReady: "NOT_READY", codePeerEnabled: "PEER_ACCESS_ALREADY_ENABLED",
	codeUnsupported: "NOT_SUPPORTED", codeStarting: "SYSTEM_NOT_READY",

	3: "NOT_INITIALIZED", 4: "DEINITIALIZED", 34: "STUB_LIBRARY", 100: "NO_DEVICE",
	101: "INVALID_DEVICE", 201: "INVALID_CONTEXT", 205: "MAP_FAILED", 217: "PEER_ACCESS_UNSUPPORTED", 226: "CONTAINED",
	304: "OPERATING_SYSTEM", 400: "INVALID_HANDLE", 401: "ILLEGAL_STATE", 700: "ILLEGAL_ADDRESS", 702: "LAUNCH_TIMEOUT",
	705: "PEER_ACCESS_NOT_ENABLED", 709: "CONTEXT_IS_DESTROYED", 710: "ASSERT", 712: "HOST_MEMORY_ALREADY_REGISTERED",
	713: "HOST_MEMORY_NOT_REGISTERED", 714: "HARDWARE_STACK_ERROR", 715: "ILLEGAL_INSTRUCTION",
	716: "MISALIGNED_ADDRESS", 717: "INVALID_ADDRESS_SPACE", 718: "INVALID_PC", 719: "LAUNCH_FAILED",
	721: "TENSOR_MEMORY_LEAK", 800: "NOT_PERMITTED", 803: "SYSTEM_DRIVER_MISMATCH",
	804: "COMPAT_NOT_SUPPORTED_ON_DEVICE", 810: "MPS_CLIENT_TERMINATED", 900: "STREAM_CAPTURE_UNSUPPORTED",
	901: "STREAM_CAPTURE_INVALIDATED", 902: "STREAM_CAPTURE_MERGE", 903: "STREAM_CAPTURE_UNMATCHED",
	904: "STREAM_CAPTURE_UNJOINED", 905: "STREAM_CAPTURE_ISOLATION", 906: "STREAM_CAPTURE_IMPLICIT",
	907: "CAPTURED_EVENT", 908: "STREAM_CAPTURE_WRONG_THREAD", 911: "EXTERNAL_DEVICE",
	214: "ECC_UNCORRECTABLE", 220: "NVLINK_UNCORRECTABLE", 999: "UNKNOWN",
}
