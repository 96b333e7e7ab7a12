// Compares our declarations with the runtime's header, and does for the tests what Go cannot.
#include <dlfcn.h>
#include <malloc.h>
#include <onnxruntime_c_api.h>
#include <onnxruntime_run_options_config_keys.h>

#include "runtime_abi.h"

#define SAME_PLACE(Theirs, theirs, ours_type, ours) \
  _Static_assert(offsetof(Theirs, theirs) == offsetof(struct ours_type, ours), #Theirs "." #theirs)
SAME_PLACE(OrtAllocator, version, runtime_allocator, version);
SAME_PLACE(OrtAllocator, Alloc, runtime_allocator, alloc);
SAME_PLACE(OrtAllocator, Free, runtime_allocator, free);
SAME_PLACE(OrtAllocator, Info, runtime_allocator, info);
SAME_PLACE(OrtCustomOp, version, runtime_operator, version);
SAME_PLACE(OrtCustomOp, CreateKernel, runtime_operator, create_kernel);
SAME_PLACE(OrtCustomOp, GetName, runtime_operator, name);
SAME_PLACE(OrtCustomOp, GetExecutionProviderType, runtime_operator, provider);
SAME_PLACE(OrtCustomOp, GetInputType, runtime_operator, input_type);
SAME_PLACE(OrtCustomOp, GetInputTypeCount, runtime_operator, input_count);
SAME_PLACE(OrtCustomOp, GetOutputType, runtime_operator, output_type);
SAME_PLACE(OrtCustomOp, GetOutputTypeCount, runtime_operator, output_count);
SAME_PLACE(OrtCustomOp, KernelCompute, runtime_operator, compute);
SAME_PLACE(OrtCustomOp, KernelDestroy, runtime_operator, destroy_kernel);
SAME_PLACE(OrtCustomOp, GetInputCharacteristic, runtime_operator, input_characteristic);
SAME_PLACE(OrtCustomOp, GetOutputCharacteristic, runtime_operator, output_characteristic);
SAME_PLACE(OrtApi, CreateCustomOpDomain, runtime_api, create_domain);
SAME_PLACE(OrtApi, CustomOpDomain_Add, runtime_api, add_operator);
SAME_PLACE(OrtApi, AddCustomOpDomain, runtime_api, add_domain);
SAME_PLACE(OrtApi, ReleaseCustomOpDomain, runtime_api, release_domain);
SAME_PLACE(OrtApi, KernelContext_ParallelFor, runtime_api, parallel_for);
SAME_PLACE(OrtApi, CreateCpuMemoryInfo, runtime_api, create_cpu_memory_info);
SAME_PLACE(OrtApiBase, GetApi, runtime_api_base, get_api);
_Static_assert(sizeof(OrtAllocator) <= sizeof(struct runtime_allocator), "the allocator's size");
_Static_assert(sizeof(OrtCustomOp) <= sizeof(struct runtime_operator), "the operator's size");
_Static_assert((int)OrtDeviceAllocator == RUNTIME_DEVICE_ALLOCATOR, "the allocator's type");
_Static_assert((int)OrtMemTypeDefault == RUNTIME_DEFAULT_MEMORY, "the memory's type");
_Static_assert((int)ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT == RUNTIME_FLOAT, "the type of an element");
_Static_assert((int)INPUT_OUTPUT_REQUIRED == RUNTIME_REQUIRED, "the characteristic");

// Has the runs with these options shrink the runtime's own arena as they end.
OrtStatus *shrink_after_runs(OrtRunOptions *options) {
  const OrtApiBase *(*base)(void) = dlsym(dlopen("libonnxruntime.so.1", RTLD_LAZY | RTLD_NOLOAD), "OrtGetApiBase");
  return base()->GetApi(ORT_API_VERSION)->AddRunConfigEntry(options, kOrtRunOptionsConfigEnableMemoryArenaShrinkage,
                                                            "cpu:0");
}

size_t heap_in_use(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}
