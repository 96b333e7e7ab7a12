// The one kernel that the fake knows, by its name:
//
//     spin_then_store(u32 *dst, u32 value, u64 nanoseconds, u32 *gate)
//
// It spins until the time is up or, if there is a gate, until that is set. Then it stores the value, unless dst is
// NULL. Without a gate the fake spends no time, since all its work is late anyway.
#include "core.h"

static const char KERNEL_NAME[] = "spin_then_store";

struct module { int device; bool has_kernel; };

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
    CALL_OUT(NO_CAPTURE, handle);
    VALID(image, "the image is NULL");
    if (HIP) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (!strstr(image, ".version") || !strstr(image, ".entry")) return CUDA_ERROR_INVALID_PTX;
    *handle = handle_new(MODULE, NEW(struct module, current_device(), strstr(image, KERNEL_NAME) != NULL));
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule handle) {
    CALL(NO_CAPTURE);
    LOOK_UP(struct module *module, MODULE, handle);
    free(module);
    handle_drop(MODULE, handle);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    CALL_OUT(CONTEXT, function);
    LOOK_UP(struct module *module, MODULE, handle);
    if (!module->has_kernel || !name || strcmp(name, KERNEL_NAME) != 0) return CUDA_ERROR_NOT_FOUND;
    *function = (CUfunction)~(uintptr_t)handle;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    CALL(CONTEXT);
    LOOK_UP(struct module *module, MODULE, ~(uintptr_t)function);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    RULE(module->device == queue->device && module->device == current_device(), CUDA_ERROR_INVALID_HANDLE,
         "the kernel was loaded in another context");
    VALID(grid_x && grid_y && grid_z && block_x && block_y && block_z, "the launch is empty");
    VALID(arguments && !extra, "the kernel takes four arguments");
    struct op op = {
        .action = KERNEL,
        .dst = *(addr *)arguments[0],
        .value = *(uint32_t *)arguments[1],
        .patience = *(uint64_t *)arguments[2],
        .src = *(addr *)arguments[3],
    };
    op.size = op.dst ? sizeof op.value : 0;
    return submit(queue, op);
}
