// The part of the CUDA driver API that the fake implements. With FAKE_REAL_HEADER the declarations come from cuda.h
// instead, and every number and layout below is checked against it.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define ERRORS(X) \
    X(CUDA_SUCCESS, 0, hipSuccess) \
    X(CUDA_ERROR_INVALID_VALUE, 1, hipErrorInvalidValue) \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2, hipErrorOutOfMemory) \
    X(CUDA_ERROR_NOT_INITIALIZED, 3, hipErrorNotInitialized) \
    X(CUDA_ERROR_DEINITIALIZED, 4, hipErrorDeinitialized) \
    X(CUDA_ERROR_STUB_LIBRARY, 34, hipErrorUnknown) \
    X(CUDA_ERROR_NO_DEVICE, 100, hipErrorNoDevice) \
    X(CUDA_ERROR_INVALID_DEVICE, 101, hipErrorInvalidDevice) \
    X(CUDA_ERROR_INVALID_CONTEXT, 201, hipErrorInvalidContext) \
    X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209, hipErrorNoBinaryForGpu) \
    X(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, 217, hipErrorPeerAccessUnsupported) \
    X(CUDA_ERROR_INVALID_PTX, 218, hipErrorInvalidKernelFile) \
    X(CUDA_ERROR_INVALID_HANDLE, 400, hipErrorInvalidHandle) \
    X(CUDA_ERROR_ILLEGAL_STATE, 401, hipErrorIllegalState) \
    X(CUDA_ERROR_NOT_FOUND, 500, hipErrorNotFound) \
    X(CUDA_ERROR_NOT_READY, 600, hipErrorNotReady) \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, 700, hipErrorIllegalAddress) \
    X(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704, hipErrorPeerAccessAlreadyEnabled) \
    X(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED, 705, hipErrorPeerAccessNotEnabled) \
    X(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709, hipErrorContextIsDestroyed) \
    X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712, hipErrorHostMemoryAlreadyRegistered) \
    X(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 713, hipErrorHostMemoryNotRegistered) \
    X(CUDA_ERROR_LAUNCH_FAILED, 719, hipErrorLaunchFailure) \
    X(CUDA_ERROR_NOT_PERMITTED, 800, hipErrorUnknown) \
    X(CUDA_ERROR_NOT_SUPPORTED, 801, hipErrorNotSupported) \
    X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900, hipErrorStreamCaptureUnsupported) \
    X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901, hipErrorStreamCaptureInvalidated) \
    X(CUDA_ERROR_STREAM_CAPTURE_MERGE, 902, hipErrorStreamCaptureMerge) \
    X(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, 903, hipErrorStreamCaptureUnmatched) \
    X(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, 904, hipErrorStreamCaptureUnjoined) \
    X(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, 905, hipErrorStreamCaptureIsolation) \
    X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906, hipErrorStreamCaptureImplicit) \
    X(CUDA_ERROR_CAPTURED_EVENT, 907, hipErrorCapturedEvent) \
    X(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, 908, hipErrorStreamCaptureWrongThread) \
    X(CUDA_ERROR_UNKNOWN, 999, hipErrorUnknown)

// Each device attribute with its number in CUDA and in HIP, where -1 means none, and its default value.
#define ATTRIBUTES(X) \
    X(CU_DEVICE_ATTRIBUTE_MAX_PITCH, 11, 58, INT32_MAX) \
    X(CU_DEVICE_ATTRIBUTE_INTEGRATED, 18, 16, 0) \
    X(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 19, 3, 1) \
    X(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 41, 85, 1) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75, 23, 9) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76, 61, 0) \
    X(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 83, 24, 1) \
    X(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 88, 65, 0) \
    X(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 89, 9, 1) \
    X(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 99, 90, 1) \
    X(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102, 89, 1) \
    X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103, -1, 1) \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110, -1, 1) \
    X(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115, 88, 1) \
    X(CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED, 125, -1, 1)

