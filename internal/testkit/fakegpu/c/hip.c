// The HIP calls whose arguments differ from CUDA's.
#include "core.h"
#ifdef FAKE_HIP

CUresult cuCtxSetCurrent(CUcontext);
CUresult cuCtxEnablePeerAccess(CUcontext, unsigned);
CUresult cuCtxDisablePeerAccess(CUcontext);
CUresult cuMemcpy(addr, addr, size_t);
CUresult cuMemcpyPeer(addr, CUcontext, addr, CUcontext, size_t);
CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute *, void **, addr);

CUresult hipGetDevice(int *device) {
    CALL_OUT(THREAD_STATE, device);
    *device = current_device();
    return CUDA_SUCCESS;
}

CUresult hipSetDevice(int device) {
    CALL(THREAD_STATE);
    if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
    return cuCtxSetCurrent(device ? context_of(device) : NULL); // Device 0 is how every thread begins.
}

CUresult hipStreamGetDevice(CUstream stream, int *device) {
    CALL_OUT(CONTEXT, device);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    *device = queue->device;
    return CUDA_SUCCESS;
}

CUresult hipMemcpy(addr dst, addr src, size_t size, int kind) {
    CALL(NO_CAPTURE);
    VALID(kind == COPY_BY_ADDRESS, "the kind of copy is %d, not 4", kind);
    return cuMemcpy(dst, src, size);
}

CUresult hipMemcpyAsync(addr dst, addr src, size_t size, int kind, CUstream stream) {
    CALL(CONTEXT);
    VALID(kind == COPY_BY_ADDRESS, "the kind of copy is %d, not 4", kind);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    return submit(queue, (struct op){.action = COPY, .dst = dst, .src = src, .size = size, .peer = true});
}

CUresult hipMemcpyPeer(addr dst, int to, addr src, int from, size_t size) {
    CALL(NO_CAPTURE);
    return cuMemcpyPeer(dst, context_of(to), src, context_of(from), size);
}

// It is hipMemcpyAsync, but for one thing: a capture does not record it.
CUresult hipMemcpyPeerAsync(addr dst, int to, addr src, int from, size_t size, CUstream stream) {
    CALL(CONTEXT);
    if (!is_device(to) || !is_device(from)) return CUDA_ERROR_INVALID_DEVICE;
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    return submit_uncaptured(queue, (struct op){.action = COPY, .dst = dst, .src = src, .size = size, .peer = true});
}

CUresult hipDeviceEnablePeerAccess(int peer, unsigned flags) {
    CALL(CONTEXT);
    return cuCtxEnablePeerAccess(context_of(peer), flags);
}

CUresult hipDeviceDisablePeerAccess(int peer) {
    CALL(CONTEXT);
    return cuCtxDisablePeerAccess(context_of(peer));
}

struct pointer_attributes { int type, device; addr device_pointer, host_pointer; int managed; unsigned flags; };
_Static_assert(sizeof(struct pointer_attributes) == 32, "hipPointerAttribute_t");

CUresult hipPointerGetAttributes(struct pointer_attributes *out, addr address) {
    CALL_OUT(INIT, out);
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                   CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED};
    void *outs[] = {&out->type, &out->device, &out->device_pointer, &out->host_pointer, &out->managed};
    out->flags = region_at(address) ? region_at(address)->flags : 0;
    return cuPointerGetAttributes(sizeof names / sizeof *names, names, outs, address);
}
#endif
