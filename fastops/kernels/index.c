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

// The gradient of `take`. A task owns a block of the tables' rows and adds to them in the indices' order, so
// the bits do not follow the threads. With `lost`, which is like y, each sum carries its rounding error
// along.
KERNEL(scatter_add, {
    lookup l;
    real *lost;
    dim ignored; // an index that is passed over
}) {
    const lookup l = p->l;
    const span s = block_of(task, l.block, l.tables * l.rows);
    zero_run(l.y + s.start * l.columns, (s.end - s.start) * l.columns);
    for (dim table = s.start / l.rows; table * l.rows < s.end; table++) {
        for (dim i = 0; p->lost && i < l.count; i++) {
            const dim row = table * l.rows + l.indices[i];
            if (row >= s.start && row < s.end) zero_run(p->lost + row * l.columns, l.columns);
        }
        for (dim i = 0; i < l.count; i++) {
            const dim row = table * l.rows + l.indices[i], at = row * l.columns;
            if (row < s.start || row >= s.end || l.indices[i] == p->ignored) continue;
            FOR_VECTORS (j, n, 0, l.columns) {
                const vec before = vload_n(l.y + at + j, n);
                vec term = vload_n(l.x + (table * l.count + i) * l.columns + j, n);
                if (p->lost) {
                    term += vload_n(p->lost + at + j, n);
                    const vec lost = term - ((before + term) - before);
                    vstore_n(p->lost + at + j, vselect(vless(vabs(lost), vset(INFINITY)), lost, vzero()), n);
                }
                vstore_n(l.y + at + j, before + term, n);
            }
        }
    }
}
