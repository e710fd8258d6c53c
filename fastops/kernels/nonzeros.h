// Lists the elements of a product's A that are not zero, for sparse.h.
#ifndef FASTOPS_NONZEROS_H
#define FASTOPS_NONZEROS_H

#include "tile.h"

// fastops/_plan/sparse.py sizes the room from these.
#define LONGEST_STRETCH (3072 / VECTOR_BYTES)
#define SHORTEST_STRETCH 16 // on average
#define LINE_ELEMENTS (LINE_BYTES / (dim)sizeof(real))

// Some neighbouring steps, and what each row has there.
typedef struct {
    dim first, count; // counted like `a_steps`
    real *values;
    uint8_t *steps;  // of each value, counted from `first`
    int32_t *starts; // of each row's values, and then the end of the last
} stretch_list;

typedef struct {
    stretch_list *stretches;
    dim count;
} nonzeros;

INLINE void fetch_past(const real *base, dim offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset * sizeof(real)), 0, 2);
}

// How many of the offsets, from the first on, lie side by side.
INLINE dim neighbours(const dim *offsets, dim most) {
    dim count = 1;
    while (count < most && offsets[count] == offsets[0] + count) count++;
    return count;
}

// The share of A that is not zero, going by a sample of its first run. Dense data ends that early.
static double sample_density(const product *p) {
    enum { GLANCE = 12, SAMPLE = 96 };
    uint32_t down = 1u << 31, across = 1u << 31; // fractions of 2^32, whose steps spread the points evenly
    int taken = 0, zeros = 0;
    for (; taken < (zeros ? SAMPLE : GLANCE); taken++, down += 0xc13fa9a9u, across += 0x91e10da6u)
        zeros += p->a[p->a_rows[down * p->rows >> 32] + p->a_steps[across * p->depth >> 32]] == 0;
    return 1 - (double)zeros / taken;
}

// Cuts each run into stretches. With `along_steps`, a stretch's elements are neighbours in A. Fails if the
// stretches are so short that the room would not hold them.
static int cut_stretches(nonzeros *z, const product *p, dim longest, int along_steps, void *room) {
    const dim most = p->depth * (p->more_runs + 1) / SHORTEST_STRETCH + 1;
    z->stretches = carve(&room, most, sizeof(stretch_list)), z->count = 0;
    for (dim run = 0; run <= p->more_runs; run++) {
        for (dim k = run * (p->depth + p->run_gap), end = k + p->depth; k < end;) {
            const dim steps = along_steps ? neighbours(p->a_steps + k, end - k) : end - k, stop = k + steps,
                      each = round_up(ceil_div(steps, ceil_div(steps, longest)), LANES);
            for (; k < stop; k = min_dim(k + each, stop)) {
                if (z->count == most) return 0;
                stretch_list *s = z->stretches + z->count++;
                s->first = k, s->count = min_dim(each, stop - k);
                s->values = carve(&room, p->rows * s->count + LANES, sizeof(real));
                s->steps = carve(&room, p->rows * s->count + LANES, 1);
                s->starts = carve(&room, p->rows + 1, sizeof(int32_t)), s->starts[0] = 0;
            }
        }
    }
    return 1;
}

INLINE void list_row(const stretch_list *s, dim row, const real *from) {
    real *values = s->values;
    uint8_t *steps = s->steps;
    const dim count = s->count;
    dim at = s->starts[row], k = 0;
    for (; k + LANES <= count; k += LANES) at += vlist_nonzeros(values + at, steps + at, vload(from + k), k);
    if (k < count) at += vlist_nonzeros(values + at, steps + at, vload_part(from + k, count - k), k);
    s->starts[row + 1] = (int32_t)at;
}

// Transposes up to a cache line of rows that are neighbours in A, and lists those.
static void list_transposed(const stretch_list *s, const product *p, dim row, dim rows) {
    real copy[LINE_ELEMENTS][LONGEST_STRETCH] __attribute__((aligned(LINE_BYTES)));
    const real *from = p->a + p->a_rows[row];
    const dim *steps = p->a_steps + s->first;
    FOR_VECTORS (k, n, 0, s->count) {
        for (dim j = 0; j < n; j++) fetch_past(from + steps[k + j], 2 * LINE_ELEMENTS);
        FOR_VECTORS (first, height, 0, rows) {
            vec square[LANES];
            if (n == LANES && height == LANES) {
                FOR_UNROLLED (j, LANES) square[j] = vload(from + first + steps[k + j]);
            } else {
                FOR_UNROLLED (j, LANES)
                    square[j] = j < n ? vload_n(from + first + steps[k + j], height) : vzero();
            }
            vtranspose(square);
            FOR_UNROLLED (i, LANES) vstore(copy[first + i] + k, square[i]);
        }
    }
    for (dim i = 0; i < rows; i++) list_row(s, row + i, copy[i]);
}

INLINE int lies_along_steps(const product *p) { return p->depth < 2 || neighbours(p->a_steps, 2) == 2; }

// Reads A in the order in which it lies. Returns whether it could be listed.
static int list_nonzeros(nonzeros *z, const product *p, dim longest, void *room) {
    const int along_steps = lies_along_steps(p);
    if (!along_steps && neighbours(p->a_rows, min_dim(p->rows, 2)) < min_dim(p->rows, 2)) return 0;
    if (!cut_stretches(z, p, longest, along_steps, room)) return 0;
    const stretch_list *end = z->stretches + z->count;
    const dim rows_ahead = ceil_div(8, z->count); // A is often in another core's cache
    for (dim row = 0; along_steps && row < p->rows; row++) {
        const dim ahead = p->a_rows[min_dim(row + rows_ahead, p->rows - 1)] - p->a_rows[row];
        for (const stretch_list *s = z->stretches; s < end; s++) {
            const real *from = p->a + p->a_rows[row] + p->a_steps[s->first];
            for (dim k = 0; k < s->count; k += LINE_ELEMENTS) fetch_past(from, ahead + k);
            list_row(s, row, from);
        }
    }
    for (const stretch_list *s = z->stretches; !along_steps && s < end; s++) {
        for (dim row = 0, rows; row < p->rows; row += rows)
            list_transposed(s, p, row,
                            rows = neighbours(p->a_rows + row, min_dim(p->rows - row, LINE_ELEMENTS)));
    }
    return 1;
}

INLINE dim count_zeros(const nonzeros *z, span rows) {
    dim count = 0;
    for (const stretch_list *s = z->stretches; s < z->stretches + z->count; s++)
        count += length(rows) * s->count - (s->starts[rows.end] - s->starts[rows.start]);
    return count;
}

#endif
