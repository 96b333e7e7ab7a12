// Contexts, each thread's stack of them, and access between them. HIP has one current device instead.
// A device has one context at a time: its primary one or, under another handle, one that a program created.
#include "core.h"

enum { MAX_DEPTH = 64 };
static const uintptr_t FIRST_CONTEXT = 0xFAC0ull << 32;
static bool created[MAX_DEVICES];
static __thread int stack[MAX_DEPTH], depth;

int current_device(void) { return depth ? stack[depth - 1] : HIP ? 0 : -1; }

CUcontext context_of(int device) {
    return device < 0 ? NULL : (CUcontext)(FIRST_CONTEXT + device + created[device] * MAX_DEVICES);
}

CUresult device_of(CUcontext context, int *device) {
    uintptr_t index = (uintptr_t)context - FIRST_CONTEXT;
    if (index >= MAX_DEVICES) index -= MAX_DEVICES;
    RULE(index < (uintptr_t)state.devices && context == context_of(index), CUDA_ERROR_INVALID_CONTEXT,
         "%p is no context", (void *)context);
    RULE(HIP || devices[index].retained, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context is released");
    *device = index;
    return CUDA_SUCCESS;
}

static void set_depth(int new_depth) {
    state.altered_threads += (new_depth > 0) - (depth > 0);
    depth = new_depth;
}

// reset destroys all that belongs to a context, as its last release does, and returns how much that was.
static int reset(int device) {
    int destroyed = 0;
    for (size_t i = regions.count; i-- > 0;) {
        struct region *region = regions.at[i];
        if (region->device != device || region->kind == MAPPED) continue;
        destroyed += !region->idle;
        if (region->kind == POOLED) pool_forget(region);
        else region_drop(region);
    }
    void *handle;
    for (size_t i = 0; (handle = handle_at(STREAM, i)); i++) {
        struct queue *queue = handle_object(STREAM, handle);
        if (!queue || queue->device != device) continue;
        queue->destroyed = true;
        handle_drop(STREAM, handle);
        destroyed++;
    }
    for (size_t i = 0; (handle = handle_at(EVENT, i)); i++) {
        struct event *event = handle_object(EVENT, handle);
        if (!event || event->device != device) continue;
        event_drop(handle);
        destroyed++;
    }
    for (int i = 0; i < state.devices; i++) devices[i].peers &= i == device ? 0 : ~(1u << device);
    return destroyed;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    CALL_OUT(INIT, context);
    if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
    VALID(!created[device], "the device has a created context, which the fake cannot keep beside the primary one");
    devices[device].retained++;
    *context = context_of(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    CALL(INIT);
    if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
    RULE(devices[device].retained && !created[device], CUDA_ERROR_INVALID_CONTEXT, "released more often than retained");
    int destroyed = --devices[device].retained ? 0 : reset(device);
    RULE(!destroyed, CUDA_SUCCESS, "the last release destroyed %d live allocations, streams or events", destroyed);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    CALL_OUT(INIT, active);
    VALID(flags, "the output is NULL");
    if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
    *flags = 0;
    *active = devices[device].retained > 0 && !created[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    CALL_OUT(INIT, context);
    (void)flags;
    if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
    VALID(!devices[device].retained, "the device has a context already, and the fake keeps only one");
    if (depth == MAX_DEPTH) return CUDA_ERROR_OUT_OF_MEMORY;
    created[device] = true;
    devices[device].retained = 1;
    stack[depth] = device;
    set_depth(depth + 1);
    *context = context_of(device);
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    CALL(INIT);
    int device;
    TRY(device_of(context, &device));
    VALID(created[device], "a primary context is released, not destroyed");
    if (current_device() == device) set_depth(depth - 1);
    created[device] = false;
    devices[device].retained = 0;
    int destroyed = reset(device);
    RULE(!destroyed, CUDA_SUCCESS, "the context took %d live allocations, streams or events with it", destroyed);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    CALL(THREAD_STATE);
    VALID(depth < MAX_DEPTH, "contexts are pushed and never popped");
    TRY(device_of(context, &stack[depth]));
    set_depth(depth + 1);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER(THREAD_STATE, context, context ? sizeof *context : 0);
    RULE(depth, CUDA_ERROR_INVALID_CONTEXT, "the thread has no context");
    if (context) *context = context_of(current_device());
    set_depth(depth - 1);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    CALL_OUT(THREAD_STATE, context);
    *context = context_of(current_device());
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    CALL(THREAD_STATE);
    int below = MAX(depth - 1, 0);
    if (context) TRY(device_of(context, &stack[below]));
    set_depth(below + (context != NULL));
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    CALL_OUT(CONTEXT, device);
    *device = current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext context, unsigned flags) {
    CALL(CONTEXT);
    int peer;
    TRY(device_of(context, &peer));
    VALID(flags == 0, "flags are %u, not 0", flags);
    if (peer == current_device() || state.no_peers)
        return HIP ? CUDA_ERROR_INVALID_DEVICE : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (devices[current_device()].peers >> peer & 1) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    devices[current_device()].peers |= 1u << peer;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext context) {
    CALL(CONTEXT);
    int peer;
    TRY(device_of(context, &peer));
    if (!(devices[current_device()].peers >> peer & 1)) return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    devices[current_device()].peers &= ~(1u << peer);
    return CUDA_SUCCESS;
}
