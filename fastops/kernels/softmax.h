// The terms of a softmax along one contiguous row.
#ifndef FASTOPS_SOFTMAX_H
#define FASTOPS_SOFTMAX_H

#include "long_sum.h"

// A row's exponentials sum to 1 + rest. The largest one's 1 is kept apart, since it would swallow a tiny
// rest.
typedef struct {
    real largest, rest;
} softmax_terms;

// x - largest, and 0 where both are +infinity.
INLINE vec below(vec x, vec largest) { return vselect(vless_equal(vset(INFINITY), x), vzero(), x - largest); }

// log(1 + x) for x >= 0. The C library's log1p is slower.
INLINE real log_of_one_plus(real x) {
    const real sum = 1 + x;
    return BY_DTYPE(logf, log)(sum) + (x - (sum - 1)) / sum;
}

// The limit of a row that holds +infinity.
NOINLINE softmax_terms exponentiate_infinite(real *y, const real *x, dim columns) {
    dim not_below = 0;
    for (dim j = 0; j < columns; j++) y[j] = x[j] == INFINITY, not_below += !(x[j] < INFINITY);
    return (softmax_terms){INFINITY, not_below == 1 ? 0 : NAN};
}

INLINE real row_largest(const real *x, dim columns) {
    const int N = BUNCH;
    vec top[BUNCH];
    EACH(top[v] = vset(-INFINITY));
    dim start = 0;
    for (; start + N * LANES <= columns; start += N * LANES)
        EACH(top[v] = vmax(vload(x + start + v * LANES), top[v]));
    FOR_VECTORS (j, n, start, columns) top[0] = vmax(vfirst(vload_n(x + j, n), n, -INFINITY), top[0]);
    return vlargest(vmax(vmax(top[0], top[1]), vmax(top[2], top[3])));
}

// The exponentials so far in each lane: the `most`, and the sum of the others.
typedef struct {
    long_sum others;
    vec most;
} exponentials;

INLINE void add_exponential(exponentials *sum, vec e) {
    add_term(&sum->others, vmin(sum->most, e));
    sum->most = vmax(sum->most, e);
}

// y = e^((x - largest) * scale). The rest is NaN if the row holds a NaN, or if its softmax has no limit: all
// of it is -infinity, or +infinity comes twice.
INLINE softmax_terms exponentiate_below(real *y, const real *x, dim columns, real largest, real scale) {
    if (largest == INFINITY) return exponentiate_infinite(y, x, columns);
    const int N = BUNCH;
    exponentials sum = {empty_sum(), vzero()};
    dim start = 0;
    for (vec e[BUNCH]; start + N * LANES <= columns; start += N * LANES) {
        EACH(e[v] = (vload(x + start + v * LANES) - vset(largest)) * vset(scale));
        vexp_each(N, e);
        EACH((vstore(y + start + v * LANES, e[v]), add_exponential(&sum, e[v])));
    }
    FOR_VECTORS (j, n, start, columns) {
        const vec e = vfirst(vexp((vload_n(x + j, n) - vset(largest)) * vset(scale)), n, 0);
        vstore_n(y + j, e, n), add_exponential(&sum, e);
    }
    const vec ones = vselect(vless(sum.most, vset(1)), vzero(), vset(1));
    return (softmax_terms){largest, vsum(lane_sums(sum.others) + (sum.most - ones)) + (vsum(ones) - 1)};
}

INLINE softmax_terms exponentiate(real *y, const real *x, dim columns, real scale) {
    return exponentiate_below(y, x, columns, row_largest(x, columns), scale);
}

#endif
