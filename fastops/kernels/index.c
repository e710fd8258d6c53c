// Rows of a table, chosen by integers that are known only at run time.
#include "pack.h"

// Counts negative indices from the end. The kernels below read only its result, so never out of bounds.
KERNEL(check_indices, {
    const dim *x;
    dim *y;
    dim size, block, least, limit;
    guard check;
}) {
    const span s = block_of(task, p->block, p->size);
    const dim *x = p->x, least = p->least, limit = p->limit;
    dim *y = p->y, any_outside = 0;
    for (dim i = s.start; i < s.end; i++) {
        const dim index = x[i];
        any_outside |= (index < least) | (index >= limit);
        y[i] = index < 0 ? (dim)((uint64_t)index + (uint64_t)limit) : index;
    }
    for (dim i = 0; any_outside && i < s.end; i++) { // from the start, so that all tasks report the same
        if (x[i] < least || x[i] >= limit) fail(&p->check, i, x[i]), any_outside = 0;
    }
}

// The places of the first `count` elements that are not zero. If there are fewer, zeros follow. In the first
// round each task counts those of its block, and in the second it lists them.
KERNEL(nonzero, {
    const real *x;
    dim *y, *counts;
    dim size, block, count;
}) {
    const dim tasks = ceil_div(p->size, p->block), part = task % tasks;
    const span s = block_of(part, p->block, p->size);
    const real *x = p->x;
    dim found = 0;
    if (task < tasks) {
        for (dim i = s.start; i < s.end; i++) found += x[i] != 0;
        p->counts[part] = found;
        return;
    }
    for (dim earlier = 0; earlier < part; earlier++) found += p->counts[earlier];
    const dim end = min_dim(found + p->counts[part], p->count);
    dim *restrict y = p->y;
    FOR_VECTORS (i, n, s.start, s.end) {
        real values[LANES];
        uint8_t lanes[LANES] = {0};
        const dim more = min_dim(vlist_nonzeros(values, lanes, vload_n(x + i, n), 0), end - found);
        if (found + LANES <= end)
            for (int j = 0; j < LANES; j++) y[found + j] = i + lanes[j];
        else
            for (dim j = 0; j < more; j++) y[found + j] = i + lanes[j];
        found += max_dim(more, 0);
    }
    while (found < (part == tasks - 1 ? p->count : end)) y[found++] = 0;
}

// Lists the distinct indices other than -1 in `rows`, and then -1s. `places` has each index's place in
// that list, or -1.
KERNEL(distinct_rows, {
    const dim *indices;
    dim *rows, *places;
    dim count, bits; // the scratch is a hash table of 2^bits places, at most half of them taken
}) {
    const dim mask = ((dim)1 << p->bits) - 1;
    dim *table = scratch, found = 0;
    for (dim i = 0; i <= mask; i++) table[i] = -1;
    for (dim i = 0; i < p->count; i++) {
        const dim index = p->indices[i];
        dim at = (dim)((uint64_t)index * 0x9e3779b97f4a7c15 >> (64 - p->bits)); // 2^64 over the golden ratio
        while (table[at] >= 0 && p->rows[table[at]] != index) at = (at + 1) & mask;
        if (table[at] < 0 && index >= 0) p->rows[table[at] = found++] = index;
        p->places[i] = table[at];
    }
    while (found < p->count) p->rows[found++] = -1;
}

// Tables are (tables, rows, columns), and what is taken from them (tables, count, columns).
RECORD(lookup, {
    const item *x;
    item *y;
    const dim *indices;
    dim tables, rows, columns, count, block;
});

#define TAKE_AHEAD_BYTES 2048 // rows in any order are beyond the hardware's prefetcher

// A task takes a block of the result's rows.
KERNEL(take, { lookup l; }) {
    const lookup l = p->l;
    const span s = block_of(task, l.block, l.tables * l.count);
    const dim ahead = min_dim(ceil_div(TAKE_AHEAD_BYTES / sizeof(real), l.columns), 16);
    for (dim row = s.start, table = row / l.count, i = row % l.count; row < s.end; row++) {
        const real *rows = l.x + table * l.rows * l.columns, *from = rows + l.indices[i] * l.columns;
        if (l.columns == 1) {
            l.y[row] = *from;
        } else {
            const real *later = rows + l.indices[min_dim(i + ahead, l.count - 1)] * l.columns;
            FOR_VECTORS (j, n, 0, l.columns)
                __builtin_prefetch(later + j), vstore_n(l.y + row * l.columns + j, vload_n(from + j, n), n);
        }
        if (++i == l.count) i = 0, table++;
    }
}

