// An OrtAllocator over a gpumr_allocator. The runtime crashes if its allocator returns NULL, so a refusal must be a C++
// exception. Inside a parallel loop it cannot take that either, so a block that is refused there comes from C's heap.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "glue_linux.h"

enum { ALIGNMENT = 256 };

// On ARM64 the runtime's quantized kernels read a little past their buffers, and its own allocator allows for that.
#ifdef __aarch64__
enum { PADDING = 32 };
#else
enum { PADDING = 0 };
#endif

// An overdraft is the header of a block from C's heap, which lies ALIGNMENT bytes further on.
struct overdraft {
  struct overdraft *next;
};

struct allocator {
  struct runtime_allocator base;
  gpumr_runtime runtime;
  gpumr_allocator source;
  bool waits_for_room;
  void *info;

  pthread_mutex_t lock;  // It guards the list, which has a few blocks for each thread at most.
  struct overdraft *overdrafts;
  atomic_size_t overdraft_count;
};

static void *block_of(struct overdraft *header) { return (char *)header + ALIGNMENT; }

static void *overdraw(struct allocator *self, size_t size) {
  struct overdraft *header;
  if (size > SIZE_MAX - ALIGNMENT || posix_memalign((void **)&header, ALIGNMENT, ALIGNMENT + size)) return NULL;
  pthread_mutex_lock(&self->lock);
  header->next = self->overdrafts;
  self->overdrafts = header;
  self->overdraft_count++;
  pthread_mutex_unlock(&self->lock);
  return block_of(header);
}

// Frees a block if it is an overdraft, and reports whether it was.
static bool free_overdraft(struct allocator *self, void *block) {
  if (self->overdraft_count == 0) return false;
  pthread_mutex_lock(&self->lock);
  struct overdraft **link = &self->overdrafts;
  while (*link && block_of(*link) != block) link = &(*link)->next;
  struct overdraft *header = *link;
  if (header) {
    *link = header->next;
    self->overdraft_count--;
  }
  pthread_mutex_unlock(&self->lock);
  bool found = header != NULL;
  free(header);
  return found;
}

static void *allocate(struct runtime_allocator *base, size_t size) {
  struct allocator *self = (struct allocator *)base;
  const gpumr_allocator *source = &self->source;
  if (size > 0 && size <= SIZE_MAX - PADDING) size += PADDING;
  // The first try does not wait for room, or a loop would wait in vain at each of its steps.
  void *block;
  if (source->try_allocate(source->ctx, &block, size, GPUMR_NO_STREAM) == GPUMR_OK) return block;
  if (gpumr_in_parallel_loop(&self->runtime) && (block = overdraw(self, size))) return block;
  if (self->waits_for_room && source->allocate(source->ctx, &block, size, GPUMR_NO_STREAM) == GPUMR_OK) return block;
  // Go has returned by now, so the exception crosses none of its frames. A std::bad_alloc could carry no text.
  self->runtime.throw_runtime_error(source->last_error());
  abort();
}

static void deallocate(struct runtime_allocator *base, void *block) {
  struct allocator *self = (struct allocator *)base;
  if (!free_overdraft(self, block)) {
    self->source.deallocate(self->source.ctx, block, 0, GPUMR_NO_STREAM);  // Close reports a failure.
  }
}

static const void *describe(const struct runtime_allocator *base) { return ((const struct allocator *)base)->info; }

void *gpumr_new_runtime_allocator(const gpumr_runtime *runtime, gpumr_allocator source, bool waits_for_room) {
  struct allocator *self = malloc(sizeof *self);
  if (!self) return NULL;
  *self = (struct allocator){
      .base = {RUNTIME_STRUCT_VERSION, allocate, deallocate, describe},
      .runtime = *runtime,
      .source = source,
      .waits_for_room = waits_for_room,
      .lock = PTHREAD_MUTEX_INITIALIZER,
  };
  // The binding's own description of host memory says "arena", which the runtime refuses for another's allocator.
  if (runtime->api->create_cpu_memory_info(RUNTIME_DEVICE_ALLOCATOR, RUNTIME_DEFAULT_MEMORY, &self->info)) {
    free(self);
    return NULL;
  }
  return self;
}
