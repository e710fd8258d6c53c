// Direct convolution on channels-last images. Backward-data is this forward pass with a flipped filter.
#include "window.h"

// A group's output channels are cut into panels of `panel` lanes. With `paired`, each takes two lanes
// (tile.h).
RECORD(conv_panels, { dim columns, panel, paired, panel_block; });

INLINE dim panel_count(const window *g, const conv_panels *c) {
    return g->groups * ceil_div(c->columns << c->paired, c->panel);
}

// Points the product at a panel's group of input channels, and returns the panel's output channels.
INLINE span open_panel(product *block, const window *g, const conv_panels *c, dim panel) {
    span columns = next_block(&panel, c->panel >> c->paired, c->columns);
    block->a = g->x + panel * (g->channels / g->groups);
    block->columns = (columns.end - columns.start) << c->paired;
    return (span){panel * c->columns + columns.start, panel * c->columns + columns.end};
}

// The steps that are summed in registers: whole rows of taps, or whole taps of one row, or some of one tap's.
typedef struct {
    span taps_y, taps_x, steps;
} chain;

// Adds what falls to one part of a chain. `filter` is the panel's.
static void multiply_part(product *block, const window *g, const pixel_block *b, const block_part *part,
                          const chain *c, const real *filter, const epilogue *post) {
    const dim each = b->in.tap_steps, row = g->taps_x * each;
    const span ys = overlap(part->taps_y, c->taps_y), xs = overlap(part->taps_x, c->taps_x);
    block->a_rows = b->pixels + part->first, block->c_rows = b->outputs + part->first;
    block->rows = part->count;
    if (length(ys) <= 0 || length(xs) <= 0) {
        if (length(part->taps_y) || c->taps_y.start || c->taps_x.start || c->steps.start) return;
        block->depth = block->more_runs = 0, block->post = *post; // all its taps are in the padding
    } else {
        const dim at = ys.start * row + xs.start * each + c->steps.start,
                  first = part->taps_y.start * row + part->taps_x.start * each;
        const int last = ys.end == part->taps_y.end && xs.end == part->taps_x.end && c->steps.end == each;
        block->a_steps = b->steps + at - first, block->b = filter + at * block->b_step;
        block->depth = length(xs) * length(c->steps), block->more_runs = length(ys) - 1;
        block->run_gap = row - block->depth;
        if (!block->run_gap) block->depth *= length(ys), block->more_runs = 0;
        block->post = partial_epilogue(*post, block->c, at == first, last);
    }
    multiply(block);
}

// A task takes one block of pixels and a range of the filter's panels, which pack_filter laid out.
KERNEL(conv, {
    window g;
    conv_panels c;
    const real *filter;
    real *y;
    dim filter_panel, chain_y, chain_x, chain_steps;
    dim fetch_x, fetch_filter; // the operand is too large to be waiting in L2
    epilogue post;
}) {
    const window *g = &p->g;
    const conv_panels *c = &p->c;
    const dim blocks = block_count(g);
    const span panels = block_of(task / blocks, c->panel_block, panel_count(g, c));
    pixel_block b = prepare_blocks(g, in_place(g, 1 + c->paired), &scratch);
    open_block(g, &b, task % blocks);
    const dim each = b.in.tap_steps, chains = ceil_div(g->taps_y, p->chain_y) *
                                              ceil_div(g->taps_x, p->chain_x) *
                                              ceil_div(each, p->chain_steps);
    product block = {.a_steps = b.steps, .c = p->y, .scale = 1};
    block.b_step = block.panel = c->panel, block.pairing = c->paired ? PAIRED_STEPS : UNPAIRED;
    for (dim panel = panels.start; panel < panels.end; panel++) {
        const real *filter = block.b = p->filter + panel * p->filter_panel;
        block.column = open_panel(&block, g, c, panel).start;
        for (dim index = 0; index < chains; index++) {
            chain steps;
            dim rest = index;
            steps.steps = next_block(&rest, p->chain_steps, each);
            steps.taps_x = next_block(&rest, p->chain_x, g->taps_x);
            steps.taps_y = block_of(rest, p->chain_y, g->taps_y);
            const dim depth = length(steps.taps_y) * length(steps.taps_x) * length(steps.steps),
                      start =
                          (steps.taps_y.start * g->taps_x + steps.taps_x.start) * each + steps.steps.start;
            block.ahead = (lookahead){.count = 0};
            if (p->fetch_x && index + 1 == chains && panel + 1 == panels.end)
                look_at_block(&block.ahead, g, task % blocks + 1, NULL);
            if (p->fetch_filter)
                look_at(&block.ahead, filter, (start + depth) * c->panel, depth, c->panel, c->panel, 1);
            if (block.ahead.count)
                pace_lookahead(&block.ahead, tile_steps(b.count, depth, c->panel, c->panel));
            for (dim i = 0; i < b.part_count; i++)
                multiply_part(&block, g, &b, b.parts + i, &steps, filter, &p->post);
        }
    }
}

