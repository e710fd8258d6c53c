// Pooling on channels-last images. The windows come as tables, so padding, ceil_mode, adaptive and global
// pooling are all the same to the kernels.
#include "batch_norm.h"
#include "epilogue.h"
#include "long_sum.h"
#include "tables.h"

RECORD(pooling, {
    const pool_window *down, *across; // for each output row and column
    dim images, height, width, channels, out_height, out_width;
    dim row_block; // a task's rows of what it writes, counted through all images
    dim widest;    // a maximum's place is (its row in the window) * widest + (its column in the window)
});

// y = the window's first maximum, or a NaN if it holds one. The other results are optional, and laid out like
// y. With `moments`, the maxima are those of a batch norm and a ReLU of x, and `chosen` is x where they were.
RECORD(maxima, {
    pooling g;
    const real *x, *moments, *bias;
    real *y, *places, *chosen;
});

enum { ONLY_MAXIMA, WITH_PLACES, NORMALISED };

// VECTORS vectors of channels from c on, of the window whose first pixel is at x and whose results go to
// `at`.
INLINE void max_window(const int VECTORS, const int KIND, const maxima *q, const real *x, dim height,
                       dim width, dim at, dim c, dim n) {
    const dim channels = q->g.channels;
    vec best[2], place[2], chosen[2], first = vzero();
    FOR_UNROLLED (v, VECTORS) best[v] = vset(-INFINITY), place[v] = chosen[v] = vzero();
    for (dim i = 0; i < height; i++, x += q->g.width * channels, first += vset((real)q->g.widest)) {
        vec here = first;
        for (dim j = 0; j < width; j++, here += vset(1)) {
            FOR_UNROLLED (v, VECTORS) {
                const dim lane = c + v * LANES;
                const vec input = vload_n(x + j * channels + lane, n);
                const vec value = KIND != NORMALISED ? input
                                                     : normalise(q->moments, input, channels, lane, n) +
                                                           vload_n(q->bias + lane, n);
                if (KIND != ONLY_MAXIMA) { // a NaN in `best` gives way only to another NaN
                    const vmask stays = vless_equal(value, vif_nan(best[v], vset(INFINITY), best[v]));
                    place[v] = vselect(stays, place[v], here), chosen[v] = vselect(stays, chosen[v], input);
                }
                best[v] = vif_nan(value, value, vmax(value, best[v]));
            }
        }
    }
    FOR_UNROLLED (v, VECTORS) {
        vstore_n(q->y + at + c + v * LANES, KIND == NORMALISED ? relu(best[v]) : best[v], n);
        if (KIND != ONLY_MAXIMA) vstore_n(q->places + at + c + v * LANES, place[v], n);
        if (KIND == NORMALISED) vstore_n(q->chosen + at + c + v * LANES, chosen[v], n);
    }
}

INLINE void max_rows(const int KIND, const maxima q, span rows) {
    const pooling g = q.g;
    for (dim row = rows.start; row < rows.end; row++) {
        const pool_window down = g.down[row % g.out_height];
        const real *top = q.x + (row / g.out_height * g.height + down.start) * g.width * g.channels;
        for (dim column = 0; column < g.out_width; column++) {
            const dim height = down.end - down.start, width = g.across[column].end - g.across[column].start;
            const dim at = (row * g.out_width + column) * g.channels;
            const real *corner = top + g.across[column].start * g.channels;
            dim c = 0;
            for (; c + 2 * LANES <= g.channels; c += 2 * LANES)
                max_window(2, KIND, &q, corner, height, width, at, c, LANES);
            FOR_VECTORS (rest, n, c, g.channels) max_window(1, KIND, &q, corner, height, width, at, rest, n);
        }
    }
}

KERNEL(max_pool, { maxima m; }) {
    const span rows = block_of(task, p->m.g.row_block, p->m.g.images * p->m.g.out_height);
    if (p->m.moments)
        max_rows(NORMALISED, p->m, rows);
    else if (p->m.places)
        max_rows(WITH_PLACES, p->m, rows);
    else
        max_rows(ONLY_MAXIMA, p->m, rows);
}

// y = x at the `places` of max_pool, for a second derivative.
KERNEL(take_maxima, {
    pooling g;
    const real *x, *places;
    real *y;
}) {
    const pooling g = p->g;
    const span rows = block_of(task, g.row_block, g.images * g.out_height);
    for (dim row = rows.start; row < rows.end; row++) {
        const dim top = row / g.out_height * g.height + g.down[row % g.out_height].start;
        for (dim column = 0; column < g.out_width; column++) {
            const real *corner = p->x + (top * g.width + g.across[column].start) * g.channels;
            for (dim c = 0, at = (row * g.out_width + column) * g.channels; c < g.channels; c++, at++) {
                const int32_t place = (int32_t)p->places[at], widest = (int32_t)g.widest;
                p->y[at] = corner[(place / widest * g.width + place % widest) * g.channels + c];
            }
        }
    }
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

// With `places` this is the gradient of max_pool, and without them that of average_pool. With `x`, it goes
// on through the batch norm of x that was pooled.
RECORD(unpooling, {
    pooling g;
    const span *rows_over, *columns_over; // for each input row and column, the outputs whose windows hold it
    const real *dy, *places, *x;
    real *dx;
    normalising norm;
    epilogue post;
});

INLINE void store_unpooled(const unpooling *q, vec share, vec value, dim at, dim c, dim n) {
    if (q->x) value = normalise_grad(&q->norm, share, value, vload_n(q->x + at + c, n), q->g.channels, c, n);
    vstore_n(q->dx + at + c, finish(&q->post, value, at + c, c, n), n);
}

// The gradient of input pixel (y, x), which goes to dx + at. `image` is its image's first row in dy.
INLINE void gather_shares(const int LONG, const unpooling *q, vec share, dim image, dim y, dim x, dim at) {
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
        store_unpooled(q, share, LONG ? lane_sums(sum) : sum.run, at, c, n);
    }
}

// Each input pixel gathers from the windows that hold it, so threads own their outputs.
KERNEL(pool_grad, { unpooling u; }) {
    const unpooling q = p->u;
    const vec share = vset(-1 / (real)(q.g.images * q.g.height * q.g.width));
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
                dim c = 0;
                for (; c + LANES <= channels; c += LANES)
                    store_unpooled(&q, share, pooled_share(q.dy, q.places, from + c, key, LANES), at, c,
                                   LANES);
                if (c < channels)
                    store_unpooled(&q, share, pooled_share(q.dy, q.places, from + c, key, channels - c), at,
                                   c, channels - c);
                continue;
            }
            if ((down.end - down.start) * (across.end - across.start) <= LONG_SUM_RUN)
                gather_shares(0, &q, share, image, y, x, at);
            else
                gather_shares(1, &q, share, image, y, x, at);
        }
    }
}
