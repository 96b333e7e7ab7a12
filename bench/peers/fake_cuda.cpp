// A fake CUDA runtime, driver and NVML in one library: one device that hands out addresses with nothing
// behind them. It never fragments, all queued work is finished at once, and only one thread may call it.
#include "fake_cuda.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <unordered_map>

size_t fake::capacity, fake::peak;

fake::Calls& fake::calls() {
  static auto* counts = new Calls;
  return *counts;
}

namespace {
constexpr size_t kAlign = 256, kPage = 2 << 20;
size_t used;
uintptr_t lastAddress = 0x7f0000000000, lastHandle;
std::unordered_map<uintptr_t, size_t> held;  // address or handle -> bytes charged

size_t roundUp(size_t n, size_t to) { return (n + to - 1) / to * to; }
uintptr_t newRange(size_t n) { return lastAddress -= roundUp(n, kPage); }  // downwards, as mmap goes
bool fits(size_t n) { return n <= fake::capacity - used; }

uintptr_t charge(uintptr_t key, size_t n) {
  held[key] = n;
  fake::peak = std::max(fake::peak, used += n);
  return key;
}

void refund(uintptr_t key) {
  used -= held.at(key);
  held.erase(key);
}
}  // namespace

extern "C" void notFaked() {
  fputs("fake_cuda: call to a function that is not faked\n", stderr);
  abort();
}

// FAKE defines a counted function that succeeds unless its body returns something else.
#define FAKE(Result, name, params, ...)             \
  static uint64_t& n_##name = fake::calls()[#name]; \
  extern "C" Result name params {                   \
    n_##name++;                                     \
    __VA_ARGS__;                                    \
    return Result(0);                               \
  }
#define RT(...) FAKE(cudaError_t, __VA_ARGS__)
#define CU(...) FAKE(CUresult, __VA_ARGS__)
#define ML(...) FAKE(int, __VA_ARGS__)

RT(cudaMalloc, (void** p, size_t n), n = roundUp(n, kAlign); if (!fits(n)) return cudaErrorMemoryAllocation;
   *p = (void*)charge(newRange(n), n))
RT(cudaFree, (void* p), if (p) refund(uintptr_t(p)))
RT(cudaMemGetInfo, (size_t* free, size_t* total), *free = fake::capacity - used; *total = fake::capacity)
RT(cudaGetDevice, (int* d), *d = 0)
RT(cudaSetDevice, (int))
RT(cudaGetDeviceCount, (int* n), *n = 1)
RT(cudaGetDeviceProperties, (cudaDeviceProp* p, int), *p = {}; p->totalGlobalMem = fake::capacity)
RT(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0; *greatest = -5)
RT(cudaDriverGetVersion, (int* v), *v = CUDA_VERSION)
RT(cudaDeviceSynchronize, ())
RT(cudaGetLastError, ())
RT(cudaEventCreateWithFlags, (cudaEvent_t* e, unsigned), *e = cudaEvent_t(++lastHandle))
RT(cudaEventDestroy, (cudaEvent_t))
RT(cudaEventQuery, (cudaEvent_t))
RT(cudaEventRecord, (cudaEvent_t, cudaStream_t))
RT(cudaEventSynchronize, (cudaEvent_t))
RT(cudaStreamSynchronize, (cudaStream_t))
RT(cudaStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned))
RT(cudaStreamIsCapturing, (cudaStream_t, cudaStreamCaptureStatus* s), *s = cudaStreamCaptureStatusNone)
RT(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode*))
RT(cudaGetDriverEntryPointByVersion,
   (const char* name, void** f, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* r),
   *f = dlsym(RTLD_DEFAULT, name); if (!*f) *f = (void*)notFaked; if (r) *r = cudaDriverEntryPointSuccess)
extern "C" const char* cudaGetErrorName(cudaError_t) { return "fake error"; }
extern "C" const char* cudaGetErrorString(cudaError_t) { return "fake error"; }

using Handle = CUmemGenericAllocationHandle;
CU(cuDeviceGetAttribute, (int* v, CUdevice_attribute, CUdevice), *v = 0)
CU(cuMemAddressReserve, (CUdeviceptr* p, size_t n, size_t, CUdeviceptr, unsigned long long), *p = newRange(n))
CU(cuMemAddressFree, (CUdeviceptr, size_t))
CU(cuMemCreate, (Handle* h, size_t n, const CUmemAllocationProp*, unsigned long long),
   if (!fits(n)) return CUDA_ERROR_OUT_OF_MEMORY; *h = charge(++lastHandle, n))
CU(cuMemRelease, (Handle h), refund(h))
CU(cuMemMap, (CUdeviceptr, size_t, size_t, Handle, unsigned long long))
CU(cuMemUnmap, (CUdeviceptr, size_t))
CU(cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc*, size_t))

// PyTorch asks NVML about other processes when it words an out-of-memory error.
ML(nvmlInit_v2, ())
ML(nvmlDeviceGetHandleByPciBusId_v2, ())
ML(nvmlDeviceGetComputeRunningProcesses, (void*, unsigned* n), *n = 0)
ML(nvmlDeviceGetNvLinkRemoteDeviceType, ())
ML(nvmlDeviceGetNvLinkRemotePciInfo_v2, ())
ML(nvmlSystemGetCudaDriverVersion_v2, ())

// libc10_cuda.so does not load without these, but a replay never calls them.
asm(R"(.macro absent names:vararg
.irp name, \names
.globl \name
.set \name, notFaked
.endr
.endm
absent cudaDeviceEnablePeerAccess, cudaDeviceGetDefaultMemPool
absent cudaEventElapsedTime, cudaFreeAsync, cudaGraphNodeGetDependencies, cudaIpcCloseMemHandle
absent cudaIpcGetMemHandle, cudaIpcOpenMemHandle, cudaMallocAsync, cudaMemPoolGetAttribute, cudaMemPoolSetAccess
absent cudaMemPoolSetAttribute, cudaMemPoolTrimTo, cudaMemcpy, cudaMemcpyAsync, cudaMemcpyPeerAsync
absent cudaStreamCreateWithPriority, cudaStreamGetCaptureInfo, cudaStreamQuery)");
