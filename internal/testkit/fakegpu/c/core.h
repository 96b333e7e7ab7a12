// What the fake's files share. The fake is written as CUDA; with FAKE_HIP it takes HIP's names and quirks.
// One lock guards everything: CALL takes it, and returning drops it.
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef FAKE_HIP
#include "hip_names.h"
enum { HIP = true };
#else
enum { HIP = false };
#endif
#include "api.h"

typedef CUdeviceptr addr;
typedef unsigned char byte;

enum { MAX_DEVICES = 8, JUNK = 0xA5, POISON = 0xDD };
enum { HIP_6_1 = 60100000, HIP_6_2 = 60200000, HIP_6_3 = 60300000, HIP_7_1 = 70100000 };
enum { COPY_BY_ADDRESS = 4 }; // hipMemcpyDefault
enum platform { LINUX, WINDOWS, WSL, INTEGRATED }; // as sim.Platform

// A flaw is a fault that no known driver has, planted to show that the GPU check would find it. fakegpu.go says what
// each does, in the same order.
enum flaw {
    NO_FLAW, KEEPS_MEMORY, SPILLS, WRONG_REFUSAL, SHORT_COPY, SHORT_FILL, HIDES_FAILED_CAPTURE, LATE_EVENTS, MISALIGNS,
    HASTY_POOL, CANNOT_HOLD, COPIES_PADDING,
};

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
#define LIST(type) struct { type *at; size_t count, room; }
#define APPEND(list, item) \
    do { \
        if ((list).count == (list).room) \
            (list).at = realloc((list).at, ((list).room = 2 * (list).room + 8) * sizeof *(list).at); \
        (list).at[(list).count++] = (item); \
    } while (0)
#define REMOVE(list, i) memmove((list).at + (i), (list).at + (i) + 1, (--(list).count - (i)) * sizeof *(list).at)

// call.c: what every entry point does first.

enum needs {
    NOTHING = 0,
    INIT = 1,
    CONTEXT = 2 | INIT,
    NO_CAPTURE = 4 | CONTEXT, // an "unsafe" call, which a capture on some thread can bar
    THREAD_STATE = 8 | INIT,  // nobody could recover if it failed, so only a fault that names it hits it
};
struct entry { const char *name; long calls; struct entry *next; };
struct fault { char call[64]; long countdown; CUresult code; bool sticky; };

extern struct state {
    long devices, capacity, granularity, version, init_result, no_peers, quiet, platform, flaw; // settings
    bool initialized, init_tried;
    CUresult lost;
    struct fault fault;
    struct entry *entries;
    long calls, altered_threads;
    uint64_t serial;
    LIST(char) violations;
} state;
extern __thread bool in_callback;

