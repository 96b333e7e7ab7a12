// What is ordered before what, by vector clocks. Conflicts are found when work is queued, whatever order it runs in.
// The host is ordered after work only once a query or a synchronisation has told it that the work is done.
#include "core.h"

struct queues queues;
struct clock host_clock;

uint64_t clock_get(const struct clock *clock, const struct queue *queue) {
    return queue->index < clock->count ? clock->at[queue->index] : 0;
}

static void clock_grow(struct clock *clock, size_t count) {
    if (count <= clock->count) return;
    clock->at = realloc(clock->at, count * sizeof *clock->at);
    memset(clock->at + clock->count, 0, (count - clock->count) * sizeof *clock->at);
    clock->count = count;
}

void clock_set(struct clock *clock, const struct queue *queue, uint64_t tick) {
    clock_grow(clock, queue->index + 1);
    clock->at[queue->index] = tick;
}

void clock_join(struct clock *clock, const struct clock *other) {
    clock_grow(clock, other->count);
    for (size_t i = 0; i < other->count; i++) clock->at[i] = MAX(clock->at[i], other->at[i]);
}

void clock_clear(struct clock *clock) {
    free(clock->at);
    *clock = (struct clock){0};
}

// observe tells the host that everything up to a clock is done.
void observe(const struct clock *clock) {
    for (size_t i = 0; i < clock->count; i++) {
        struct queue *queue = queues.at[i];
        size_t done = 0;
        while (done < queue->accesses.count && queue->accesses.at[done].tick <= clock->at[i]) done++;
        if (done == 0) continue;
        queue->accesses.count -= done;
        memmove(queue->accesses.at, queue->accesses.at + done, queue->accesses.count * sizeof(struct access));
    }
    clock_join(&host_clock, clock);
}

// Bytes are compared and not addresses, since a page can be mapped twice.
static bool conflicts(const struct queue *queue, struct access access) {
    for (size_t q = 0; q < queues.count; q++) {
        const struct queue *other = queues.at[q];
        for (size_t i = other->accesses.count; i-- > 0;) {
            const struct access *earlier = &other->accesses.at[i];
            if (earlier->tick <= clock_get(&queue->clock, other)) break;
            bool overlap = access.bytes < earlier->bytes + earlier->size && earlier->bytes < access.bytes + access.size;
            if (overlap && (access.write || earlier->write)) return true;
        }
    }
    return false;
}

// note_access records that the queue's last operation touches a span.
void note_access(struct queue *queue, struct span span, bool write) {
    enum { LOOK_BACK = 16 }; // keeps the list short in a loop that never synchronises
    struct access access = {span.base, span.bytes, span.size, queue->queued, write};
    if (conflicts(queue, access)) violate(CUDA_SUCCESS, "unordered use of %#llx by two streams", span.base);
    for (size_t i = queue->accesses.count, seen = 0; i-- > 0 && seen++ < LOOK_BACK;) {
        struct access *earlier = &queue->accesses.at[i];
        if (earlier->base == span.base && earlier->size <= span.size && write >= earlier->write)
            REMOVE(queue->accesses, i);
    }
    APPEND(queue->accesses, access);
}

void check_unused(addr base, size_t size) {
    for (size_t q = 0; q < queues.count; q++)
        for (size_t i = 0; i < queues.at[q]->accesses.count; i++) {
            const struct access *access = &queues.at[q]->accesses.at[i];
            if (base < access->base + access->size && access->base < base + size) {
                violate(CUDA_SUCCESS, "%#llx has queued users that the host has not seen complete", base);
                return;
            }
        }
}

struct mark *mark_keep(struct mark *mark) {
    mark->references++;
    return mark;
}

void mark_drop(struct mark *mark) {
    if (!mark || --mark->references) return;
    clock_clear(&mark->clock);
    free(mark);
}
