// Direct convolution on channels-last images. Backward-data is this forward pass with a flipped filter.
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
    return (outputs - 1) * stride + max_dim(taps - 1, 0) * dilation + 1;
}

// Lays out the scratch and the table of steps, which all blocks share.
static pixel_block prepare_blocks(const window *g, void **scratch) {
    const dim most = g->block_images * g->block_height * g->block_width, group = g->channels / g->groups;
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
                         y * g->dilation_y * b.row + x * g->dilation_x * b.pixel, 1);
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

// A task takes one block of pixels and a range of the filter's panels, which pack_filter laid out.
KERNEL(conv, {
    window g;
    const real *filter;
    real *y;
    dim columns; // output channels of a group
    dim panel, panel_block, k_block;
    epilogue post;
}) {
    const window *g = &p->g;
    const dim group_channels = g->channels / g->groups, depth = g->taps_y * g->taps_x * group_channels;
    const dim group_panels = ceil_div(p->columns, p->panel), blocks = block_count(g);
    const span panels = block_of(task / blocks, p->panel_block, g->groups * group_panels);
    pixel_block b = prepare_blocks(g, &scratch);
    open_block(g, &b, task % blocks);
    product block = {.a_rows = b.pixels,
                     .b_step = p->panel,
                     .panel = p->panel,
                     .c = p->y,
                     .c_rows = b.outputs,
                     .rows = b.count,
                     .scale = 1};
    for (dim panel = panels.start; panel < panels.end; panel++) {
        const dim group = panel / group_panels, column = panel % group_panels * p->panel;
        block.a = b.x + group * group_channels;
        block.column = group * p->columns + column, block.columns = min_dim(p->panel, p->columns - column);
        dim k = 0;
        do { // once even with no taps: a strided convolution's backward pass has such pixels
            block.depth = min_dim(p->k_block, depth - k);
            block.a_steps = b.steps + k, block.b = p->filter + (panel * depth + k) * p->panel;
            block.post = partial_epilogue(p->post, p->y, k == 0, k + block.depth == depth);
            multiply(&block);
            k += block.depth;
        } while (k < depth);
    }
}

// partials[slab, step, output channel] = the sum over the slab's pixels of x[pixel, step] * dy[pixel,
// channel]. This is the forward product with A's two tables exchanged. Each block's pixels are consecutive in
// dy.
KERNEL(conv_filter_grad, {
    window g;
    const real *dy;
    real *partials;
    dim columns; // output channels of a group
    dim panel, panel_block, step_block, slab_blocks;
    dim pack_dy;
}) {
    const window *g = &p->g;
    const dim group_channels = g->channels / g->groups, depth = g->taps_y * g->taps_x * group_channels;
    const dim group_panels = ceil_div(p->columns, p->panel), outputs = g->groups * p->columns;
    const span steps = next_block(&task, p->step_block, depth),
               panels = next_block(&task, p->panel_block, g->groups * group_panels);
    const span blocks = block_of(task, p->slab_blocks, block_count(g));
    pixel_block b = prepare_blocks(g, &scratch);
    dim *c_rows = carve(&scratch, p->step_block, sizeof(dim));
    fill_offsets(c_rows, steps.end - steps.start, (task * depth + steps.start) * outputs, outputs);
    product block = {.a_rows = b.steps + steps.start,
                     .a_steps = b.pixels,
                     .panel = p->panel,
                     .c = p->partials,
                     .c_rows = c_rows,
                     .rows = steps.end - steps.start,
                     .scale = 1};
    for (dim index = blocks.start; index < blocks.end; index++) {
        open_block(g, &b, index);
        block.depth = b.count;
        block.post.addend = index == blocks.start ? NULL : p->partials;
        for (dim panel = panels.start; panel < panels.end; panel++) {
            const dim group = panel / group_panels, column = panel % group_panels * p->panel;
            block.a = b.x + group * group_channels;
            block.column = group * p->columns + column,
            block.columns = min_dim(p->panel, p->columns - column);
            block.b = p->dy + b.outputs[0] + block.column, block.b_step = outputs;
            if (p->pack_dy) {
                copy_matrix(scratch, p->panel, block.b, outputs, 1, b.count, block.columns, 1);
                block.b = scratch, block.b_step = p->panel;
            }
            multiply(&block);
        }
    }
}

// Depthwise: each channel has a filter of its own, so vectors run along the channels and nothing is
// broadcast.
#define DEPTHWISE_CHAINS 8

