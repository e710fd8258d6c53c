// The register-tile form of a matrix product.
#include "matrices.h"
#if WORD_STEPS == 2
#include "round.h"
#endif

RECORD(tile_form, {
    dim panel, b_panel, b_padded; // b_padded: B's last panel can be read in whole vectors too
    dim strip_block, pack_a;      // rows of A that are addressed, or packed, at once
    dim fetch_a, fetch_b;         // the operand is too large to be waiting in L2
    // If given, these take the place of `b`, and are rounded to bfloat16 as they are packed.
    const real *b_floats;
    dim b_float_steps;
});

INLINE int rounds_b(const tile_form *f) { return WORD_STEPS == 2 && f->b_floats; }

// Packs `depth` words from k on, of some of the columns.
INLINE void pack_b(word *to, const matrices *g, const tile_form *f, dim offset, dim k, dim depth,
                   dim columns) {
#if WORD_STEPS == 2
    if (rounds_b(f)) {
        round_panels(to, f->panel, f->b_floats + offset + 2 * k * g->b_step, g->b_step, g->b_column,
                     min_dim(2 * depth, f->b_float_steps - 2 * k), columns);
        return;
    }
#endif
    pack_panels(to, f->panel, g->b + offset + k * g->b_step, g->b_step, g->b_column, depth, columns);
}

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
        const real *b = rounds_b(f) ? f->b_floats : g->b;
        const dim steps = depth << rounds_b(f), whole = by_steps ? steps : columns,
                  first = whole * (shares - left) / shares,
                  count = whole * (shares - left + 1) / shares - first;
        const dim corner =
            next->b + (next_k << rounds_b(f)) * g->b_step +
            (f->b_padded ? next->columns.start / f->panel * f->b_panel : next->columns.start * g->b_column);
        if (f->b_padded) // those steps of each panel
            look_at(l, b, corner + first * f->panel, ceil_div(columns, f->panel), f->b_panel,
                    count * f->panel, 1);
        else if (by_steps)
            look_at(l, b, corner + first * g->b_step, count, g->b_step, columns, 1);
        else
            look_at(l, b, corner + first * g->b_column, steps, g->b_step, count, g->b_column);
    }
    if (f->fetch_a) {
        const matrix_task *at = left > 1 ? t : next;
        const dim first = left > 1 ? row + f->strip_block : at->rows.start, step = left > 1 ? k : next_k;
        look_at(l, g->a, at->a + first * g->a_row + step * g->a_step,
                min_dim(f->strip_block, at->rows.end - first), g->a_row,
                min_dim(g->k_block, at->steps.end - step), g->a_step);
    }
}

static void apply_gelu(real *y, const real *c, const dim *rows, dim count, dim columns) {
    const int N = BUNCH;
    for (dim i = 0; i < count; i++) {
        const real *from = c + rows[i];
        real *to = y + rows[i];
        dim start = 0;
        for (vec x[BUNCH]; start + N * LANES <= columns; start += N * LANES) {
            EACH(x[v] = vload(from + start + v * LANES));
            vgelu_each(N, 0, x);
            EACH(vstore(to + start + v * LANES, x[v]));
        }
        FOR_VECTORS (j, n, start, columns) {
            vec x = vload_n(from + j, n);
            vgelu_each(1, 0, &x), vstore_n(to + j, x, n);
        }
    }
}

// B is read in place where `b_panel` says how far apart its panels lie, and is
// packed a block at a time where that is 0. A is read in place unless `pack_a` is set.
KERNEL(gemm, {
    matrices g;
    tile_form f;
    scaling scales; // int8 sums are exact, so they are one block of k
    real *gelu;     // if given, it is laid out like C, and gets C's GELU
}) {
    const matrices *g = &p->g;
    const tile_form *f = &p->f;
    const int fetching = f->fetch_a || f->fetch_b;
    const matrix_task t = open_matrices(g, task), following = fetching ? open_matrices(g, task + 1) : t;
    const dim columns = t.columns.end - t.columns.start, packed_row = round_up(g->k_block, LANES) | LANES;
    const dim readable = f->b_padded || columns % LANES == 0 ? columns : columns / f->panel * f->panel;
    const dim in_place = f->b_panel ? readable : 0;
    dim *a_steps = carve(&scratch, g->k_block, sizeof(dim));
    dim *a_rows = carve(&scratch, f->strip_block, sizeof(dim));
    dim *c_rows = carve(&scratch, f->strip_block, sizeof(dim));
    word *packed_a = carve(&scratch, f->pack_a ? f->strip_block * packed_row : 0, sizeof(real));
    word *packed_b = scratch;
    fill_offsets(a_steps, g->k_block, 0, f->pack_a ? 1 : g->a_step);
    fill_offsets(a_rows, f->strip_block, 0, f->pack_a ? packed_row : g->a_row);

    product block = {.a_rows = a_rows, .a_steps = a_steps, .c = g->c, .c_rows = c_rows};
    block.panel = f->panel, block.scale = (real)g->scale;
    block.scales = p->scales;
    block.in_fours = f->pack_a || g->a_step == 1;
    dim k = t.steps.start;
    do { // once even for an empty sum, which still has an epilogue
        block.depth = min_dim(g->k_block, t.steps.end - k);
        block.post = partial_epilogue(g->post, g->c, k == t.steps.start, k + block.depth == t.steps.end);
        // GELU is a long chain, for whose end each tile would wait. Over a strip block the chains overlap.
        real *gelu = k + block.depth == t.steps.end ? p->gelu : NULL;
        if (block.post.activation == GELU && columns >= BUNCH * LANES)
            gelu = g->c, block.post.activation = NONE;
        if (in_place < columns)
            pack_b(packed_b, g, f, t.b + (t.columns.start + in_place) * g->b_column, k, block.depth,
                   columns - in_place);
        for (dim row = t.rows.start; row < t.rows.end; row += f->strip_block) {
            block.rows = min_dim(f->strip_block, t.rows.end - row);
            if (QUANTISED) block.scales.sample_scales = p->scales.sample_scales + row;
            block.a = g->a + t.a + row * g->a_row + k * g->a_step;
            if (f->pack_a) {
                copy_matrix(packed_a, packed_row, block.a, g->a_row, g->a_step, block.rows, block.depth, 1);
                block.a = packed_a;
            }
            if (fetching) {
                look_past(&block.ahead, g, f, &t, &following, row, k);
                pace_lookahead(&block.ahead, tile_steps(block.rows, block.depth, columns, f->panel));
            }
            fill_offsets(c_rows, block.rows, t.c + row * g->c_row, g->c_row);
            block.b = in_place ? g->b + t.b + k * g->b_step + t.columns.start / f->panel * f->b_panel : NULL;
            block.b_step = g->b_step, block.b_panel = f->b_panel;
            block.column = t.columns.start, block.columns = in_place;
            multiply(&block);
            block.b = packed_b, block.b_step = f->panel, block.b_panel = block.depth * f->panel;
            block.column += in_place, block.columns = columns - in_place;
            multiply(&block);
            if (gelu) apply_gelu(gelu + t.columns.start, g->c + t.columns.start, c_rows, block.rows, columns);
        }
        k += block.depth;
    } while (k < t.steps.end);
}
