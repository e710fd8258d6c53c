// The micro-kernel. FC, FSP and every convolution are loops around `multiply`.
#ifndef FASTOPS_TILE_H
#define FASTOPS_TILE_H

#include "epilogue.h"
#include "lookahead.h"

// Where a vector has many lanes, a narrow B wastes them and leaves each element of A a single use. Reading A
// two neighbouring elements at a time doubles B's width.
enum {
    UNPAIRED,
    PAIRED_STEPS, // the two are steps of one sum: B's lanes are (column, step), and each two are added at the
                  // end
    PAIRED_ROWS,  // the two are rows of C: B holds each column twice, and C's lanes are (column, row)
};

// An int8 stands for (byte - zero) * scale in A, and for byte * its column's scale in B.
typedef struct {
    float scale; // NaN for a sample that is not finite
    int32_t zero;
} sample_scale;

// Only products of integers have it; int16 has no zero. The arrays for B's columns are padded to whole
// vectors.
RECORD(scaling, {
    const sample_scale *sample_scales;
    const real *column_scales;
    const int32_t *column_sums; // of B's bytes
    double low, high; // unless they are equal, a sum and its bias are clipped to these, before any addend
});

// C[i, column + j] = finish(scale * sum over k of A[i, k] * B[k, j]).
//
// A is read through two offset tables, so one kernel serves any strides, a convolution's pixels and taps,
// and their transpose. B is cut into panels of `panel` columns whose rows can be read in whole vectors.
// An element is summed in the order of k whichever tile it falls in, so cutting rows and columns
// differently changes no bit. k counts words (form.h).
typedef struct {
    const word *a; // A[i, k] = a[a_rows[i] + a_steps[k]]
    const dim *a_rows, *a_steps;
    const word *b; // B[k, j] = b[j / panel * b_panel + k * b_step + j % panel]
    dim b_step, b_panel, panel;
    real *c; // C[i, j] = c[c_rows[i] + j]
    const dim *c_rows;
    dim rows, depth, column, columns; // `columns` counts B's lanes; with pairs there is only one panel
    dim more_runs, run_gap; // after `depth` steps, so many more runs as long, each after skipping `run_gap`
    dim pairing;
    int in_fours;  // the steps of each run, four at a time, are neighbours in A
    int c_is_near; // the caches hold C, or fetch it by themselves
    real scale;
    scaling scales; // with a sample_scale for each row
    epilogue post;
    lookahead ahead;
} product;

// The sum has so many runs of so many steps, which begin `pitch` steps apart.
INLINE void set_runs(product *p, dim runs, dim steps, dim pitch) {
    p->run_gap = pitch - steps;
    p->depth = p->run_gap ? steps : steps * runs, p->more_runs = p->run_gap ? runs - 1 : 0;
}

#define MAX_TILE_ROWS 12
static const int TILE_ROWS[] = {TILE_ROWS_1, TILE_ROWS_2, TILE_ROWS_3, TILE_ROWS_4};

#define FOR_TILE(statement)                                                                                  \
    FOR_UNROLLED (i, ROWS) {                                                                                 \
        FOR_UNROLLED (j, VECTORS) statement;                                                                 \
    }

// Vector j of a tile's row, of which the last may have only n lanes.
#define TILE_LOAD(row)                                                                                       \
    (j < VECTORS - 1 ? vload((row) + j * LANES)                                                              \
     : WIDE_LANES    ? vload_part((row) + j * LANES, n)                                                      \
                     : vload_n((row) + j * LANES, n))

