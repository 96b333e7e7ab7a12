// Pitched copies. Each row is queued as a copy of its own, so the checks of order see the rows and not the padding.
#include "core.h"

struct side { addr base; size_t pitch; };

static size_t extent(struct side side, size_t width, size_t height) { return (height - 1) * side.pitch + width; }

static CUresult check_side(struct side side, size_t width, size_t height) {
    VALID(side.pitch >= width, "pitch %zu is less than the width", side.pitch);
    VALID(side.pitch <= (size_t)*feature(CU_DEVICE_ATTRIBUTE_MAX_PITCH), "pitch %zu is too large", side.pitch);
    const struct region *region = region_at(side.base);
    if (!region || extent(side, width, height) <= region->base + region->size - side.base) return CUDA_SUCCESS;
    VALID(region->kind == MAPPED, "the rows at %#llx leave their allocation", side.base);
    return HIP ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; // HIP measures the rows against their first mapping.
}

static bool overlap(struct side dst, struct side src, size_t width, size_t height) {
    for (size_t i = 0, j = 0; i < height && j < height;) {
        addr to = dst.base + i * dst.pitch, from = src.base + j * src.pitch;
        if (MAX(to, from) - MIN(to, from) < width) return true;
        if (to < from) i++;
        else j++;
    }
    return false;
}

static CUresult copy_rows(struct queue *queue, struct side dst, struct side src, size_t width, size_t height,
                          bool peer) {
    if (!width || !height) return CUDA_SUCCESS;
    TRY(check_side(dst, width, height));
    TRY(check_side(src, width, height));
    VALID(!overlap(dst, src, width, height), "the rows overlap");
    struct op row = {.action = COPY, .dst = dst.base, .src = src.base, .size = width, .peer = peer};
    if (state.flaw == COPIES_PADDING) row.size = MIN(dst.pitch, src.pitch);
    for (size_t i = 0; i < height; i++, row.dst += dst.pitch, row.src += src.pitch) {
        if (i == height - 1) row.size = width;
        TRY(submit(queue, row));
    }
    return CUDA_SUCCESS;
}

#ifdef FAKE_HIP

CUresult hipMemcpy2DAsync(addr dst, size_t dst_pitch, addr src, size_t src_pitch, size_t width, size_t height, int kind,
                          CUstream stream) {
    CALL(CONTEXT);
    VALID(kind == COPY_BY_ADDRESS, "the kind of copy is %d, not 4", kind);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    return copy_rows(queue, (struct side){dst, dst_pitch}, (struct side){src, src_pitch}, width, height, true);
}

#else

// locate finds where a side begins. Only the type for the host is sure to serve pageable memory.
static CUresult locate(struct side *side, CUmemorytype type, const void *host, addr device, size_t x, size_t y) {
    side->base = (type == CU_MEMORYTYPE_HOST ? (addr)host : device) + y * side->pitch + x;
    const struct region *region = region_at(side->base);
    bool on_host = !region || host_visible(region);
    bool fits = type == CU_MEMORYTYPE_HOST     ? on_host
                : type == CU_MEMORYTYPE_DEVICE ? !on_host
                                               : type == CU_MEMORYTYPE_UNIFIED && region;
    VALID(fits, "%#llx is not of memory type %u", side->base, type);
    return CUDA_SUCCESS;
}

#define LOCATE(p, name) \
    struct side name = {.pitch = p->name##Pitch}; \
    TRY(locate(&name, p->name##MemoryType, p->name##Host, p->name##Device, p->name##XInBytes, p->name##Y))

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *p, CUstream stream) {
    CALL(CONTEXT);
    LOCATE(p, dst);
    LOCATE(p, src);
    struct queue *queue;
    TRY(queue_of(stream, &queue));
    return copy_rows(queue, dst, src, p->WidthInBytes, p->Height, false);
}

CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER *p, CUstream stream) {
    CALL(CONTEXT);
    VALID(p->Depth == 1 && !(p->dstZ | p->srcZ | p->dstLOD | p->srcLOD) && MIN(p->dstHeight, p->srcHeight) >= p->Height,
          "the copy is not of one whole layer");
    LOCATE(p, dst);
    LOCATE(p, src);
    struct queue *queue;
    TRY(check_peer_copy(dst.base, p->dstContext, src.base, p->srcContext, stream, &queue));
    return copy_rows(queue, dst, src, p->WidthInBytes, p->Height, true);
}

#endif
