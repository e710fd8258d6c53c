// Blocks of output pixels of a convolution, and the input under them.
#ifndef FASTOPS_WINDOW_H
#define FASTOPS_WINDOW_H

#include "pack.h"
#include "tile.h"

// Output pixel (y, x) reads input pixel (y * stride_y + tap_y * dilation_y - pad_y, likewise for x). Work
// goes by blocks of output pixels. Padding is never read: a block falls into parts, whose pixels all have the
// same taps inside the image, and each part takes only those.
RECORD(window, {
    const word *x;
    dim images, height, width, channels, groups;
    dim out_height, out_width, out_image, out_row, out_pixel; // the last three are the output's strides
    dim taps_y, taps_x, stride_y, stride_x, dilation_y, dilation_x, pad_y, pad_x;
    dim block_images, block_height, block_width, most_parts;
});

// What a block reads, and how the steps of its sums lie there: x itself, or a copy of the box under the
// block.
typedef struct {
    dim image, row, pixel; // strides
    dim tap_steps, step;   // each tap has so many steps, so far apart
    int is_copy;
} input_layout;

typedef struct {
    span taps_y, taps_x;
    dim first, count; // in the block's tables of pixels
    dim width;        // of its rows
} block_part;

// Step k of pixel i lies at pixels[i] + steps[k]. Steps count through (tap_y, tap_x, step of the tap), as
// if the first tap of the pixel's part were the filter's first.
typedef struct {
    input_layout in;
    dim *pixels, *outputs, *steps;
    block_part *parts;
    dim count, part_count;
    span images, rows, columns; // the box of x under the block
} pixel_block;

INLINE span overlap(span a, span b) { return (span){max_dim(a.start, b.start), min_dim(a.end, b.end)}; }

INLINE dim reach(dim outputs, dim stride, dim taps, dim dilation) {
    return (outputs - 1) * stride + (taps - 1) * dilation + 1;
}

INLINE input_layout in_place(const window *g, dim together) {
    const dim row = g->width * g->channels;
    return (input_layout){g->height * row, row, g->channels, g->channels / g->groups / together, together, 0};
}

// Lays out the scratch and the table of steps, which all blocks share.
static pixel_block prepare_blocks(const window *g, input_layout in, void **scratch) {
    const dim most = g->block_images * g->block_height * g->block_width;
    pixel_block b = {.in = in};
    b.pixels = carve(scratch, most, sizeof(dim)), b.outputs = carve(scratch, most, sizeof(dim));
    b.steps = carve(scratch, g->taps_y * g->taps_x * in.tap_steps, sizeof(dim));
    b.parts = carve(scratch, g->most_parts, sizeof(block_part));
    for (dim y = 0; y < g->taps_y; y++) {
        for (dim x = 0; x < g->taps_x; x++) { // no part reaches further than the image is large
            const dim down = min_dim(y * g->dilation_y, g->height),
                      right = min_dim(x * g->dilation_x, g->width);
            fill_offsets(b.steps + (y * g->taps_x + x) * in.tap_steps, in.tap_steps,
                         down * in.row + right * in.pixel, in.step);
        }
    }
    return b;
}

// Along one axis: neighbouring outputs that have the same taps inside the image.
typedef struct {
    span outputs, taps;
    dim input; // under the first output's first tap
} stretch;

static stretch stretch_from(span outputs, dim size, dim taps, dim stride, dim dilation, dim pad) {
    const dim first = outputs.start * stride - pad;
    const dim low = first >= 0 ? 0 : min_dim(ceil_div(-first, dilation), taps),
              high = first >= size ? 0 : min_dim(ceil_div(size - first, dilation), taps);
    // It ends where the tap before `low` enters the image, or the one before `high` leaves it.
    if (low) outputs.end = min_dim(outputs.end, ceil_div(pad - (low - 1) * dilation, stride));
    if (high) outputs.end = min_dim(outputs.end, ceil_div(size + pad - (high - 1) * dilation, stride));
    return (stretch){outputs, {low, high}, first + low * dilation};
}

INLINE span inputs_under(span outputs, dim size, dim taps, dim stride, dim dilation, dim pad) {
    const dim first = outputs.start * stride - pad;
    return overlap((span){first, first + reach(length(outputs), stride, taps, dilation)}, (span){0, size});
}

