// Batched matrix products: C = finish(scale * A B), with A (m, k), B (k, n) and C's rows contiguous.
#include "pack.h"
#include "tile.h"

// A task owns a block of C for one slab of k. With several slabs, each has a C of its own, c_slab apart.
RECORD(matrices, {
    const real *a, *b;
    real *c;
    dim m, n, k;
    dim a_batch, a_row, a_step;
    dim b_batch, b_step, b_column;
    dim c_batch, c_slab, c_row;
    dim m_block, n_block, k_block, k_slab;
    double scale;
    epilogue post;
});

typedef struct {
    span rows, columns, steps;
    const real *a, *b; // this task's matrices
    dim c;             // and its offset in C
} matrix_task;

INLINE matrix_task open_matrices(const matrices *g, dim task) {
    matrix_task t;
    t.rows = next_block(&task, g->m_block, g->m);
    t.columns = next_block(&task, g->n_block, g->n);
    t.steps = next_block(&task, g->k_slab, g->k);
    t.a = g->a + task * g->a_batch, t.b = g->b + task * g->b_batch;
    t.c = task * g->c_batch + t.steps.start / g->k_slab * g->c_slab;
    return t;
}

// The register-tile form. B is read in place where `b_panel` says how far apart its panels lie, and is
// packed a block at a time where that is 0. A is read in place unless `pack_a` is set.
KERNEL(gemm, {
    matrices g;
    dim panel, b_panel, b_padded; // b_padded: B's last panel can be read in whole vectors too
    dim strip_block, pack_a;      // rows of A that are addressed, or packed, at once
}) {
    const matrices *g = &p->g;
    const matrix_task t = open_matrices(g, task);
    const dim columns = t.columns.end - t.columns.start;
    const dim in_place = !p->b_panel                           ? 0
                         : p->b_padded || columns % LANES == 0 ? columns
                                                               : columns / p->panel * p->panel;
    const dim packed_row = round_up(p->strip_block, LANES);
    dim *a_steps = carve(&scratch, g->k_block, sizeof(dim));
    dim *a_rows = carve(&scratch, p->strip_block, sizeof(dim)),
        *c_rows = carve(&scratch, p->strip_block, sizeof(dim));
    real *packed_a = carve(&scratch, p->pack_a ? packed_row * g->k_block : 0, sizeof(real)),
         *packed_b = scratch;
    fill_offsets(a_steps, g->k_block, 0, p->pack_a ? packed_row : g->a_step);
    fill_offsets(a_rows, p->strip_block, 0, p->pack_a ? 1 : g->a_row);

    product block = {.a_rows = a_rows,
                     .a_steps = a_steps,
                     .panel = p->panel,
                     .c = g->c,
                     .c_rows = c_rows,
                     .scale = (real)g->scale};
    dim k = t.steps.start;
    do { // once even for an empty sum, which still has an epilogue
        block.depth = min_dim(g->k_block, t.steps.end - k);
        block.post = partial_epilogue(g->post, g->c, k == t.steps.start, k + block.depth == t.steps.end);
        const real *b = t.b + k * g->b_step;
        if (in_place < columns) {
            const real *rest = b + (t.columns.start + in_place) * g->b_column;
            pack_panels(packed_b, p->panel, rest, g->b_step, g->b_column, block.depth, columns - in_place);
        }
        for (dim row = t.rows.start; row < t.rows.end; row += p->strip_block) {
            block.rows = min_dim(p->strip_block, t.rows.end - row);
            block.a = t.a + row * g->a_row + k * g->a_step;
            if (p->pack_a) {
                copy_matrix(packed_a, packed_row, block.a, g->a_step, g->a_row, block.depth, block.rows, 1);
                block.a = packed_a;
            }
            fill_offsets(c_rows, block.rows, t.c + row * g->c_row, g->c_row);
            block.b = b + t.columns.start / p->panel * p->b_panel, block.b_step = g->b_step,
            block.b_panel = p->b_panel;
            block.column = t.columns.start, block.columns = in_place;
            multiply(&block);
            block.b = packed_b, block.b_step = p->panel, block.b_panel = block.depth * p->panel;
            block.column += in_place, block.columns = columns - in_place;
            multiply(&block);
        }
        k += block.depth;
    } while (k < t.steps.end);
}

