// What batch normalisation does to one vector, for the kernels that apply it.
#ifndef FASTOPS_BATCH_NORM_H
#define FASTOPS_BATCH_NORM_H

#include "fastops/kernel.h"

// `moments` is (3, channels): the mean, 1 / the standard deviation, and that times the weight.
enum { MOMENT_MEAN, MOMENT_INVERSE, MOMENT_SCALE };

// `sums` is the total of batch_norm_grad_sums. Without it the statistics were constants.
RECORD(normalising, { const real *moments, *sums; });

// For n channels from c on or, if n is 0, for channel c in every lane.
INLINE vec by_channel(const real *table, dim row, dim channels, dim c, dim n) {
    return n ? vload_n(table + row * channels + c, n) : vset(table[row * channels + c]);
}

INLINE vec normalise(const real *moments, vec x, dim channels, dim c, dim n) {
    return (x - by_channel(moments, MOMENT_MEAN, channels, c, n)) *
           by_channel(moments, MOMENT_SCALE, channels, c, n);
}

// `share` is -1 / the number of rows.
INLINE vec normalise_grad(const normalising *norm, vec share, vec dy, vec x, dim channels, dim c, dim n) {
    if (norm->sums) {
        const vec normal = (x - by_channel(norm->moments, MOMENT_MEAN, channels, c, n)) *
                           by_channel(norm->moments, MOMENT_INVERSE, channels, c, n);
        dy = vfma(vfma(normal, by_channel(norm->sums, 1, channels, c, n),
                       by_channel(norm->sums, 0, channels, c, n)),
                  share, dy);
    }
    return dy * by_channel(norm->moments, MOMENT_SCALE, channels, c, n);
}

#endif