// Sets the box under block `index`, and gives the block's rows and columns.
static void locate_block(const window *g, pixel_block *b, dim index, span *ys, span *xs) {
    *xs = next_block(&index, g->block_width, g->out_width);
    *ys = next_block(&index, g->block_height, g->out_height);
    b->images = block_of(index, g->block_images, g->images);
    b->rows = inputs_under(*ys, g->height, g->taps_y, g->stride_y, g->dilation_y, g->pad_y);
    b->columns = inputs_under(*xs, g->width, g->taps_x, g->stride_x, g->dilation_x, g->pad_x);
}

static void add_part(const window *g, pixel_block *b, stretch down, stretch across) {
    const input_layout in = b->in;
    const dim width = length(across.outputs), first = b->count;
    const int reads = length(down.taps) && length(across.taps);
    if (in.is_copy) down.input -= b->rows.start, across.input -= b->columns.start;
    for (dim i = b->images.start; i < b->images.end; i++) {
        const dim image = (in.is_copy ? i - b->images.start : i) * in.image;
        for (dim y = 0; y < length(down.outputs); y++, b->count += width) {
            const dim row = down.outputs.start + y;
            fill_offsets(b->pixels + b->count, width,
                         reads ? image + (down.input + y * g->stride_y) * in.row + across.input * in.pixel
                               : 0,
                         reads ? g->stride_x * in.pixel : 0);
            fill_offsets(b->outputs + b->count, width,
                         i * g->out_image + row * g->out_row + across.outputs.start * g->out_pixel,
                         g->out_pixel);
        }
    }
    const span none = {0, 0};
    b->parts[b->part_count++] =
        (block_part){reads ? down.taps : none, reads ? across.taps : none, first, b->count - first, width};
}

static void open_block(const window *g, pixel_block *b, dim index) {
    span ys, xs;
    locate_block(g, b, index, &ys, &xs);
    b->count = b->part_count = 0;
    for (stretch down; ys.start < ys.end; ys.start = down.outputs.end) {
        down = stretch_from(ys, g->height, g->taps_y, g->stride_y, g->dilation_y, g->pad_y);
        for (span rest = xs; rest.start < rest.end;) {
            const stretch across =
                stretch_from(rest, g->width, g->taps_x, g->stride_x, g->dilation_x, g->pad_x);
            add_part(g, b, down, across);
            rest.start = across.outputs.end;
        }
    }
}

// Lists those of a part's steps that fall in `wanted`, a range of the whole filter's steps: where each lies
// in the input, and its number in the filter times `pitch`. Returns how many there are.
static dim list_steps(const window *g, const pixel_block *b, const block_part *part, span wanted, dim pitch,
                      dim *inputs, dim *numbers) {
    const dim each = b->in.tap_steps, first = (part->taps_y.start * g->taps_x + part->taps_x.start) * each;
    dim count = 0;
    for (dim y = 0, start = first; y < length(part->taps_y); y++, start += g->taps_x * each) {
        const span run = overlap((span){start, start + length(part->taps_x) * each}, wanted);
        for (dim k = run.start; k < run.end; k++, count++)
            inputs[count] = b->steps[k - first], numbers[count] = k * pitch;
    }
    return count;
}

INLINE dim block_count(const window *g) {
    return ceil_div(g->images, g->block_images) * ceil_div(g->out_height, g->block_height) *
           ceil_div(g->out_width, g->block_width);
}

// Looks at the input under a block, and at its part of `y`, which is laid out like the output, if given.
static void look_at_block(lookahead *l, const window *g, dim index, const real *y) {
    pixel_block b;
    span ys, xs;
    locate_block(g, &b, index, &ys, &xs);
    if (b.images.start >= b.images.end) return;
    if (y)
        look_at(l, y, b.images.start * g->out_image + ys.start * g->out_row + xs.start * g->out_pixel,
                length(b.images) * length(ys) * length(xs), g->out_pixel, g->out_pixel, 1);
    if (g->taps_y < g->stride_y || g->dilation_y > g->block_height || g->dilation_x > g->block_width)
        return; // the box has gaps
    look_at(l, g->x, ((b.images.start * g->height + b.rows.start) * g->width + b.columns.start) * g->channels,
            (length(b.images) - 1) * g->height + length(b.rows), g->width * g->channels,
            length(b.columns) * g->channels, 1);
}

#endif
