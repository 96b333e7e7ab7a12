// Handles. Each is wider than 32 bits, so that truncation shows, and names its type, so that a mix-up does.
#include "core.h"

const char *const type_names[TYPES] = {"stream", "event", "pool", "page", "graph", "executable graph", "module"};

static struct table {
    LIST(void *) objects;
    size_t first_free;
    long live;
} tables[TYPES];

static uintptr_t first_handle(enum type type) { return (uintptr_t)(0xFA00 + type) << 32; }
static size_t index_of(enum type type, const void *handle) { return (uintptr_t)handle - first_handle(type); }

void *handle_at(enum type type, size_t index) {
    return index < tables[type].objects.count ? (void *)(first_handle(type) + index) : NULL;
}

void *handle_new(enum type type, void *object) {
    struct table *table = &tables[type];
    while (table->first_free < table->objects.count && table->objects.at[table->first_free]) table->first_free++;
    if (table->first_free == table->objects.count) APPEND(table->objects, NULL);
    table->objects.at[table->first_free] = object;
    table->live++;
    return handle_at(type, table->first_free);
}

void *handle_object(enum type type, const void *handle) {
    size_t index = index_of(type, handle);
    return index < tables[type].objects.count ? tables[type].objects.at[index] : NULL;
}

void handle_drop(enum type type, const void *handle) {
    struct table *table = &tables[type];
    size_t index = index_of(type, handle);
    table->objects.at[index] = NULL;
    table->first_free = MIN(table->first_free, index);
    table->live--;
}

long handle_count(enum type type) { return tables[type].live; }
