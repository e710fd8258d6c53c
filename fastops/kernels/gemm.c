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
    dim a, b, c; // the offsets of this task's matrices
} matrix_task;

INLINE matrix_task open_matrices(const matrices *g, dim task) {
    matrix_task t;
    t.columns = next_block(&task, g->n_block, g->n);
    t.rows = next_block(&task, g->m_block, g->m);
    t.steps = next_block(&task, g->k_slab, g->k);
    t.a = task * g->a_batch, t.b = task * g->b_batch;
    t.c = task * g->c_batch + t.steps.start / g->k_slab * g->c_slab;
    return t;
}

RECORD(tile_form, {
    dim panel, b_panel, b_padded; // b_padded: B's last panel can be read in whole vectors too
    dim strip_block, pack_a;      // rows of A that are addressed, or packed, at once
    dim fetch_a, fetch_b;         // the operand is too large to be waiting in L2
});

// Looks at what follows the strip block at (row, k): the next one, and a share of the next block of B.
static void look_past(lookahead *l, const matrices *g, const tile_form *f, const matrix_task *t,
                      const matrix_task *following, dim row, dim k) {
    const matrix_task *next = k + g->k_block < t->steps.end ? t : following;
    const dim next_k = next == t ? k + g->k_block : next->steps.start,
              depth = min_dim(g->k_block, next->steps.end - next_k);
    const dim columns = next->columns.end - next->columns.start;
    const dim left = ceil_div(t->rows.end - row, f->strip_block),
              shares = min_dim(ceil_div(t->rows.end - t->rows.start, f->strip_block), 4);
    *l = (lookahead){.count = 0};
    if (f->fetch_b && left <= shares) { // no earlier, or it would be pushed out again
        const int by_steps = g->b_column == 1;
        const dim whole = by_steps ? depth : columns, first = whole * (shares - left) / shares,
                  count = whole * (shares - left + 1) / shares - first;
        const dim corner =
            next->b + next_k * g->b_step +
            (f->b_padded ? next->columns.start / f->panel * f->b_panel : next->columns.start * g->b_column);
        if (by_steps)
            look_at(l, g->b, corner + first * g->b_step, count, g->b_step, f->b_padded ? f->panel : columns,
                    1);
        else
            look_at(l, g->b, corner + first * g->b_column, depth, g->b_step, count, g->b_column);
    }
    if (f->fetch_a) {
        const matrix_task *at = left > 1 ? t : next;
        const dim first = left > 1 ? row + f->strip_block : at->rows.start, step = left > 1 ? k : next_k;
        look_at(l, g->a, at->a + first * g->a_row + step * g->a_step,
                min_dim(f->strip_block, at->rows.end - first), g->a_row,
                min_dim(g->k_block, at->steps.end - step), g->a_step);
    }
}

// The register-tile form. B is read in place where `b_panel` says how far apart its panels lie, and is
// packed a block at a time where that is 0. A is read in place unless `pack_a` is set.
KERNEL(gemm, {
    matrices g;
    tile_form f;
}) {
    const matrices *g = &p->g;
    const tile_form *f = &p->f;
    const int fetching = f->fetch_a || f->fetch_b;
    const matrix_task t = open_matrices(g, task), following = fetching ? open_matrices(g, task + 1) : t;
    const dim columns = t.columns.end - t.columns.start, packed_row = round_up(f->strip_block, LANES);
    const dim readable = f->b_padded || columns % LANES == 0 ? columns : columns / f->panel * f->panel;
    const dim in_place = f->b_panel ? readable : 0;
    dim *a_steps = carve(&scratch, g->k_block, sizeof(dim));
    dim *a_rows = carve(&scratch, f->strip_block, sizeof(dim));
    dim *c_rows = carve(&scratch, f->strip_block, sizeof(dim));
    real *packed_a = carve(&scratch, f->pack_a ? packed_row * g->k_block : 0, sizeof(real));
    real *packed_b = scratch;
    fill_offsets(a_steps, g->k_block, 0, f->pack_a ? packed_row : g->a_step);
    fill_offsets(a_rows, f->strip_block, 0, f->pack_a ? 1 : g->a_row);

    product block = {.a_rows = a_rows, .a_steps = a_steps, .c = g->c, .c_rows = c_rows};
    block.panel = f->panel, block.scale = (real)g->scale;
    dim k = t.steps.start;
    do { // once even for an empty sum, which still has an epilogue
        block.depth = min_dim(g->k_block, t.steps.end - k);
        block.post = partial_epilogue(g->post, g->c, k == t.steps.start, k + block.depth == t.steps.end);
        const real *b = g->b + t.b + k * g->b_step;
        if (in_place < columns) {
            const real *rest = b + (t.columns.start + in_place) * g->b_column;
            pack_panels(packed_b, f->panel, rest, g->b_step, g->b_column, block.depth, columns - in_place);
        }
        for (dim row = t.rows.start; row < t.rows.end; row += f->strip_block) {
            block.rows = min_dim(f->strip_block, t.rows.end - row);
            block.a = g->a + t.a + row * g->a_row + k * g->a_step;
            if (f->pack_a) {
                copy_matrix(packed_a, packed_row, block.a, g->a_step, g->a_row, block.depth, block.rows, 1);
                block.a = packed_a;
            }
            if (fetching) {
                look_past(&block.ahead, g, f, &t, &following, row, k);
                pace_lookahead(&block.ahead, tile_steps(block.rows, block.depth, columns, f->panel));
            }
            fill_offsets(c_rows, block.rows, t.c + row * g->c_row, g->c_row);
            block.b = b + t.columns.start / f->panel * f->b_panel;
            block.b_step = g->b_step, block.b_panel = f->b_panel;
            block.column = t.columns.start, block.columns = in_place;
            multiply(&block);
            block.b = packed_b, block.b_step = f->panel, block.b_panel = block.depth * f->panel;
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
                dot_block(sums, g->a + t.a + row * g->a_row + k, g->a_row, rows,
                          g->b + t.b + column * g->b_column + k, g->b_column, columns, depth);
                finish_block(&post, sums, DOT_BLOCK, (real)g->scale, g->c, c_rows, rows, column, columns);
            }
        }
    }
}
