// Batched matrix products: C = finish(scale * A B), with A (m, k), B (k, n) and C's rows contiguous.
#ifndef FASTOPS_MATRICES_H
#define FASTOPS_MATRICES_H

#include "pack.h"
#include "tile.h"

// A task owns a block of C for one split of k. With several splits, each has a C of its own, c_split apart.
RECORD(matrices, {
    const word *a, *b;
    real *c;
    dim m, n, k;
    dim a_batch, a_row, a_step;
    dim b_batch, b_step, b_column;
    dim c_batch, c_split, c_row;
    dim m_block, n_block, k_block, k_split;
    double scale;
    epilogue post;
});

typedef struct {
    span rows, columns, steps;
    dim a, b, c; // the offsets of this task's matrices
} matrix_task;

INLINE matrix_task open_matrices(const matrices *g, dim task) {
    matrix_task t;
    t.columns = next_block(&task, g->n_block, g->n);
    t.rows = next_block(&task, g->m_block, g->m);
    t.steps = next_block(&task, g->k_split, g->k);
    t.a = task * g->a_batch, t.b = task * g->b_batch;
    t.c = task * g->c_batch + t.steps.start / g->k_split * g->c_split;
    return t;
}

#endif
