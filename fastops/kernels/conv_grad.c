// The gradient of a direct convolution's filter: the forward product with A's two tables exchanged.
//
// Pairs of a pixel and a tap in the padding are left out in one of two ways. By parts, each part of a block
// adds to the taps that it has. By taps, each tap takes the pixels that it reaches, so the gradient is added
// to only once a block; but a tap's channels must then fill tiles alone.
#include "conv_panels.h"

// Gathers pixels of dy into a panel. With pairs, each column comes twice.
static void pack_pixels(real *to, const conv_panels *c, const real *dy, const dim *pixels, dim count,
                        dim lanes) {
    for (dim i = 0; i < count; i++, to += c->panel) {
        const real *from = dy + pixels[i];
        if (TAKES_PAIRS && c->paired) {
            FOR_VECTORS (j, n, 0, lanes) vstore(to + j, vmake_pairs(vload_part(from + j / 2, n / 2)));
        } else {
            FOR_VECTORS (j, n, 0, lanes) vstore(to + j, vload_n(from + j, n));
        }
    }
}

// A task's share of the gradient.
typedef struct {
    const window *g;
    const conv_panels *c;
    const real *dy;
    span steps, panels;
    dim c_row, *a_rows, *c_rows;
    real *packed_dy;
    const skipping *skip;
    void *room;
} gradient_share;

// Adds the product for all of the share's panels, if x has zeros enough. `outputs` are its steps' pixels of
// dy.
static int add_skipping(product *block, const gradient_share *s, const dim *outputs) {
    if (!SKIPS_ZEROS || !s->skip->handicap || !block->rows || !block->depth) return 0;
    const dim end = open_panel(block, s->g, s->c, s->panels.end - 1).end;
    block->column = open_panel(block, s->g, s->c, s->panels.start).start,
    block->columns = end - block->column;
    if (!skipping_pays(s->skip, sample_density(block), block, block->columns, 0)) return 0;
    sparse_product sparse = {s->skip,
                             .unpacked = {s->dy + block->column, .steps = outputs, .panel = s->packed_dy}};
    return multiply_sparse(block, &sparse, s->room);
}

// Adds a block to the share, or with `first` writes it.
static void add_by_parts(product *block, const gradient_share *s, pixel_block *b, dim index, int first,
                         int pack_dy) {
    const window *g = s->g;
    const conv_panels *c = s->c;
    open_block(g, b, index);
    for (const block_part *part = b->parts; part < b->parts + b->part_count; part++, first = 0) {
        block->rows = list_steps(g, b, part, s->steps, s->c_row, s->a_rows, s->c_rows);
        block->a_steps = b->pixels + part->first, block->depth = part->count;
        if (first && block->rows < length(s->steps)) { // it will not write them all
            const dim start = open_panel(block, g, c, s->panels.start).start << c->paired,
                      end = open_panel(block, g, c, s->panels.end - 1).end << c->paired;
            for (dim k = s->steps.start; k < s->steps.end; k++)
                zero_run(block->c + k * s->c_row + start, end - start);
        }
        block->post.addend = first ? NULL : block->c;
        if (add_skipping(block, s, b->outputs + part->first)) continue;
        const int packs = pack_dy || b->part_count > 1;
        for (dim panel = s->panels.start; panel < s->panels.end && block->rows; panel++) {
            const dim column = open_panel(block, g, c, panel).start;
            if (packs)
                pack_pixels(s->packed_dy, c, s->dy + column, b->outputs + part->first, part->count,
                            block->columns);
            block->b = packs ? s->packed_dy : s->dy + b->outputs[0] + column;
            block->b_step = packs ? c->panel : g->out_pixel, block->column = column << c->paired;
            multiply(block);
        }
    }
}

// Those of the outputs, counted from their first, for which a tap at this offset falls inside the image.
INLINE span outputs_inside(span outputs, dim size, dim stride, dim offset) {
    const span inside = {ceil_div(max_dim(-offset, 0), stride), ceil_div(max_dim(size - offset, 0), stride)},
               both = overlap(outputs, inside);
    return (span){both.start - outputs.start, both.end - outputs.start};
}

