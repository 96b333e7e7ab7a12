// Initialisation, and what can be asked of a device without a context.
#include "core.h"

struct device devices[MAX_DEVICES];

#define ROW(name, cuda, hip, value) {name, HIP ? hip : cuda, value},
static struct { CUdevice_attribute name; int number, value; } attributes[] = {ATTRIBUTES(ROW)};
enum { ATTRIBUTE_COUNT = sizeof attributes / sizeof *attributes };

int *attribute(int number) {
    for (int i = 0; i < ATTRIBUTE_COUNT; i++)
        if (number >= 0 && attributes[i].number == number) return &attributes[i].value;
    return NULL;
}

int *feature(CUdevice_attribute name) {
    int i = 0;
    while (attributes[i].name != name) i++;
    return &attributes[i].value;
}

CUresult need_feature(CUdevice_attribute name) { return *feature(name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED; }

bool is_device(int ordinal) { return ordinal >= 0 && ordinal < state.devices; }

static CUresult check_device(int ordinal) { return is_device(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE; }

CUresult check_location(CUmemLocation location) {
    VALID(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "location type %u is not a device", location.type);
    return check_device(location.id);
}

static bool fits(int device, size_t size) { return size <= (size_t)MAX(state.capacity - devices[device].used, 0); }

CUresult charge(int device, size_t size) {
    if (!fits(device, size)) pools_trim(true);
    if (!fits(device, size)) {
        if (state.flaw == WRONG_REFUSAL && size <= (size_t)state.capacity) return CUDA_ERROR_UNKNOWN;
        bool spills = state.platform != LINUX || state.flaw == SPILLS;
        if (!spills || devices[device].used + size > 2 * (size_t)state.capacity) return CUDA_ERROR_OUT_OF_MEMORY;
        if (state.platform != LINUX) violate(CUDA_SUCCESS, "%zu bytes are more than is free: they spill or hang", size);
    }
    devices[device].used += size;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    CALL(NOTHING);
    VALID(flags == 0, "flags are %u, not 0", flags);
    TRY(state.lost);
    state.init_tried = true;
    TRY(state.init_result);
    if (state.initialized) return CUDA_SUCCESS;
    if (!arenas_open()) return CUDA_ERROR_OUT_OF_MEMORY;
    if (HIP && state.version < HIP_6_1) *feature(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 0;
    if (HIP && state.version < HIP_6_2) *feature(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) = 0;
    if (state.platform != LINUX) *feature(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) = 0;
    if (state.platform == INTEGRATED) *feature(CU_DEVICE_ATTRIBUTE_INTEGRATED) = 1;
    for (int i = 0; i < state.devices; i++) devices[i].default_queue = queue_new(i, true);
    state.initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    CALL_OUT(NOTHING, version);
    *version = state.version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
    if (name) *name = NULL;
    CALL(NOTHING);
    VALID(name, "the output is NULL");
#define NAME(cuda, value, hip) if (code == value) *name = HIP ? #hip : #cuda;
    ERRORS(NAME)
    if (*name) return CUDA_SUCCESS;
    if (HIP) *name = "hipErrorUnknown";
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    if (text) *text = NULL;
    CALL(NOTHING);
    return cuGetErrorName(code, text);
}

CUresult cuDeviceGetCount(int *count) {
    CALL_OUT(INIT, count);
    *count = state.devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    CALL_OUT(INIT, device);
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute number, CUdevice device) {
    CALL_OUT(INIT, value);
    TRY(check_device(device));
    VALID(attribute(number), "unknown attribute %u", number);
    *value = *attribute(number);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    ENTER(INIT, name, MAX(room, 0));
    TRY(check_device(device));
    snprintf(name, MAX(room, 0), "Fake %s GPU", HIP ? "HIP" : "CUDA");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) {
    ENTER(INIT, id, MAX(room, 0));
    TRY(check_device(device));
    snprintf(id, MAX(room, 0), "0000:%02x:00.0", device + 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    CALL_OUT(INIT, uuid);
    TRY(check_device(device));
    memcpy(uuid->bytes, HIP ? "fake-hip-device" : "fake-cuda-device", 15);
    uuid->bytes[15] = '0' + device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device) {
    CALL_OUT(INIT, total);
    TRY(check_device(device));
    *total = state.capacity;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    CALL_OUT(INIT, can);
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = device != peer && !state.no_peers;
    return CUDA_SUCCESS;
}
