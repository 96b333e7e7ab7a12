// Copies and fills. Addresses are checked when the work is queued, and again when it runs.
#include "core.h"

// unreachable says why an operation may not touch a span, or returns NULL.
static const char *unreachable(const struct op *op, const struct region *region, bool write) {
    if (!region) return op->action == COPY ? NULL : "is pageable memory";
    int device = op->peer ? region->device : op->device;
    switch (region->kind) {
    case MAPPED: return (write ? region->writers : region->readers) >> device & 1 ? NULL : "was not granted";
    case POOLED: return pool_reaches(region->pool, device) ? NULL : "is in another device's pool";
    case REGISTERED: return write && region->flags & CU_MEMHOSTREGISTER_READ_ONLY ? "is read-only" : NULL;
    case PLAIN:
        if (op->action == COPY || device == region->device || devices[device].peers >> region->device & 1) return NULL;
        return "is on another device, without peer access";
    default: return NULL;
    }
}

static CUresult check_range(const struct op *op, addr base, bool write, bool running) {
    struct span span;
    for (size_t done = 0; done < op->size; done += span.size) {
        const char *problem = find_span(base + done, op->size - done, &span);
        if (!problem) problem = unreachable(op, span.region, write);
        if (!problem && !running && span.region && span.region->idle) problem = "is not allocated";
        VALID(!problem, "%s%#llx %s", running ? "when the work ran, " : "", base + done, problem);
    }
    return CUDA_SUCCESS;
}

static CUresult check_ranges(const struct op *op, bool running) {
    TRY(check_range(op, op->dst, true, running));
    return op->action == COPY && !op->staged ? check_range(op, op->src, false, running) : CUDA_SUCCESS;
}

CUresult check_op(const struct op *op) {
    TRY(check_ranges(op, false));
    const struct region *region = op->action == FILL ? region_at(op->dst) : NULL;
    if (HIP && state.version < HIP_6_3 && region && op->dst + op->size > region->base + region->size)
        return violate(CUDA_ERROR_INVALID_VALUE, "this version cannot fill across mappings");
    VALID(op->action != COPY || op->dst + op->size <= op->src || op->src + op->size <= op->dst, "the ranges overlap");
    return CUDA_SUCCESS;
}

static void note_range(struct queue *queue, addr base, size_t size, bool write) {
    struct span span;
    for (size_t done = 0; done < size; done += span.size)
        if (!find_span(base + done, size - done, &span) && span.region) note_access(queue, span, write);
}

// Where the CPU and the GPU cannot use managed memory at once, a stream may fill only what is attached to it. A copy
// can reach the rest from the host.
static CUresult check_attached(const struct queue *queue, const struct op *op) {
    const struct region *region = op->size && op->action != COPY ? region_at(op->dst) : NULL;
    if (!region || region->kind != MANAGED || !need_feature(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS))
        return CUDA_SUCCESS;
    VALID(region->flags == CU_MEM_ATTACH_GLOBAL || region->attached == queue->id,
          "%#llx is managed memory that is not attached to the stream", op->dst);
    return CUDA_SUCCESS;
}

CUresult submit(struct queue *queue, struct op op) {
    if (!queue->capture) return submit_uncaptured(queue, op);
    op.device = queue->device;
    TRY(check_op(&op));
    return capture_op(queue, op);
}

CUresult submit_uncaptured(struct queue *queue, struct op op) {
    op.device = queue->device;
    TRY(check_op(&op));
    TRY(check_attached(queue, &op));
    if (state.flaw == (op.action == COPY ? SHORT_COPY : SHORT_FILL)) op.size = (uint32_t)op.size;
    TRY(check_implicit_capture(queue));
    enqueue(queue, op);
    note_range(queue, op.dst, op.size, true);
    if (op.action == COPY) note_range(queue, op.src, op.size, false);
    return CUDA_SUCCESS;
}

static byte mask_of(struct span span) { return span.region && !host_visible(span.region) ? JUNK : 0; }

static void copy_masked(byte *restrict to, const byte *restrict from, size_t size, byte mask) {
    for (size_t i = 0; i < size; i++) to[i] = from[i] ^ mask;
}

// is_sparse reports whether bytes are of the shadow file, and so many that its holes are worth keeping.
static bool is_sparse(const byte *bytes, size_t size) {
    return size >= 64 << 20 && (size_t)(bytes - arenas.shadow) < arenas.size;
}

// copy_sparse copies only what has been written, so that a copy of gigabytes takes no memory.
static void copy_sparse(byte *to, const byte *from, size_t size) {
    off_t start = SLOTS * sizeof(struct slot) + (from - arenas.shadow), end = start + size;
    wipe(to, size, MADV_REMOVE);
    for (off_t data = start, hole; (data = lseek(arenas.file, data, SEEK_DATA)) >= 0 && data < end; data = hole) {
        hole = MIN(lseek(arenas.file, data, SEEK_HOLE), end);
        memcpy(to + (data - start), from + (data - start), hole - data);
    }
}

