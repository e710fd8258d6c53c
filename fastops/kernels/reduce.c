// Sums in an order that depends on the shape alone.
#include "epilogue.h"
#include "long_sum.h"

enum { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_PRODUCT }; // as in fastops/_plan/reduce.py

// Each lane's sum, or in `run` its product; or there its extreme, and in `total` any NaN that it has met.
INLINE long_sum start_reducing(const int KIND) {
    return (long_sum){vzero(),
                      vset(KIND == REDUCE_SUM       ? 0
                           : KIND == REDUCE_PRODUCT ? 1
                           : KIND == REDUCE_MAX     ? -INFINITY
                                                    : INFINITY),
                      0};
}

INLINE void reduce_term(const int KIND, long_sum *s, vec term) {
    if (KIND == REDUCE_SUM) {
        add_term(s, term);
        return;
    }
    if (KIND == REDUCE_PRODUCT) {
        s->run *= term;
        return;
    }
    s->run = KIND == REDUCE_MAX ? vmax(term, s->run) : vmin(term, s->run),
    s->total = vif_nan(term, term, s->total);
}

INLINE vec reduced_lanes(const int KIND, long_sum s) {
    return KIND == REDUCE_SUM ? lane_sums(s) : vif_nan(s.total, s.total, s.run);
}

INLINE vec reduce_pair(const int KIND, vec a, vec b) {
    return KIND == REDUCE_SUM       ? a + b
           : KIND == REDUCE_PRODUCT ? a * b
                                    : vif_nan(a, a, KIND == REDUCE_MAX ? vmax(a, b) : vmin(a, b));
}

// Reduces VECTORS vectors of each row. No prefetcher follows so many rows, so it draws in those further
// right.
INLINE void reduce_columns(const int KIND, const int VECTORS, vec *total, const real *x, dim x_row, dim rows,
                           dim n) {
    long_sum sum[4];
    FOR_UNROLLED (j, VECTORS) sum[j] = start_reducing(KIND);
    for (dim i = 0; i < rows; i++) {
        FOR_UNROLLED (j, VECTORS) {
            if (VECTORS > 1 && j * VECTOR_BYTES % 64 == 0)
                __builtin_prefetch((const void *)((uintptr_t)(x + i * x_row + j * LANES) + 512), 0, 2);
            reduce_term(KIND, &sum[j], vload_n(x + i * x_row + j * LANES, n));
        }
    }
    FOR_UNROLLED (j, VECTORS) total[j] = reduced_lanes(KIND, sum[j]);
}

