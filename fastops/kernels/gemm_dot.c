// The dot-product form of a matrix product, for A and B that are both contiguous along k. Nothing is packed.
#include "matrices.h"

#define DOT_COLUMNS 4
#define DOT_BLOCK 64 // rows and columns whose sums are finished together

INLINE void dot_step(const int ROWS, const int IS_HEAD, vec sum[][DOT_COLUMNS], const real *a, dim a_row,
                     const real *const *b, dim k, dim n) {
    vec down[DOT_ROWS];
    FOR_UNROLLED (i, ROWS) down[i] = IS_HEAD ? vload_last(a + i * a_row, n) : vload_n(a + i * a_row + k, n);
    FOR_UNROLLED (j, DOT_COLUMNS) {
        vec across = IS_HEAD ? vload_last(b[j], n) : vload_n(b[j] + k, n);
        FOR_UNROLLED (i, ROWS) sum[i][j] = vfma(down[i], across, sum[i][j]);
    }
}

// Meanwhile it fetches the columns that lie `ahead` bytes on, unless that is 0.
INLINE void dot_tile(const int ROWS, real *sums, const real *a, dim a_row, const real *const *b, dim depth,
                     dim head, dim ahead) {
    vec sum[DOT_ROWS][DOT_COLUMNS];
    FOR_UNROLLED (i, ROWS) {
        FOR_UNROLLED (j, DOT_COLUMNS) sum[i][j] = vzero();
    }
    const dim line = LINE_BYTES / sizeof(real);
    if (WIDE_LANES && head) dot_step(ROWS, 1, sum, a, a_row, b, 0, head);
    dim k = head;
    for (; ahead && k + line <= depth; k += line) {
        FOR_UNROLLED (j, DOT_COLUMNS) __builtin_prefetch((const void *)((uintptr_t)(b[j] + k) + ahead), 0, 2);
        FOR_UNROLLED (part, LINE_BYTES / VECTOR_BYTES)
            dot_step(ROWS, 0, sum, a, a_row, b, k + part * LANES, LANES);
    }
    for (; k + LANES <= depth; k += LANES) dot_step(ROWS, 0, sum, a, a_row, b, k, LANES);
    if (k < depth) dot_step(ROWS, 0, sum, a, a_row, b, k, (depth - k) % LANES);
    FOR_UNROLLED (i, ROWS) {
        real *row = sums + i * DOT_BLOCK;
        vsum4(row, sum[i][0], sum[i][1], sum[i][2], sum[i][3]);
        FOR_UNROLLED (j, WIDE_LANES * DOT_COLUMNS) row[j] += 0; // whether a -0 survives would follow the head
    }
}

// The steps before B's next cache line. NumPy aligns to 16 bytes, so each wide load would straddle two lines,
// unless these go first. Every lane's sum is then only moved by whole quarters, which vsum4 does not notice.
INLINE dim head_of(const real *b, dim b_column, dim depth) {
    const int suits = WIDE_LANES && FO_REAL_BITS == 32 && (uintptr_t)b % 16 == 0 && b_column % LANES == 0;
    return suits && depth >= 12 * LANES ? (dim)(-(uintptr_t)b % VECTOR_BYTES / sizeof(real)) : 0;
}

// Four columns of B stay in L1 while A's rows pass by.
NOINLINE void dot_block(real *sums, const real *a, dim a_row, dim rows, const real *b, dim b_column,
                        dim columns, dim depth, dim fetch) {
    const dim strips = ceil_div(rows, DOT_ROWS), height = rows / strips, taller = rows % strips;
    const dim head = head_of(b, b_column, depth);
    for (dim j = 0; j < columns; j += DOT_COLUMNS) {
        const real *four[DOT_COLUMNS]; // past the edge, the last column is summed again and dropped
        FOR_UNROLLED (i, DOT_COLUMNS) four[i] = b + min_dim(j + i, columns - 1) * b_column;
        for (dim strip = 0, row = 0; strip < strips; strip++) {
            const dim count = height + (strip < taller);
            const dim ahead = fetch && strip + 1 == strips ? DOT_COLUMNS * b_column * (dim)sizeof(real) : 0;
            FOR_UNROLLED (i, DOT_ROWS) {
                if (count == i + 1)
                    dot_tile(i + 1, sums + row * DOT_BLOCK + j, a + row * a_row, a_row, four, depth, head,
                             ahead);
            }
            row += count;
        }
    }
}

// With `swap`, for a narrow B, the two operands change places and the sums are transposed afterwards.
// `fetch`: the operand that is taken four at a time comes from memory.
KERNEL(gemm_dot, {
    matrices g;
    dim swap, fetch;
}) {
    const matrices *g = &p->g;
    const matrix_task t = open_matrices(g, task);
    real sums[DOT_BLOCK * DOT_BLOCK] __attribute__((aligned(64)));
    dim c_rows[DOT_BLOCK];
    real *swapped = carve(&scratch, p->swap ? g->n * DOT_BLOCK : 0, sizeof(real)), *biases = scratch;
    // Rows of a few elements that lie end to end are finished as one long row, whose bias repeats.
    const int flat = p->swap && g->n <= LANES / 2 && g->c_row == g->n && g->n_block >= g->n;
    for (dim i = 0; flat && g->post.bias && i < min_dim(DOT_BLOCK, t.rows.end - t.rows.start); i++)
        for (dim j = 0; j < g->n; j++) biases[i * g->n + j] = g->post.bias[j];
    for (dim row = t.rows.start; row < t.rows.end; row += DOT_BLOCK) {
        const dim rows = min_dim(DOT_BLOCK, t.rows.end - row);
        fill_offsets(c_rows, rows, t.c + row * g->c_row, g->c_row);
        for (dim k = t.steps.start; k < t.steps.end; k += g->k_block) {
            const dim depth = min_dim(g->k_block, t.steps.end - k);
            epilogue post = partial_epilogue(g->post, g->c, k == t.steps.start, k + depth == t.steps.end);
            for (dim column = t.columns.start; column < t.columns.end; column += DOT_BLOCK) {
                const dim columns = min_dim(DOT_BLOCK, t.columns.end - column);
                const real *a = g->a + t.a + row * g->a_row + k, *b = g->b + t.b + column * g->b_column + k;
                if (p->swap) {
                    dot_block(swapped, b, g->b_column, columns, a, g->a_row, rows, depth, p->fetch);
                    copy_matrix(sums, flat ? columns : DOT_BLOCK, swapped, 1, DOT_BLOCK, rows, columns,
                                !flat);
                } else {
                    dot_block(sums, a, g->a_row, rows, b, g->b_column, columns, depth, p->fetch);
                }
                if (flat && post.bias) post.bias = biases;
                finish_block(&post, sums, DOT_BLOCK, (real)g->scale, g->c, c_rows, flat ? 1 : rows, column,
                             flat ? rows * columns : columns);
            }
        }
    }
}
