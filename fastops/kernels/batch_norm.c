// Batch normalisation of a (rows, channels) matrix: channels-last images have a row for each pixel.
#include "epilogue.h"
#include "long_sum.h"

// `moments` is (3, channels): the mean, 1 / the standard deviation, and that times the weight.
enum { MOMENT_MEAN, MOMENT_INVERSE, MOMENT_SCALE };

#define NORM_RUN 32 // rows that are summed in one go, from L1; as in fastops/_ops/batch_norm.py

// A task sums one slab of rows into partials[slab], which is (2, channels).
RECORD(norm_slabs, {
    const real *x;
    real *partials;
    dim rows, channels, row_slab;
});

INLINE void add_run_moments(const real *x, dim channels, dim rows, vec origin, real *means, real *squares,
                            dim before, dim n) {
    vec sum[4] = {vzero(), vzero(), vzero(), vzero()}, square[4] = {vzero(), vzero(), vzero(), vzero()};
    dim i = 0;
    for (; i + 4 <= rows; i += 4)
        FOR_UNROLLED (u, 4) sum[u] += vload_n(x + (i + u) * channels, n) - origin;
    for (; i < rows; i++) sum[0] += vload_n(x + i * channels, n) - origin;
    const vec mean = ((sum[0] + sum[1]) + (sum[2] + sum[3])) * vset(1 / (real)rows);
    for (i = 0; i + 4 <= rows; i += 4) {
        FOR_UNROLLED (u, 4) {
            vec gap = vload_n(x + (i + u) * channels, n) - origin - mean;
            square[u] = vfma(gap, gap, square[u]);
        }
    }
    for (; i < rows; i++) {
        vec gap = vload_n(x + i * channels, n) - origin - mean;
        square[0] = vfma(gap, gap, square[0]);
    }
    vec total = (square[0] + square[1]) + (square[2] + square[3]), merged = mean;
    if (before) { // Chan's rule for joining two samples
        const vec share = vset((real)rows / (real)(before + rows)), gap = mean - vload_n(means, n);
        merged = vfma(gap, share, vload_n(means, n));
        total += vfma(gap * gap, share * vset((real)before), vload_n(squares, n));
    }
    vstore_n(means, merged, n), vstore_n(squares, total, n);
}

// The slab's mean, measured from the matrix's first row, and its summed squares about that mean. Neither
// cancels when the values lie far from zero.
KERNEL(batch_norm_sums, { norm_slabs s; }) {
    const norm_slabs s = p->s;
    real *means = s.partials + 2 * task * s.channels, *squares = means + s.channels;
    span rows = block_of(task, s.row_slab, s.rows);
    for (dim row = rows.start; row < rows.end; row += NORM_RUN) {
        FOR_VECTORS (c, n, 0, s.channels) {
            const real *x = s.x + row * s.channels + c;
            if (n == LANES && row + NORM_RUN <= rows.end)
                add_run_moments(x, s.channels, NORM_RUN, vload(s.x + c), means + c, squares + c,
                                row - rows.start, LANES);
            else
                add_run_moments(x, s.channels, min_dim(NORM_RUN, rows.end - row), vload_n(s.x + c, n),
                                means + c, squares + c, row - rows.start, n);
        }
    }
}

// Joins the slabs and updates the running statistics or, with no partials, reads the running statistics.
KERNEL(batch_norm_moments, {
    norm_slabs s;
    const real *weight;
    real *running_mean, *running_var, *moments;
    dim *batches;
    double eps, momentum; // a negative momentum stands for the plain average of all batches
}) {
    const norm_slabs s = p->s;
    const double momentum = !s.partials ? 0 : p->momentum < 0 ? 1 / (double)(*p->batches + 1) : p->momentum;
    if (s.partials) ++*p->batches;
    FOR_VECTORS (c, n, 0, s.channels) {
        vec mean = vload_n(p->running_mean + c, n), variance = vload_n(p->running_var + c, n);
        if (s.partials) {
            const vec kept_mean = mean * vset((real)(1 - momentum)),
                      kept_variance = variance * vset((real)(1 - momentum));
            long_sum means = empty_sum(), squares = empty_sum();
            for (dim row = 0, slab = 0; row < s.rows; row += s.row_slab, slab++) {
                const vec share = vset((real)min_dim(s.row_slab, s.rows - row) / (real)s.rows);
                add_product(&means, vload_n(s.partials + 2 * slab * s.channels + c, n), share);
            }
            mean = lane_sums(means);
            for (dim row = 0, slab = 0; row < s.rows; row += s.row_slab, slab++) {
                const real *partial = s.partials + 2 * slab * s.channels + c;
                const vec gap = vload_n(partial, n) - mean;
                add_term(&squares, vfma(gap * gap, vset((real)min_dim(s.row_slab, s.rows - row)),
                                        vload_n(partial + s.channels, n)));
            }
            variance = lane_sums(squares);
            mean += vload_n(s.x + c, n);
            vstore_n(p->running_mean + c, vfma(mean, vset((real)momentum), kept_mean), n);
            vstore_n(p->running_var + c,
                     vfma(variance, vset((real)(momentum / (double)(s.rows - 1))), kept_variance), n);
            variance /= vset((real)s.rows);
        }
        const vec inverse = vset(1) / vsqrt(variance + vset((real)p->eps));
        vstore_n(p->moments + MOMENT_MEAN * s.channels + c, mean, n);
        vstore_n(p->moments + MOMENT_INVERSE * s.channels + c, inverse, n);
        vstore_n(p->moments + MOMENT_SCALE * s.channels + c, inverse * vload_n(p->weight + c, n), n);
    }
}

