// Stream capture and graphs. A graph is the captured work in the order of its capture, which respects every wait.
#include "core.h"

struct graph { LIST(struct op) ops; };

struct capture {
    uint64_t id;
    CUstreamCaptureMode mode;
    pthread_t thread;
    struct queue *origin;
    bool spoilt;
    struct graph *graph;
};

static LIST(struct capture *) captures;
static __thread CUstreamCaptureMode thread_mode;

long capture_count(void) { return captures.count; }

CUresult spoil(struct capture *capture, CUresult code, const char *why) {
    if (capture) capture->spoilt = true;
    return violate(code, "%s", why);
}

static struct capture *find_capture(uint64_t id) {
    for (size_t i = 0; i < captures.count; i++)
        if (captures.at[i]->id == id) return captures.at[i];
    return NULL;
}

CUresult spoil_by_id(uint64_t id, CUresult code, const char *why) { return spoil(find_capture(id), code, why); }

CUresult check_unsafe_call(void) {
    for (size_t i = 0; i < captures.count && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED; i++) {
        struct capture *capture = captures.at[i];
        bool own = pthread_equal(capture->thread, pthread_self()) && capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        bool global = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (own || global)
            return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "unsafe during a capture, unless relaxed");
    }
    return CUDA_SUCCESS;
}

CUresult check_implicit_capture(struct queue *queue) {
    for (size_t i = 0; i < captures.count; i++)
        if (captures.at[i]->origin->blocking && queue == devices[captures.at[i]->origin->device].default_queue)
            return spoil(captures.at[i], CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                         "the default stream is used while a blocking stream captures");
    return CUDA_SUCCESS;
}

// serial_at identifies the allocation at an address. A page may be replaced under a graph.
static uint64_t serial_at(addr address) {
    struct region *region = region_at(address);
    return region && region->kind != MAPPED ? region->serial : 0;
}

CUresult capture_op(struct queue *queue, struct op op) {
    if (queue->capture->spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    op.serials[0] = serial_at(op.dst);
    op.serials[1] = serial_at(op.src);
    APPEND(queue->capture->graph->ops, op);
    clock_set(&queue->captured, queue, clock_get(&queue->captured, queue) + 1);
    return CUDA_SUCCESS;
}

CUresult capture_record(struct queue *queue, struct event *event) {
    if (queue->capture->spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    mark_drop(event->mark);
    event->mark = NULL;
    event->capture = queue->capture->id;
    clock_clear(&event->captured);
    clock_join(&event->captured, &queue->captured);
    return CUDA_SUCCESS;
}

// capture_wait is a wait where the stream, the event or both are in a capture.
CUresult capture_wait(struct queue *queue, struct event *event) {
    if (!event->capture) {
        if (!event->mark) return CUDA_SUCCESS;
        return spoil(queue->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a capture waits for an outside event");
    }
    struct capture *capture = find_capture(event->capture);
    if (!capture) return spoil(queue->capture, CUDA_ERROR_CAPTURED_EVENT, "the event's capture has ended");
    if (queue->capture && queue->capture != capture) {
        capture->spoilt = true;
        return spoil(queue->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "the wait would merge two captures");
    }
    if (queue == devices[queue->device].default_queue)
        return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the default stream cannot join a capture");
    if (capture->spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    queue->capture = capture;
    clock_join(&queue->captured, &event->captured);
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CALL(THREAD_STATE);
    VALID(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "bad mode");
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    state.altered_threads += (thread_mode != 0) - (previous != 0);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    CALL(CONTEXT);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    VALID(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "bad mode");
    RULE(queue != devices[queue->device].default_queue, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
         "the default stream cannot capture");
    RULE(!queue->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    queue->capture = NEW(struct capture, ++state.serial, mode, pthread_self(), queue, .graph = NEW(struct graph));
    APPEND(captures, queue->capture);
    return CUDA_SUCCESS;
}

static void graph_free(struct graph *graph) {
    free(graph->ops.at);
    free(graph);
}

// disband takes every stream out of a capture, and reports whether the origin had waited for all their work.
static bool disband(struct capture *capture) {
    bool joined = true;
    for (size_t i = 0; i < queues.count; i++) {
        struct queue *queue = queues.at[i];
        if (queue->capture != capture || queue == capture->origin) continue;
        joined &= clock_get(&capture->origin->captured, queue) == clock_get(&queue->captured, queue);
        queue->capture = NULL;
        clock_clear(&queue->captured);
    }
    capture->origin->capture = NULL;
    clock_clear(&capture->origin->captured);
    for (size_t i = captures.count; i-- > 0;)
        if (captures.at[i] == capture) REMOVE(captures, i);
    return joined;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *handle) {
    CALL_OUT(CONTEXT, handle);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    struct capture *capture = queue->capture;
    RULE(capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    if (capture->origin != queue)
        return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
    RULE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || pthread_equal(capture->thread, pthread_self()),
         CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
    CUresult result = CUDA_SUCCESS;
    bool joined = disband(capture);
    if (capture->spoilt) result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    else if (!joined) result = violate(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a forked stream was not joined");
    if (result) graph_free(capture->graph);
    *handle = result ? NULL : handle_new(GRAPH, capture->graph);
    free(capture);
    return result;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, size_t *count) {
    CALL_OUT(CONTEXT, status);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    RULE(!graph && !dependencies && !count, CUDA_ERROR_NOT_SUPPORTED, "the fake has no graph nodes");
    *status = !queue->capture          ? CU_STREAM_CAPTURE_STATUS_NONE
              : queue->capture->spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                       : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id && queue->capture) *id = queue->capture->id;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    CALL_OUT(CONTEXT, status);
    return cuStreamGetCaptureInfo_v2(stream, status, NULL, NULL, NULL, NULL);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph handle, unsigned long long flags) {
    CALL_OUT(CONTEXT, executable);
    LOOK_UP(struct graph *graph, GRAPH, handle);
    VALID(flags == 0, "flags are %llu, not 0", flags);
    struct graph *copy = NEW(struct graph);
    for (size_t i = 0; i < graph->ops.count; i++) APPEND(copy->ops, graph->ops.at[i]);
    *executable = handle_new(EXECUTABLE, copy);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    CALL(CONTEXT);
    LOOK_UP(struct graph *graph, EXECUTABLE, executable);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    if (queue->capture) return spoil(queue->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
    for (struct op *op = graph->ops.at; op < graph->ops.at + graph->ops.count; op++) {
        VALID(op->serials[0] == serial_at(op->dst) && op->serials[1] == serial_at(op->src),
              "the graph uses memory that was freed since its capture");
        TRY(check_op(op));
    }
    for (size_t i = 0; i < graph->ops.count; i++) TRY(submit(queue, graph->ops.at[i]));
    return CUDA_SUCCESS;
}

static CUresult destroy(enum type type, void *handle) {
    LOOK_UP(struct graph *graph, type, handle);
    graph_free(graph);
    handle_drop(type, handle);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    CALL(CONTEXT);
    return destroy(GRAPH, graph);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    CALL(CONTEXT);
    return destroy(EXECUTABLE, executable);
}
