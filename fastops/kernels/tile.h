// The micro-kernel. FC, FSP and every convolution are loops around `multiply`.
#ifndef FASTOPS_TILE_H
#define FASTOPS_TILE_H

#include "epilogue.h"

// C[i, column + j] = finish(scale * sum over k of A[i, k] * B[k, j]).
//
// A is read through two offset tables, so one kernel serves any strides, a convolution's pixels and taps,
// and their transpose. B is cut into panels of `panel` columns whose rows can be read in whole vectors.
// An element is summed in the order of k whichever tile it falls in, so cutting rows and columns
// differently changes no bit.
typedef struct {
    const real *a; // A[i, k] = a[a_rows[i] + a_steps[k]]
    const dim *a_rows, *a_steps;
    const real *b; // B[k, j] = b[j / panel * b_panel + k * b_step + j % panel]
    dim b_step, b_panel, panel;
    real *c; // C[i, j] = c[c_rows[i] + j]
    const dim *c_rows;
    dim rows, depth, column, columns;
    real scale;
    epilogue post;
} product;

#define MAX_TILE_ROWS 12
#define MAX_PANEL (TILE_VECTORS * LANES)
static const int TILE_ROWS[] = {TILE_ROWS_1, TILE_ROWS_2, TILE_ROWS_3, TILE_ROWS_4};

#define FOR_TILE(statement)                                                                                  \
    FOR_UNROLLED (i, ROWS) {                                                                                 \
        FOR_UNROLLED (j, VECTORS) statement;                                                                 \
    }

// ROWS x VECTORS sums in registers, starting at `row` and at column `column` of C.
INLINE void tile(const int ROWS, const int VECTORS, const product *p, dim row, const real *b, dim column,
                 dim columns) {
    vec sum[MAX_TILE_ROWS][TILE_VECTORS];
    const real *a[MAX_TILE_ROWS];
    FOR_UNROLLED (i, ROWS) a[i] = p->a + p->a_rows[row + i];
    FOR_TILE(sum[i][j] = vzero())

    const dim b_step = p->b_step;
    for (const dim *step = p->a_steps, *end = step + p->depth; step != end; step++, b += b_step) {
        vec across[TILE_VECTORS];
        FOR_UNROLLED (j, VECTORS) across[j] = vload(b + j * LANES);
        FOR_UNROLLED (i, ROWS) {
            vec element = vset(a[i][*step]);
            FOR_UNROLLED (j, VECTORS) sum[i][j] = vfma(element, across[j], sum[i][j]);
        }
    }

    const dim *at = p->c_rows + row;
    const epilogue *e = &p->post;
    if (columns < VECTORS * LANES || e->activation > RELU) {
        real sums[MAX_TILE_ROWS * MAX_PANEL] __attribute__((aligned(64)));
        FOR_TILE(vstore(sums + (i * VECTORS + j) * LANES, sum[i][j]))
        finish_block(e, sums, VECTORS * LANES, p->scale, p->c, at, ROWS, column, columns);
        return;
    }
    // `finish`, with each test made once for the whole tile.
    if (p->scale != 1) FOR_TILE(sum[i][j] *= vset(p->scale))
    if (e->bias) FOR_TILE(sum[i][j] += vload(e->bias + column + j * LANES))
    if (e->addend) FOR_TILE(sum[i][j] += vload(e->addend + column + at[i] + j * LANES))
    if (e->gate) {
        FOR_TILE(sum[i][j] = relu_grad(sum[i][j], vload(e->gate + column + at[i] + j * LANES)))
    } else if (e->activation) {
        FOR_TILE(sum[i][j] = relu(sum[i][j]))
    }
    real *c = p->c + column;
    FOR_UNROLLED (i, ROWS) {
        real *to = c + at[i];
        FOR_UNROLLED (j, VECTORS) vstore(to + j * LANES, sum[i][j]);
    }
}

// One function for each tile shape, so that each gets the registers to itself.
typedef void (*tile_fn)(const product *p, dim row, const real *b, dim column, dim columns);
#define DEFINE_TILE(ROWS, VECTORS)                                                                           \
    static void tile_##ROWS##x##VECTORS(const product *p, dim row, const real *b, dim column, dim columns) { \
        if (ROWS <= TILE_ROWS_##VECTORS) tile(ROWS, VECTORS, p, row, b, column, columns);                    \
    }
#define NAME_TILE(ROWS, VECTORS) tile_##ROWS##x##VECTORS,
// clang-format off
#define EACH_HEIGHT(F, V) F(1, V) F(2, V) F(3, V) F(4, V) F(5, V) F(6, V) F(7, V) F(8, V) F(9, V) F(10, V) F(11, V) F(12, V)
#define EACH_TILE(F) EACH_HEIGHT(F, 1) EACH_HEIGHT(F, 2) EACH_HEIGHT(F, 3) EACH_HEIGHT(F, 4)
EACH_TILE(DEFINE_TILE)
static const tile_fn TILES[] = {EACH_TILE(NAME_TILE)};
// clang-format on

// A strip of A's rows stays in L1 while B's panels pass by from L2.
static void multiply(const product *p) {
    if (p->rows == 0 || p->columns == 0) return;
    const dim tallest = TILE_ROWS[ceil_div(min_dim(p->panel, p->columns), LANES) - 1];
    // Strips of nearly equal height: a last strip of one or two rows could not keep the FMA units busy.
    const dim strips = ceil_div(p->rows, tallest), height = p->rows / strips, taller = p->rows % strips;
    for (dim strip = 0, row = 0; strip < strips; strip++) {
        const dim rows = height + (strip < taller);
        const real *b = p->b;
        for (dim j = 0; j < p->columns; j += p->panel, b += p->b_panel) {
            const dim columns = min_dim(p->panel, p->columns - j);
            TILES[(columns - 1) / LANES * MAX_TILE_ROWS + rows - 1](p, row, b, p->column + j, columns);
        }
        row += rows;
    }
}

INLINE void fill_offsets(dim *offsets, dim count, dim first, dim stride) {
    for (dim i = 0; i < count; i++) offsets[i] = first + i * stride;
}

#endif