// Gathers pixels of dy into a panel. With pairs, each column comes twice.
static void pack_pixels(real *to, const conv_panels *c, const real *dy, const dim *pixels, dim count,
                        dim lanes) {
    for (dim i = 0; i < count; i++, to += c->panel) {
        const real *from = dy + pixels[i];
        if (WIDE_LANES && c->paired) {
            FOR_VECTORS (j, n, 0, lanes) vstore(to + j, vmake_pairs(vload_part(from + j / 2, n / 2)));
        } else {
            FOR_VECTORS (j, n, 0, lanes) vstore(to + j, vload_n(from + j, n));
        }
    }
}

// partials[slab, step, output channel] = the sum over the slab's pixels of x[pixel, step] * dy[pixel,
// channel]: the forward product with A's two tables exchanged. With pairs, the two input channels of a step
// are a last axis.
KERNEL(conv_filter_grad, {
    window g;
    conv_panels c;
    const real *dy; // a block's pixels are consecutive in it
    real *partials;
    dim step_block, slabs, pack_dy, fetch_x;
}) {
    const window *g = &p->g;
    const conv_panels *c = &p->c;
    pixel_block b = prepare_blocks(g, in_place(g, 1 + c->paired), &scratch);
    const dim depth = g->taps_y * g->taps_x * b.in.tap_steps;
    const dim outputs = g->groups * c->columns, c_row = outputs << c->paired;
    const span steps = next_block(&task, p->step_block, depth);
    const span panels = next_block(&task, c->panel_block, panel_count(g, c));
    const span blocks = part_of(task, p->slabs, block_count(g));
    dim *a_rows = carve(&scratch, p->step_block, sizeof(dim)),
        *c_rows = carve(&scratch, p->step_block, sizeof(dim));
    product block = {.a_rows = a_rows, .c = p->partials + task * depth * c_row, .c_rows = c_rows, .scale = 1};
    block.panel = c->panel, block.pairing = c->paired ? PAIRED_ROWS : UNPAIRED;
    for (dim index = blocks.start; index < blocks.end; index++) {
        open_block(g, &b, index);
        block.ahead = (lookahead){.count = 0};
        if (p->fetch_x) {
            look_at_block(&block.ahead, g, index + 1, p->dy);
            pace_lookahead(&block.ahead,
                           length(panels) * tile_steps(length(steps), b.count, c->panel, c->panel));
        }
        for (const block_part *part = b.parts; part < b.parts + b.part_count; part++) {
            block.rows = list_steps(g, &b, part, steps, c_row, a_rows, c_rows);
            block.a_steps = b.pixels + part->first, block.depth = part->count;
            const int first = index == blocks.start && part == b.parts;
            if (first && block.rows < length(steps)) { // it will not write them all
                const dim start = open_panel(&block, g, c, panels.start).start << c->paired,
                          end = open_panel(&block, g, c, panels.end - 1).end << c->paired;
                for (dim k = steps.start; k < steps.end; k++)
                    zero_run(block.c + k * c_row + start, end - start);
            }
            block.post.addend = first ? NULL : block.c;
            const int packs = p->pack_dy || b.part_count > 1;
            for (dim panel = panels.start; panel < panels.end && block.rows; panel++) {
                const dim column = open_panel(&block, g, c, panel).start;
                if (packs)
                    pack_pixels(scratch, c, p->dy + column, b.outputs + part->first, part->count,
                                block.columns);
                block.b = packs ? scratch : p->dy + b.outputs[0] + column,
                block.b_step = packs ? c->panel : outputs;
                block.column = column << c->paired;
                multiply(&block);
            }
        }
    }
}
