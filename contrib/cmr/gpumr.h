/* A gpumr memory resource, as C sees it. The Go package cmr fills the struct; there is no library to link. */
#ifndef GPUMR_H
#define GPUMR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t, a CUstream or a hipStream_t. NULL is the legacy default stream, as cudaStreamLegacy is, so code
 * that is compiled with per-thread default streams passes GPUMR_PER_THREAD_STREAM in its place. Plain host memory
 * ignores the stream. */
typedef void *gpumr_stream;

#define GPUMR_PER_THREAD_STREAM ((gpumr_stream)(uintptr_t)2)

/* Host order: a new block can be used by anyone at once, and a free promises that nothing still uses the block. */
#define GPUMR_NO_STREAM ((gpumr_stream)UINTPTR_MAX)

/* What the functions return. After a failure, no block has been allocated or freed. */
enum {
  GPUMR_OK = 0,
  GPUMR_OUT_OF_MEMORY = 1,   /* a budget, a pool or the device refused */
  GPUMR_INVALID_LAYOUT = 2,  /* a bad size or alignment, or a free with another size */
  GPUMR_INVALID_POINTER = 3, /* the pointer starts no live block of this allocator */
  GPUMR_WRONG_DEVICE = 4,    /* the stream is another device's */
  GPUMR_CAPTURING = 5,       /* the stream is being captured into a graph */
  GPUMR_CLOSED = 6,          /* the allocator, or the resource or device below it, is closed */
  GPUMR_FAILED = 7           /* anything else */
};

/* The kinds of memory. The CPU can touch all but the first. */
enum { GPUMR_DEVICE_MEMORY = 1, GPUMR_MANAGED_MEMORY = 2, GPUMR_PINNED_MEMORY = 3, GPUMR_HOST_MEMORY = 4 };

/* The struct may be copied, and a copy can be called for the life of the process, from any thread. Its first four
 * members are the memory handler of cuDSS, cuStateVec and cuTensorNet. No function throws. */
typedef struct gpumr_allocator {
  void *ctx;

  /* Sets *ptr to a block, aligned to 256 bytes, for work queued on the stream from now on. It is NULL if size is 0,
   * and after a failure. */
  int (*allocate)(void *ctx, void **ptr, size_t size, gpumr_stream stream);

  /* Frees a block behind the work queued on the stream. The size is the one that was asked for, or 0 if the caller
   * does not know it. Freeing NULL does nothing. */
  int (*deallocate)(void *ctx, void *ptr, size_t size, gpumr_stream stream);

  char name[64];

  /* Is allocate with an alignment, which is a power of two. */
  int (*allocate_aligned)(void *ctx, void **ptr, size_t size, size_t alignment, gpumr_stream stream);

  /* Is allocate, but does not wait for others to free, even if the Go side has asked for that. */
  int (*try_allocate)(void *ctx, void **ptr, size_t size, gpumr_stream stream);

  /* Has the resource give back its idle memory. It may wait for queued work. */
  int (*trim)(void *ctx);

  /* Returns the text of the calling thread's last failure, which lasts until its next one. */
  const char *(*last_error)(void);

  int kind;
} gpumr_allocator;

#ifdef __cplusplus
}
#endif

#endif