// A task sorts a stretch of the indices by the block of rows that they fall in, and keeps their order within
// each.
KERNEL(sort_by_block, {
    const dim *indices;
    dim *order;  // positions among the indices
    dim *starts; // (stretches, blocks + 1): where each block's positions begin in `order`
    dim count, stretch, block, blocks;
}) {
    const span s = block_of(task, p->stretch, p->count);
    const double per_row = 1 / (double)p->block;
    dim *starts = p->starts + task * (p->blocks + 1), *next = starts + 1;
#define BLOCK_OF(i) (dim)(((double)max_dim(p->indices[i], 0) + 0.5) * per_row)
    for (dim j = 0; j < p->blocks; j++) next[j] = 0;
    for (dim i = s.start; i < s.end; i++) next[BLOCK_OF(i)]++;
    for (dim j = 0, sum = starts[0] = s.start; j < p->blocks; j++) sum += next[j], next[j] = sum - next[j];
    for (dim i = s.start; i < s.end; i++) p->order[next[BLOCK_OF(i)]++] = i;
#undef BLOCK_OF
}

// With `lost`, the sum carries its rounding error along.
INLINE void add_row(real *y, real *lost, const real *x, dim columns) {
    if (columns == 1) { // a partial vector could not be forwarded to the next load
        const real before = *y, term = lost ? *x + *lost : *x, error = term - ((before + term) - before);
        if (lost) *lost = isfinite(error) ? error : 0;
        *y = before + term;
        return;
    }
    FOR_VECTORS (j, n, 0, columns) {
        const vec before = vload_n(y + j, n);
        vec term = vload_n(x + j, n);
        if (lost) {
            term += vload_n(lost + j, n);
            const vec error = term - ((before + term) - before);
            vstore_n(lost + j, vselect(vless(vabs(error), vset(INFINITY)), error, vzero()), n);
        }
        vstore_n(y + j, before + term, n);
    }
}

// In `scatter_add`: each position i among the indices whose row the task owns.
#define FOR_OWN_INDICES(i, row)                                                                              \
    for (dim stretch = 0; stretch < p->stretches; stretch++)                                                 \
        for (dim first = stretch * (blocks + 1) + block, at = p->order ? p->starts[first] : 0,               \
                 end = p->order ? p->starts[first + 1] : l.count, i, row;                                    \
             at < end; at++)                                                                                 \
            if (i = p->order ? p->order[at] : at, row = l.indices[i],                                        \
                row >= rows.start && row < rows.end && row != p->ignored)

// The gradient of `take`. A task owns a block of rows of some tables, and adds to them in the indices' order,
// so the bits do not follow the threads.
KERNEL(scatter_add, {
    lookup l;
    real *lost;                // like y, or absent
    const dim *order, *starts; // of `sort_by_block`; without them it scans all indices
    dim stretches, table_block;
    dim ignored; // an index that is passed over, like -1
}) {
    const lookup l = p->l;
    const dim blocks = ceil_div(l.rows, l.block), block = task % blocks;
    const span rows = block_of(block, l.block, l.rows),
               tables = block_of(task / blocks, p->table_block, l.tables);
    const int clears_all =
        length(rows) * blocks <= l.count; // of `lost`; else only the rows that are added to
    for (dim table = tables.start; table < tables.end; table++) {
        const real *x = l.x + table * l.count * l.columns;
        real *y = l.y + table * l.rows * l.columns, *lost = p->lost ? p->lost + (y - l.y) : NULL;
        zero_run(y + rows.start * l.columns, length(rows) * l.columns);
        if (lost && clears_all) zero_run(lost + rows.start * l.columns, length(rows) * l.columns);
        if (lost && !clears_all) {
            FOR_OWN_INDICES (i, row) zero_run(lost + row * l.columns, l.columns);
        }
        FOR_OWN_INDICES (i, row)
            add_row(y + row * l.columns, lost ? lost + row * l.columns : NULL, x + i * l.columns, l.columns);
    }
}

