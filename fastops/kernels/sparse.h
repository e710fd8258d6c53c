// The product of tile.h for an A that is mostly zeros, as behind a ReLU. It gives the same bits.
//
// What is not zero is listed once, and then meets B in tiles of one row. Such a tile loads a vector of B for
// each multiply-add, so the sum goes by stretches of steps, whose part of B stays in L1 while the rows pass
// by. A sum is still one chain in the order of k. Leaving 0 * b out of it changes nothing, but for two cases,
// which go to the dense tiles: a b that is not finite, and a sum that has underflowed to -0.
#ifndef FASTOPS_SPARSE_H
#define FASTOPS_SPARSE_H

#include "nonzeros.h"
#include "pack.h"

#define SKIPS_ZEROS (WORD_STEPS == 1)

// fastops/_plan/sparse.py has these three too.
#define SPARSE_PANEL (TILE_ROWS_4 >= 4 ? 4 : 2) // vectors: B must be packed in the widest panels
#define SPARSE_VECTORS 12                       // of the widest tile
#define SPARSE_ROWS 256                         // whose sums wait in L2 from one stretch to the next

RECORD(skipping, {
    double handicap;   // a factor on the cost below; 0 where the planner has left no room for lists
    dim stretch_steps; // at most
    dim b_is_finite;   // that is known, since B never changes
});

// Whether it is faster. Costs count the time of a dense row, and were measured with AVX2.
INLINE int skipping_pays(const skipping *s, double density, const product *p, dim columns, int must_pack) {
    if (!s->handicap) return 0;
    const double rows = (double)p->rows, vectors = (double)ceil_div(columns, LANES);
    const double tiles =
                     (0.1 + 1.25 * density) * (vectors < 7 ? 7 / vectors : 1), // few sums wait for the FMA
        listing = (lies_along_steps(p) ? 1.7 : 3.5) / vectors,
                 reading_b = s->b_is_finite ? 2 * fmin(rows * density, 1) : 3 + 5 * must_pack;
    return s->handicap * (rows * (tiles + listing) + reading_b) < fmax(rows, 3);
}

// A B that does not lie in panels: B[k, j] = at[k * step + j * column], or with a table at[steps[k] + j].
typedef struct {
    const real *at;
    dim step, column;
    const dim *steps;
    real *panel; // room for all steps of one
} unpacked_b;

typedef struct {
    const skipping *rules;
    unpacked_b unpacked;   // if it has an `at`, the product's own `b` is not used
    int fetches_b;         // B is not waiting in L2
    const word *following; // then the next product's `b` or `at`, which lies like this one's
    // The rest is private.
    nonzeros a;
    real *sums, *stretch_of_b;
    lookahead next_b;
    dim *left_over, left_count; // rows for the dense tiles
} sparse_product;

// Columns of B from `first` on, as the product counts them, of the steps from k on.
static void pack_unpacked(real *to, const unpacked_b *b, dim panel, dim k, dim steps, dim first,
                          dim columns) {
    if (!b->steps) {
        pack_panels(to, panel, b->at + k * b->step + first * b->column, b->step, b->column, steps, columns);
        return;
    }
    for (dim i = 0; i < steps; i++) {
        const real *from = b->at + b->steps[k + i] + first;
        for (dim j = 0; j < columns; j += panel) {
            FOR_VECTORS (lane, n, j, min_dim(j + panel, columns))
                vstore(to + j * steps + i * panel + lane - j, vload_n(from + lane, n));
        }
    }
}

#define SUM(j) sum[(j) / TILE_VECTORS][(j) % TILE_VECTORS] // as store_tile takes them
#define FOR_ROW(statement)                                                                                   \
    FOR_UNROLLED (j, VECTORS) statement

INLINE int has_underflowed(const int VECTORS, vec sum[][TILE_VECTORS]) {
    vbits found = {0};
    FOR_ROW(found |= (vbits)((vbits)SUM(j) == SIGN_BIT));
    return vsum((vec)(found & (vbits)vset(1))) != 0;
}

INLINE void store_row(const int VECTORS, vec sum[][TILE_VECTORS], const product *p, dim row) {
    FOR_UNROLLED (part, (VECTORS + TILE_VECTORS - 1) / TILE_VECTORS) {
        const int left = VECTORS - part * TILE_VECTORS, width = left < TILE_VECTORS ? left : TILE_VECTORS;
        const dim first = part * TILE_VECTORS * LANES;
        store_tile(1, width, sum + part, p, row, p->column + first,
                   width < left ? width * LANES : p->columns - first);
    }
}