INLINE void depthwise_pixels(const int PIXELS, const pixel_block *b, dim first, dim taps, const real *filter,
                             dim filter_row, real *y, const epilogue *post, dim channel, dim n) {
    vec sum[DEPTHWISE_CHAINS];
    const real *x[DEPTHWISE_CHAINS];
    FOR_UNROLLED (i, PIXELS) sum[i] = vzero(), x[i] = b->x + b->pixels[first + i] + channel;
    for (dim tap = 0; tap < taps; tap++) {
        const vec weight = vload(filter + tap * filter_row + channel);
        FOR_UNROLLED (i, PIXELS) sum[i] = vfma(vload_n(x[i] + b->steps[tap], n), weight, sum[i]);
    }
    if (n == LANES && !post->bias && !post->addend && !post->activation) {
        FOR_UNROLLED (i, PIXELS) vstore(y + b->outputs[first + i] + channel, sum[i]);
    } else {
        real sums[DEPTHWISE_CHAINS * LANES];
        FOR_UNROLLED (i, PIXELS) vstore(sums + i * LANES, sum[i]);
        finish_block(post, sums, LANES, 1, y, b->outputs + first, PIXELS, channel, n);
    }
}

KERNEL(depthwise, {
    window g;
    const real *filter; // (taps, channels rounded up to whole vectors)
    real *y;
    epilogue post;
}) {
    const dim taps = p->g.taps_y * p->g.taps_x, channels = p->g.channels,
              filter_row = round_up(channels, LANES);
    pixel_block b = prepare_blocks(&p->g, &scratch);
    open_block(&p->g, &b, task);
    dim i = 0;
    for (; i + DEPTHWISE_CHAINS <= b.count; i += DEPTHWISE_CHAINS) {
        dim c = 0;
        for (; c + LANES <= channels; c += LANES)
            depthwise_pixels(DEPTHWISE_CHAINS, &b, i, taps, p->filter, filter_row, p->y, &p->post, c, LANES);
        if (c < channels)
            depthwise_pixels(DEPTHWISE_CHAINS, &b, i, taps, p->filter, filter_row, p->y, &p->post, c,
                             channels % LANES);
    }
    for (; i < b.count; i++) {
        FOR_VECTORS (c, n, 0, channels)
            depthwise_pixels(1, &b, i, taps, p->filter, filter_row, p->y, &p->post, c, n);
    }
}

#define DEPTHWISE_TAPS 9 // taps whose sums are in registers at once

INLINE void depthwise_taps(const pixel_block *b, dim first, dim taps, const real *dy, real *partials,
                           dim channels, int add, dim n) {
    vec sum[DEPTHWISE_TAPS];
    const real *x[DEPTHWISE_TAPS]; // past the last tap, it is summed again and dropped
    FOR_UNROLLED (t, DEPTHWISE_TAPS) sum[t] = vzero(), x[t] = b->x + b->steps[min_dim(first + t, taps - 1)];
    for (dim i = 0; i < b->count; i++) {
        const vec gradient = vload_n(dy + i * channels, n);
        FOR_UNROLLED (t, DEPTHWISE_TAPS) sum[t] = vfma(vload_n(x[t] + b->pixels[i], n), gradient, sum[t]);
    }
    FOR_UNROLLED (t, DEPTHWISE_TAPS) {
        if (first + t >= taps) continue;
        real *to = partials + (first + t) * channels;
        vstore_n(to, add ? sum[t] + vload_n(to, n) : sum[t], n);
    }
}

// partials[slab, tap, channel], as in conv_filter_grad.
KERNEL(depthwise_filter_grad, {
    window g;
    const real *dy;
    real *partials;
    dim slab_blocks;
}) {
    const dim taps = p->g.taps_y * p->g.taps_x, channels = p->g.channels;
    const span blocks = block_of(task, p->slab_blocks, block_count(&p->g));
    pixel_block b = prepare_blocks(&p->g, &scratch);
    for (dim index = blocks.start; index < blocks.end; index++) {
        open_block(&p->g, &b, index);
        FOR_VECTORS (c, n, 0, channels) {
            pixel_block lanes = b;
            lanes.x += c;
            const real *dy = p->dy + b.outputs[0] + c;
            real *partials = p->partials + task * taps * channels + c;
            for (dim tap = 0; tap < taps; tap += DEPTHWISE_TAPS) {
                if (n == LANES)
                    depthwise_taps(&lanes, tap, taps, dy, partials, channels, index != blocks.start, LANES);
                else
                    depthwise_taps(&lanes, tap, taps, dy, partials, channels, index != blocks.start,
                                   n % LANES);
            }
        }
    }
}