// y = finish((x - mean) * scale); the layer's bias is the epilogue's.
KERNEL(batch_norm, {
    const real *x, *moments;
    real *y;
    dim rows, channels, row_block;
    epilogue post;
}) {
    const batch_norm_args q = *p;
    const real *mean = q.moments + MOMENT_MEAN * q.channels, *scale = q.moments + MOMENT_SCALE * q.channels;
    span rows = block_of(task, q.row_block, q.rows);
    for (dim row = rows.start * q.channels; row < rows.end * q.channels; row += q.channels) {
        FOR_VECTORS (c, n, 0, q.channels) {
            vec value = (vload_n(q.x + row + c, n) - vload_n(mean + c, n)) * vload_n(scale + c, n);
            vstore_n(q.y + row + c, finish(&q.post, value, row + c, c, n), n);
        }
    }
}

// The slab's parts of the bias's gradient, sum(dy), and of the weight's, sum(dy * normalised x).
KERNEL(batch_norm_grad_sums, {
    norm_slabs s;
    const real *dy, *moments;
}) {
    const norm_slabs s = p->s;
    real *dbias = s.partials + 2 * task * s.channels, *dweight = dbias + s.channels;
    span rows = block_of(task, s.row_slab, s.rows);
    memset(dbias, 0, 2 * (size_t)s.channels * sizeof(real));
    for (dim row = rows.start; row < rows.end; row += NORM_RUN) {
        const dim end = min_dim(row + NORM_RUN, rows.end) * s.channels;
        FOR_VECTORS (c, n, 0, s.channels) {
            const vec mean = vload_n(p->moments + MOMENT_MEAN * s.channels + c, n);
            vec sum = vzero(), weighted = vzero();
            for (dim at = row * s.channels + c; at < end; at += s.channels) {
                const vec dy = vload_n(p->dy + at, n);
                sum += dy, weighted += dy * (vload_n(s.x + at, n) - mean);
            }
            vstore_n(dbias + c, vload_n(dbias + c, n) + sum, n);
            vstore_n(dweight + c,
                     vfma(weighted, vload_n(p->moments + MOMENT_INVERSE * s.channels + c, n),
                          vload_n(dweight + c, n)),
                     n);
        }
    }
}

// `sums` is the total of batch_norm_grad_sums. Without it the statistics were constants, and dx = dy * scale.
KERNEL(batch_norm_grad, {
    const real *x, *dy, *moments, *sums;
    real *dx;
    dim rows, channels, row_block;
    epilogue post;
}) {
    const batch_norm_grad_args q = *p;
    const real *mean = q.moments + MOMENT_MEAN * q.channels, *scale = q.moments + MOMENT_SCALE * q.channels;
    const real *inverse = q.moments + MOMENT_INVERSE * q.channels;
    const vec share = vset(-1 / (real)q.rows);
    span rows = block_of(task, q.row_block, q.rows);
    for (dim row = rows.start * q.channels; row < rows.end * q.channels; row += q.channels) {
        FOR_VECTORS (c, n, 0, q.channels) {
            vec value = vload_n(q.dy + row + c, n);
            if (q.sums) {
                vec normal = (vload_n(q.x + row + c, n) - vload_n(mean + c, n)) * vload_n(inverse + c, n);
                value = vfma(vfma(normal, vload_n(q.sums + q.channels + c, n), vload_n(q.sums + c, n)), share,
                             value);
            }
            vstore_n(q.dx + row + c, finish(&q.post, value * vload_n(scale + c, n), row + c, c, n), n);
        }
    }
}