// Takes some rows through one stretch. The product has VECTORS vectors of columns.
INLINE void row_tiles(const int VECTORS, product *p, sparse_product *s, span rows, dim stretch, const real *b,
                      dim b_panel) {
    const stretch_list list = s->a.stretches[stretch];
    const int is_last = stretch + 1 == s->a.count;
    const real *panels[SPARSE_VECTORS / SPARSE_PANEL];
    FOR_UNROLLED (j, (VECTORS + SPARSE_PANEL - 1) / SPARSE_PANEL) panels[j] = in_register(b + j * b_panel);
    real *waiting = s->sums;
    for (dim row = rows.start, at = list.starts[row]; row < rows.end; row++, waiting += VECTORS * LANES) {
        if (p->ahead.count) take_turn(&p->ahead);
        if (s->next_b.count) take_turn(&s->next_b);
        if (is_last && !p->c_is_near && row + 2 < p->rows)
            prefetch_results(1, VECTORS, p, row + 2, p->column);
        vec sum[SPARSE_VECTORS / TILE_VECTORS][TILE_VECTORS];
        if (stretch == 0) {
            FOR_ROW(SUM(j) = vzero());
        } else {
            FOR_ROW(SUM(j) = vload(waiting + j * LANES));
        }
        for (const dim end = list.starts[row + 1]; at < end; at++) {
            const vec element = vset(list.values[at]);
            const dim bytes = (dim)list.steps[at] * SPARSE_PANEL * VECTOR_BYTES; // one index for all panels
            FOR_ROW({
                const char *first = (const char *)(panels[j / SPARSE_PANEL] + j % SPARSE_PANEL * LANES);
                SUM(j) = vfma(element, vload((const real *)(first + bytes)), SUM(j));
            })
        }
        if (!is_last) {
            FOR_ROW(vstore(waiting + j * LANES, SUM(j)));
        } else if (has_underflowed(VECTORS, sum)) {
            s->left_over[s->left_count++] = row;
        } else {
            store_row(VECTORS, sum, p, row);
        }
    }
}

typedef void (*row_tiles_fn)(product *p, sparse_product *s, span rows, dim stretch, const real *b,
                             dim b_panel);
#define DEFINE_ROW_TILES(VECTORS, ...)                                                                       \
    static void row_tiles_##VECTORS(product *p, sparse_product *s, span rows, dim stretch, const real *b,    \
                                    dim b_panel) {                                                           \
        if (SKIPS_ZEROS) row_tiles(VECTORS, p, s, rows, stretch, b, b_panel);                                \
    }
#define NAME_ROW_TILES(VECTORS, ...) row_tiles_##VECTORS,
EACH_HEIGHT(DEFINE_ROW_TILES, , )
static const row_tiles_fn ROW_TILES[SPARSE_VECTORS] = {EACH_HEIGHT(NAME_ROW_TILES, , )};

static int is_finite(const real *b, dim b_panel, dim steps, dim columns) {
    enum { PANEL = SPARSE_PANEL * LANES };
    vec products[2 * SPARSE_PANEL] = {0}; // with zero
    for (; columns > 0; columns -= PANEL, b += b_panel) {
        dim k = 0;
        for (; columns > PANEL - LANES && k + 2 <= steps; k += 2) {
            FOR_UNROLLED (j, 2 * SPARSE_PANEL)
                products[j] = vfma(vzero(), vload(b + k * PANEL + j * LANES), products[j]);
        }
        for (; k < steps; k++) {
            FOR_UNROLLED (j, SPARSE_PANEL) {
                if (j * LANES < columns)
                    products[j] = vfma(vzero(), vload(b + k * PANEL + j * LANES), products[j]);
            }
        }
    }
    FOR_UNROLLED (j, 2 * SPARSE_PANEL - 1) products[0] += products[j + 1];
    return vsum(products[0]) == 0;
}

// Looks at the stretch of B after this one. After the last comes the first of the next columns.
static void look_past_stretch(sparse_product *s, const product *p, span columns, dim all_columns, dim stretch,
                              dim rows) {
    const unpacked_b *u = &s->unpacked;
    const int is_last = stretch + 1 == s->a.count, moves_on = is_last && columns.end == all_columns;
    const stretch_list *list = s->a.stretches + (is_last ? 0 : stretch + 1);
    const word *b = moves_on ? s->following : u->at ? u->at : p->b;
    const dim first = moves_on ? 0 : is_last ? columns.end : columns.start;
    s->next_b.count = s->next_b.lines = 0;
    if (u->at)
        look_at(&s->next_b, b, list->first * u->step + first * u->column, list->count, u->step,
                length(columns), u->column);
    else
        look_at(&s->next_b, b, first / p->panel * p->b_panel + list->first * p->panel,
                ceil_div(length(columns), p->panel), p->b_panel, list->count * p->panel, 1);
    pace_lookahead(&s->next_b, rows * LOOKAHEAD_STEPS);
}

