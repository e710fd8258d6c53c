// Draws the operands of the next block into L2 a few lines at a time, while this block is multiplied.
#ifndef FASTOPS_LOOKAHEAD_H
#define FASTOPS_LOOKAHEAD_H

#include "fastops/kernel.h"

#define LINE_BYTES 64
#define LOOKAHEAD_STEPS 32 // of a tile's loop, between two turns

// Addresses are integers, because the next block need not exist: a prefetch never faults.
typedef struct {
    uintptr_t next, row_end;
    dim row_bytes, stride, rows;
} lookahead_region;

typedef struct {
    lookahead_region regions[4]; // a stack
    dim count, lines, lines_per_turn;
} lookahead;

// Adds a (rows, columns) matrix, `offset` elements from `base`, if one of its strides is 1. The last added
// comes first.
INLINE void look_at(lookahead *l, const real *base, dim offset, dim rows, dim row_stride, dim columns,
                    dim column_stride) {
    if (rows <= 0 || columns <= 0 || (column_stride != 1 && row_stride != 1)) return;
    dim length = columns;
    if (column_stride != 1) length = rows, rows = columns, row_stride = column_stride;
    if (row_stride == length) length *= rows, rows = 1;
    const uintptr_t start = (uintptr_t)base + (uintptr_t)offset * sizeof(real);
    const dim bytes = length * (dim)sizeof(real) + (dim)(start % LINE_BYTES),
              first = (dim)(start - start % LINE_BYTES);
    l->regions[l->count++] =
        (lookahead_region){first, first + bytes, bytes, row_stride * (dim)sizeof(real), rows};
    l->lines += rows * ceil_div(bytes, LINE_BYTES);
}

// Spreads the lines over tiles that make so many steps in all.
INLINE void pace_lookahead(lookahead *l, dim steps) {
    l->lines_per_turn = min_dim(l->lines * LOOKAHEAD_STEPS / (steps + 1) + 1, 2 * LOOKAHEAD_STEPS);
}

INLINE void take_turn(lookahead *l) {
    lookahead_region *r = l->regions + l->count - 1;
    uintptr_t line = r->next;
    for (dim left = l->lines_per_turn; left > 0; left--) {
        __builtin_prefetch((const void *)line, 0, 2);
        if ((line += LINE_BYTES) < r->row_end) continue;
        if (--r->rows == 0) {
            l->count--;
            return;
        }
        r->row_end += r->stride, line = r->row_end - r->row_bytes;
    }
    r->next = line;
}

#endif
