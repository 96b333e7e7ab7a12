// The calls of the CUDA runtime that RMM's containers make, passed on to the fake driver. The real runtime cannot run
// on that. The caller has made the context current.
#include <cuda.h>
#include <cuda_runtime_api.h>

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return cudaError_t(cuMemcpyAsync(CUdeviceptr(to), CUdeviceptr(from), size, stream));
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return cudaError_t(cuMemsetD8Async(CUdeviceptr(to), static_cast<unsigned char>(value), size, stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaError_t(cuStreamSynchronize(stream)); }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t) { return "an error of the fake driver"; }
const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

// RMM's own default resource is linked, but must not be used.
cudaError_t cudaMalloc(void**, size_t) { return cudaErrorNotSupported; }
cudaError_t cudaFree(void*) { return cudaErrorNotSupported; }
cudaError_t cudaMemGetInfo(size_t*, size_t*) { return cudaErrorNotSupported; }