// The rows that are left over, by the dense tiles. The product is narrowed to these columns.
NOINLINE void multiply_left_over(const product *narrowed, const sparse_product *s, span columns) {
    dim a_rows[SPARSE_ROWS], c_rows[SPARSE_ROWS];
    product p = *narrowed;
    for (dim i = 0; i < s->left_count; i++)
        a_rows[i] = p.a_rows[s->left_over[i]], c_rows[i] = p.c_rows[s->left_over[i]];
    p.a_rows = a_rows, p.c_rows = c_rows, p.rows = s->left_count, p.b_step = p.panel;
    for (dim j = columns.start; j < columns.end; j += p.panel, p.column += p.panel) {
        p.columns = min_dim(p.panel, columns.end - j);
        if (s->unpacked.at)
            pack_unpacked(s->unpacked.panel, &s->unpacked, p.panel, 0,
                          p.more_runs * (p.depth + p.run_gap) + p.depth, j, p.columns);
        p.b = s->unpacked.at ? s->unpacked.panel : narrowed->b + j / p.panel * p.b_panel;
        multiply(&p);
    }
}

// Some rows of one tile's columns, to which the product's C is narrowed.
static void multiply_rows(product *p, sparse_product *s, span rows, span columns, dim all_columns) {
    s->left_count = 0;
    for (dim stretch = 0; stretch < s->a.count; stretch++) {
        const stretch_list *list = s->a.stretches + stretch;
        const int packs = s->unpacked.at != NULL;
        const real *b =
            packs ? s->stretch_of_b : p->b + columns.start / p->panel * p->b_panel + list->first * p->panel;
        const dim b_panel = packs ? list->count * p->panel : p->b_panel;
        if (packs)
            pack_unpacked(s->stretch_of_b, &s->unpacked, p->panel, list->first, list->count, columns.start,
                          p->columns);
        if (!s->rules->b_is_finite &&
            !is_finite(b, b_panel, list->count, p->columns)) { // nothing is stored yet
            fill_offsets(s->left_over, s->left_count = length(rows), rows.start, 1);
            break;
        }
        if (s->fetches_b && rows.start == 0 && rows.end >= 8) // fewer have no time for it
            look_past_stretch(s, p, columns, all_columns, stretch, rows.end);
        ROW_TILES[(p->columns - 1) / LANES](p, s, rows, stretch, b, b_panel);
    }
    if (s->left_count) multiply_left_over(p, s, columns);
    if (s->left_count < length(rows)) fo_skipped += count_zeros(&s->a, rows) * p->columns;
}

// As `multiply`, if A can be listed in the room; it returns whether it could. It paces `ahead` itself.
static int multiply_sparse(product *p, sparse_product *s, void *room) {
    s->left_over = carve(&room, SPARSE_ROWS, sizeof(dim));
    s->sums = carve(&room, min_dim(p->rows, SPARSE_ROWS) * SPARSE_VECTORS, VECTOR_BYTES);
    s->stretch_of_b = carve(&room, LONGEST_STRETCH * SPARSE_VECTORS, VECTOR_BYTES);
    if (!p->depth || !p->rows || !list_nonzeros(&s->a, p, s->rules->stretch_steps, room)) return 0;
    const dim column = p->column, columns = p->columns, panels = ceil_div(columns, p->panel),
              tiles = ceil_div(panels, SPARSE_VECTORS / SPARSE_PANEL),
              blocks = ceil_div(p->rows, SPARSE_ROWS);
    pace_lookahead(&p->ahead, tiles * s->a.count * p->rows * LOOKAHEAD_STEPS);
    s->next_b.count = 0;
    for (dim tile = 0; tile < tiles; tile++) {
        const span part = part_of(tile, tiles, panels),
                   own = {part.start * p->panel, min_dim(part.end * p->panel, columns)};
        p->column = column + own.start, p->columns = length(own);
        for (dim block = 0; block < blocks; block++)
            multiply_rows(p, s, part_of(block, blocks, p->rows), own, columns);
    }
    p->column = column, p->columns = columns;
    return 1;
}

#endif
