// Rows of a table, chosen by integers that are known only at run time.
#include "pack.h"

// Counts negative indices from the end. The kernels below read only its result, so never out of bounds.
KERNEL(check_indices, {
    const dim *x;
    dim *y;
    dim size, least, limit;
    guard check;
}) {
    for (dim i = 0; i < p->size; i++) {
        const dim index = p->x[i];
        if (index < p->least || index >= p->limit) {
            fail(&p->check, i, index);
            return;
        }
        p->y[i] = index < 0 ? index + p->limit : index;
    }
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
    for (dim table = tables.start; table < tables.end; table++) {
        real *y = l.y + table * l.rows * l.columns, *lost = p->lost ? p->lost + (y - l.y) : NULL;
        zero_run(y + rows.start * l.columns, length(rows) * l.columns);
        for (int adds = !lost; adds < 2; adds++) { // first it clears what it needs of `lost`
            for (dim stretch = 0; stretch < p->stretches; stretch++) {
                const dim *starts =
                    p->order ? p->starts + stretch * (blocks + 1) + block : (dim[]){0, l.count};
                for (dim at = starts[0]; at < starts[1]; at++) {
                    const dim i = p->order ? p->order[at] : at, row = l.indices[i], place = row * l.columns;
                    if (row < rows.start || row >= rows.end || row == p->ignored) continue;
                    if (adds)
                        add_row(y + place, lost ? lost + place : NULL,
                                l.x + (table * l.count + i) * l.columns, l.columns);
                    else
                        zero_run(lost + place, l.columns);
                }
            }
        }
    }
}
