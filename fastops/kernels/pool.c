// Pooling on channels-last images. The windows come as tables, so padding, ceil_mode, adaptive and global
// pooling are all the same to the kernels.
#include "epilogue.h"
#include "long_sum.h"

// Along one axis: output i covers inputs [start, end), and an average divides by the product of both axes'
// counts.
typedef struct {
    dim start, end, count;
} pool_window;

RECORD(pooling, {
    const pool_window *down, *across; // for each output row and column
    dim images, height, width, channels, out_height, out_width;
    dim row_block; // a task's rows of what it writes, counted through all images
    dim widest;    // a maximum's place is (its row in the window) * widest + (its column in the window)
});

// VECTORS vectors of channels of one window, whose first pixel is at x.
INLINE void max_window(const int VECTORS, const int PLACES, const pooling *g, const real *x, dim height,
                       dim width, real *y, real *places, dim n) {
    vec best[2], place[2], first = vzero();
    FOR_UNROLLED (v, VECTORS) best[v] = vset(-INFINITY), place[v] = vzero();
    for (dim i = 0; i < height; i++, x += g->width * g->channels, first += vset((real)g->widest)) {
        vec here = first;
        for (dim j = 0; j < width; j++, here += vset(1)) {
            FOR_UNROLLED (v, VECTORS) {
                const vec value = vload_n(x + j * g->channels + v * LANES, n);
                if (PLACES) { // a NaN in `best` gives way only to another NaN
                    const vec bar = vselect(vless_equal(best[v], best[v]), best[v], vset(INFINITY));
                    place[v] = vselect(vless_equal(value, bar), place[v], here);
                }
                best[v] = vselect(vless_equal(value, value), vmax(value, best[v]), value);
            }
        }
    }
    FOR_UNROLLED (v, VECTORS) {
        vstore_n(y + v * LANES, best[v], n);
        if (PLACES) vstore_n(places + v * LANES, place[v], n);
    }
}

INLINE void max_rows(const int PLACES, const pooling g, const real *x, real *y, real *places, span rows) {
    for (dim row = rows.start; row < rows.end; row++) {
        const pool_window down = g.down[row % g.out_height];
        const real *top = x + (row / g.out_height * g.height + down.start) * g.width * g.channels;
        for (dim column = 0; column < g.out_width; column++) {
            const dim height = down.end - down.start, width = g.across[column].end - g.across[column].start;
            const dim at = (row * g.out_width + column) * g.channels;
            const real *corner = top + g.across[column].start * g.channels;
            dim c = 0;
            for (; c + 2 * LANES <= g.channels; c += 2 * LANES)
                max_window(2, PLACES, &g, corner + c, height, width, y + at + c, places + at + c, LANES);
            FOR_VECTORS (rest, n, c, g.channels)
                max_window(1, PLACES, &g, corner + rest, height, width, y + at + rest, places + at + rest, n);
        }
    }
}

// y = the window's first maximum, or a NaN if it holds one. `places`, if given, is laid out like y.
KERNEL(max_pool, {
    pooling g;
    const real *x;
    real *y, *places;
}) {
    const span rows = block_of(task, p->g.row_block, p->g.images * p->g.out_height);
    if (p->places)
        max_rows(1, p->g, p->x, p->y, p->places, rows);
    else
        max_rows(0, p->g, p->x, p->y, p->y, rows);
}

KERNEL(average_pool, {
    pooling g;
    const real *x;
    real *y;
}) {
    const average_pool_args q = *p;
    const dim channels = q.g.channels;
    span rows = block_of(task, q.g.row_block, q.g.images * q.g.out_height);
    for (dim row = rows.start; row < rows.end; row++) {
        const pool_window down = q.g.down[row % q.g.out_height];
        const real *image = q.x + row / q.g.out_height * q.g.height * q.g.width * channels;
        for (dim column = 0; column < q.g.out_width; column++) {
            const pool_window across = q.g.across[column];
            FOR_VECTORS (c, n, 0, channels) {
                long_sum sum = empty_sum();
                for (dim i = down.start; i < down.end; i++) {
                    for (dim j = across.start; j < across.end; j++)
                        add_term(&sum, vload_n(image + (i * q.g.width + j) * channels + c, n));
                }
                vstore_n(q.y + (row * q.g.out_width + column) * channels + c,
                         lane_sums(sum) / vset((real)(down.count * across.count)), n);
            }
        }
    }
}

// For input pixel (y, x) and window (i, j): the pixel's place in the window, or an average's divisor.
INLINE vec pool_key(const pooling *g, const real *places, dim y, dim x, dim i, dim j) {
    const pool_window down = g->down[i], across = g->across[j];
    return vset((real)(places ? (y - down.start) * g->widest + x - across.start : down.count * across.count));
}

INLINE vec pooled_share(const real *dy, const real *places, dim from, vec key, dim n) {
    const vec gradient = vload_n(dy + from, n);
    if (!places) return gradient / key;
    return vselect(vless(vabs(vload_n(places + from, n) - key), vset(0.5)), gradient, vzero());
}

// With `places` this is the gradient of max_pool, and without them that of average_pool.
RECORD(unpooling, {
    pooling g;
    const span *rows_over, *columns_over; // for each input row and column, the outputs whose windows hold it
    const real *dy, *places;
    real *dx;
    epilogue post;
});

// The gradient of input pixel (y, x), which goes to dx + at. `image` is its image's first row in dy.
INLINE void gather_shares(const int LONG, const unpooling *q, dim image, dim y, dim x, dim at) {
    const span down = q->rows_over[y], across = q->columns_over[x];
    FOR_VECTORS (c, n, 0, q->g.channels) {
        long_sum sum = empty_sum();
        for (dim i = down.start; i < down.end; i++) {
            for (dim j = across.start; j < across.end; j++) {
                const dim from = ((image + i) * q->g.out_width + j) * q->g.channels + c;
                sum.run += pooled_share(q->dy, q->places, from, pool_key(&q->g, q->places, y, x, i, j), n);
                if (LONG) count_term(&sum);
            }
        }
        vstore_n(q->dx + at + c, finish(&q->post, LONG ? lane_sums(sum) : sum.run, at + c, c, n), n);
    }
}

// Each input pixel gathers from the windows that hold it, so threads own their outputs.
KERNEL(pool_grad, { unpooling u; }) {
    const unpooling q = p->u;
    const dim channels = q.g.channels;
    const span rows = block_of(task, q.g.row_block, q.g.images * q.g.height);
    for (dim row = rows.start; row < rows.end; row++) {
        const dim y = row % q.g.height, image = row / q.g.height * q.g.out_height;
        const span down = q.rows_over[y];
        for (dim x = 0; x < q.g.width; x++) {
            const span across = q.columns_over[x];
            const dim at = (row * q.g.width + x) * channels;
            if (down.end - down.start == 1 && across.end - across.start == 1) { // windows that do not overlap
                const dim from = ((image + down.start) * q.g.out_width + across.start) * channels;
                const vec key = pool_key(&q.g, q.places, y, x, down.start, across.start);
                FOR_VECTORS (c, n, 0, channels)
                    vstore_n(q.dx + at + c,
                             finish(&q.post, pooled_share(q.dy, q.places, from + c, key, n), at + c, c, n),
                             n);
                continue;
            }
            if ((down.end - down.start) * (across.end - across.start) <= LONG_SUM_RUN)
                gather_shares(0, &q, image, y, x, at);
            else
                gather_shares(1, &q, image, y, x, at);
        }
    }
}