static void fill_masked(byte *to, size_t size, uint32_t word, byte mask) {
    word ^= mask * 0x01010101u;
    if (word == 0 && is_sparse(to, size)) return wipe(to, size, MADV_REMOVE);
    for (size_t i = 0; i + 4 <= size; i += 4) memcpy(to + i, &word, 4);
    memset(to + size - size % 4, word & 0xFF, size % 4);
}

// spinning reports whether a kernel is still waiting for its gate, a word of pinned memory, to be set.
static bool spinning(struct op *op) {
    struct region *gate = region_at(op->src);
    if (!op->src) return false;
    if (!gate || !host_visible(gate)) return violate(CUDA_SUCCESS, "the gate %#llx is not pinned memory", op->src);
    if (!op->deadline) op->deadline = now() + op->patience;
    return *(atomic_uint *)op->src == 0 && now() < op->deadline;
}

bool run_work(struct op *op) {
    if (op->action == KERNEL && spinning(op)) return false;
    if (check_ranges(op, true)) return true;
    struct span to, from = {0};
    for (size_t done = 0; done < op->size; done += to.size) {
        find_span(op->dst + done, op->size - done, &to);
        if (op->action != COPY) {
            fill_masked(to.bytes, to.size, op->value, mask_of(to));
            continue;
        }
        if (op->staged) from = (struct span){.size = to.size, .bytes = (byte *)op->staged + done};
        else find_span(op->src + done, to.size, &from);
        to.size = from.size;
        if (is_sparse(to.bytes, to.size) && is_sparse(from.bytes, to.size)) copy_sparse(to.bytes, from.bytes, to.size);
        else copy_masked(to.bytes, from.bytes, to.size, mask_of(to) ^ mask_of(from));
    }
    return true;
}

static CUresult submit_to(CUstream stream, struct op op) {
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    return submit(queue, op);
}

// submit_synchronous returns early wherever the driver may: whenever the destination is device memory.
static CUresult submit_synchronous(struct op op) {
    struct queue *queue = devices[current_device()].default_queue;
    struct region *to = region_at(op.dst), *from = region_at(op.src);
    TRY(submit(queue, op));
    if (!to || host_visible(to) || (from && host_visible(from))) finish(queue);
    else if (op.action == COPY && !from) queue->tail->staged = memcpy(malloc(op.size), (void *)op.src, op.size);
    return state.lost;
}

static struct op copy(addr dst, addr src, size_t size, bool peer) {
    return (struct op){.action = COPY, .dst = dst, .src = src, .size = size, .peer = peer};
}

static struct op fill(addr dst, uint32_t word, size_t size) {
    return (struct op){.action = FILL, .dst = dst, .size = size, .value = word};
}

static CUresult check_owner(addr address, CUcontext context) {
    int device;
    TRY(device_of(context, &device));
    struct region *region = region_at(address);
    VALID(!region || host_visible(region) || region->device == device, "%#llx is not on device %d", address, device);
    return CUDA_SUCCESS;
}

CUresult check_peer_copy(addr dst, CUcontext to, addr src, CUcontext from, CUstream stream, struct queue **queue) {
    TRY(check_owner(dst, to));
    TRY(check_owner(src, from));
    TRY(queue_of(stream, queue));
    struct capture *capture = (*queue)->capture;
    return capture ? spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "it cannot be captured") : CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t size) {
    CALL(NO_CAPTURE);
    return submit_synchronous(copy(dst, src, size, false));
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
    CALL(CONTEXT);
    return submit_to(stream, copy(dst, src, size, false));
}

CUresult cuMemcpyPeer(CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t size) {
    CALL(NO_CAPTURE);
    TRY(check_owner(dst, to));
    TRY(check_owner(src, from));
    return submit_synchronous(copy(dst, src, size, true));
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t size,
                           CUstream stream) {
    CALL(CONTEXT);
    struct queue *queue;
    TRY(check_peer_copy(dst, to, src, from, stream, &queue));
    return submit(queue, copy(dst, src, size, true));
}

CUresult cuMemsetD8_v2(CUdeviceptr dst, unsigned char value, size_t size) {
    CALL(NO_CAPTURE);
    return submit_synchronous(fill(dst, value * 0x01010101u, size));
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size, CUstream stream) {
    CALL(CONTEXT);
    return submit_to(stream, fill(dst, value * 0x01010101u, size));
}

CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned word, size_t count, CUstream stream) {
    CALL(CONTEXT);
    VALID(dst % 4 == 0 && count <= SIZE_MAX / 4, "%#llx is not a run of words", dst);
    return submit_to(stream, fill(dst, word, 4 * count));
}
