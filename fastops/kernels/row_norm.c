// Normalisations within a row: LayerNorm and RMSNorm over a sample's features, LRN over a pixel's channels.
#include "long_sum.h"
#include "pack.h"

#define ROW_RUN (64 * LANES) // elements that are summed in `real` before they are added in double

// The mean over a row of x - origin, or of its square.
INLINE real row_mean(const int SQUARE, const real *x, dim columns, real origin) {
    double total = 0;
    for (dim start = 0; start < columns; start += ROW_RUN) {
        vec sum = vzero();
        FOR_VECTORS (j, n, start, min_dim(start + ROW_RUN, columns)) {
            vec gap = vfirst(vload_n(x + j, n) - vset(origin), n, 0);
            sum += SQUARE ? gap * gap : gap;
        }
        total += vsum(sum);
    }
    return (real)(total / (double)columns);
}

// With an addend it normalises x + addend, which it leaves in `sum`. That may be y.
KERNEL(layer_norm, {
    const real *x, *addend, *weight, *bias;
    real *sum;
    real *y, *moments;                  // (rows, 2): the mean and 1 / the standard deviation
    dim rows, columns, block, together; // rows that take each pass in turn, as in `softmax`
    dim centred;                        // else the mean is taken to be 0
    double eps;
}) {
    layer_norm_args q = *p;
    if (q.addend) q.x = q.sum;
    span rows = block_of(task, q.block, q.rows);
    for (dim first = rows.start; first < rows.end; first += q.together) {
        const dim end = min_dim(first + q.together, rows.end);
        if (q.addend) {
            FOR_VECTORS (j, n, first * q.columns, end * q.columns)
                vstore_n(q.sum + j, vload_n(p->x + j, n) + vload_n(q.addend + j, n), n);
        }
        for (dim i = first; i < end; i++) {
            const real *x = q.x + i * q.columns;
            q.moments[2 * i] = q.centred ? x[0] + row_mean(0, x, q.columns, x[0]) : 0;
        }
        for (dim i = first; i < end; i++)
            q.moments[2 * i + 1] = row_mean(1, q.x + i * q.columns, q.columns, q.moments[2 * i]);
        for (dim i = first; i < end; i++)
            q.moments[2 * i + 1] = inverse_deviation(q.moments[2 * i + 1], q.eps);
        for (dim i = first; i < end; i++) {
            const vec mean = vset(q.moments[2 * i]), inverse = vset(q.moments[2 * i + 1]);
            FOR_VECTORS (j, n, 0, q.columns) {
                const vec normal = (vload_n(q.x + i * q.columns + j, n) - mean) * inverse;
                vstore_n(q.y + i * q.columns + j,
                         vfma(normal, vload_n(q.weight + j, n), vload_n(q.bias + j, n)), n);
            }
        }
    }
}

// dx, and partials[task] = (2, columns): its rows' parts of the bias's and the weight's gradient. Either may
// be absent.
KERNEL(layer_norm_grad, {
    const real *x, *dy, *weight, *moments;
    real *dx, *partials;
    dim rows, columns, block, centred;
}) {
    const layer_norm_grad_args q = *p;
    const dim padded = round_up(q.columns, LANES);
    real *sums = q.partials ? scratch : NULL; // in whole vectors: a load must wait long for a masked store
    if (sums) zero_run(sums, 2 * padded);
    span rows = block_of(task, q.block, q.rows);
    for (dim i = rows.start; i < rows.end; i++) {
        const real *x = q.x + i * q.columns, *dy = q.dy + i * q.columns;
        const vec mean = vset(q.moments[2 * i]), inverse = vset(q.moments[2 * i + 1]);
        long_sum plain_sum = empty_sum(), along_sum = empty_sum();
        FOR_VECTORS (j, n, 0, q.columns) {
            vec normal = vfirst((vload_n(x + j, n) - mean) * inverse, n, 0), d = vload_n(dy + j, n),
                g = d * vload_n(q.weight + j, n);
            add_term(&plain_sum, g), add_product(&along_sum, g, normal);
            if (!sums) continue;
            vstore(sums + j, vload(sums + j) + d);
            vstore(sums + padded + j, vfma(d, normal, vload(sums + padded + j)));
        }
        if (!q.dx) continue;
        const vec plain = vset(q.centred ? whole_sum(plain_sum) / (real)q.columns : 0),
                  along = vset(whole_sum(along_sum) / (real)q.columns);
        FOR_VECTORS (j, n, 0, q.columns) {
            vec g = vload_n(dy + j, n) * vload_n(q.weight + j, n),
                normal = (vload_n(x + j, n) - mean) * inverse;
            vstore_n(q.dx + i * q.columns + j, (g - vfma(normal, along, plain)) * inverse, n);
        }
    }
    if (sums) copy_matrix(q.partials + 2 * task * q.columns, q.columns, sums, padded, 1, 2, q.columns, 0);
}

INLINE vec window_sum(const real *first, dim size) {
    long_sum sum = empty_sum();
    for (dim i = 0; i < size; i++) add_term(&sum, vload(first + i));
    return lane_sums(sum);
}

// base^-beta. Nearly every network has a beta of 3/4, which takes only two roots.
INLINE vec inverse_power(vec base, double beta) {
    if (beta != 0.75) return beta == 0 ? vset(1) : vexp_whole(vlog(base) * vset((real)-beta));
    const vec root = vsqrt(base);
    return vset(1) / (root * vsqrt(root));
}

// y = x * (k + gain * the sum of x^2 over channels [c - before, c + after])^-beta. With dy, y is the gradient
// for x.
KERNEL(lrn, {
    const real *x, *dy;
    real *y;
    dim rows, columns, block, before, after;
    double gain, beta, k;
}) {
    const lrn_args q = *p;
    const dim size = q.before + q.after + 1, padded = round_up(q.columns, LANES) + size;
    real *squares = carve(&scratch, padded, sizeof(real)), *pulls = scratch; // each between zeros
    zero_run(squares, padded), zero_run(pulls, padded);
    span rows = block_of(task, q.block, q.rows);
    for (dim row = rows.start * q.columns; row < rows.end * q.columns; row += q.columns) {
        const real *x = q.x + row;
        real *y = q.y + row;
        FOR_VECTORS (c, n, 0, q.columns)
            vstore(squares + q.before + c, vload_n(x + c, n) * vload_n(x + c, n));
        FOR_VECTORS (c, n, 0, q.columns) {
            const vec base = vfma(window_sum(squares + c, size), vset((real)q.gain), vset((real)q.k));
            const vec factor = inverse_power(base, q.beta);
            const vec direct = vload_n(q.dy ? q.dy + row + c : x + c, n) * factor;
            vstore_n(y + c, direct, n);
            if (q.dy) vstore(pulls + q.after + c, vfirst(direct * vload_n(x + c, n) / base, n, 0));
        }
        if (!q.dy) continue;
        FOR_VECTORS (c, n, 0, q.columns) {
            const vec pull = window_sum(pulls + c, size) * vset((real)(-2 * q.gain * q.beta));
            vstore_n(y + c, vfma(vload_n(x + c, n), pull, vload_n(y + c, n)), n);
        }
    }
}
