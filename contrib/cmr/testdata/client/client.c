// A C library that allocates through gpumr.h, on threads of its own.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "gpumr.h"

enum { THREADS = 8, HELD = 16 };

struct job {
  const gpumr_allocator *from;
  size_t rounds, seed;
  gpumr_stream stream;
  void *block;
  size_t result;
  int64_t *nanoseconds;
};

static size_t on_new_thread(void *(*work)(void *), struct job job) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, work, &job) || pthread_join(thread, NULL)) abort();
  return job.result;
}

// Keeps some blocks painted, and counts the calls that fail and the blocks that another has overwritten.
static void *churn(void *argument) {
  struct job *job = argument;
  const gpumr_allocator *a = job->from;
  unsigned char *blocks[HELD] = {0}, paint = (unsigned char)job->seed;
  size_t sizes[HELD] = {0};
  unsigned random = (unsigned)job->seed;
  for (size_t round = 0; round < job->rounds + HELD; round++) {
    size_t i = round % HELD;
    if (blocks[i]) {
      job->result += blocks[i][0] != paint || blocks[i][sizes[i] - 1] != paint;
      job->result += a->deallocate(a->ctx, blocks[i], round % 3 ? sizes[i] : 0, job->stream) != GPUMR_OK;
      blocks[i] = NULL;
    }
    if (round < job->rounds) {
      sizes[i] = 1 + (size_t)rand_r(&random) % 20000;
      job->result += a->allocate(a->ctx, (void **)&blocks[i], sizes[i], job->stream) != GPUMR_OK;
      if (blocks[i]) memset(blocks[i], paint, sizes[i]);
    }
  }
  return NULL;
}

size_t churn_on_threads(const gpumr_allocator *from, size_t rounds, const gpumr_stream streams[THREADS]) {
  pthread_t threads[THREADS];
  struct job jobs[THREADS];
  size_t faults = 0;
  for (size_t i = 0; i < THREADS; i++) {
    jobs[i] = (struct job){.from = from, .rounds = rounds, .seed = i + 1, .stream = streams[i]};
    if (pthread_create(&threads[i], NULL, churn, &jobs[i])) abort();
  }
  for (size_t i = 0; i < THREADS; i++) {
    pthread_join(threads[i], NULL);
    faults += jobs[i].result;
  }
  return faults;
}

static int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

// Allocates and frees in batches, adds the time of each kind of call to its sum, and counts the failures.
static void *pairs(void *argument) {
  enum { BATCH = 64 };
  struct job *job = argument;
  const gpumr_allocator *a = job->from;
  void *blocks[BATCH];
  for (size_t left = job->rounds, n; (n = left < BATCH ? left : BATCH); left -= n) {
    int64_t start = now();
    for (size_t i = 0; i < n; i++) job->result += a->allocate(a->ctx, &blocks[i], 4096, job->stream) != GPUMR_OK;
    int64_t middle = now();
    for (size_t i = 0; i < n; i++) job->result += a->deallocate(a->ctx, blocks[i], 0, job->stream) != GPUMR_OK;
    job->nanoseconds[0] += middle - start;
    job->nanoseconds[1] += now() - middle;
  }
  return NULL;
}

size_t time_pairs(const gpumr_allocator *from, size_t rounds, gpumr_stream stream, int own_thread, int64_t *sums) {
  struct job job = {.from = from, .rounds = rounds, .stream = stream, .nanoseconds = sums};
  if (own_thread) return on_new_thread(pairs, job);
  pairs(&job);
  return job.result;
}

static void *allocate_one(void *argument) {
  struct job *job = argument;
  job->from->allocate(job->from->ctx, &job->block, 256, GPUMR_NO_STREAM);
  job->result = (size_t)job->block;
  return NULL;
}

size_t allocate_on_new_thread(const gpumr_allocator *from) {
  return on_new_thread(allocate_one, (struct job){.from = from});
}