INLINE void store_tile(const int ROWS, const int VECTORS, vec sum[][TILE_VECTORS], const product *p, dim row,
                       dim column, dim columns) {
    const dim *at = p->c_rows + row, n = columns - (VECTORS - 1) * LANES;
    const epilogue *e = &p->post;
    if (e->activation > RELU) {
        real
            room[(MAX_TILE_ROWS * TILE_VECTORS + 1) * LANES]; // aligned by hand, which spares a frame pointer
        real *sums = room + -(uintptr_t)room % VECTOR_BYTES / sizeof(real);
        FOR_TILE(vstore(sums + (i * VECTORS + j) * LANES, sum[i][j]))
        finish_block(e, sums, VECTORS * LANES, p->scale, p->c, at, ROWS, column, columns);
        return;
    }
    // `finish`, with each test made once for the whole tile.
    if (p->scale != 1) FOR_TILE(sum[i][j] *= vset(p->scale))
    if (e->bias) FOR_TILE(sum[i][j] += TILE_LOAD(e->bias + column))
    if (e->addend) FOR_TILE(sum[i][j] += TILE_LOAD(e->addend + column + at[i]))
    if (e->gate) {
        FOR_TILE(sum[i][j] = relu_grad(sum[i][j], TILE_LOAD(e->gate + column + at[i])))
    } else if (e->activation) {
        FOR_TILE(sum[i][j] = relu(sum[i][j]))
        if (e->ceiling != 0) FOR_TILE(sum[i][j] = vmin(vset((real)e->ceiling), sum[i][j]))
    }
    real *c = p->c + column;
    FOR_UNROLLED (i, ROWS) {
        real *to = c + at[i];
        FOR_UNROLLED (j, VECTORS) vstore_n(to + j * LANES, sum[i][j], j == VECTORS - 1 ? n : LANES);
    }
}

// Turns the exact sums of integers into those of the numbers that they stand for.
INLINE void scale_tile(const int ROWS, const int VECTORS, vec sum[][TILE_VECTORS], const product *p, dim row,
                       dim column, dim columns) {
#if QUANTISED || IS_INT16
    typedef int32_t vints __attribute__((vector_size(VECTOR_BYTES)));
    const scaling *s = &p->scales;
    const sample_scale *rows = s->sample_scales + row;
    FOR_UNROLLED (j, VECTORS) {
        vints bytes = {0};
        if (QUANTISED) memcpy(&bytes, s->column_sums + column + j * LANES, sizeof bytes);
        const vec scales = vload(s->column_scales + column + j * LANES);
        FOR_UNROLLED (i, ROWS)
            sum[i][j] = __builtin_convertvector((vints)sum[i][j] - bytes * rows[i].zero, vec) * scales *
                        vset(rows[i].scale);
    }
    if (!QUANTISED || s->low == s->high) return;
    const dim n = columns - (VECTORS - 1) * LANES;
    FOR_UNROLLED (j, VECTORS) {
        const vec bias = p->post.bias ? TILE_LOAD(p->post.bias + column) : vzero();
        const vec low = vset((real)s->low) - bias, high = vset((real)s->high) - bias;
        FOR_UNROLLED (i, ROWS) sum[i][j] = vmin(high, vmax(low, sum[i][j]));
    }
#endif
}

// Fetches what the tile's epilogue touches.
INLINE void prefetch_results(const int ROWS, const int VECTORS, const product *p, dim row, dim column) {
    const epilogue *e = &p->post;
    const real *touched[] = {p->c, e->gate, e->addend == p->c ? NULL : e->addend};
    _Pragma("GCC unroll 1") for (int t = 0; t < 3; t++) {
        if (!touched[t]) continue;
        FOR_UNROLLED (i, ROWS) {
            FOR_UNROLLED (line, (VECTORS * VECTOR_BYTES + LINE_BYTES - 1) / LINE_BYTES)
                __builtin_prefetch((const char *)(touched[t] + column + p->c_rows[row + i]) +
                                   line * LINE_BYTES);
        }
    }
}

// Keeps the compiler from splitting an address into parts that each need a register.
INLINE const real *in_register(const real *address) {
    __asm__("" : "+r"(address));
    return address;
}

INLINE void take_step(const int ROWS, const int VECTORS, const int PAIRS, vec sum[][TILE_VECTORS],
                      const word **a, dim step, const word *b, dim b_step) {
    vec across[TILE_VECTORS][GROUP_WORDS], element[GROUP_WORDS];
    FOR_UNROLLED (j, VECTORS) {
        FOR_UNROLLED (w, GROUP_WORDS) across[j][w] = vload(b + w * b_step + j * LANES);
    }
    FOR_UNROLLED (i, ROWS) {
        FOR_UNROLLED (w, GROUP_WORDS) element[w] = PAIRS ? vload_pair(a[i] + step) : vset(a[i][step + w]);
        FOR_UNROLLED (j, VECTORS) sum[i][j] = vproducts(element, across[j], sum[i][j]);
    }
}

