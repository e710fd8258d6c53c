// Blocks of output pixels of a convolution, and the input under them.
#ifndef FASTOPS_WINDOW_H
#define FASTOPS_WINDOW_H

#include "pack.h"
#include "tile.h"

// Output pixel (y, x) reads input pixel (y * stride_y + tap_y * dilation_y - pad_y, likewise for x), or zero
// outside the image. Work goes by blocks of output pixels. Where `staged_pixel` is set, the input under a
// block is first copied to scratch with its zero border, that many elements a pixel.
RECORD(window, {
    const real *x;
    dim images, height, width, channels, groups;
    dim out_height, out_width, out_image, out_row, out_pixel; // the last three are the output's strides
    dim taps_y, taps_x, stride_y, stride_x, dilation_y, dilation_x, pad_y, pad_x;
    dim block_images, block_height, block_width, staged_pixel;
});

// The input under output pixel i at step k = (tap_y, tap_x, channel of the group) is x[pixels[i] + steps[k]].
typedef struct {
    const real *x;
    dim *pixels, *outputs, *steps;
    dim count;
    real *stage;
    dim image, row, pixel; // the strides of x
} pixel_block;

INLINE dim reach(dim outputs, dim stride, dim taps, dim dilation) {
    return (outputs - 1) * stride + (taps - 1) * dilation + 1;
}

// Lays out the scratch and the table of steps, which all blocks share. A step reads `together` channels.
static pixel_block prepare_blocks(const window *g, dim together, void **scratch) {
    const dim most = g->block_images * g->block_height * g->block_width,
              group = g->channels / g->groups / together;
    pixel_block b = {
        .pixel = g->channels, .row = g->width * g->channels, .image = g->height * g->width * g->channels};
    b.pixels = carve(scratch, most, sizeof(dim)), b.outputs = carve(scratch, most, sizeof(dim));
    b.steps = carve(scratch, g->taps_y * g->taps_x * group, sizeof(dim));
    if (g->staged_pixel) {
        b.pixel = g->staged_pixel;
        b.row = reach(g->block_width, g->stride_x, g->taps_x, g->dilation_x) * b.pixel;
        b.image = reach(g->block_height, g->stride_y, g->taps_y, g->dilation_y) * b.row;
        b.stage = carve(scratch, g->block_images * b.image, sizeof(real));
    }
    for (dim y = 0; y < g->taps_y; y++) {
        for (dim x = 0; x < g->taps_x; x++)
            fill_offsets(b.steps + (y * g->taps_x + x) * group, group,
                         y * g->dilation_y * b.row + x * g->dilation_x * b.pixel, together);
    }
    return b;
}

static void stage_image(const window *g, const pixel_block *b, real *to, const real *image, dim top, dim left,
                        dim height, dim width) {
    const dim first = min_dim(max_dim(-left, 0), width),
              last = max_dim(min_dim(g->width - left, width), first);
    for (dim y = top; y < top + height; y++, to += b->row) {
        if (y < 0 || y >= g->height || first == last) {
            zero_run(to, width * b->pixel);
            continue;
        }
        const real *from = image + (y * g->width + left + first) * g->channels;
        zero_run(to, first * b->pixel);
        if (b->pixel == g->channels)
            copy_run(to + first * b->pixel, from, (last - first) * b->pixel);
        else
            copy_matrix(to + first * b->pixel, b->pixel, from, g->channels, 1, last - first, g->channels, 0);
        zero_run(to + last * b->pixel, (width - last) * b->pixel);
    }
}

static void open_block(const window *g, pixel_block *b, dim index) {
    const span xs = next_block(&index, g->block_width, g->out_width),
               ys = next_block(&index, g->block_height, g->out_height);
    const span images = block_of(index, g->block_images, g->images);
    const dim width = xs.end - xs.start, height = ys.end - ys.start,
              image_size = g->height * g->width * g->channels;
    const dim top = ys.start * g->stride_y - g->pad_y, left = xs.start * g->stride_x - g->pad_x;
    b->x = b->stage ? b->stage : g->x + images.start * image_size + top * b->row + left * b->pixel;
    b->count = 0;
    for (dim i = 0; i < images.end - images.start; i++) {
        if (b->stage) {
            stage_image(g, b, b->stage + i * b->image, g->x + (images.start + i) * image_size, top, left,
                        reach(height, g->stride_y, g->taps_y, g->dilation_y),
                        reach(width, g->stride_x, g->taps_x, g->dilation_x));
        }
        for (dim y = 0; y < height; y++, b->count += width) {
            const dim output =
                (images.start + i) * g->out_image + (ys.start + y) * g->out_row + xs.start * g->out_pixel;
            fill_offsets(b->pixels + b->count, width, i * b->image + y * g->stride_y * b->row,
                         g->stride_x * b->pixel);
            fill_offsets(b->outputs + b->count, width, output, g->out_pixel);
        }
    }
}

INLINE dim block_count(const window *g) {
    return ceil_div(g->images, g->block_images) * ceil_div(g->out_height, g->block_height) *
           ceil_div(g->out_width, g->block_width);
}

// Looks at the input under a block.
static void look_at_block(lookahead *l, const window *g, dim index) {
    const span xs = next_block(&index, g->block_width, g->out_width),
               ys = next_block(&index, g->block_height, g->out_height);
    const span images = block_of(index, g->block_images, g->images);
    if (images.start >= images.end || g->taps_y < g->stride_y) return; // there is none, or it skips rows
    const dim top = max_dim(ys.start * g->stride_y - g->pad_y, 0),
              left = max_dim(xs.start * g->stride_x - g->pad_x, 0);
    const dim height =
        min_dim(reach(ys.end - ys.start, g->stride_y, g->taps_y, g->dilation_y), g->height - top);
    const dim width =
        min_dim(reach(xs.end - xs.start, g->stride_x, g->taps_x, g->dilation_x), g->width - left);
    look_at(l, g->x, ((images.start * g->height + top) * g->width + left) * g->channels,
            (images.end - images.start - 1) * g->height + height, g->width * g->channels, width * g->channels,
            1);
}

#endif
