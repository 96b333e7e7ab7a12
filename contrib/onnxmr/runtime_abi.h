// The little of ONNX Runtime's C API that this package needs. A test compares it with the runtime's own header.
//
// The runtime only ever appends to its structs. It looks at some of the later members whatever version a struct names,
// so ours have room for those, which is NULL.
#ifndef GPUMR_RUNTIME_ABI_H
#define GPUMR_RUNTIME_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { RUNTIME_STRUCT_VERSION = 8, RUNTIME_API_VERSION = 17 };
enum { RUNTIME_DEVICE_ALLOCATOR = 0, RUNTIME_DEFAULT_MEMORY = 0, RUNTIME_FLOAT = 1, RUNTIME_REQUIRED = 0 };

// An OrtAllocator.
struct runtime_allocator {
  uint32_t version;
  void *(*alloc)(struct runtime_allocator *self, size_t size);
  void (*free)(struct runtime_allocator *self, void *block);
  const void *(*info)(const struct runtime_allocator *self);
  void *later[16];
};

// An OrtCustomOp.
struct runtime_operator {
  uint32_t version;
  void *(*create_kernel)(const struct runtime_operator *self, const void *api, const void *info);
  const char *(*name)(const struct runtime_operator *self);
  const char *(*provider)(const struct runtime_operator *self);
  int (*input_type)(const struct runtime_operator *self, size_t index);
  size_t (*input_count)(const struct runtime_operator *self);
  int (*output_type)(const struct runtime_operator *self, size_t index);
  size_t (*output_count)(const struct runtime_operator *self);
  void (*compute)(void *kernel, void *context);
  void (*destroy_kernel)(void *kernel);
  int (*input_characteristic)(const struct runtime_operator *self, size_t index);
  int (*output_characteristic)(const struct runtime_operator *self, size_t index);
  void *later[32];
};

// An OrtApi. A function with a result returns NULL, or the status of a failure.
struct runtime_api {
  void *skipped1[26];
  void *(*create_domain)(const char *name, void **domain);
  void *(*add_operator)(void *domain, const struct runtime_operator *op);
  void *(*add_domain)(void *session_options, void *domain);
  void *skipped2[40];
  void *(*create_cpu_memory_info)(int allocator_type, int memory_type, void **info);
  void *skipped3[31];
  void (*release_domain)(void *domain);
  void *skipped4[172];
  void *(*parallel_for)(const void *context, void (*body)(void *data, size_t i), size_t total, size_t batches,
                        void *data);
};

// An OrtApiBase.
struct runtime_api_base {
  const struct runtime_api *(*get_api)(uint32_t version);
};

#endif