#if TAKES_SQUARES
// Takes `count` steps, a multiple of four. Meanwhile rows 2i and 2i + 1 of `sum` hold the left and the right
// square of those rows. An odd last row is its own partner.
INLINE void take_square_steps(const int ROWS, const int VECTORS, vec sum[][TILE_VECTORS], const word **a,
                              const dim *step, dim count, const word *b, dim b_step) {
    FOR_UNROLLED (i, (ROWS + 1) / 2) {
        FOR_UNROLLED (j, VECTORS) {
            if (2 * i + 1 == ROWS) sum[ROWS][j] = vzero();
            vswap_halves(&sum[2 * i][j], &sum[2 * i + 1][j]);
        }
    }
    for (const dim *end = step + count; step != end; step += 2, b += 2 * b_step) {
        vec columns[TILE_VECTORS][2];
        FOR_UNROLLED (j, VECTORS)
            vtwo_columns(columns[j], vload(b + j * LANES), vload(b + b_step + j * LANES));
        FOR_UNROLLED (i, (ROWS + 1) / 2) {
            const vec rows = vtwo_rows(a[2 * i] + *step, a[min_dim(2 * i + 1, ROWS - 1)] + *step);
            FOR_UNROLLED (j, VECTORS) {
                FOR_UNROLLED (half, 2)
                    sum[2 * i + half][j] = vsquare_products(rows, columns[j][half], sum[2 * i + half][j]);
            }
        }
    }
    FOR_UNROLLED (i, (ROWS + 1) / 2) {
        FOR_UNROLLED (j, VECTORS) vswap_halves(&sum[2 * i][j], &sum[2 * i + 1][j]);
    }
}
#endif

// ROWS x VECTORS sums in registers, starting at `row` and at column `column` of C.
INLINE void tile(const int ROWS, const int VECTORS, const int PAIRS, product *p, dim row, const word *b,
                 dim column, dim columns) {
    vec sum[MAX_TILE_ROWS][TILE_VECTORS];
    const word *a[MAX_TILE_ROWS];
    FOR_TILE(sum[i][j] = vzero())
    if (!p->c_is_near && p->depth * (p->more_runs + 1) >= 16) // long enough to hide the wait
        prefetch_results(ROWS, VECTORS, p, row, column);

    // The rows' addresses need nearly all general registers. So they are kept whole, and what changes only
    // between stretches of the loop is kept in memory.
    FOR_UNROLLED (i, ROWS) a[i] = in_register(p->a + p->a_rows[row + i]);
    volatile struct {
        product *p;
        const dim *end;
        dim runs, row, column, columns;
    } rest; // set field by field: an initialiser is built apart, and its copy waits for those stores
    rest.p = p, rest.end = p->a_steps + p->depth, rest.runs = p->more_runs;
    rest.row = row, rest.column = column, rest.columns = columns;
    for (const dim *step = p->a_steps; step != rest.end;) {
        const dim *pause = rest.end;
        if ((p = rest.p)->ahead.count) {
            take_turn(&p->ahead);
            pause = step + min_dim(pause - step, LOOKAHEAD_STEPS);
        }
        const dim b_step = p->b_step;
        if (UNROLLS_TILES && VECTORS == 2 && ROWS >= 4 && p->in_fours && b_step == VECTORS * LANES) {
            for (; pause - step >= 4; step += 4, b += 4 * VECTORS * LANES) {
                const dim first = *step;
                FOR_UNROLLED (k, 4 / GROUP_WORDS)
                    take_step(ROWS, VECTORS, PAIRS, sum, a, first + k * GROUP_WORDS,
                              b + k * GROUP_WORDS * VECTORS * LANES, VECTORS * LANES);
            }
        }
#if TAKES_SQUARES
        if (ROWS > 1 && p->in_fours) {
            const dim count = (pause - step) / 4 * 4;
            take_square_steps(ROWS, VECTORS, sum, a, step, count, b, b_step);
            step += count, b += count * b_step;
        }
#endif
        for (; step != pause; step += GROUP_WORDS, b += GROUP_WORDS * b_step)
            take_step(ROWS, VECTORS, PAIRS, sum, a, *step, b, b_step);
        if (step == rest.end && rest.runs) {
            p = rest.p, rest.runs = rest.runs - 1;
            step += p->run_gap, b += p->run_gap * p->b_step, rest.end = step + p->depth;
        }
    }
    p = rest.p, row = rest.row, column = rest.column, columns = rest.columns;

    if (PAIRS && p->pairing == PAIRED_STEPS) {
        FOR_UNROLLED (i, ROWS) {
            FOR_UNROLLED (j, (VECTORS + 1) / 2)
                sum[i][j] = vadd_pairs(sum[i][2 * j], sum[i][min_dim(2 * j + 1, VECTORS - 1)]);
        }
        store_tile(ROWS, (VECTORS + 1) / 2, sum, p, row, column, columns / 2);
    } else {
        scale_tile(ROWS, VECTORS, sum, p, row, column, columns);
        store_tile(ROWS, VECTORS, sum, p, row, column, columns);
    }
}