#define DOT_COLUMNS 4
#define DOT_BLOCK 64 // rows and columns whose sums are finished together

INLINE void dot_step(const int ROWS, vec sum[][DOT_COLUMNS], const real *a, dim a_row, const real *const *b,
                     dim k, dim n) {
    vec down[DOT_ROWS];
    FOR_UNROLLED (i, ROWS) down[i] = vload_n(a + i * a_row + k, n);
    FOR_UNROLLED (j, DOT_COLUMNS) {
        vec across = vload_n(b[j] + k, n);
        FOR_UNROLLED (i, ROWS) sum[i][j] = vfma(down[i], across, sum[i][j]);
    }
}

INLINE void dot_tile(const int ROWS, real *sums, const real *a, dim a_row, const real *const *b, dim depth) {
    vec sum[DOT_ROWS][DOT_COLUMNS];
    FOR_UNROLLED (i, ROWS) {
        FOR_UNROLLED (j, DOT_COLUMNS) sum[i][j] = vzero();
    }
    dim k = 0;
    for (; k + LANES <= depth; k += LANES) dot_step(ROWS, sum, a, a_row, b, k, LANES);
    if (k < depth) dot_step(ROWS, sum, a, a_row, b, k, (depth - k) % LANES);
    FOR_UNROLLED (i, ROWS) vsum4(sums + i * DOT_BLOCK, sum[i][0], sum[i][1], sum[i][2], sum[i][3]);
}

// Four columns of B stay in L1 while A's rows pass by.
NOINLINE void dot_block(real *sums, const real *a, dim a_row, dim rows, const real *b, dim b_column,
                        dim columns, dim depth) {
    const dim strips = ceil_div(rows, DOT_ROWS), height = rows / strips, taller = rows % strips;
    for (dim j = 0; j < columns; j += DOT_COLUMNS) {
        const real *four[DOT_COLUMNS]; // past the edge, the last column is summed again and dropped
        FOR_UNROLLED (i, DOT_COLUMNS) four[i] = b + min_dim(j + i, columns - 1) * b_column;
        for (dim strip = 0, row = 0; strip < strips; strip++) {
            const dim count = height + (strip < taller);
            FOR_UNROLLED (i, DOT_ROWS) {
                if (count == i + 1)
                    dot_tile(i + 1, sums + row * DOT_BLOCK + j, a + row * a_row, a_row, four, depth);
            }
            row += count;
        }
    }
}

// The dot-product form, for A and B that are both contiguous along k. Nothing is packed.
KERNEL(gemm_dot, { matrices g; }) {
    const matrices *g = &p->g;
    const matrix_task t = open_matrices(g, task);
    real sums[DOT_BLOCK * DOT_BLOCK] __attribute__((aligned(64)));
    dim c_rows[DOT_BLOCK];
    for (dim row = t.rows.start; row < t.rows.end; row += DOT_BLOCK) {
        const dim rows = min_dim(DOT_BLOCK, t.rows.end - row);
        fill_offsets(c_rows, rows, t.c + row * g->c_row, g->c_row);
        for (dim k = t.steps.start; k < t.steps.end; k += g->k_block) {
            const dim depth = min_dim(g->k_block, t.steps.end - k);
            const epilogue post =
                partial_epilogue(g->post, g->c, k == t.steps.start, k + depth == t.steps.end);
            for (dim column = t.columns.start; column < t.columns.end; column += DOT_BLOCK) {
                const dim columns = min_dim(DOT_BLOCK, t.columns.end - column);
                dot_block(sums, t.a + row * g->a_row + k, g->a_row, rows, t.b + column * g->b_column + k,
                          g->b_column, columns, depth);
                finish_block(&post, sums, DOT_BLOCK, (real)g->scale, g->c, c_rows, rows, column, columns);
            }
        }
    }
}
