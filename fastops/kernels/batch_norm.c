// Batch normalisation of a (rows, channels) matrix: channels-last images have a row for each pixel. With
// `plane`, the memory is (images, channels, plane) instead, and a row is still a pixel.
#include "batch_norm.h"
#include "column_sums.h"
#include "epilogue.h"
#include "long_sum.h"

#define PLANE_RUN 1024 // NORM_RUN within a plane

// A task sums one split of rows into partials[split], which is (2, channels).
RECORD(norm_splits, {
    const real *x;
    real *partials;
    dim rows, channels, plane, row_split;
});

// The rows from `row` on that lie together in each plane, and in *at their offset in the first.
INLINE dim plane_run(dim row, dim end, dim channels, dim plane, dim *at) {
    *at = row / plane * channels * plane + row % plane;
    return min_dim(min_dim(end - row, plane - row % plane), PLANE_RUN);
}

// The sum over a run of (x - origin - mean) or of its square, times `other` if given.
INLINE real sum_of_gaps(const int SQUARE, const real *x, const real *other, dim count, real origin,
                        real mean) {
    vec sum[4] = {vzero(), vzero(), vzero(), vzero()};
    for (dim start = 0; start < count; start += 4 * LANES) {
        FOR_UNROLLED (u, 4) {
            const dim i = start + u * LANES, n = count - i;
            if (n <= 0) continue;
            const vec gap = vfirst(vload_n(x + i, n) - vset(origin) - vset(mean), n, 0);
            sum[u] = SQUARE || other ? vfma(gap, SQUARE ? gap : vload_n(other + i, n), sum[u]) : sum[u] + gap;
        }
    }
    return vsum((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

// The split's mean, measured from the matrix's first row, and its summed squares about that mean. Neither
// cancels when the values lie far from zero.
KERNEL(batch_norm_sums, { norm_splits s; }) {
    const norm_splits s = p->s;
    real *means = s.partials + 2 * task * s.channels, *squares = means + s.channels;
    span rows = block_of(task, s.row_split, s.rows);
    for (dim row = rows.start, at, count; s.plane && row < rows.end; row += count) {
        count = plane_run(row, rows.end, s.channels, s.plane, &at);
        for (dim c = 0; c < s.channels; c++, at += s.plane) {
            const real origin = s.x[c * s.plane],
                       mean = sum_of_gaps(0, s.x + at, NULL, count, origin, 0) / (real)count;
            const real total = sum_of_gaps(1, s.x + at, NULL, count, origin, mean);
            join_moments(means + c, squares + c, vset(mean), vset(total), row - rows.start, count, 1);
        }
    }
    if (!s.plane) column_moments(s.x, rows, s.channels, s.channels, means, squares);
}

// Joins the splits and updates the running statistics or, with no partials, reads the running statistics.
KERNEL(batch_norm_moments, {
    norm_splits s;
    const real *weight;
    real *moments, *running_mean, *running_var;
    dim *batches;         // absent unless the running statistics can be updated
    double eps, momentum; // a negative momentum stands for the plain average of all batches
}) {
    const norm_splits s = p->s;
    const int tracks = s.partials && p->batches;
    const double momentum = !tracks ? 0 : p->momentum < 0 ? 1 / (double)(*p->batches + 1) : p->momentum;
    if (tracks) ++*p->batches;
    FOR_VECTORS (c, n, 0, s.channels) {
        vec mean = vzero(), variance = vzero();
        if (p->running_mean)
            mean = vload_n(p->running_mean + c, n), variance = vload_n(p->running_var + c, n);
        if (s.partials) {
            const vec kept_mean = mean * vset((real)(1 - momentum)),
                      kept_variance = variance * vset((real)(1 - momentum));
            long_sum means = empty_sum(), squares = empty_sum();
            for (dim row = 0, split = 0; row < s.rows; row += s.row_split, split++) {
                const vec share = vset((real)min_dim(s.row_split, s.rows - row) / (real)s.rows);
                add_product(&means, vload_n(s.partials + 2 * split * s.channels + c, n), share);
            }
            mean = lane_sums(means);
            for (dim row = 0, split = 0; row < s.rows; row += s.row_split, split++) {
                const real *partial = s.partials + 2 * split * s.channels + c;
                const vec gap = vload_n(partial, n) - mean;
                add_term(&squares, vfma(gap * gap, vset((real)min_dim(s.row_split, s.rows - row)),
                                        vload_n(partial + s.channels, n)));
            }
            variance = vfinite_or_nan(lane_sums(squares));
            real origins[LANES];
            for (dim lane = 0; lane < n; lane++) origins[lane] = s.x[(c + lane) * max_dim(s.plane, 1)];
            mean += vload_n(origins, n);
            if (tracks) {
                vstore_n(p->running_mean + c, vfma(mean, vset((real)momentum), kept_mean), n);
                vstore_n(p->running_var + c,
                         vfma(variance, vset((real)(momentum / (double)(s.rows - 1))), kept_variance), n);
            }
            variance /= vset((real)s.rows);
        }
        const vec inverse = vset(1) / vsqrt(variance + vset((real)p->eps));
        vstore_n(p->moments + MOMENT_MEAN * s.channels + c, mean, n);
        vstore_n(p->moments + MOMENT_INVERSE * s.channels + c, inverse, n);
        vstore_n(p->moments + MOMENT_SCALE * s.channels + c, inverse * vload_n(p->weight + c, n), n);
    }
}

// y = finish((x - mean) * scale), with the layer's bias as the epilogue's. With dy, y is the gradient for x.
RECORD(norm_pass, {
    const real *x, *dy;
    real *y;
    dim rows, channels, plane, block; // a task's rows, or its planes
    normalising norm;
    epilogue post;
});

// n lanes at `at`, whose channels are as `by_channel` takes c and `lanes`.
INLINE void pass_vector(const int GRAD, const norm_pass *q, const real *bias, vec share, dim at, dim n, dim c,
                        dim lanes) {
    const vec x = vload_n(q->x + at, n);
    const vec value =
        GRAD ? normalise_grad(&q->norm, share, vload_n(q->dy + at, n), x, q->channels, c, lanes)
             : normalise(q->norm.moments, x, q->channels, c, lanes) + by_channel(bias, 0, 0, c, lanes);
    vstore_n(q->y + at, finish(&q->post, value, at, 0, n), n);
}

INLINE void pass_block(const int GRAD, norm_pass q, dim task) {
    const real *bias = q.post.bias;
    const vec share = vset(-1 / (real)q.rows);
    const dim size = q.plane ? q.plane : q.channels;
    const span runs = block_of(task, q.block, q.rows * q.channels / size);
    q.post.bias = NULL;
    for (dim run = runs.start, channel = run % q.channels; run < runs.end; run++) {
        dim i = 0;
        if (q.plane) {
            FOR_VECTORS (j, n, 0, size) pass_vector(GRAD, &q, bias, share, run * size + j, n, channel, 0);
            channel = channel + 1 < q.channels ? channel + 1 : 0;
            continue;
        }
        for (; i + LANES <= size; i += LANES)
            pass_vector(GRAD, &q, bias, share, run * size + i, LANES, i, LANES);
        if (i < size) pass_vector(GRAD, &q, bias, share, run * size + i, size % LANES, i, size % LANES);
    }
}

KERNEL(batch_norm, { norm_pass pass; }) { pass_block(0, p->pass, task); }
KERNEL(batch_norm_grad, { norm_pass pass; }) { pass_block(1, p->pass, task); }

// The split's parts of the bias's gradient, sum(dy), and of the weight's, sum(dy * normalised x).
KERNEL(batch_norm_grad_sums, {
    norm_splits s;
    const real *dy, *moments;
}) {
    const norm_splits s = p->s;
    real *dbias = s.partials + 2 * task * s.channels, *dweight = dbias + s.channels;
    span rows = block_of(task, s.row_split, s.rows);
    memset(dbias, 0, 2 * (size_t)s.channels * sizeof(real));
    for (dim row = rows.start, at, count; s.plane && row < rows.end; row += count) {
        count = plane_run(row, rows.end, s.channels, s.plane, &at);
        for (dim c = 0; c < s.channels; c++, at += s.plane) {
            dweight[c] +=
                sum_of_gaps(0, s.x + at, p->dy + at, count, p->moments[MOMENT_MEAN * s.channels + c], 0) *
                p->moments[MOMENT_INVERSE * s.channels + c];
            dbias[c] += sum_of_gaps(0, p->dy + at, NULL, count, 0, 0);
        }
    }
    if (!s.plane)
        add_grad_sums(s.x, p->dy, rows, s.channels, s.channels, p->moments + MOMENT_MEAN * s.channels,
                      p->moments + MOMENT_INVERSE * s.channels, dbias, dweight);
}
