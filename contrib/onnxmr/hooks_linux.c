// The CUDA provider's hooks take no context, so each allocator needs functions of its own. There is a fixed number of
// such sets, which is enough for one on each GPU of a machine.
#include <pthread.h>

#include "glue_linux.h"

// The lock is for a provider that outlives Close, and calls during a new binding.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static gpumr_allocator sources[GPUMR_HOOK_SETS];

static gpumr_allocator source_of(int set) {
  pthread_mutex_lock(&lock);
  gpumr_allocator source = sources[set];
  pthread_mutex_unlock(&lock);
  return source;
}

// A refusal is NULL, which the provider checks for.
static void *allocate(int set, size_t size) {
  gpumr_allocator source = source_of(set);
  void *block;
  source.allocate(source.ctx, &block, size, NULL);
  return block;
}

static void deallocate(int set, void *block) {
  gpumr_allocator source = source_of(set);
  source.deallocate(source.ctx, block, 0, NULL);
}

static void trim(int set) {
  gpumr_allocator source = source_of(set);
  source.trim(source.ctx);
}

#define EACH_SET(F) F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)

#define DEFINE_SET(n)                                                  \
  static void *allocate_##n(size_t size) { return allocate(n, size); } \
  static void deallocate_##n(void *block) { deallocate(n, block); }    \
  static void trim_##n(void) { trim(n); }
EACH_SET(DEFINE_SET)

#define LIST_SET(n) {(uintptr_t)allocate_##n, (uintptr_t)deallocate_##n, (uintptr_t)trim_##n},

gpumr_hooks gpumr_bind_hooks(int set, gpumr_allocator source) {
  const gpumr_hooks sets[] = {EACH_SET(LIST_SET)};
  _Static_assert(sizeof sets / sizeof *sets == GPUMR_HOOK_SETS, "EACH_SET lists every set");
  pthread_mutex_lock(&lock);
  sources[set] = source;
  pthread_mutex_unlock(&lock);
  return sets[set];
}
