// Depthwise convolution whose rows have three neighbouring taps, at a stride of 1 or 2, as in MobileNets.
// With so few taps, tables and parts would cost more than the sums. A tile walks through the channels of a
// few pixels in a row, and loads each input once. It adds in the order of the general form.
#ifndef FASTOPS_DEPTHWISE_ROWS_H
#define FASTOPS_DEPTHWISE_ROWS_H

#include "window.h"

#define ROW_PIXELS                                                                                           \
    (WIDE_LANES ? 7 : 4) // two vectors of each, six of weights and two of inputs fill the registers

typedef struct {
    const real *x, *filter; // the first input inside the image, and the first of its row of taps
    dim pixel, row, tap;    // strides: of x, of its rows of taps, and of the filter
    dim tap_rows, outputs;  // those inside the image, and inside the block
    span inputs;            // the columns under the tile that are inside the image
} row_tile;

INLINE void sum_row_tile(const int STRIDE, const int VECTORS, const row_tile *t, product *p, dim c, dim n) {
    const int ROWS = ROW_PIXELS;
    vec sum[MAX_TILE_ROWS][TILE_VECTORS];
    FOR_TILE(sum[i][j] = vzero())
    for (dim y = 0; y < t->tap_rows; y++) {
        const real *x = t->x + y * t->row + c, *filter = t->filter + 3 * y * t->tap + c;
        vec weights[3][2];
        FOR_UNROLLED (tap, 3) {
            FOR_UNROLLED (j, VECTORS) weights[tap][j] = vload(filter + tap * t->tap + j * LANES);
        }
        FOR_UNROLLED (column, (ROWS - 1) * STRIDE + 3) {
            if (column < t->inputs.start) continue;
            if (column >= t->inputs.end) break;
            FOR_UNROLLED (j, VECTORS) {
                const vec input = vload_n(x + j * LANES, n);
                FOR_UNROLLED (i, ROWS) {
                    const int tap = column - i * STRIDE;
                    if (tap >= 0 && tap < 3) sum[i][j] = vfma(input, weights[tap][j], sum[i][j]);
                }
            }
            x += t->pixel;
        }
    }
    if (t->outputs == ROWS) {
        store_tile(ROWS, VECTORS, sum, p, 0, c, (VECTORS - 1) * LANES + n);
        return;
    }
    FOR_UNROLLED (i, ROWS - 1) {
        if (i < t->outputs) store_tile(1, VECTORS, sum + i, p, i, c, (VECTORS - 1) * LANES + n);
    }
}

INLINE void walk_channels(const int STRIDE, row_tile t, product *p, dim channels) {
    dim c = 0;
    for (; c + 2 * LANES <= channels; c += 2 * LANES) sum_row_tile(STRIDE, 2, &t, p, c, LANES);
    for (; c < channels; c += LANES) sum_row_tile(STRIDE, 1, &t, p, c, min_dim(channels - c, LANES));
}

NOINLINE void walk_at_stride_1(row_tile t, product *p, dim channels) { walk_channels(1, t, p, channels); }
NOINLINE void walk_at_stride_2(row_tile t, product *p, dim channels) { walk_channels(2, t, p, channels); }

// One block of pixels. The filter is (taps, channels rounded up to whole vectors).
NOINLINE void depthwise_by_rows(const window *g, const real *filter, real *result, epilogue post, dim task) {
    pixel_block b;
    span ys, xs;
    locate_block(g, &b, task, &ys, &xs);
    dim outputs[ROW_PIXELS];
    product block = {.c = result, .c_rows = outputs, .scale = 1, .post = post};
    row_tile t = {.pixel = g->channels, .tap = round_up(g->channels, LANES)};
    t.row = min_dim(g->dilation_y, g->height) * g->width * g->channels;
    for (dim image = b.images.start; image < b.images.end; image++) {
        for (dim y = ys.start; y < ys.end; y++) {
            const stretch down =
                stretch_from((span){y, y + 1}, g->height, g->taps_y, g->stride_y, g->dilation_y, g->pad_y);
            for (dim x = xs.start; x < xs.end; x += ROW_PIXELS) {
                const dim left = x * g->stride_x - g->pad_x;
                t.outputs = min_dim(ROW_PIXELS, xs.end - x);
                t.inputs =
                    overlap((span){-left, g->width - left}, (span){0, reach(t.outputs, g->stride_x, 3, 1)});
                t.tap_rows = length(t.inputs) > 0 ? length(down.taps) : 0;
                if (t.tap_rows > 0) {
                    t.x = g->x +
                          ((image * g->height + down.input) * g->width + left + t.inputs.start) * t.pixel;
                    t.filter = filter + 3 * down.taps.start * t.tap;
                }
                fill_offsets(outputs, t.outputs, image * g->out_image + y * g->out_row + x * g->out_pixel,
                             g->out_pixel);
                (g->stride_x == 1 ? walk_at_stride_1 : walk_at_stride_2)(t, &block, g->channels);
            }
        }
    }
}

#endif
