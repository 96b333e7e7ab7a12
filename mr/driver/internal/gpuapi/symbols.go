package gpuapi

// A function is an entry point of the vendor's library.
type function uint8

const (
	initialize function = iota
	getVersion
	deviceCount
	deviceAttribute
	deviceName
	deviceUUID
	deviceMemory

	primaryRetain
	primaryRelease
	primaryState
	contextPush
	contextPop
	contextCurrent
	getDevice
	setDevice

	memInfo
	memAlloc
	memFree
	memRange
	managedAlloc
	managedAdvise
	managedPrefetch
	hostAlloc
	hostFree
	hostRegister
	hostUnregister
	hostDeviceAddr
	pointerAttributes
	pointerInfo

	copyAsync
	copyKindAsync
	copyPeerAsync
	fillBytes
	fillWords
	peerCanAccess
	peerEnable

	streamCreate
	streamDestroy
	streamQuery
	streamSynchronize
	streamWait
	streamOwner
	eventCreate
	eventDestroy
	eventRecord
	eventQuery
	eventElapsed

	poolCreate
	poolDefault
	poolDestroy
	poolSet
	poolGet
	poolTrim
	poolAlloc
	poolFree

	pageGranularity
	addressReserve
	addressFree
	pageCreate
	pageRelease
	pageMap
	pageGrant
	pageUnmap

	captureMode
	captureStatus
	captureBegin
	captureEnd
	graphInstantiate
	graphDestroy
	execLaunch
	execDestroy

	memExport
	memImport
	memClose
	eventExport
	eventImport
	pageExport
	pageImport

	functionCount
)

// traits say how a function is called.
type traits uint8

const (
	relax  traits = 1 << iota // it would spoil another thread's global capture, unless this thread's mode is relaxed
	always                    // it tidies up, so it is still tried once the device is lost

	// A function that belongs to a feature may be missing from the library, which then lacks the feature.
	advising
	pooling
	paging
	sharing

	features = advising | pooling | paging | sharing
)

