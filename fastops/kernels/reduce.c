// Sums in an order that depends on the shape alone.
#include "epilogue.h"
#include "long_sum.h"

INLINE void sum_columns(const int VECTORS, vec *total, const real *x, dim x_row, dim rows, dim n) {
    long_sum sum[4];
    FOR_UNROLLED (j, VECTORS) sum[j] = empty_sum();
    for (dim i = 0; i < rows; i++) {
        FOR_UNROLLED (j, VECTORS) add_term(&sum[j], vload_n(x + i * x_row + j * LANES, n));
    }
    FOR_UNROLLED (j, VECTORS) total[j] = lane_sums(sum[j]);
}

// y[slab, j] = finish(the sum of x[i, j] over the slab's rows).
KERNEL(sum_rows, {
    const real *x;
    real *y;
    dim rows, columns, x_row, row_slab, column_block;
    epilogue post;
}) {
    span columns = next_block(&task, p->column_block, p->columns),
         rows = block_of(task, p->row_slab, p->rows);
    const real *x = p->x + rows.start * p->x_row;
    real *y = p->y + task * p->columns;
    vec total[4];
    dim j = columns.start;
    for (; j + 4 * LANES <= columns.end; j += 4 * LANES) {
        sum_columns(4, total, x + j, p->x_row, rows.end - rows.start, LANES);
        for (dim i = 0, at = j; i < 4; i++, at += LANES)
            vstore(y + at, finish(&p->post, total[i], at, at, LANES));
    }
    FOR_VECTORS (at, n, j, columns.end) {
        sum_columns(1, total, x + at, p->x_row, rows.end - rows.start, n);
        vstore_n(y + at, finish(&p->post, total[0], at, at, n), n);
    }
}

// total[0] = scale * the sum of the partial results.
KERNEL(sum_partials, {
    const real *partials;
    real *total;
    dim count;
    double scale;
}) {
    long_sum sum = empty_sum();
    FOR_VECTORS (i, n, 0, p->count) add_term(&sum, vload_n(p->partials + i, n));
    *p->total = (real)(whole_sum(sum) * p->scale);
}

// In double, so that the squares of large float32 gradients do not overflow. fastops/optimizers.py knows of
// the 32 lanes.
KERNEL(sum_squares, {
    const real *x;
    double *partials;
    dim size, block;
}) {
    span s = block_of(task, p->block, p->size);
    double lane[32] = {0}, sum = 0;
    dim i = s.start;
    for (; i + 32 <= s.end; i += 32) {
        for (int j = 0; j < 32; j++) lane[j] += (double)p->x[i + j] * p->x[i + j];
    }
    for (; i < s.end; i++) sum += (double)p->x[i] * p->x[i];
    for (int j = 0; j < 32; j++) sum += lane[j];
    p->partials[task] = sum;
}
