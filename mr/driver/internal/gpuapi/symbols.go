package gpuapi

// A function is an entry point of the vendor's library.
type function struct {
	cuda, hip string // its symbols, with "" for a vendor that does not use it
	arity     int
	traits    traits
	index     int // its place in functions, and in a library's entries
}

// functions lists every function, in the order of their declarations.
var functions []*function

func declare(cuda, hip string, arity int, traits traits) *function {
	f := &function{cuda, hip, arity, traits, len(functions)}
	functions = append(functions, f)
	return f
}

// traits say how a function is called.
type traits uint8

const (
	relax   traits = 1 << iota // it would spoil another thread's global capture, unless this thread's mode is relaxed
	commits                    // it takes physical memory, so it is where a driver that overcommits runs out
	always                     // it cleans up, so it is still tried once the device is lost

	// A function that belongs to a feature may be missing from the library, which then lacks the feature.
	advising
	pooling
	paging
	sharing

	features = advising | pooling | paging | sharing
)

// The symbol table. A CUDA name with the wrong suffix still resolves but takes other arguments: these are the ones that
// CUDA 11.8 binds.
var (
	initialize      = declare("cuInit", "hipInit", 1, 0)
	getVersion      = declare("cuDriverGetVersion", "hipRuntimeGetVersion", 1, 0)
	deviceCount     = declare("cuDeviceGetCount", "hipGetDeviceCount", 1, 0)
	deviceAttribute = declare("cuDeviceGetAttribute", "hipDeviceGetAttribute", 3, 0)
	deviceName      = declare("cuDeviceGetName", "hipDeviceGetName", 3, 0)
	deviceUUID      = declare("cuDeviceGetUuid_v2", "hipDeviceGetUuid", 2, 0)
	deviceMemory    = declare("cuDeviceTotalMem_v2", "hipDeviceTotalMem", 2, 0)

	primaryRetain  = declare("cuDevicePrimaryCtxRetain", "", 2, 0)
	primaryRelease = declare("cuDevicePrimaryCtxRelease_v2", "", 1, always)
	primaryState   = declare("cuDevicePrimaryCtxGetState", "", 3, 0)
	contextPush    = declare("cuCtxPushCurrent_v2", "", 1, always)
	contextPop     = declare("cuCtxPopCurrent_v2", "", 1, always)
	contextCurrent = declare("cuCtxGetCurrent", "", 1, 0)
	getDevice      = declare("cuCtxGetDevice", "hipGetDevice", 1, always)
	setDevice      = declare("", "hipSetDevice", 1, always)

	memInfo           = declare("cuMemGetInfo_v2", "hipMemGetInfo", 2, relax)
	memAlloc          = declare("cuMemAlloc_v2", "hipMalloc", 2, relax|commits)
	memFree           = declare("cuMemFree_v2", "hipFree", 1, relax|always)
	memRange          = declare("cuMemGetAddressRange_v2", "hipMemGetAddressRange", 3, 0)
	managedAlloc      = declare("cuMemAllocManaged", "hipMallocManaged", 3, relax|commits)
	managedAdvise     = declare("cuMemAdvise", "hipMemAdvise", 4, relax|advising)
	managedPrefetch   = declare("cuMemPrefetchAsync", "hipMemPrefetchAsync", 4, relax|advising)
	managedAttach     = declare("cuStreamAttachMemAsync", "hipStreamAttachMemAsync", 4, relax)
	hostAlloc         = declare("cuMemHostAlloc", "hipHostMalloc", 3, relax)
	hostFree          = declare("cuMemFreeHost", "hipHostFree", 1, relax|always)
	hostRegister      = declare("cuMemHostRegister_v2", "hipHostRegister", 3, relax)
	hostUnregister    = declare("cuMemHostUnregister", "hipHostUnregister", 1, relax|always)
	hostDeviceAddr    = declare("cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer", 3, 0)
	pointerAttributes = declare("cuPointerGetAttributes", "", 4, 0)
	pointerInfo       = declare("", "hipPointerGetAttributes", 2, 0)

	copyAsync     = declare("cuMemcpyAsync", "", 4, 0)
	copyKindAsync = declare("", "hipMemcpyAsync", 5, 0)
	copyPeerAsync = declare("cuMemcpyPeerAsync", "", 6, 0)
	fillBytes     = declare("cuMemsetD8Async", "hipMemsetD8Async", 4, 0)
	fillWords     = declare("cuMemsetD32Async", "hipMemsetD32Async", 4, 0)
	peerCanAccess = declare("cuDeviceCanAccessPeer", "hipDeviceCanAccessPeer", 3, 0)
	peerEnable    = declare("cuCtxEnablePeerAccess", "hipDeviceEnablePeerAccess", 2, relax)

	copy2DAsync     = declare("cuMemcpy2DAsync_v2", "", 2, 0)
	copy2DKindAsync = declare("", "hipMemcpy2DAsync", 8, 0)
	copy3DPeerAsync = declare("cuMemcpy3DPeerAsync", "", 2, 0)

	streamCreate      = declare("cuStreamCreateWithPriority", "hipStreamCreateWithPriority", 3, relax)
	streamDestroy     = declare("cuStreamDestroy_v2", "hipStreamDestroy", 1, relax|always)
	streamQuery       = declare("", "hipStreamQuery", 1, relax)
	streamSynchronize = declare("cuStreamSynchronize", "hipStreamSynchronize", 1, relax)
	streamWait        = declare("cuStreamWaitEvent", "hipStreamWaitEvent", 3, 0)
	streamOwner       = declare("cuStreamGetCtx", "hipStreamGetDevice", 2, 0)
	eventCreate       = declare("cuEventCreate", "hipEventCreateWithFlags", 2, relax)
	eventDestroy      = declare("cuEventDestroy_v2", "hipEventDestroy", 1, relax|always)
	eventRecord       = declare("cuEventRecord", "hipEventRecord", 2, 0)
	eventQuery        = declare("cuEventQuery", "hipEventQuery", 1, relax)
	eventElapsed      = declare("cuEventElapsedTime", "hipEventElapsedTime", 3, relax)

	poolCreate  = declare("cuMemPoolCreate", "hipMemPoolCreate", 2, relax|pooling)
	poolDefault = declare("cuDeviceGetDefaultMemPool", "hipDeviceGetDefaultMemPool", 2, relax|pooling)
	poolDestroy = declare("cuMemPoolDestroy", "hipMemPoolDestroy", 1, relax|always|pooling)
	poolSet     = declare("cuMemPoolSetAttribute", "hipMemPoolSetAttribute", 3, relax|pooling)
	poolGet     = declare("cuMemPoolGetAttribute", "hipMemPoolGetAttribute", 3, relax|pooling)
	poolTrim    = declare("cuMemPoolTrimTo", "hipMemPoolTrimTo", 2, relax|pooling)
	poolAlloc   = declare("cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync", 4, relax|commits|pooling)
	poolFree    = declare("cuMemFreeAsync", "hipFreeAsync", 2, relax|always|pooling)

	pageGranularity = declare("cuMemGetAllocationGranularity", "hipMemGetAllocationGranularity", 3, paging)
	addressReserve  = declare("cuMemAddressReserve", "hipMemAddressReserve", 5, relax|paging)
	addressFree     = declare("cuMemAddressFree", "hipMemAddressFree", 2, relax|always|paging)
	pageCreate      = declare("cuMemCreate", "hipMemCreate", 4, relax|commits|paging)
	pageRelease     = declare("cuMemRelease", "hipMemRelease", 1, relax|always|paging)
	pageMap         = declare("cuMemMap", "hipMemMap", 5, relax|commits|paging)
	pageGrant       = declare("cuMemSetAccess", "hipMemSetAccess", 4, relax|commits|paging)
	pageUnmap       = declare("cuMemUnmap", "hipMemUnmap", 2, relax|always|paging)

	captureMode      = declare("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode", 1, always)
	captureStatus    = declare("cuStreamIsCapturing", "hipStreamIsCapturing", 2, 0)
	captureBegin     = declare("cuStreamBeginCapture_v2", "hipStreamBeginCapture", 2, 0)
	captureEnd       = declare("cuStreamEndCapture", "hipStreamEndCapture", 2, always)
	graphInstantiate = declare("cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags", 3, relax)
	graphDestroy     = declare("cuGraphDestroy", "hipGraphDestroy", 1, relax|always)
	execLaunch       = declare("cuGraphLaunch", "hipGraphLaunch", 2, 0)
	execDestroy      = declare("cuGraphExecDestroy", "hipGraphExecDestroy", 1, relax|always)

	memExport   = declare("cuIpcGetMemHandle", "hipIpcGetMemHandle", 2, relax|sharing)
	memImport   = declare("cuIpcOpenMemHandle_v2", "hipIpcOpenMemHandle", 3, relax|sharing)
	memClose    = declare("cuIpcCloseMemHandle", "hipIpcCloseMemHandle", 1, relax|always|sharing)
	eventExport = declare("cuIpcGetEventHandle", "hipIpcGetEventHandle", 2, relax|sharing)
	eventImport = declare("cuIpcOpenEventHandle", "hipIpcOpenEventHandle", 2, relax|sharing)
	pageExport  = declare("cuMemExportToShareableHandle", "hipMemExportToShareableHandle", 4, relax|sharing)
	pageImport  = declare("cuMemImportFromShareableHandle", "hipMemImportFromShareableHandle", 3, relax|sharing)
)
