// DLPack's structs, as of version 1.3. A test compares them with DLPack's own header. Addresses of memory are integers
// here, since Go's collector has no business with them.
#ifndef GPUMR_DLPACK_ABI_H
#define GPUMR_DLPACK_ABI_H

#include <stdint.h>

enum { GPUMR_DL_MAJOR = 1, GPUMR_DL_MINOR = 3, GPUMR_DL_READ_ONLY = 1, GPUMR_DL_PADDED = 4 };

// A DLTensor.
typedef struct {
  uintptr_t data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} gpumr_dl_tensor;

// A DLManagedTensorVersioned.
typedef struct gpumr_dl_versioned {
  uint32_t major, minor;
  uintptr_t manager;
  void (*deleter)(struct gpumr_dl_versioned *self);
  uint64_t flags;
  gpumr_dl_tensor tensor;
} gpumr_dl_versioned;

// A DLManagedTensor.
typedef struct gpumr_dl_unversioned {
  gpumr_dl_tensor tensor;
  uintptr_t manager;
  void (*deleter)(struct gpumr_dl_unversioned *self);
} gpumr_dl_unversioned;

// These make a tensor with room for its shape and strides, whose deleter calls Go with the manager. They return NULL if
// the host is out of memory.
gpumr_dl_versioned *gpumr_dl_new_versioned(int32_t ndim, uintptr_t manager);
gpumr_dl_unversioned *gpumr_dl_new_unversioned(int32_t ndim, uintptr_t manager);

// These call a tensor's deleter, if it has one.
void gpumr_dl_delete_versioned(gpumr_dl_versioned *self);
void gpumr_dl_delete_unversioned(gpumr_dl_unversioned *self);

#endif
