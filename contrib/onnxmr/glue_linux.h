// What the package's C and Go files share.
#include <stdbool.h>

#include "gpumr.h"
#include "runtime_abi.h"

#define GPUMR_MAX_LOOP_FUNCTIONS 32

// The functions that the runtime and the libraries under it have loaded, and what has been learnt of them.
typedef struct {
  const struct runtime_api *api;
  void (*throw_runtime_error)(const char *text);
  void *(*enclosing_function)(void *return_address);

  // The functions that are on a thread's stack only while it takes part in a parallel loop.
  void *loop_functions[GPUMR_MAX_LOOP_FUNCTIONS];
  int loop_function_count;
} gpumr_runtime;

// Fills in the functions of the runtime that is loaded, and reports whether it has found them all.
bool gpumr_find_runtime(gpumr_runtime *runtime);

// A probe is an operator, "gpumr:Probe", which learns the loop functions when a session runs it.
typedef struct gpumr_probe gpumr_probe;

// Returns NULL on a failure. Release the probe after the sessions, which adds what it has learnt to runtime.
gpumr_probe *gpumr_add_probe(const gpumr_runtime *runtime, void *session_options);
void gpumr_release_probe(gpumr_probe *probe, gpumr_runtime *runtime);

bool gpumr_in_parallel_loop(const gpumr_runtime *runtime);

// Makes an OrtAllocator over an allocator, or returns NULL if the host is out of memory.
void *gpumr_new_runtime_allocator(const gpumr_runtime *runtime, gpumr_allocator allocator, bool waits_for_room);

#define GPUMR_HOOK_SETS 16

// The addresses of the CUDA provider's three functions.
typedef struct {
  uintptr_t alloc, free, empty_cache;
} gpumr_hooks;

// Has one of the sets of hooks call an allocator.
gpumr_hooks gpumr_bind_hooks(int set, gpumr_allocator allocator);
