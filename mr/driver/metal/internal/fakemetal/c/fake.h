// A strict stand-in for libobjc, Foundation and Metal. Misuse that would abort or hang a real process is noted as a
// violation instead. One lock guards everything.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Classes are bits, so that a method can belong to several.
enum {
	STRING_CLASS = 1 << 0, PROCESS_CLASS = 1 << 1, PROCESS = 1 << 2, STRING = 1 << 3, ERROR = 1 << 4,
	DEVICE = 1 << 5, BUFFER = 1 << 6, QUEUE = 1 << 7, COMMANDS = 1 << 8, BLIT = 1 << 9, COMPUTE = 1 << 10,
	EVENT = 1 << 11, LIBRARY = 1 << 12, FUNCTION = 1 << 13, PIPELINE = 1 << 14, ARRAY = 1 << 15,
	ANY = (1 << 16) - 1,
};

enum { NOT_ENQUEUED = 0, COMMITTED = 2, COMPLETED = 4, FAILED = 5 };
enum { MAX_ARGUMENTS = 3 };

// A buffer longer than SPARSE costs little memory, because commands reach only samples of it. See package fakemetal.
enum { SPARSE = 1 << 30, SAMPLED_BYTES = 4096, SAMPLED_THREADS = 16 };

typedef uintptr_t word;
typedef struct object object;

typedef struct command {
	enum { COPY, FILL, DISPATCH, SIGNAL, WAIT, HOLD } kind;
	object *objects[MAX_ARGUMENTS]; // retained as long as the command buffer lives
	word offsets[MAX_ARGUMENTS], size, value;
	word bytes[16]; // what setBytes copied
	void *kernel;
	struct command *next;
} command;

struct object {
	int class, references;
	object *parent;      // retained: a command buffer's queue, an encoder's command buffer
	char *data;          // a string's text, a buffer's memory
	word length, value;  // value is a buffer's options, an event's value, an error's code, a queue's taken slots
	void *kernel;        // of a function or a pipeline
	command *arguments;  // of a compute encoder
	object *items[2];    // retained: an array's elements

	// Of a command buffer.
	int status, polls;
	command *first, *last, *next;
	object *encoder, *older;
	double end_time;
};

typedef struct { int classes; const char *name; word (*call)(object *self, va_list *args); int calls, fail_in; } method;
typedef struct { word width, height, depth; } triple;

// The order is that of fakemetal.Setting.
enum {
	RECOMMENDED, MAX_BUFFER, FOREIGN_BYTES, UNIFIED, OS_MAJOR, OS_MINOR, NO_DEVICE, FAIL_COMMANDS, CONTENTS_SKEW,
	NO_DEFAULT, LOW_POWER_GPUS, SETTINGS,
};

#define INTERNAL __attribute__((visibility("hidden")))
#define METHOD(name) static word name(object *self, va_list *args)
#define ARG() va_arg(*args, word)

INTERNAL extern pthread_mutex_t lock;
INTERNAL extern word settings[SETTINGS], allocated;
INTERNAL extern method device_methods[], command_methods[];

INTERNAL word violate(const char *format, ...) __attribute__((format(printf, 1, 2)));
INTERNAL object *create(int class);
INTERNAL object *expect(word id, int classes);
INTERNAL object *retain(object *o);
INTERNAL void release(object *o);
INTERNAL word autorelease(object *o);
INTERNAL word string(const char *text);
INTERNAL word error(word code, const char *text);
INTERNAL void destroy_buffer(object *o);
INTERNAL void destroy_commands(object *o);
