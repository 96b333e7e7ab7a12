// A stand-in for cuDSS, which takes its memory handler as that library's header declares it.
#include <cudss.h>
#include <string.h>

#include "gpumr.h"

#define SAME_PLACE(theirs, ours) \
  _Static_assert(offsetof(cudssDeviceMemHandler_t, theirs) == offsetof(gpumr_allocator, ours), #theirs)
SAME_PLACE(ctx, ctx);
SAME_PLACE(device_alloc, allocate);
SAME_PLACE(device_free, deallocate);
SAME_PLACE(name, name);
_Static_assert(sizeof(cudssDeviceMemHandler_t) == offsetof(gpumr_allocator, allocate_aligned), "the size");

int solve(const cudssDeviceMemHandler_t *handler, cudaStream_t stream) {
  void *workspace;
  return strcmp(handler->name, "solver") || handler->device_alloc(handler->ctx, &workspace, 1000, stream) ||
         handler->device_free(handler->ctx, workspace, 1000, stream);
}
