// The start of every call: locking, counting, injected faults and the checks that all calls share.
#include "core.h"
#include <stdarg.h>
#include <time.h>

struct state state = {
    .devices = 2,
    .capacity = 4L << 30,
    .granularity = HIP ? 4 << 10 : 2 << 20,
    .version = HIP ? 60342134 : 12090,
};
__thread bool in_callback;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int depth; // an entry point may be written in terms of another
static __thread const char *call_name;

int lock(void) {
    if (depth++ == 0) {
        pthread_mutex_lock(&mutex);
        call_name = "queued work";
    }
    return 0;
}

void unlock(int *unused) {
    if (--depth == 0) pthread_mutex_unlock(&mutex);
}

// Blocking calls poll, since what they wait for may be a store by the CPU or by another process.
void sleep_unlocked(void) {
    pthread_mutex_unlock(&mutex);
    usleep(100);
    pthread_mutex_lock(&mutex);
}

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

bool all_zero(const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (((const byte *)bytes)[i]) return false;
    return true;
}

CUresult violate(CUresult code, const char *format, ...) {
    enum { MOST_TEXT = 1 << 15 }; // enough to diagnose a loop gone wrong
    char why[200], line[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why, sizeof why, format, arguments);
    va_end(arguments);
    snprintf(line, sizeof line, "%s: %s\n", call_name, why);
    if (!state.quiet) fprintf(stderr, "fakegpu: violation: %s", line);
    if (state.violations.count < MOST_TEXT)
        for (const char *c = line; *c; c++) APPEND(state.violations, *c);
    return code;
}

static CUresult inject(const char *name, enum needs needs) {
    struct fault *fault = &state.fault;
    bool matches = fault->call[0] ? strcmp(fault->call, name) == 0 : needs != THREAD_STATE;
    if (fault->countdown <= 0 || !matches || --fault->countdown > 0) return CUDA_SUCCESS;
    if (fault->sticky) state.lost = fault->code;
    return fault->code;
}

CUresult enter(struct entry *entry, enum needs needs, void *out, size_t out_size) {
    if (out) memset(out, JUNK, out_size);
    if (depth > 1) return CUDA_SUCCESS;
    call_name = entry->name;
    state.calls++;
    if (entry->calls++ == 0) {
        entry->next = state.entries;
        state.entries = entry;
    }
    if (state.init_result == CUDA_ERROR_STUB_LIBRARY) return CUDA_ERROR_STUB_LIBRARY;
    RULE(!in_callback, CUDA_ERROR_NOT_PERMITTED, "called from a host callback");
    VALID(out || !out_size, "the output is NULL");
    if (needs & INIT) TRY(state.lost);
    TRY(inject(entry->name, needs));
    if (!(needs & INIT)) return CUDA_SUCCESS;

    RULE(state.init_tried, CUDA_ERROR_NOT_INITIALIZED, "called before init");
    if (!state.initialized) return HIP && state.init_result ? state.init_result : CUDA_ERROR_NOT_INITIALIZED;
    if ((needs & CONTEXT) == CONTEXT) {
        RULE(current_device() >= 0, CUDA_ERROR_INVALID_CONTEXT, "the thread has no context");
        RULE(HIP || devices[current_device()].retained, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context is released");
    }
    if (needs == NO_CAPTURE) TRY(check_unsafe_call());
    return CUDA_SUCCESS;
}
