// Ragged batches: their offsets, their rows' places, and pooling.
// All sequences' rows lie back to back, and sequence i has those from offsets[i] to offsets[i + 1].
#include "long_sum.h"

// Other kernels read only its result, so never out of bounds. A fault's position is that of the offset, or -1
// for a last one that misses the rows.
KERNEL(check_offsets, {
    const dim *x;
    dim *y;
    dim sequences, rows;
    guard check;
}) {
    for (dim i = 0; i <= p->sequences; i++) {
        const dim offset = p->y[i] = p->x[i];
        if (i ? offset < p->y[i - 1] : offset != 0) {
            fail(&p->check, i, offset);
            return;
        }
    }
    if (p->y[p->sequences] != p->rows) fail(&p->check, -1, p->y[p->sequences]);
}

// Each row's place in its sequence, and the number of that sequence. Either may be absent.
KERNEL(sequence_places, {
    const dim *offsets;
    dim *positions, *owners;
    dim sequences;
}) {
    for (dim i = 0; i < p->sequences; i++) {
        for (dim row = p->offsets[i]; row < p->offsets[i + 1]; row++) {
            if (p->positions) p->positions[row] = row - p->offsets[i];
            if (p->owners) p->owners[row] = i;
        }
    }
}

enum { POOL_SUM, POOL_MEAN, POOL_MAX, POOL_FIRST }; // as in fastops/_ops/sequences.py

// N vectors of columns, of which the last has n lanes.
INLINE void pool_columns(const int N, real *y, const real *x, dim rows, dim columns, dim n, dim mode) {
    long_sum sums[BUNCH];
    vec result[BUNCH];
    EACH((sums[v] = empty_sum(), result[v] = rows ? vload_n(x + v * LANES, n) : vzero()));
    for (dim i = 0; mode != POOL_FIRST && i < rows; i++, x += columns) {
        FOR_UNROLLED (v, N) {
            const vec value = vload_n(x + v * LANES, n);
            if (mode == POOL_MAX)
                result[v] = vif_nan(result[v], result[v], vmax(result[v], value));
            else
                add_term(sums + v, value);
        }
    }
    if (mode == POOL_SUM || mode == POOL_MEAN)
        EACH(result[v] = lane_sums(sums[v]) / vset(mode == POOL_MEAN && rows ? (real)rows : 1));
    EACH(vstore_n(y + v * LANES, result[v], n));
}

// (rows, columns) give (sequences, columns), with zeros for an empty sequence.
KERNEL(sequence_pool, {
    const real *x;
    real *y;
    const dim *offsets;
    dim sequences, columns, block, mode;
}) {
    const dim columns = p->columns;
    const span own = block_of(task, p->block, p->sequences);
    for (dim i = own.start; i < own.end; i++) {
        const dim rows = p->offsets[i + 1] - p->offsets[i];
        const real *x = p->x + p->offsets[i] * columns;
        real *y = p->y + i * columns;
        dim start = 0;
        for (; start + BUNCH * LANES <= columns; start += BUNCH * LANES)
            pool_columns(BUNCH, y + start, x + start, rows, columns, LANES, p->mode);
        FOR_VECTORS (j, n, start, columns) pool_columns(1, y + j, x + j, rows, columns, n, p->mode);
    }
}
