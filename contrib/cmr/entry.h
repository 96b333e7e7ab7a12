// What entry.c and entry.go share. Users include gpumr.h.
#include "gpumr.h"

#define GPUMR_MESSAGE_SIZE 2048

gpumr_allocator gpumr_make_allocator(uintptr_t ctx, int kind);