// y[split, j] = finish(the sum of x[i, j] over the split's rows).
KERNEL(sum_rows, {
    const real *x;
    real *y;
    dim rows, columns, x_row, row_split, column_block;
    epilogue post;
}) {
    span columns = next_block(&task, p->column_block, p->columns),
         rows = block_of(task, p->row_split, p->rows);
    const real *x = p->x + rows.start * p->x_row;
    real *y = p->y + task * p->columns;
    vec total[4];
    dim j = columns.start;
    for (; j + 4 * LANES <= columns.end; j += 4 * LANES) {
        reduce_columns(REDUCE_SUM, 4, total, x + j, p->x_row, rows.end - rows.start, LANES);
        for (dim i = 0, at = j; i < 4; i++, at += LANES)
            vstore(y + at, finish(&p->post, total[i], at, at, LANES));
    }
    FOR_VECTORS (at, n, j, columns.end) {
        reduce_columns(REDUCE_SUM, 1, total, x + at, p->x_row, rows.end - rows.start, n);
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

// (outer, length, inner) becomes (outer, splits, inner), dense. The last axis of x that is not 1 is
// contiguous.
RECORD(reduction, {
    dim kind, outer, length, inner;
    dim x_outer, x_step;
    dim outer_block, split, inner_block;
});

typedef struct {
    span outer, steps, inner;
    dim splits, split;
} reduction_task;

INLINE reduction_task open_reduction(const reduction *r, dim task) {
    reduction_task t;
    t.inner = next_block(&task, r->inner_block, r->inner);
    t.steps = next_block(&task, r->split, r->length);
    t.outer = block_of(task, r->outer_block, r->outer);
    t.splits = max_dim(ceil_div(r->length, r->split), 1), t.split = t.steps.start / r->split;
    return t;
}

INLINE real reduce_row(const int KIND, const real *x, dim length) {
    const real idle = start_reducing(KIND).run[0];
    long_sum sum = start_reducing(KIND);
    dim start = 0;
    if (length >= 8 * LANES) { // four chains, so that none waits for its last addition
        vec parts[4];
        reduce_columns(KIND, 4, parts, x, 4 * LANES, length / (4 * LANES), LANES);
        FOR_UNROLLED (j, 4) reduce_term(KIND, &sum, parts[j]);
        start = length - length % (4 * LANES);
    }
    FOR_VECTORS (j, n, start, length) reduce_term(KIND, &sum, vfirst(vload_n(x + j, n), n, idle));
    if (KIND == REDUCE_SUM) return whole_sum(sum);
    if (KIND == REDUCE_PRODUCT) {
        for (int i = 1; i < LANES; i++) sum.run[0] *= sum.run[i];
        return sum.run[0];
    }
    return (KIND == REDUCE_MAX ? vlargest(sum.run) : -vlargest(-sum.run)) + vsum(sum.total);
}

#define SHORT_ROW_VECTORS 4

// Reduces up to LANES rows. Each comes down to one vector, and transposing those joins all their lanes at
// once.
INLINE void reduce_short_rows(const int KIND, real *y, const real *x, dim x_row, dim rows, dim length) {
    const real idle = start_reducing(KIND).run[0];
    vec square[LANES];
    FOR_UNROLLED (i, LANES) square[i] = vset(idle);
    FOR_VECTORS (j, n, 0, length) {
        FOR_UNROLLED (i, LANES) {
            const vec term = vload_n(x + min_dim(i, rows - 1) * x_row + j, n);
            square[i] = reduce_pair(KIND, square[i], KIND == REDUCE_SUM ? term : vfirst(term, n, idle));
        }
    }
    vtranspose(square);
    FOR_UNROLLED (i, LANES / 2) square[i] = reduce_pair(KIND, square[i], square[i + LANES / 2]);
    FOR_UNROLLED (i, LANES / 2 - 1) square[0] = reduce_pair(KIND, square[0], square[i + 1]);
    vstore_n(y, square[0], rows);
}

INLINE void reduce_block(const int KIND, const reduction r, const real *all_x, real *all_y, dim task) {
    const reduction_task t = open_reduction(&r, task);
    const dim length = t.steps.end - t.steps.start;
    if (r.inner == 1 && r.length <= SHORT_ROW_VECTORS * LANES && t.splits == 1) {
        FOR_VECTORS (i, n, t.outer.start, t.outer.end)
            reduce_short_rows(KIND, all_y + i, all_x + i * r.x_outer, r.x_outer, n, length);
        return;
    }
    for (dim i = t.outer.start; i < t.outer.end; i++) {
        const real *x = all_x + i * r.x_outer + t.steps.start * r.x_step;
        real *y = all_y + (i * t.splits + t.split) * r.inner;
        if (r.inner == 1) {
            *y = reduce_row(KIND, x, length);
            continue;
        }
        vec total[4];
        dim j = t.inner.start;
        for (; j + 4 * LANES <= t.inner.end; j += 4 * LANES) {
            reduce_columns(KIND, 4, total, x + j, r.x_step, length, LANES);
            FOR_UNROLLED (v, 4) vstore(y + j + v * LANES, total[v]);
        }
        FOR_VECTORS (at, n, j, t.inner.end) {
            reduce_columns(KIND, 1, total, x + at, r.x_step, length, n);
            vstore_n(y + at, total[0], n);
        }
    }
}

KERNEL(reduce, {
    const real *x;
    real *y;
    reduction r;
}) {
    if (p->r.kind == REDUCE_SUM)
        reduce_block(REDUCE_SUM, p->r, p->x, p->y, task);
    else if (p->r.kind == REDUCE_MAX)
        reduce_block(REDUCE_MAX, p->r, p->x, p->y, task);
    else if (p->r.kind == REDUCE_MIN)
        reduce_block(REDUCE_MIN, p->r, p->x, p->y, task);
    else
        reduce_block(REDUCE_PRODUCT, p->r, p->x, p->y, task);
}

// Sums and products wrap around, as NumPy's do.
INLINE dim reduce_integer_run(const int KIND, const dim *x, dim step, dim count) {
    dim result = KIND == REDUCE_MAX ? INT64_MIN : KIND == REDUCE_MIN ? INT64_MAX : KIND == REDUCE_PRODUCT;
    for (dim i = 0; i < count; i++) {
        const dim value = x[i * step];
        if (KIND == REDUCE_SUM) result = (dim)((uint64_t)result + (uint64_t)value);
        if (KIND == REDUCE_PRODUCT) result = (dim)((uint64_t)result * (uint64_t)value);
        if (KIND == REDUCE_MAX) result = max_dim(result, value);
        if (KIND == REDUCE_MIN) result = min_dim(result, value);
    }
    return result;
}

INLINE dim reduce_integers_by(dim kind, const dim *x, dim step, dim count) {
    return kind == REDUCE_SUM   ? reduce_integer_run(REDUCE_SUM, x, step, count)
           : kind == REDUCE_MAX ? reduce_integer_run(REDUCE_MAX, x, step, count)
           : kind == REDUCE_MIN ? reduce_integer_run(REDUCE_MIN, x, step, count)
                                : reduce_integer_run(REDUCE_PRODUCT, x, step, count);
}

KERNEL(reduce_integers, {
    const dim *x;
    dim *y;
    reduction r;
}) {
    if (FO_REAL_BITS == 32) return;
    const reduction r = p->r;
    const reduction_task t = open_reduction(&r, task);
    for (dim i = t.outer.start; i < t.outer.end; i++) {
        for (dim j = t.inner.start; j < t.inner.end; j++) {
            const dim *x = p->x + i * r.x_outer + t.steps.start * r.x_step + j, count = length(t.steps);
            p->y[(i * t.splits + t.split) * r.inner + j] = // the compiler takes a step of 1 in vectors
                r.x_step == 1 ? reduce_integers_by(r.kind, x, 1, count)
                              : reduce_integers_by(r.kind, x, r.x_step, count);
        }
    }
}