// symbols names each function, with "" for a vendor that does not use it. A CUDA name with the wrong suffix still
// resolves but takes other arguments: these are the ones that CUDA 11.8 binds.
var symbols = [functionCount]struct {
	cuda, hip string
	arity     int
	traits    traits
}{
	initialize:      {"cuInit", "hipInit", 1, 0},
	getVersion:      {"cuDriverGetVersion", "hipRuntimeGetVersion", 1, 0},
	deviceCount:     {"cuDeviceGetCount", "hipGetDeviceCount", 1, 0},
	deviceAttribute: {"cuDeviceGetAttribute", "hipDeviceGetAttribute", 3, 0},
	deviceName:      {"cuDeviceGetName", "hipDeviceGetName", 3, 0},
	deviceUUID:      {"cuDeviceGetUuid_v2", "hipDeviceGetUuid", 2, 0},
	deviceMemory:    {"cuDeviceTotalMem_v2", "hipDeviceTotalMem", 2, 0},

	primaryRetain:  {"cuDevicePrimaryCtxRetain", "", 2, 0},
	primaryRelease: {"cuDevicePrimaryCtxRelease_v2", "", 1, always},
	primaryState:   {"cuDevicePrimaryCtxGetState", "", 3, 0},
	contextPush:    {"cuCtxPushCurrent_v2", "", 1, always},
	contextPop:     {"cuCtxPopCurrent_v2", "", 1, always},
	contextCurrent: {"cuCtxGetCurrent", "", 1, 0},
	getDevice:      {"cuCtxGetDevice", "hipGetDevice", 1, always},
	setDevice:      {"", "hipSetDevice", 1, always},

	memInfo:           {"cuMemGetInfo_v2", "hipMemGetInfo", 2, relax},
	memAlloc:          {"cuMemAlloc_v2", "hipMalloc", 2, relax},
	memFree:           {"cuMemFree_v2", "hipFree", 1, relax | always},
	memRange:          {"cuMemGetAddressRange_v2", "hipMemGetAddressRange", 3, 0},
	managedAlloc:      {"cuMemAllocManaged", "hipMallocManaged", 3, relax},
	managedAdvise:     {"cuMemAdvise", "hipMemAdvise", 4, relax | advising},
	managedPrefetch:   {"cuMemPrefetchAsync", "hipMemPrefetchAsync", 4, relax | advising},
	hostAlloc:         {"cuMemHostAlloc", "hipHostMalloc", 3, relax},
	hostFree:          {"cuMemFreeHost", "hipHostFree", 1, relax | always},
	hostRegister:      {"cuMemHostRegister_v2", "hipHostRegister", 3, relax},
	hostUnregister:    {"cuMemHostUnregister", "hipHostUnregister", 1, relax | always},
	hostDeviceAddr:    {"cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer", 3, 0},
	pointerAttributes: {"cuPointerGetAttributes", "", 4, 0},
	pointerInfo:       {"", "hipPointerGetAttributes", 2, 0},

	copyAsync:     {"cuMemcpyAsync", "", 4, 0},
	copyKindAsync: {"", "hipMemcpyAsync", 5, 0},
	copyPeerAsync: {"cuMemcpyPeerAsync", "hipMemcpyPeerAsync", 6, 0},
	fillBytes:     {"cuMemsetD8Async", "hipMemsetD8Async", 4, 0},
	fillWords:     {"cuMemsetD32Async", "hipMemsetD32Async", 4, 0},
	peerCanAccess: {"cuDeviceCanAccessPeer", "hipDeviceCanAccessPeer", 3, 0},
	peerEnable:    {"cuCtxEnablePeerAccess", "hipDeviceEnablePeerAccess", 2, relax},

	streamCreate:      {"cuStreamCreateWithPriority", "hipStreamCreateWithPriority", 3, relax},
	streamDestroy:     {"cuStreamDestroy_v2", "hipStreamDestroy", 1, relax | always},
	streamQuery:       {"", "hipStreamQuery", 1, relax},
	streamSynchronize: {"cuStreamSynchronize", "hipStreamSynchronize", 1, relax},
	streamWait:        {"cuStreamWaitEvent", "hipStreamWaitEvent", 3, 0},
	streamOwner:       {"cuStreamGetCtx", "hipStreamGetDevice", 2, 0},
	eventCreate:       {"cuEventCreate", "hipEventCreateWithFlags", 2, relax},
	eventDestroy:      {"cuEventDestroy_v2", "hipEventDestroy", 1, relax | always},
	eventRecord:       {"cuEventRecord", "hipEventRecord", 2, 0},
	eventQuery:        {"cuEventQuery", "hipEventQuery", 1, relax},
	eventElapsed:      {"cuEventElapsedTime", "hipEventElapsedTime", 3, relax},

	poolCreate:  {"cuMemPoolCreate", "hipMemPoolCreate", 2, relax | pooling},
	poolDefault: {"cuDeviceGetDefaultMemPool", "hipDeviceGetDefaultMemPool", 2, relax | pooling},
	poolDestroy: {"cuMemPoolDestroy", "hipMemPoolDestroy", 1, relax | always | pooling},
	poolSet:     {"cuMemPoolSetAttribute", "hipMemPoolSetAttribute", 3, relax | pooling},
	poolGet:     {"cuMemPoolGetAttribute", "hipMemPoolGetAttribute", 3, relax | pooling},
	poolTrim:    {"cuMemPoolTrimTo", "hipMemPoolTrimTo", 2, relax | pooling},
	poolAlloc:   {"cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync", 4, relax | pooling},
	poolFree:    {"cuMemFreeAsync", "hipFreeAsync", 2, relax | always | pooling},

	pageGranularity: {"cuMemGetAllocationGranularity", "hipMemGetAllocationGranularity", 3, paging},
	addressReserve:  {"cuMemAddressReserve", "hipMemAddressReserve", 5, relax | paging},
	addressFree:     {"cuMemAddressFree", "hipMemAddressFree", 2, relax | always | paging},
	pageCreate:      {"cuMemCreate", "hipMemCreate", 4, relax | paging},
	pageRelease:     {"cuMemRelease", "hipMemRelease", 1, relax | always | paging},
	pageMap:         {"cuMemMap", "hipMemMap", 5, relax | paging},
	pageGrant:       {"cuMemSetAccess", "hipMemSetAccess", 4, relax | paging},
	pageUnmap:       {"cuMemUnmap", "hipMemUnmap", 2, relax | always | paging},

	captureMode:      {"cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode", 1, always},
	captureStatus:    {"cuStreamIsCapturing", "hipStreamIsCapturing", 2, 0},
	captureBegin:     {"cuStreamBeginCapture_v2", "hipStreamBeginCapture", 2, 0},
	captureEnd:       {"cuStreamEndCapture", "hipStreamEndCapture", 2, always},
	graphInstantiate: {"cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags", 3, relax},
	graphDestroy:     {"cuGraphDestroy", "hipGraphDestroy", 1, relax | always},
	execLaunch:       {"cuGraphLaunch", "hipGraphLaunch", 2, 0},
	execDestroy:      {"cuGraphExecDestroy", "hipGraphExecDestroy", 1, relax | always},

	memExport:   {"cuIpcGetMemHandle", "hipIpcGetMemHandle", 2, relax | sharing},
	memImport:   {"cuIpcOpenMemHandle_v2", "hipIpcOpenMemHandle", 3, relax | sharing},
	memClose:    {"cuIpcCloseMemHandle", "hipIpcCloseMemHandle", 1, relax | always | sharing},
	eventExport: {"cuIpcGetEventHandle", "hipIpcGetEventHandle", 2, relax | sharing},
	eventImport: {"cuIpcOpenEventHandle", "hipIpcOpenEventHandle", 2, relax | sharing},
	pageExport:  {"cuMemExportToShareableHandle", "hipMemExportToShareableHandle", 4, relax | sharing},
	pageImport:  {"cuMemImportFromShareableHandle", "hipMemImportFromShareableHandle", 3, relax | sharing},
}
