// A stand-in for the CUDA provider. It reads its hooks from decimal text, and computes on the default stream of the
// fake driver, from a thread of its own.
#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>

struct run {
  void *(*alloc)(size_t);
  void (*free)(void *);
  void (*empty_cache)(void);
  CUcontext context;
  size_t size;
  int result;
};

static void *address(const char *decimal) { return (void *)strtoull(decimal, NULL, 10); }

// Each layer frees its input as soon as its own work is queued. The result is the byte that came through, or -1.
static void *infer(void *argument) {
  struct run *run = argument;
  unsigned char output = 0;
  int failed = cuCtxPushCurrent(run->context);
  void *tensor = run->alloc(run->size);
  failed = failed || !tensor || cuMemsetD8Async((CUdeviceptr)tensor, 42, run->size, NULL);
  for (int layer = 0; layer < 10 && !failed; layer++) {
    void *next = run->alloc(run->size);
    failed = !next || cuMemcpyAsync((CUdeviceptr)next, (CUdeviceptr)tensor, run->size, NULL);
    run->free(tensor);
    tensor = next;
  }
  failed = failed || cuMemcpy((CUdeviceptr)&output, (CUdeviceptr)tensor + run->size - 1, 1);
  run->free(tensor);
  run->empty_cache();
  failed = cuCtxPopCurrent(&run->context) || failed;
  run->result = failed ? -1 : output;
  return NULL;
}

int run_model(const char *alloc, const char *release, const char *empty_cache, CUcontext context, size_t size) {
  struct run run = {address(alloc), address(release), address(empty_cache), context, size, -1};
  pthread_t thread;
  return pthread_create(&thread, NULL, infer, &run) || pthread_join(thread, NULL) ? -1 : run.result;
}
