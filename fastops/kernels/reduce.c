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

INLINE double sum_in_lanes(const int SQUARES, const real *x, span s) {
    double lane[32] = {0}, sum = 0;
    dim i = s.start;
    for (; i + 32 <= s.end; i += 32) {
        for (int j = 0; j < 32; j++) lane[j] += SQUARES ? (double)x[i + j] * x[i + j] : x[i + j];
    }
    for (; i < s.end; i++) sum += SQUARES ? (double)x[i] * x[i] : x[i];
    for (int j = 0; j < 32; j++) sum += lane[j];
    return sum;
}

// Of x or of its squares. In double, so that large float32 losses and gradients do not overflow.
// fastops/_plan/reduce.py knows of the 32 lanes.
KERNEL(sum_in_double, {
    const real *x;
    double *partials;
    dim size, block, squares;
}) {
    span s = block_of(task, p->block, p->size);
    p->partials[task] = p->squares ? sum_in_lanes(1, p->x, s) : sum_in_lanes(0, p->x, s);
}

enum { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN }; // as in fastops/_plan/reduce.py

// (outer, length, inner) becomes (outer, slabs, inner), dense. The last axis of x that is not 1 is
// contiguous.
RECORD(reduction, {
    dim kind, outer, length, inner;
    dim x_outer, x_step;
    dim outer_block, slab, inner_block;
});

typedef struct {
    span outer, steps, inner;
    dim slabs, slab;
} reduction_task;

INLINE reduction_task open_reduction(const reduction *r, dim task) {
    reduction_task t;
    t.inner = next_block(&task, r->inner_block, r->inner);
    t.steps = next_block(&task, r->slab, r->length);
    t.outer = block_of(task, r->outer_block, r->outer);
    t.slabs = max_dim(ceil_div(r->length, r->slab), 1), t.slab = t.steps.start / r->slab;
    return t;
}

// Each lane's sum or largest value over `count` vectors. All have `lanes` lanes, but the last has `last`.
// The smallest value is found as the largest of -x.
INLINE vec reduce_vectors(dim kind, const real *x, dim step, dim count, dim lanes, dim last) {
    if (kind == REDUCE_SUM) {
        long_sum sum = empty_sum();
        for (dim i = 0; i < count; i++) add_term(&sum, vload_n(x + i * step, i + 1 < count ? lanes : last));
        return lane_sums(sum);
    }
    vec top = vset(-INFINITY), nan = vzero();
    for (dim i = 0; i < count; i++) {
        const dim n = i + 1 < count ? lanes : last;
        const vec value = vfirst(vload_n(x + i * step, n) * vset(kind == REDUCE_MIN ? -1 : 1), n, -INFINITY);
        top = vmax(value, top), nan = vif_nan(value, value, nan);
    }
    return vif_nan(nan, nan, top);
}

KERNEL(reduce, {
    const real *x;
    real *y;
    reduction r;
}) {
    const reduction r = p->r;
    const reduction_task t = open_reduction(&r, task);
    const dim length = t.steps.end - t.steps.start, vectors = ceil_div(length, LANES);
    const real sign = r.kind == REDUCE_MIN ? -1 : 1;
    for (dim i = t.outer.start; i < t.outer.end; i++) {
        const real *x = p->x + i * r.x_outer + t.steps.start * r.x_step;
        real *y = p->y + (i * t.slabs + t.slab) * r.inner;
        if (r.inner == 1) {
            const vec lanes =
                reduce_vectors(r.kind, x, LANES, vectors, LANES, length - (vectors - 1) * LANES);
            const real nan = r.kind == REDUCE_SUM ? 0 : vsum(vif_nan(lanes, lanes, vzero()));
            *y = r.kind == REDUCE_SUM ? vsum(lanes) : sign * vlargest(lanes) + nan;
            continue;
        }
        FOR_VECTORS (j, n, t.inner.start, t.inner.end)
            vstore_n(y + j, reduce_vectors(r.kind, x + j, r.x_step, length, n, n) * vset(sign), n);
    }
}

KERNEL(reduce_integers, {
    const dim *x;
    dim *y;
    reduction r;
}) {
    const reduction r = p->r;
    const reduction_task t = open_reduction(&r, task);
    for (dim i = t.outer.start; i < t.outer.end; i++) {
        for (dim j = t.inner.start; j < t.inner.end; j++) {
            dim result = r.kind == REDUCE_SUM ? 0 : r.kind == REDUCE_MAX ? INT64_MIN : INT64_MAX;
            for (dim step = t.steps.start; step < t.steps.end; step++) {
                const dim value = p->x[i * r.x_outer + step * r.x_step + j];
                result = r.kind == REDUCE_SUM   ? (dim)((uint64_t)result + (uint64_t)value)
                         : r.kind == REDUCE_MAX ? max_dim(result, value)
                                                : min_dim(result, value);
            }
            p->y[(i * t.slabs + t.slab) * r.inner + j] = result;
        }
    }
}
