// The functions in a gpumr_allocator. They give Go addresses as integers, since its collector takes a small stream
// handle in a pointer for corruption.
#include "entry.h"

#include "_cgo_export.h"

static _Thread_local char message[GPUMR_MESSAGE_SIZE];

static int request(void *ctx, void **ptr, size_t size, size_t alignment, gpumr_stream stream, int may_wait) {
  if (!ptr) return gpumrRefuseNullResult((uintptr_t)ctx, message);
  uintptr_t block = 0;
  int status = gpumrAllocate((uintptr_t)ctx, &block, size, alignment, (uintptr_t)stream, may_wait, message);
  *ptr = (void *)block;
  return status;
}

static int allocate(void *ctx, void **ptr, size_t size, gpumr_stream stream) {
  return request(ctx, ptr, size, 0, stream, 1);
}

static int allocate_aligned(void *ctx, void **ptr, size_t size, size_t alignment, gpumr_stream stream) {
  return request(ctx, ptr, size, alignment, stream, 1);
}

static int try_allocate(void *ctx, void **ptr, size_t size, gpumr_stream stream) {
  return request(ctx, ptr, size, 0, stream, 0);
}

static int deallocate(void *ctx, void *ptr, size_t size, gpumr_stream stream) {
  return ptr ? gpumrDeallocate((uintptr_t)ctx, (uintptr_t)ptr, size, (uintptr_t)stream, message) : GPUMR_OK;
}

static int trim(void *ctx) { return gpumrTrim((uintptr_t)ctx, message); }

static const char *last_error(void) { return message; }

gpumr_allocator gpumr_make_allocator(uintptr_t ctx, int kind) {
  return (gpumr_allocator){
      .ctx = (void *)ctx,
      .allocate = allocate,
      .deallocate = deallocate,
      .allocate_aligned = allocate_aligned,
      .try_allocate = try_allocate,
      .trim = trim,
      .last_error = last_error,
      .kind = kind,
  };
}
