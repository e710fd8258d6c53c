// What every kernel source is written with.
#ifndef FASTOPS_KERNEL_H
#define FASTOPS_KERNEL_H

#include "fastops/table.h"
#include "fastops/form.h"
#include "fastops/simd/math.h"
#include "fastops/simd/elementary.h"

// Declares a struct that the planner fills in by field name. Every field is 8 bytes wide: a pointer, a
// `dim`, a double, an array of those, or another record, whose fields count as this one's. A field that is
// not given is zero. The planner checks a pointer's type against its array's dtype.
#define RECORD(name, ...)                                                                                    \
    typedef struct __VA_ARGS__ name;                                                                         \
    static const char name##_fields[] = #__VA_ARGS__

// Declares kernel `name` and its arguments `name_args`. Strides and offsets count elements.
#define KERNEL(name, ...)                                                                                    \
    RECORD(name##_args, __VA_ARGS__);                                                                        \
    static void name(const name##_args *p, dim task, void *scratch);                                         \
    static void name##_task(const void *p, int64_t task, void *scratch) { name(p, task, scratch); }          \
    static void name(const name##_args *p, dim task, void *scratch)

// For a table's list of kernels, and the table.
#define RECORD_ENTRY(name) {#name, name##_fields, sizeof(name), NULL}
#define ENTRY(name) {#name, name##_args_fields, sizeof(name##_args), name##_task}
#define TABLE_OF(kernels)                                                                                    \
    {LANES,                                                                                                  \
     WIDE_LANES,                                                                                             \
     TAKES_PAIRS,                                                                                            \
     GROUP_WORDS,                                                                                            \
     TILE_VECTORS,                                                                                           \
     {TILE_ROWS_1, TILE_ROWS_2, TILE_ROWS_3, TILE_ROWS_4},                                                   \
     sizeof kernels / sizeof *kernels,                                                                       \
     kernels}

// A pointer to these may be given any dtype of the same width: the kernel only moves them, or is told which
// it is.
typedef real item;

// For a kernel that checks users' values. It runs as one task, and after `fail` the pipeline goes no further.
RECORD(guard, {
    dim *fault; // see FO_FAULT_SLOT in stream.h
    dim number; // from 1
});

INLINE void fail(const guard *g, dim position, dim value) {
    g->fault[1] = position, g->fault[2] = value;
    __atomic_store_n(g->fault, g->number, __ATOMIC_RELAXED);
}

// Visits [start, end) a vector at a time; `n` is the number of lanes in use.
#define FOR_VECTORS(i, n, start, end)                                                                        \
    for (dim i = (start), n = 0; i < (end) && (n = min_dim((end) - i, LANES), 1); i += LANES)

INLINE dim min_dim(dim a, dim b) { return a < b ? a : b; }
INLINE dim max_dim(dim a, dim b) { return a > b ? a : b; }
INLINE dim ceil_div(dim a, dim b) { return (a + b - 1) / b; }
INLINE dim round_up(dim a, dim b) { return ceil_div(a, b) * b; }

typedef struct {
    dim start, end;
} span;

INLINE dim length(span s) { return s.end - s.start; }

// Block `index` of [0, total).
INLINE span block_of(dim index, dim block, dim total) {
    return (span){index * block, min_dim((index + 1) * block, total)};
}

// Part `index` of `parts` nearly equal parts of [0, total).
INLINE span part_of(dim index, dim parts, dim total) {
    return (span){total * index / parts, total * (index + 1) / parts};
}

// Takes the fastest-changing digit off a task number, and returns that block of [0, total).
INLINE span next_block(dim *task, dim block, dim total) {
    if (block >= total) return (span){0, total};
    dim count = ceil_div(total, block), index = *task % count;
    *task /= count;
    return block_of(index, block, total);
}

// Takes `count` items off the front of a thread's scratch, in whole cache lines.
INLINE void *carve(void **scratch, dim count, size_t size) {
    void *start = *scratch;
    *scratch = (char *)start + round_up(count * (dim)size, 64);
    return start;
}

#endif
