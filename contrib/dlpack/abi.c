#include "abi.h"

#include <stdlib.h>

#include "_cgo_export.h"

static void release_versioned(gpumr_dl_versioned *self) {
  gpumrReleaseTensor(self->manager);
  free(self);
}

static void release_unversioned(gpumr_dl_unversioned *self) {
  gpumrReleaseTensor(self->manager);
  free(self);
}

// The shape and the strides follow the struct, in the same block.
static void *allocate(size_t size, int32_t ndim) { return malloc(size + 2 * (size_t)ndim * sizeof(int64_t)); }

static gpumr_dl_tensor with_dimensions(void *room, int32_t ndim) {
  return (gpumr_dl_tensor){.ndim = ndim, .shape = room, .strides = (int64_t *)room + ndim};
}

gpumr_dl_versioned *gpumr_dl_new_versioned(int32_t ndim, uintptr_t manager) {
  gpumr_dl_versioned *self = allocate(sizeof *self, ndim);
  if (self) {
    *self = (gpumr_dl_versioned){GPUMR_DL_MAJOR, GPUMR_DL_MINOR, manager, release_versioned, 0,
                                 with_dimensions(self + 1, ndim)};
  }
  return self;
}

gpumr_dl_unversioned *gpumr_dl_new_unversioned(int32_t ndim, uintptr_t manager) {
  gpumr_dl_unversioned *self = allocate(sizeof *self, ndim);
  if (self) *self = (gpumr_dl_unversioned){with_dimensions(self + 1, ndim), manager, release_unversioned};
  return self;
}

void gpumr_dl_delete_versioned(gpumr_dl_versioned *self) {
  if (self && self->deleter) self->deleter(self);
}

void gpumr_dl_delete_unversioned(gpumr_dl_unversioned *self) {
  if (self && self->deleter) self->deleter(self);
}