#define CONSTANTS(X) \
    X(CU_STREAM_NON_BLOCKING, 1) \
    X(CU_EVENT_DISABLE_TIMING, 2) \
    X(CU_EVENT_INTERPROCESS, 4) \
    X(CU_MEM_ATTACH_GLOBAL, 1) \
    X(CU_MEM_ATTACH_HOST, 2) \
    X(CU_MEM_ATTACH_SINGLE, 4) \
    X(CU_STREAM_WAIT_VALUE_GEQ, 0) \
    X(CU_MEMHOSTALLOC_PORTABLE, 1) \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2) \
    X(CU_MEMHOSTALLOC_WRITECOMBINED, 4) \
    X(CU_MEMHOSTREGISTER_READ_ONLY, 8) \
    X(CU_MEM_ADVISE_SET_READ_MOSTLY, 1) \
    X(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, 3) \
    X(CU_MEM_ADVISE_UNSET_ACCESSED_BY, 6) \
    X(CU_DEVICE_CPU, -1) \
    X(CU_MEM_ALLOCATION_TYPE_PINNED, 1) \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1) \
    X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1) \
    X(CU_MEM_ACCESS_FLAGS_PROT_READ, 1) \
    X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3) \
    X(CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, 1) \
    X(CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, 1) \
    X(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 4) \
    X(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 5) \
    X(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 6) \
    X(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, 7) \
    X(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 8) \
    X(CU_STREAM_CAPTURE_MODE_GLOBAL, 0) \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2) \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0) \
    X(CU_STREAM_CAPTURE_STATUS_ACTIVE, 1) \
    X(CU_STREAM_CAPTURE_STATUS_INVALIDATED, 2) \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1) \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
    X(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3) \
    X(CU_POINTER_ATTRIBUTE_HOST_POINTER, 4) \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7) \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8) \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11) \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12) \
    X(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17) \
    X(CU_MEMORYTYPE_HOST, 1) \
    X(CU_MEMORYTYPE_DEVICE, 2) \
    X(CU_MEMORYTYPE_UNIFIED, 4) \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)

#ifdef FAKE_REAL_HEADER
#include <cuda.h>
#define NUMBER(name, value, ...) _Static_assert(name == value, #name);
#else
#define NUMBER(name, value, ...) enum { name = value };

typedef int CUdevice;
typedef unsigned CUresult, CUdevice_attribute, CUmem_advise, CUpointer_attribute, CUmemPool_attribute,
    CUmemAllocationGranularity_flags, CUmemAllocationHandleType, CUstreamCaptureMode, CUstreamCaptureStatus,
    CUmemorytype;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef struct opaque *CUcontext, *CUstream, *CUevent, *CUmemoryPool, *CUgraph, *CUgraphExec, *CUgraphNode, *CUmodule,
    *CUfunction;
typedef void (*CUhostFn)(void *);
typedef struct { char bytes[16]; } CUuuid;
typedef struct { char reserved[64]; } CUipcMemHandle, CUipcEventHandle;
typedef struct { unsigned type; int id; } CUmemLocation;
typedef struct { CUmemLocation location; unsigned flags; } CUmemAccessDesc;
typedef struct {
    unsigned type, requestedHandleTypes;
    CUmemLocation location;
    void *win32HandleMetaData;
    struct { unsigned char compressionType, gpuDirectRDMACapable, rest[6]; } allocFlags;
} CUmemAllocationProp;
typedef struct { unsigned allocType, handleTypes; CUmemLocation location; uint64_t rest[9]; } CUmemPoolProps;
#define MEMORY(side) CUmemorytype side##MemoryType; void *side##Host; CUdeviceptr side##Device; void *side##Array
#define SIDE_2D(side) size_t side##XInBytes, side##Y; MEMORY(side); size_t side##Pitch
#define SIDE_3D(side) \
    size_t side##XInBytes, side##Y, side##Z, side##LOD; MEMORY(side); CUcontext side##Context; \
    size_t side##Pitch, side##Height
typedef struct { SIDE_2D(src); SIDE_2D(dst); size_t WidthInBytes, Height; } CUDA_MEMCPY2D;
typedef struct { SIDE_3D(src); SIDE_3D(dst); size_t WidthInBytes, Height, Depth; } CUDA_MEMCPY3D_PEER;
#endif

ERRORS(NUMBER)
ATTRIBUTES(NUMBER)
CONSTANTS(NUMBER)

#define LAYOUT(type, size, field, offset) _Static_assert(sizeof(type) == size && offsetof(type, field) == offset, #type)
LAYOUT(CUmemLocation, 8, id, 4);
LAYOUT(CUmemAccessDesc, 12, flags, 8);
LAYOUT(CUmemAllocationProp, 32, location, 8);
LAYOUT(CUmemAllocationProp, 32, allocFlags.gpuDirectRDMACapable, 25);
LAYOUT(CUmemPoolProps, 88, location, 8);
LAYOUT(CUDA_MEMCPY2D, 128, dstDevice, 88);
LAYOUT(CUDA_MEMCPY3D_PEER, 200, dstContext, 152);
LAYOUT(CUipcMemHandle, 64, reserved, 0);
LAYOUT(CUipcEventHandle, 64, reserved, 0);
