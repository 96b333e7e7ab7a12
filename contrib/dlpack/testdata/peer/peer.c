// A consumer and a producer of tensors, built on DLPack's own header.
#include <dlpack/dlpack.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"

#define SAME(Theirs, theirs, Ours, ours)                                     \
  _Static_assert(offsetof(Theirs, theirs) == offsetof(Ours, ours) &&         \
                     sizeof((Theirs){0}.theirs) == sizeof((Ours){0}.ours) && \
                     sizeof(Theirs) == sizeof(Ours),                         \
                 #Theirs "." #theirs)
SAME(DLTensor, data, gpumr_dl_tensor, data);
SAME(DLTensor, device.device_type, gpumr_dl_tensor, device_type);
SAME(DLTensor, device.device_id, gpumr_dl_tensor, device_id);
SAME(DLTensor, ndim, gpumr_dl_tensor, ndim);
SAME(DLTensor, dtype.code, gpumr_dl_tensor, code);
SAME(DLTensor, dtype.bits, gpumr_dl_tensor, bits);
SAME(DLTensor, dtype.lanes, gpumr_dl_tensor, lanes);
SAME(DLTensor, shape, gpumr_dl_tensor, shape);
SAME(DLTensor, strides, gpumr_dl_tensor, strides);
SAME(DLTensor, byte_offset, gpumr_dl_tensor, byte_offset);
SAME(DLManagedTensorVersioned, version.major, gpumr_dl_versioned, major);
SAME(DLManagedTensorVersioned, version.minor, gpumr_dl_versioned, minor);
SAME(DLManagedTensorVersioned, manager_ctx, gpumr_dl_versioned, manager);
SAME(DLManagedTensorVersioned, deleter, gpumr_dl_versioned, deleter);
SAME(DLManagedTensorVersioned, flags, gpumr_dl_versioned, flags);
SAME(DLManagedTensorVersioned, dl_tensor, gpumr_dl_versioned, tensor);
SAME(DLManagedTensor, dl_tensor, gpumr_dl_unversioned, tensor);
SAME(DLManagedTensor, manager_ctx, gpumr_dl_unversioned, manager);
SAME(DLManagedTensor, deleter, gpumr_dl_unversioned, deleter);
_Static_assert(GPUMR_DL_MAJOR == DLPACK_MAJOR_VERSION && GPUMR_DL_MINOR == DLPACK_MINOR_VERSION, "the version");
_Static_assert(GPUMR_DL_READ_ONLY == DLPACK_FLAG_BITMASK_READ_ONLY, "a flag");
_Static_assert(GPUMR_DL_PADDED == DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED, "a flag");

#define NAMED(constant) {#constant, constant}

static const struct {
  const char *name;
  int value;
} device_types[] = {NAMED(kDLCPU),      NAMED(kDLCUDA),        NAMED(kDLCUDAHost), NAMED(kDLROCM),
                    NAMED(kDLROCMHost), NAMED(kDLCUDAManaged), NAMED(kDLExtDev),   NAMED(kDLMetal), {0}},
  codes[] = {NAMED(kDLInt),     NAMED(kDLUInt), NAMED(kDLFloat),         NAMED(kDLBfloat),
             NAMED(kDLComplex), NAMED(kDLBool), NAMED(kDLFloat8_e4m3fn), {0}};

static const char *name_in(__typeof__(&codes[0]) names, int value) {
  while (names->name && names->value != value) names++;
  return names->name ? names->name : "unknown";
}

// The consumer.

static const char *describe_tensor(const DLTensor *t, uint64_t flags) {
  static char text[500];
  char *end = text;
  end += sprintf(end, "%s:%d %s %dx%d", name_in(device_types, (int)t->device.device_type), t->device.device_id,
                 name_in(codes, t->dtype.code), t->dtype.bits, t->dtype.lanes);
  for (int i = 0; i < t->ndim; i++) end += sprintf(end, " %" PRId64 "/%" PRId64, t->shape[i], t->strides[i]);
  sprintf(end, "%s%s", t->data ? "" : " NULL", flags & DLPACK_FLAG_BITMASK_READ_ONLY ? " read-only" : "");
  return text;
}

const char *describe(const DLManagedTensorVersioned *t) {
  return t->version.major == DLPACK_MAJOR_VERSION ? describe_tensor(&t->dl_tensor, t->flags) : "another version";
}

const char *describe_unversioned(const DLManagedTensor *t) { return describe_tensor(&t->dl_tensor, 0); }

char *first_element(const DLManagedTensorVersioned *t) { return (char *)t->dl_tensor.data + t->dl_tensor.byte_offset; }

// Copies a matrix of floats that the CPU can touch, row by row.
void gather(const DLManagedTensorVersioned *t, float *out) {
  const DLTensor *m = &t->dl_tensor;
  for (int64_t row = 0; row < m->shape[0]; row++) {
    for (int64_t column = 0; column < m->shape[1]; column++) {
      *out++ = ((const float *)first_element(t))[row * m->strides[0] + column * m->strides[1]];
    }
  }
}

static void *call_deleter(void *t) {
  ((DLManagedTensorVersioned *)t)->deleter(t);
  return NULL;
}

void delete_on_new_thread(DLManagedTensorVersioned *t) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, call_deleter, t) || pthread_join(thread, NULL)) abort();
}

void delete_unversioned(DLManagedTensor *t) { t->deleter(t); }

// The producer, whose memory is the test's.

struct request {
  int64_t data, byte_offset, device_type, device_id, code, bits, lanes, ndim, has_strides, major, flags;
  int64_t shape[4], strides[4];
};

static atomic_long deletions;

long deleted(void) { return deletions; }

static DLTensor tensor_for(struct request *r) {
  return (DLTensor){(void *)r->data,
                    {(DLDeviceType)r->device_type, (int32_t)r->device_id},
                    (int32_t)r->ndim,
                    {(uint8_t)r->code, (uint8_t)r->bits, (uint16_t)r->lanes},
                    r->ndim ? r->shape : NULL,
                    r->has_strides ? r->strides : NULL,
                    (uint64_t)r->byte_offset};
}

// The zeros show up a consumer that still refers to the shape.
static void forget(void *tensor, struct request *r) {
  explicit_bzero(r, sizeof *r);
  free(r);
  free(tensor);
  deletions++;
}

static void forget_versioned(DLManagedTensorVersioned *t) { forget(t, t->manager_ctx); }
static void forget_unversioned(DLManagedTensor *t) { forget(t, t->manager_ctx); }

DLManagedTensorVersioned *produce(const struct request *request) {
  struct request *r = memcpy(malloc(sizeof *r), request, sizeof *r);
  DLManagedTensorVersioned *t = malloc(sizeof *t);
  *t = (DLManagedTensorVersioned){{r->major ? (uint32_t)r->major : DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                                  r,
                                  forget_versioned,
                                  (uint64_t)r->flags,
                                  tensor_for(r)};
  return t;
}

DLManagedTensor *produce_unversioned(const struct request *request) {
  struct request *r = memcpy(malloc(sizeof *r), request, sizeof *r);
  DLManagedTensor *t = malloc(sizeof *t);
  *t = (DLManagedTensor){tensor_for(r), r, forget_unversioned};
  return t;
}
