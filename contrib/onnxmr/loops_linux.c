// Some operators, such as GroupQueryAttention in float16, allocate scratch inside the runtime's parallel loops. An
// exception there ends a worker without a word, so that the run gives wrong results or never returns. On the thread
// that leads the loop, it unwinds a stack that the workers still use.
//
// The runtime does not say when it is in a loop, and its functions have no names. So a probe runs a loop of its own
// once, and notes the functions between itself and the loop's body. Every loop goes through those, on every thread.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "glue_linux.h"

// The loop's functions are among the innermost of a stack.
enum { MAX_FRAMES = 128 };

struct gpumr_probe {
  struct runtime_operator base;
  gpumr_runtime runtime;
  void *domain;
  pthread_t leader;
  atomic_bool leader_has_looked;
};

// Lists the functions on the calling thread's stack, innermost first, and returns their number.
static int functions_on_stack(const gpumr_runtime *runtime, void *functions[MAX_FRAMES]) {
  int count = backtrace(functions, MAX_FRAMES);
  for (int i = 0; i < count; i++) functions[i] = runtime->enclosing_function(functions[i]);
  return count;
}

static bool is_loop_function(const gpumr_runtime *runtime, const void *function) {
  for (int i = 0; i < runtime->loop_function_count; i++) {
    if (runtime->loop_functions[i] == function) return true;
  }
  return false;
}

bool gpumr_in_parallel_loop(const gpumr_runtime *runtime) {
  void *stack[MAX_FRAMES];
  for (int i = functions_on_stack(runtime, stack); i-- > 0;) {
    if (is_loop_function(runtime, stack[i])) return true;
  }
  return false;
}

static bool is_runtimes(const gpumr_runtime *runtime, const void *function) {
  Dl_info its, runtimes;
  return dladdr(function, &its) && dladdr(runtime->api->parallel_for, &runtimes) && its.dli_fbase == runtimes.dli_fbase;
}

// Notes the innermost run of the runtime's functions on the stack, which lies between two of the probe's.
static void note_loop_functions(gpumr_runtime *runtime) {
  void *stack[MAX_FRAMES];
  int count = functions_on_stack(runtime, stack), i = 0;
  while (i < count && !is_runtimes(runtime, stack[i])) i++;
  for (; i < count && is_runtimes(runtime, stack[i]); i++) {
    if (!is_loop_function(runtime, stack[i]) && runtime->loop_function_count < GPUMR_MAX_LOOP_FUNCTIONS) {
      runtime->loop_functions[runtime->loop_function_count++] = stack[i];
    }
  }
}

// A worker's stack would not show where the loop's functions end, so workers leave the steps to the leader.
static void loop_body(void *data, size_t step) {
  (void)step;
  gpumr_probe *probe = data;
  if (!probe->leader_has_looked && pthread_equal(pthread_self(), probe->leader)) {
    note_loop_functions(&probe->runtime);
    probe->leader_has_looked = true;
  }
  while (!probe->leader_has_looked) sched_yield();
}

static void compute(void *kernel, void *context) {
  enum { STEPS = 64 };
  gpumr_probe *probe = kernel;
  probe->leader = pthread_self();
  probe->runtime.api->parallel_for(context, loop_body, STEPS, 0, probe);
  probe->leader_has_looked = false;  // This also keeps the function on the stack, where a tail call would not.
}

static void *create_kernel(const struct runtime_operator *self, const void *api, const void *info) {
  (void)api, (void)info;
  return (void *)self;
}

static void destroy_kernel(void *kernel) { (void)kernel; }
static const char *name(const struct runtime_operator *self) { return (void)self, "Probe"; }
static const char *on_cpu(const struct runtime_operator *self) { return (void)self, NULL; }
static int of_floats(const struct runtime_operator *self, size_t i) { return (void)self, (void)i, RUNTIME_FLOAT; }
static int required(const struct runtime_operator *self, size_t i) { return (void)self, (void)i, RUNTIME_REQUIRED; }
static size_t one(const struct runtime_operator *self) { return (void)self, 1; }

gpumr_probe *gpumr_add_probe(const gpumr_runtime *runtime, void *session_options) {
  gpumr_probe *probe = malloc(sizeof *probe);
  if (!probe) return NULL;
  *probe = (gpumr_probe){
      .base = {RUNTIME_STRUCT_VERSION, create_kernel, name, on_cpu, of_floats, one, of_floats, one, compute,
               destroy_kernel, required, required},
      .runtime = *runtime,
  };
  const struct runtime_api *api = runtime->api;
  if (api->create_domain("gpumr", &probe->domain) || api->add_operator(probe->domain, &probe->base) ||
      api->add_domain(session_options, probe->domain)) {
    api->release_domain(probe->domain);
    free(probe);
    return NULL;
  }
  return probe;
}

void gpumr_release_probe(gpumr_probe *probe, gpumr_runtime *runtime) {
  *runtime = probe->runtime;
  runtime->api->release_domain(probe->domain);
  free(probe);
}