int lock(void);
void unlock(int *);
void sleep_unlocked(void);
CUresult enter(struct entry *, enum needs, void *out, size_t out_size);
CUresult violate(CUresult, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool all_zero(const void *, size_t);
uint64_t now(void);

#define LOCKED __attribute__((cleanup(unlock))) int locked_ = lock()
#define TRY(call) do { CUresult result_ = (call); if (result_) return result_; } while (0)
// RULE refuses what a correct caller never does. An honest failure is a plain return.
#define RULE(holds, code, ...) do { if (!(holds)) return violate(code, __VA_ARGS__); } while (0)
#define VALID(holds, ...) RULE(holds, CUDA_ERROR_INVALID_VALUE, __VA_ARGS__)
#define ENTER(needs, out, size) static struct entry entry_ = {__func__}; LOCKED; TRY(enter(&entry_, needs, out, size))
#define CALL(needs) ENTER(needs, NULL, 0)
#define CALL_OUT(needs, out) ENTER(needs, out, sizeof *(out))

// handle.c: handles, each reused as soon as it is dropped.

enum type { STREAM, EVENT, POOL, PAGE, GRAPH, EXECUTABLE, MODULE, TYPES };
extern const char *const type_names[TYPES];
void *handle_new(enum type, void *object);
void *handle_object(enum type, const void *handle);
void *handle_at(enum type, size_t index); // NULL past the end; the handle may be dead
void handle_drop(enum type, const void *handle);
long handle_count(enum type);

#define LOOK_UP(object, type, handle) \
    object = handle_object(type, (void *)(handle)); \
    RULE(handle_object(type, (void *)(handle)), CUDA_ERROR_INVALID_HANDLE, "dead or foreign %s handle %p", \
         type_names[type], (void *)(handle))

// device.c and context.c

extern struct device {
    long retained, used;
    unsigned peers; // a bit for each device whose plain memory this one may touch
    struct queue *default_queue;
    CUmemoryPool default_pool;
} devices[MAX_DEVICES];

bool is_device(int ordinal);
int *attribute(int number); // by this flavour's number; NULL if there is none
int *feature(CUdevice_attribute);
CUresult need_feature(CUdevice_attribute);
CUresult check_location(CUmemLocation);
CUresult charge(int device, size_t size);
int current_device(void); // -1 for none
CUcontext context_of(int device);
CUresult device_of(CUcontext, int *device);

// region.c: the address space.

enum kind { PLAIN, MANAGED, PINNED, REGISTERED, POOLED, MAPPED, IMPORTED, KINDS };
struct region {
    addr base;
    size_t size, extent; // what may be touched, and what is occupied
    enum kind kind;
    int device;
    unsigned flags;            // MANAGED: its attachment
    uint64_t attached;         // MANAGED: the id of the one queue that it is attached to
    byte *bytes;
    uint64_t serial;
    unsigned readers, writers; // MAPPED: a bit for each device
    struct page *page;         // MAPPED
    struct pool *pool;         // POOLED
    bool idle;                 // POOLED: freed, and kept by the pool
    struct mark *freed;        // when idle: the free's place in its stream, if it had one
    struct slot *slot;         // exported or IMPORTED
};
extern struct regions { struct region **at; size_t count, room; } regions; // sorted by address
extern struct arenas { int file; size_t size; addr device; byte *shadow, *host; struct slot *slots; } arenas;

// A span is the part of a range that lies in one region, or a range of pageable memory.
struct span { addr base; size_t size; byte *bytes; struct region *region; };

bool arenas_open(void);
void arenas_close(void);
size_t region_index(addr); // of the first region that ends after the address
struct region *region_at(addr);
bool region_overlaps(addr, size_t);
struct region *region_add(struct region);
struct region *region_place(enum kind, int device, size_t size); // NULL if the arena is full
void region_drop(struct region *);
void wipe(byte *, size_t, int advice);
bool host_visible(const struct region *);
bool is_mapped_by_os(addr, size_t);
const char *find_span(addr, size_t, struct span *); // returns what is wrong, or NULL

// order.c: what is ordered before what.

struct clock { uint64_t *at; size_t count; };
struct access { addr base; byte *bytes; size_t size; uint64_t tick; bool write; };
struct queue {
    size_t index;
    int device;
    bool blocking, destroyed, polled;
    bool stuck;                           // HIP has left it in a capture that failed
    uint64_t id, queued, finished, flush; // flush: the tick that must be reached without being asked for
    struct op *head, *tail;
    struct clock clock;
    LIST(struct access) accesses; // those that the host has not seen complete
    struct capture *capture;
    struct clock captured;
    struct queue *parent; // the member of its capture that it last waited for, unless it is the origin
    bool listed_twice;    // it has had another parent, and HIP's list of that one's children still has it
};
// A mark is a place in a queue.
struct mark { int references; struct queue *queue; uint64_t queue_id, tick, time; struct clock clock; bool polled; };
extern struct queues { struct queue **at; size_t count, room; } queues;
extern struct clock host_clock;

uint64_t clock_get(const struct clock *, const struct queue *);
void clock_set(struct clock *, const struct queue *, uint64_t);
void clock_join(struct clock *, const struct clock *);
void clock_clear(struct clock *);
void observe(const struct clock *);
void note_access(struct queue *, struct span, bool write);
void check_unused(addr, size_t);
struct mark *mark_keep(struct mark *);
void mark_drop(struct mark *);

// queue.c: work that runs late.

enum action { NOTE, COPY, FILL, KERNEL, CALLBACK, RECORD, WAIT, HOLD };
struct op {
    enum action action;
    struct op *next;
    int device;
    addr dst, src; // KERNEL, HOLD: src is the gate, or 0
    size_t size;
    uint32_t value; // FILL, KERNEL; HOLD: what the gate must reach
    bool peer;      // COPY: each side is reached from its own device
    void *staged;   // COPY: the source, if the call has already read it
    uint64_t patience, deadline; // KERNEL
    CUhostFn function;
    void *argument;
    bool started;
    atomic_bool released;  // HOLD, CALLBACK
    struct mark *mark;     // RECORD, WAIT
    struct slot *slot;     // RECORD, WAIT between processes
    uint64_t record;       // the slot's count
    uint64_t serials[2];   // captured: the allocations that dst and src meant
};

struct queue *queue_new(int device, bool blocking);
CUresult queue_of(CUstream, struct queue **);
struct op *enqueue(struct queue *, struct op);
struct mark *record(struct queue *, struct slot *);
bool advance(struct queue *, uint64_t tick);
void finish(struct queue *);
void finish_device(int device);
void flush_shared(void);

// work.c: copies, fills and kernels.

CUresult submit(struct queue *, struct op);
CUresult submit_uncaptured(struct queue *, struct op);
CUresult check_op(const struct op *);
CUresult check_peer_copy(addr dst, CUcontext to, addr src, CUcontext from, CUstream, struct queue **);
bool run_work(struct op *); // false while a kernel spins

// event.c, capture.c

struct event {
    int device;
    unsigned flags;
    struct mark *mark;
    uint64_t capture; // the id of the capture in which it was last recorded, or 0
    struct clock captured;
    struct queue *member; // where in that capture
    struct slot *slot;
    uint64_t serial, record;
    bool imported;
};
void event_drop(CUevent);
long capture_count(void);
void capture_forget(struct queue *);
CUresult check_unsafe_call(void);
CUresult spoil(struct capture *, CUresult, const char *why);
CUresult spoil_by_id(uint64_t id, CUresult, const char *why);
CUresult capture_op(struct queue *, struct op);
CUresult capture_record(struct queue *, struct event *);
CUresult capture_wait(struct queue *, struct event *);
CUresult check_implicit_capture(struct queue *);

// pool.c, vmm.c, ipc.c

void pools_trim(bool under_pressure);
void pools_sweep(void);
bool pool_reaches(const struct pool *, int device);
CUmemoryPool pool_handle(const struct pool *);
void pool_take_back(struct region *, struct mark *freed);
void pool_forget(struct region *);
CUresult check_grants(const CUmemAccessDesc *, size_t count, int owner);
unsigned with_bit(unsigned bits, int device, bool set);
bool in_or_near_reservation(addr);
long reservation_count(void);
long rdma_page_count(void);
void vmm_close(void);

// A slot is the state of an exported allocation or event, in memory that importers share.
enum { SLOTS = 4096 };
struct slot { _Atomic uint64_t serial, recorded, completed; atomic_int opens, importer; };
struct slot *slot_new(uint64_t serial); // NULL if none is free
void unexport(struct region *);
void unimport(struct region *);

// control.c: what the Go package calls.

long fake_set(const char *name, long value);
long fake_get(const char *name, long argument);
long fake_set_attribute(long number, long value);
long fake_calls(const char *name);
void fake_fail(const char *call, long nth, long code, long sticky);
struct op *fake_hold(CUstream);
void fake_release(struct op *);
void fake_run(void);
long fake_take_violations(char *text, long room);
long fake_leaks(char *text, long room);
void fake_close(void);