typedef dim __attribute__((may_alias)) integer_item;

// `scatter_add` for many single numbers and a short table. A task sums a split of the indices in a table of
// its own, and the scratch carries the rounding errors of that along.
KERNEL(bin_sums, {
    const item *x;
    item *y; // (splits, rows)
    const dim *indices;
    dim rows, count, split, x_step, ignored, is_integer;
}) {
    const span s = block_of(task, p->split, p->count);
    const dim *indices = p->indices, step = p->x_step, ignored = p->ignored;
    const item *x = p->x;
    item *restrict y = p->y + task * p->rows, *restrict lost = scratch;
    zero_run(y, p->rows), zero_run(lost, p->rows);
    if (FO_REAL_BITS == 64 && p->is_integer) {
        for (dim i = s.start; i < s.end; i++) {
            integer_item *sum = (integer_item *)y + indices[i];
            *sum = (dim)((uint64_t)*sum + (uint64_t)((const integer_item *)x)[i * step]);
        }
        return;
    }
    for (dim i = s.start; i < s.end; i++) {
        const dim row = indices[i];
        if (row < 0 || row == ignored) continue;
        const real before = y[row], term = x[i * step], sum = before + term, taken = sum - before;
        y[row] = sum, lost[row] += (before - (sum - taken)) + (term - taken);
    }
    for (dim row = 0; row < p->rows; row++) y[row] += isfinite(lost[row]) ? lost[row] : 0;
}

enum { SCATTER_SET, SCATTER_ADD, SCATTER_MAX, SCATTER_MIN }; // as in fastops/_ops/writes.py

INLINE void combine_row(const int KIND, const int INTEGERS, item *restrict y, const item *restrict x,
                        dim columns) {
    for (dim j = 0; j < columns; j++) {
        if (INTEGERS) {
            const dim a = ((integer_item *)y)[j], b = ((const integer_item *)x)[j];
            ((integer_item *)y)[j] = KIND == SCATTER_ADD   ? (dim)((uint64_t)a + (uint64_t)b)
                                     : KIND == SCATTER_MAX ? max_dim(a, b)
                                                           : min_dim(a, b);
        } else {
            const real a = y[j], b = x[j]; // a new extreme is rare, and without a store no load has to wait
            if (KIND == SCATTER_SET || (!(KIND == SCATTER_MAX ? b <= a : b >= a) && a == a)) y[j] = b;
        }
    }
}

INLINE void scatter_block(const int KIND, const int INTEGERS, const lookup l, span tables, span rows) {
    for (dim table = tables.start; table < tables.end; table++) {
        const item *x = l.x + table * l.count * l.columns;
        item *y = l.y + table * l.rows * l.columns;
        for (dim i = 0; i < l.count; i++) {
            const dim row = l.indices[i];
            if (row < rows.start || row >= rows.end) continue;
            if (l.columns == 1)
                combine_row(KIND, INTEGERS, y + row, x + i, 1);
            else
                combine_row(KIND, INTEGERS, y + row * l.columns, x + i * l.columns, l.columns);
        }
    }
}

// Combines the rows of x into y at the indices, in their order. Floats are added by `scatter_add` instead.
KERNEL(scatter, {
    lookup l;
    dim table_block, kind, is_integer;
}) {
    const span rows = next_block(&task, p->l.block, p->l.rows),
               tables = block_of(task, p->table_block, p->l.tables);
    if (p->kind == SCATTER_SET)
        scatter_block(SCATTER_SET, 0, p->l, tables, rows);
    else if (FO_REAL_BITS == 64 && p->is_integer)
        scatter_block((int)p->kind, 1, p->l, tables, rows);
    else if (p->kind == SCATTER_MAX)
        scatter_block(SCATTER_MAX, 0, p->l, tables, rows);
    else
        scatter_block(SCATTER_MIN, 0, p->l, tables, rows);
}