// One function for each tile shape, so that each gets the registers to itself.
typedef void (*tile_fn)(product *p, dim row, const word *b, dim column, dim columns);
#define DEFINE_TILE(ROWS, VECTORS, PAIRS)                                                                    \
    static void tile_##ROWS##x##VECTORS##_##PAIRS(product *p, dim row, const word *b, dim column,            \
                                                  dim columns) {                                             \
        if (ROWS <= TILE_ROWS_##VECTORS && PAIRS <= TAKES_PAIRS)                                             \
            tile(ROWS, VECTORS, PAIRS, p, row, b, column, columns);                                          \
    }
#define NAME_TILE(ROWS, VECTORS, PAIRS) tile_##ROWS##x##VECTORS##_##PAIRS,
// clang-format off
#define EACH_HEIGHT(F, V, P) F(1, V, P) F(2, V, P) F(3, V, P) F(4, V, P) F(5, V, P) F(6, V, P) \
                             F(7, V, P) F(8, V, P) F(9, V, P) F(10, V, P) F(11, V, P) F(12, V, P)
#define EACH_TILE(F, P) EACH_HEIGHT(F, 1, P) EACH_HEIGHT(F, 2, P) EACH_HEIGHT(F, 3, P) EACH_HEIGHT(F, 4, P)
EACH_TILE(DEFINE_TILE, 0)
EACH_TILE(DEFINE_TILE, 1)
static const tile_fn TILES[2][4 * MAX_TILE_ROWS] = {{EACH_TILE(NAME_TILE, 0)}, {EACH_TILE(NAME_TILE, 1)}};
// clang-format on

// About the steps that all tiles of such a product make together.
INLINE dim tile_steps(dim rows, dim depth, dim columns, dim panel) {
    return rows / TILE_ROWS[panel / LANES - 1] * ceil_div(columns, panel) * depth;
}

// A strip of A's rows stays in L1 while B's panels pass by from L2.
static void multiply(product *p) {
    if (p->rows == 0 || p->columns == 0) return;
    const tile_fn *tiles = TILES[p->pairing != UNPAIRED];
    const dim tallest = TILE_ROWS[ceil_div(min_dim(p->panel, p->columns), LANES) - 1];
    // Strips of nearly equal height: a last strip of one or two rows could not keep the FMA units busy.
    const dim strips = ceil_div(p->rows, tallest), height = p->rows / strips, taller = p->rows % strips;
    for (dim strip = 0, row = 0; strip < strips; strip++) {
        const dim rows = height + (strip < taller);
        const word *b = p->b;
        for (dim j = 0; j < p->columns; j += p->panel, b += p->b_panel) {
            const dim columns = min_dim(p->panel, p->columns - j);
            tiles[(columns - 1) / LANES * MAX_TILE_ROWS + rows - 1](p, row, b, p->column + j, columns);
        }
        row += rows;
    }
}

INLINE void fill_offsets(dim *offsets, dim count, dim first, dim stride) {
    for (dim i = 0; i < count; i++) offsets[i] = first + i * stride;
}

INLINE dim *carve_offsets(void **scratch, dim count, dim stride) {
    dim *offsets = carve(scratch, count, sizeof(dim));
    fill_offsets(offsets, count, 0, stride);
    return offsets;
}

#endif
