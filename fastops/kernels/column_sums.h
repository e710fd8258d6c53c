// The sums that a normalisation takes down `count` columns of a matrix whose rows are `channels` apart.
#ifndef FASTOPS_COLUMN_SUMS_H
#define FASTOPS_COLUMN_SUMS_H

#include "fastops/kernel.h"

#define NORM_RUN 32 // rows that are summed in one go, from L1; as in fastops/_ops/batch_norm.py

// A run's vectors lie a row apart, which the hardware's prefetcher does not follow. This draws in the next
// run's.
INLINE vec load_ahead(const real *x, dim channels, dim n) {
    __builtin_prefetch((const void *)((uintptr_t)x + NORM_RUN * (uintptr_t)channels * sizeof(real)), 0, 2);
    return vload_n(x, n);
}

// Chan's rule for joining the moments of `rows` more to those of `before`.
INLINE void join_moments(real *means, real *squares, vec mean, vec total, dim before, dim rows, dim n) {
    if (before) {
        const vec share = vset((real)rows / (real)(before + rows)), gap = mean - vload_n(means, n);
        mean = vfma(gap, share, vload_n(means, n));
        total += vfma(gap * gap, share * vset((real)before), vload_n(squares, n));
    }
    vstore_n(means, mean, n), vstore_n(squares, total, n);
}

INLINE void add_run_moments(const real *x, dim channels, dim rows, vec origin, real *means, real *squares,
                            dim before, dim n) {
    vec sum[4] = {vzero(), vzero(), vzero(), vzero()}, square[4] = {vzero(), vzero(), vzero(), vzero()};
    dim i = 0;
    for (; i + 4 <= rows; i += 4)
        FOR_UNROLLED (u, 4) sum[u] += load_ahead(x + (i + u) * channels, channels, n) - origin;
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
    join_moments(means, squares, mean, (square[0] + square[1]) + (square[2] + square[3]), before, rows, n);
}

// The rows' mean, measured from the matrix's first row, and their summed squares about that mean.
static void column_moments(const real *x, span rows, dim channels, dim count, real *means, real *squares) {
    for (dim row = rows.start; row < rows.end; row += NORM_RUN) {
        FOR_VECTORS (c, n, 0, count) {
            const real *run = x + row * channels + c;
            if (n == LANES && row + NORM_RUN <= rows.end)
                add_run_moments(run, channels, NORM_RUN, vload(x + c), means + c, squares + c,
                                row - rows.start, LANES);
            else
                add_run_moments(run, channels, min_dim(NORM_RUN, rows.end - row), vload_n(x + c, n),
                                means + c, squares + c, row - rows.start, n);
        }
    }
}

// Adds the rows' sum of dy to `plain`, and that of dy * (x - mean) * inverse to `along`.
static void add_grad_sums(const real *x, const real *dy, span rows, dim channels, dim count,
                          const real *means, const real *inverses, real *plain, real *along) {
    for (dim row = rows.start; row < rows.end; row += NORM_RUN) {
        const dim end = min_dim(row + NORM_RUN, rows.end) * channels;
        FOR_VECTORS (c, n, 0, count) {
            const vec mean = vload_n(means + c, n);
            vec sum = vzero(), weighted = vzero();
            for (dim at = row * channels + c; at < end; at += channels) {
                const vec gradient = load_ahead(dy + at, channels, n);
                sum += gradient, weighted += gradient * (load_ahead(x + at, channels, n) - mean);
            }
            vstore_n(plain + c, vload_n(plain + c, n) + sum, n);
            vstore_n(along + c, vfma(weighted, vload_n(inverses + c, n), vload_n(along + c, n)), n);
        }
    }
}

#endif