// Points the product at the steps of one tap from k on, and at the pixels for which it falls inside the
// image. Returns the first of those.
static dim open_tap(product *block, const gradient_share *s, const pixel_block *b, span ys, span xs, dim k) {
    const window *g = s->g;
    const input_layout in = b->in;
    const dim images = length(b->images), row = length(xs) * images, tap = k / in.tap_steps,
              top = tap / g->taps_x * g->dilation_y - g->pad_y,
              left = tap % g->taps_x * g->dilation_x - g->pad_x;
    const span down = outputs_inside(ys, g->height, g->stride_y, top),
               across = outputs_inside(xs, g->width, g->stride_x, left);
    const int reads = length(down) > 0 && length(across) > 0;
    const dim start = reads ? down.start * row + across.start * images : 0;
    block->rows = min_dim((tap + 1) * in.tap_steps, s->steps.end) - k;
    fill_offsets(s->a_rows, block->rows,
                 reads ? top * in.row + left * in.pixel + k % in.tap_steps * in.step : 0, in.step);
    fill_offsets(s->c_rows, block->rows, k * s->c_row, s->c_row);
    block->a_steps = b->pixels + start;
    set_runs(block, reads ? length(down) : 1, reads ? length(across) * images : 0, row);
    return start;
}

// The pixels are listed by row, column and image, so that those of a tap are evenly spaced runs.
static void add_by_taps(product *block, const gradient_share *s, pixel_block *b, dim index, int first) {
    const window *g = s->g;
    const input_layout in = b->in;
    span ys, xs;
    locate_block(g, b, index, &ys, &xs);
    const dim images = length(b->images), row = length(xs) * images, image = b->images.start;
    for (dim y = ys.start, at = 0; y < ys.end; y++) {
        for (dim x = xs.start; x < xs.end; x++, at += images) {
            fill_offsets(b->pixels + at, images,
                         image * in.image + y * g->stride_y * in.row + x * g->stride_x * in.pixel, in.image);
            fill_offsets(b->outputs + at, images, image * g->out_image + y * g->out_row + x * g->out_pixel,
                         g->out_image);
        }
    }
    block->post.addend = first ? NULL : block->c, block->b_step = s->c->panel;
    dim rest = s->steps.start;
    for (; SKIPS_ZEROS && s->skip->handicap && rest < s->steps.end; rest += block->rows) {
        if (!add_skipping(block, s, b->outputs + open_tap(block, s, b, ys, xs, rest))) break;
    }
    for (dim panel = s->panels.start; panel < s->panels.end && rest < s->steps.end; panel++) {
        const dim column = open_panel(block, g, s->c, panel).start;
        pack_pixels(s->packed_dy, s->c, s->dy + column, b->outputs, length(ys) * row, block->columns);
        block->column = column << s->c->paired;
        for (dim k = rest; k < s->steps.end; k += block->rows) {
            block->b = s->packed_dy + open_tap(block, s, b, ys, xs, k) * block->b_step;
            if (block->depth || first) multiply(block);
        }
    }
}

// partials[split, step, output channel] = the sum over the split's pixels of x[pixel, step] * dy[pixel,
// channel]. With pairs, the two input channels of a step are a last axis.
KERNEL(conv_filter_grad, {
    window g;
    conv_panels c;
    const word *dy; // a block's pixels are consecutive in it
    real *partials;
    dim step_block, splits, by_taps, pack_dy, fetch_x;
    skipping skip;
}) {
    const window *g = &p->g;
    pixel_block b = prepare_blocks(g, in_place(g, 1 + p->c.paired), &scratch);
    const dim depth = g->taps_y * g->taps_x * b.in.tap_steps,
              pixels = g->block_images * g->block_height * g->block_width;
    gradient_share s = {.g = g, .c = &p->c, .dy = p->dy, .c_row = g->groups * p->c.columns << p->c.paired};
    s.steps = next_block(&task, p->step_block, depth);
    s.panels = next_block(&task, p->c.panel_block, panel_count(g, s.c));
    s.a_rows = carve(&scratch, p->step_block, sizeof(dim)),
    s.c_rows = carve(&scratch, p->step_block, sizeof(dim));
    s.packed_dy = carve(&scratch, pixels * p->c.panel, sizeof(real)), s.skip = &p->skip, s.room = scratch;
    product block = {
        .a_rows = s.a_rows, .c = p->partials + task * depth * s.c_row, .c_rows = s.c_rows, .scale = 1};
    block.panel = p->c.panel, block.pairing = p->c.paired ? PAIRED_ROWS : UNPAIRED;
    const span blocks = part_of(task, p->splits, block_count(g));
    for (dim index = blocks.start; index < blocks.end; index++) {
        block.ahead = (lookahead){.count = 0};
        if (p->fetch_x) {
            look_at_block(&block.ahead, g, index + 1, p->dy);
            pace_lookahead(&block.ahead,
                           length(s.panels) * tile_steps(length(s.steps), pixels, block.panel, block.panel));
        }
        if (p->by_taps)
            add_by_taps(&block, &s, &b, index, index == blocks.start);
        else
            add_by_parts(&block, &s, &b, index, index == blocks.start, p->pack_dy != 0);
    }
}
