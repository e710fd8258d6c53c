// The cheap work that is done on a result while it is still in registers.
#ifndef FASTOPS_EPILOGUE_H
#define FASTOPS_EPILOGUE_H

#include "fastops/kernel.h"

// fastops/_plan/moves.py has the same numbers.
enum { NONE, RELU, SOFTPLUS, GELU, HARDSWISH };

// Forward: result = activation(value + bias + addend).
// Backward, with a gate: result = (value + addend) * the activation's slope where it gave `gate`.
RECORD(epilogue, {
    const real *bias;          // one for each column
    const real *addend, *gate; // laid out like the result; the addend may be the result itself
    dim activation;
    double ceiling;       // of a ReLU, unless it is 0
    double stretch, lift; // unless the first is 0, a hardswish's result is times that, plus the second
});

INLINE vec relu(vec x) { return vmax(vzero(), x); }
INLINE vec bounded_relu(const epilogue *e, vec x) {
    return e->ceiling != 0 ? vmin(vset((real)e->ceiling), relu(x)) : relu(x);
}
INLINE vec relu_grad(vec dy, vec x) { return vselect(vless_equal(x, vzero()), vzero(), dy); }
INLINE vec hardsigmoid(vec x) { return vmin(vset(1), vmax(vzero(), (x + vset(3)) * vset((real)(1.0 / 6)))); }
INLINE vec hardswish(vec x) { return above_lowest(x) * hardsigmoid(x); }

INLINE vec add_terms(const epilogue *e, vec value, dim at, dim column, dim n) {
    if (e->bias) value += vload_n(e->bias + column, n);
    return e->addend ? value + vload_n(e->addend + at, n) : value;
}

// Softplus, GELU or hardswish. Only softplus has a gate, since the others' slopes do not follow from results.
INLINE void finish_smooth_each(const int N, const epilogue *e, vec *value, const dim *at, const dim *n) {
    if (e->activation == GELU) {
        vgelu_each(N, 0, value);
    } else if (e->activation == HARDSWISH) {
        EACH(value[v] = hardswish(value[v]));
        if (e->stretch != 0) EACH(value[v] = vfma(value[v], vset((real)e->stretch), vset((real)e->lift)));
    } else if (!e->gate) {
        vsoftplus_each(N, value);
    } else {
        vec minus_slope[BUNCH];
        EACH(minus_slope[v] = -vload_n(e->gate + at[v], n[v]));
        vexpm1_each(N, minus_slope);
        EACH(value[v] = vchained(value[v], value[v] * -minus_slope[v]));
    }
}

// Finishes n lanes that will be stored at offset `at` of the result, the first of them in `column`.
INLINE vec finish(const epilogue *e, vec value, dim at, dim column, dim n) {
    value = add_terms(e, value, at, column, n);
    if (e->activation == NONE) return value;
    if (e->activation == RELU)
        return e->gate ? relu_grad(value, vload_n(e->gate + at, n)) : bounded_relu(e, value);
    finish_smooth_each(1, e, &value, &at, &n);
    return value;
}

// Finishes and stores a block of sums. Row i goes to result + rows[i] + column.
NOINLINE void finish_block(const epilogue *post, const real *sums, dim sums_row, real scale, real *result,
                           const dim *rows, dim row_count, dim column, dim columns) {
    dim j = 0;
    // A hardswish is so short that the tests of the loops below would take most of its time.
    if (post->activation == HARDSWISH && !post->addend && scale == 1) {
        const int stretches = post->stretch != 0;
        const vec stretch = vset((real)post->stretch), lift = vset((real)post->lift);
        for (; j + LANES <= columns; j += LANES) {
            const vec bias = post->bias ? vload(post->bias + column + j) : vset((real)-0.0);
            for (dim i = 0; i < row_count; i++) {
                const vec y = hardswish(vload(sums + i * sums_row + j) + bias);
                vstore(result + rows[i] + column + j, stretches ? vfma(y, stretch, lift) : y);
            }
        }
        if (j == columns) return;
    }
    const epilogue e = *post;
    const int N = BUNCH;
    for (; e.activation > RELU && j + N / 2 * LANES <= columns; j += N / 2 * LANES) {
        for (dim i = 0; i < row_count; i += 2) { // two rows at a time; an odd last row is finished twice over
            vec value[BUNCH];
            dim at[BUNCH], n[BUNCH];
            FOR_UNROLLED (v, N) {
                const dim row = min_dim(i + v % 2, row_count - 1), lane = j + v / 2 * LANES;
                at[v] = rows[row] + column + lane, n[v] = LANES;
                value[v] = vload(sums + row * sums_row + lane) * vset(scale);
                value[v] = add_terms(&e, value[v], at[v], column + lane, LANES);
            }
            finish_smooth_each(N, &e, value, at, n);
            EACH(vstore(result + at[v], value[v]));
        }
    }
    for (dim i = 0; j < columns && i < row_count; i++) {
        const dim at = rows[i] + column;
        FOR_VECTORS (lane, n, j, columns) {
            vec value = vload_n(sums + i * sums_row + lane, n) * vset(scale);
            vstore_n(result + at + lane, finish(&e, value, at + lane, column + lane, n), n);
        }
    }
}

// The part of `e` that applies to one block of a sum that is built up in `result` block by block.
INLINE epilogue partial_epilogue(epilogue e, real *result, int first, int last) {
    if (!first) e.bias = NULL, e.addend = result;
    if (!last) e.gate = NULL, e.activation = NONE;
    return e;
}

#endif
