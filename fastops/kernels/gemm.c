// The register-tile form of a matrix product.
#include "matrices.h"
#include "sparse.h"
#if WORD_STEPS == 2
#include "round.h"
#endif

RECORD(tile_form, {
    dim panel, b_panel, b_padded; // b_padded: B's last panel can be read in whole vectors too
    dim b_block;                  // columns of B that stay in L2 while all of a task's rows pass by
    dim strip_block;              // rows of A that are addressed, packed or fetched at once
    dim pack_a;                   // it is packed as it meets the first block of B, and kept for the others
    dim a_bytes;                  // of scratch for A, whether packed or listed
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

// A task goes through blocks of B: for each block of steps, through its columns. Past its last block lies the
// first of the following task.
static matrix_task block_of_b(const matrices *g, const tile_form *f, matrix_task t, dim k, dim column) {
    t.steps = (span){k, min_dim(k + g->k_block, t.steps.end)};
    t.columns = (span){column, min_dim(column + f->b_block, t.columns.end)};
    return t;
}

static matrix_task block_after(const matrices *g, const tile_form *f, const matrix_task *t, dim task,
                               const matrix_task *block) {
    if (block->columns.end < t->columns.end)
        return block_of_b(g, f, *t, block->steps.start, block->columns.end);
    if (block->steps.end < t->steps.end) return block_of_b(g, f, *t, block->steps.end, t->columns.start);
    const matrix_task following = open_matrices(g, task + 1);
    return block_of_b(g, f, following, following.steps.start, following.columns.start);
}

INLINE dim corner_of_b(const matrices *g, const tile_form *f, const matrix_task *block) {
    const dim column = block->columns.start;
    return block->b + (block->steps.start << rounds_b(f)) * g->b_step +
           (f->b_padded ? column / f->panel * f->b_panel : column * g->b_column);
}

// Looks at one of so many shares of a block of B.
static void look_at_b(lookahead *l, const matrices *g, const tile_form *f, const matrix_task *block,
                      dim share, dim shares) {
    const int by_steps = g->b_column == 1;
    const real *b = rounds_b(f) ? f->b_floats : g->b;
    const dim steps = length(block->steps) << rounds_b(f), columns = length(block->columns);
    const span part = part_of(share, shares, by_steps ? steps : columns);
    const dim corner = corner_of_b(g, f, block);
    if (f->b_padded) // those steps of each panel
        look_at(l, b, corner + part.start * f->panel, ceil_div(columns, f->panel), f->b_panel,
                length(part) * f->panel, 1);
    else if (by_steps)
        look_at(l, b, corner + part.start * g->b_step, length(part), g->b_step, columns, 1);
    else
        look_at(l, b, corner + part.start * g->b_column, steps, g->b_step, length(part), g->b_column);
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

// A task at one block of B.
typedef struct {
    const matrices *g;
    const tile_form *f;
    matrix_task task, now, next;
    product block;
    dim *a_steps, *a_rows, *packed_steps, *packed_rows, *c_rows, packed_row;
    word *packed_a, *packed_b;
    real *gelu;
} walk;

INLINE int is_last_block(const walk *w) {
    return w->now.steps.end == w->task.steps.end && w->now.columns.end == w->task.columns.end;
}

INLINE int a_is_packed(const walk *w, const matrix_task *block) {
    return w->f->pack_a && block->columns.start > w->task.columns.start &&
           block->columns.start < w->task.columns.end;
}

// Looks at what follows the strip block at `row`: the next one, and a share of the next block of B.
static void look_past(walk *w, dim row) {
    const tile_form *f = w->f;
    lookahead *l = &w->block.ahead;
    const dim left = ceil_div(w->now.rows.end - row, f->strip_block),
              shares = min_dim(ceil_div(length(w->now.rows), f->strip_block), 4);
    l->count = l->lines = 0;
    if (f->fetch_b && left <= shares) // no earlier, or it would be pushed out again
        look_at_b(l, w->g, f, &w->next, shares - left, shares);
    if (!f->fetch_a) return;
    const matrix_task *at = left > 1 ? &w->now : &w->next;
    const dim first = left > 1 ? row + f->strip_block : at->rows.start,
              rows = min_dim(f->strip_block, at->rows.end - first);
    if (a_is_packed(w, at))
        look_at(l, w->packed_a, (first - at->rows.start) * w->packed_row, rows, w->packed_row, w->packed_row,
                1);
    else
        look_at(l, w->g->a, at->a + first * w->g->a_row + at->steps.start * w->g->a_step, rows, w->g->a_row,
                length(at->steps), w->g->a_step);
}

// Sets the product's epilogue for these steps and columns. Returns where their GELU goes, if it comes
// afterwards.
static real *open_epilogue(walk *w, span steps, dim columns) {
    const int ends_sums = steps.end == w->task.steps.end;
    epilogue *post = &w->block.post;
    *post = partial_epilogue(w->g->post, w->g->c, steps.start == w->task.steps.start, ends_sums);
    // GELU is a long chain, for whose end each tile would wait. Over a strip block the chains overlap.
    if (post->activation != GELU || columns < BUNCH * LANES) return ends_sums ? w->gelu : NULL;
    post->activation = NONE;
    return w->g->c;
}

// Takes all of the task's rows past the block of B, a strip block at a time.
static void multiply_dense(walk *w, const scaling *scales) {
    const matrices *g = w->g;
    const tile_form *f = w->f;
    const matrix_task *t = &w->now;
    product *block = &w->block;
    const dim columns = length(t->columns),
              readable = f->b_padded || columns % LANES == 0 ? columns : columns / f->panel * f->panel,
              in_place = f->b_panel ? readable : 0;
    real *gelu = open_epilogue(w, t->steps, columns);
    block->depth = length(t->steps), block->in_fours = f->pack_a || g->a_step == 1;
    block->a_rows = f->pack_a ? w->packed_rows : w->a_rows,
    block->a_steps = f->pack_a ? w->packed_steps : w->a_steps;
    if (in_place < columns)
        pack_b(w->packed_b, g, f, t->b + (t->columns.start + in_place) * g->b_column, t->steps.start,
               block->depth, columns - in_place);
    for (dim row = t->rows.start; row < t->rows.end; row += f->strip_block) {
        block->rows = min_dim(f->strip_block, t->rows.end - row);
        if (QUANTISED) block->scales.sample_scales = scales->sample_scales + row;
        block->a = g->a + t->a + row * g->a_row + t->steps.start * g->a_step;
        if (f->pack_a) { // with a single block of B, each strip block takes the place of the last
            word *packed = w->packed_a + (f->b_block < g->n_block ? row - t->rows.start : 0) * w->packed_row;
            if (!a_is_packed(w, t))
                copy_matrix(packed, w->packed_row, block->a, g->a_row, g->a_step, block->rows, block->depth,
                            1);
            block->a = packed;
        }
        if (f->fetch_a || f->fetch_b) {
            look_past(w, row);
            pace_lookahead(&block->ahead, tile_steps(block->rows, block->depth, columns, f->panel));
        }
        fill_offsets(w->c_rows, block->rows, t->c + row * g->c_row, g->c_row);
        block->b = in_place ? g->b + corner_of_b(g, f, t) : NULL;
        block->b_step = g->b_step, block->b_panel = f->b_panel;
        block->column = t->columns.start, block->columns = in_place;
        multiply(block);
        block->b = w->packed_b, block->b_step = f->panel, block->b_panel = block->depth * f->panel;
        block->column += in_place, block->columns = columns - in_place;
        multiply(block);
        if (gelu)
            apply_gelu(gelu + t->columns.start, g->c + t->columns.start, w->c_rows, block->rows, columns);
    }
}

// Takes the block's steps for all of the task's columns, if A has zeros enough there. Says whether it did.
static int multiply_skipping(walk *w, const skipping *rules, dim task) {
    const matrices *g = w->g;
    const tile_form *f = w->f;
    product *block = &w->block;
    matrix_task t = w->now;
    t.columns = w->task.columns;
    block->a = g->a + t.a + t.rows.start * g->a_row + t.steps.start * g->a_step;
    block->a_rows = w->a_rows, block->a_steps = w->a_steps, block->in_fours = 0;
    block->rows = length(t.rows), block->depth = length(t.steps);
    if (!skipping_pays(rules, sample_density(block), block, length(t.columns), f->b_panel && !f->b_padded))
        return 0;

    const matrix_task next = block_after(g, f, &w->task, task, &t);
    sparse_product s = {.rules = rules, .fetches_b = f->fetch_b != 0};
    s.following =
        (const word *)((uintptr_t)g->b + corner_of_b(g, f, &next) * sizeof(word)); // it need not exist
    block->b = g->b + corner_of_b(g, f, &t), block->b_panel = f->b_panel;
    if (!f->b_padded) s.unpacked = (unpacked_b){block->b, g->b_step, g->b_column, NULL, w->packed_b};
    block->column = t.columns.start, block->columns = length(t.columns), block->ahead.count = 0;
    fill_offsets(w->c_rows, block->rows, t.c + t.rows.start * g->c_row, g->c_row);
    real *gelu = open_epilogue(w, t.steps, block->columns);
    if (!multiply_sparse(block, &s, w->packed_a)) return 0;
    if (gelu) apply_gelu(gelu + block->column, g->c + block->column, w->c_rows, block->rows, block->columns);
    w->now = t, w->next = next;
    return 1;
}

// B is read in place where `b_panel` says how far apart its panels lie, and is
// packed a block at a time where that is 0. A is read in place unless `pack_a` is set.
KERNEL(gemm, {
    matrices g;
    tile_form f;
    skipping skip;
    scaling scales; // int8 sums are exact, so they are one block of k
    real *gelu;     // if given, it is laid out like C, and gets C's GELU
}) {
    const matrices *g = &p->g;
    const tile_form *f = &p->f;
    const int may_skip = SKIPS_ZEROS && p->skip.handicap;
    const dim rows = may_skip ? g->m_block : f->strip_block;
    walk w = {.g = g, .f = f, .task = open_matrices(g, task), .gelu = p->gelu};
    w.packed_row = round_up(g->k_block, LANES) | LANES;
    w.a_steps = carve_offsets(&scratch, g->k_block, g->a_step),
    w.a_rows = carve_offsets(&scratch, rows, g->a_row);
    w.packed_steps = carve_offsets(&scratch, f->pack_a ? g->k_block : 0, 1);
    w.packed_rows = carve_offsets(&scratch, f->pack_a ? f->strip_block : 0, w.packed_row);
    w.c_rows = carve(&scratch, rows, sizeof(dim));
    w.packed_a = carve(&scratch, f->a_bytes, 1), w.packed_b = scratch;
    w.block.c = g->c, w.block.c_rows = w.c_rows, w.block.panel = f->panel;
    w.block.scale = (real)g->scale, w.block.scales = p->scales;

    // Once even for an empty sum, which still has an epilogue.
    for (w.now = block_of_b(g, f, w.task, w.task.steps.start, w.task.columns.start);; w.now = w.next) {
        if (!may_skip || w.now.columns.start > w.task.columns.start ||
            !multiply_skipping(&w, &p->skip, task)) {
            if (!is_last_block(&w) || f->fetch_a || f->fetch_b)
                w.next = block_after(g, f, &w.task, task, &w.now);
            multiply_dense(&w, &p->scales);
        }
        if (is_last_block(&w)) return;
    }
}
