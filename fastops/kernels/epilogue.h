// The cheap work that is done on a result while it is still in registers.
#ifndef FASTOPS_EPILOGUE_H
#define FASTOPS_EPILOGUE_H

#include "fastops/kernel.h"

// fastops/_plan/activations.py has the same numbers. An epilogue takes the first three.
enum { NONE, RELU, SOFTPLUS, SOFTPLUS_BETA, TANH, SIGMOID, ELU, GELU };

// Forward: result = activation(value + bias + addend).
// Backward, with a gate: result = (value + addend) * the activation's slope where it gave `gate`.
RECORD(epilogue, {
    const real *bias;          // one for each column
    const real *addend, *gate; // laid out like the result; the addend may be the result itself
    dim activation;
});

INLINE vec relu(vec x) { return vmax(vzero(), x); }
INLINE vec relu_grad(vec dy, vec x) { return vselect(vless_equal(x, vzero()), vzero(), dy); }

// Finishes n lanes that will be stored at offset `at` of the result, the first of them in `column`.
INLINE vec finish(const epilogue *e, vec value, dim at, dim column, dim n) {
    if (e->bias) value += vload_n(e->bias + column, n);
    if (e->addend) value += vload_n(e->addend + at, n);
    if (e->activation == NONE) return value;
    if (!e->gate) return e->activation == RELU ? relu(value) : vsoftplus(value);
    vec y = vload_n(e->gate + at, n);
    return e->activation == RELU ? relu_grad(value, y) : value * -vexpm1(-y);
}

// Finishes and stores a block of sums. Row i goes to result + rows[i] + column.
NOINLINE void finish_block(const epilogue *post, const real *sums, dim sums_row, real scale, real *result,
                           const dim *rows, dim row_count, dim column, dim columns) {
    const epilogue e = *post;
    for (dim i = 0; i < row_count; i++) {
        const dim at = rows[i] + column;
        FOR_VECTORS (j, n, 0, columns) {
            vec value = vload_n(sums + i * sums_row + j, n) * vset(scale);
            vstore_n(result + at + j, finish(&e, value, at + j, column + j, n), n);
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
