// Direct convolution on channels-last images. Backward-data is this forward pass with a flipped filter.
#include "window.h"

// A group's output channels are cut into panels of `panel` lanes. With `paired`, each takes two lanes
// (tile.h).
RECORD(conv_panels, { dim columns, panel, paired, panel_block; });

INLINE dim panel_count(const window *g, const conv_panels *c) {
    return g->groups * ceil_div(c->columns << c->paired, c->panel);
}

// Points the product at a panel's group of input channels, and returns the panel's output channels.
INLINE span open_panel(product *block, const window *g, const conv_panels *c, const pixel_block *b,
                       dim panel) {
    span columns = next_block(&panel, c->panel >> c->paired, c->columns);
    block->a = b->x + panel * (g->channels / g->groups);
    block->columns = (columns.end - columns.start) << c->paired;
    return (span){panel * c->columns + columns.start, panel * c->columns + columns.end};
}

// A task takes one block of pixels and a range of the filter's panels, which pack_filter laid out.
KERNEL(conv, {
    window g;
    conv_panels c;
    const real *filter;
    real *y;
    dim k_block, fetch_x, fetch_filter; // fetch: the operand is too large to be waiting in L2
    epilogue post;
}) {
    const window *g = &p->g;
    const conv_panels *c = &p->c;
    const dim depth = g->taps_y * g->taps_x * (g->channels / g->groups) >> c->paired, blocks = block_count(g);
    const span panels = block_of(task / blocks, c->panel_block, panel_count(g, c));
    pixel_block b = prepare_blocks(g, 1 + c->paired, &scratch);
    open_block(g, &b, task % blocks);
    product block = {.a_rows = b.pixels, .c = p->y, .c_rows = b.outputs, .rows = b.count, .scale = 1};
    block.b_step = block.panel = c->panel, block.pairing = c->paired ? PAIRED_STEPS : UNPAIRED;
    for (dim panel = panels.start; panel < panels.end; panel++) {
        block.column = open_panel(&block, g, c, &b, panel).start;
        for (dim k = 0; k < depth; k += p->k_block) {
            const int last = k + p->k_block >= depth;
            block.depth = min_dim(p->k_block, depth - k);
            block.a_steps = b.steps + k, block.b = p->filter + (panel * depth + k) * c->panel;
            block.post = partial_epilogue(p->post, p->y, k == 0, last);
            block.ahead = (lookahead){.count = 0};
            if (p->fetch_x && last && panel + 1 == panels.end)
                look_at_block(&block.ahead, g, task % blocks + 1);
            if (p->fetch_filter)
                look_at(&block.ahead, block.b, block.depth * c->panel, p->k_block, c->panel, c->panel, 1);
            pace_lookahead(&block.ahead, tile_steps(b.count, block.depth, c->panel, c->panel));
            multiply(&block);
        }
    }
}

static void pack_twice(real *to, dim to_row, const real *from, dim from_row, dim rows, dim columns) {
    for (dim i = 0; i < rows; i++) {
        FOR_VECTORS (j, n, 0, 2 * columns)
            vstore(to + i * to_row + j, vmake_pairs(vload_part(from + i * from_row + j / 2, n / 2)));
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
    const dim depth = g->taps_y * g->taps_x * (g->channels / g->groups) >> c->paired;
    const dim outputs = g->groups * c->columns, c_row = outputs << c->paired;
    const span steps = next_block(&task, p->step_block, depth);
    const span panels = next_block(&task, c->panel_block, panel_count(g, c));
    const span blocks = part_of(task, p->slabs, block_count(g));
    pixel_block b = prepare_blocks(g, 1 + c->paired, &scratch);
    dim *c_rows = carve(&scratch, p->step_block, sizeof(dim));
    product block = {
        .a_rows = b.steps + steps.start, .a_steps = b.pixels, .c = p->partials, .c_rows = c_rows};
    block.rows = steps.end - steps.start, block.panel = c->panel, block.scale = 1;
    block.pairing = c->paired ? PAIRED_ROWS : UNPAIRED;
    fill_offsets(c_rows, block.rows, (task * depth + steps.start) * c_row, c_row);
    for (dim index = blocks.start; index < blocks.end; index++) {
        open_block(g, &b, index);
        block.depth = b.count;
        block.post.addend = index == blocks.start ? NULL : p->partials;
        block.ahead = (lookahead){.count = 0};
        if (p->fetch_x) {
            look_at(&block.ahead, p->dy, b.outputs[0] + b.count * outputs, b.count, outputs, outputs, 1);
            look_at_block(&block.ahead, g, index + 1);
            pace_lookahead(&block.ahead,
                           (panels.end - panels.start) * tile_steps(block.rows, b.count, c->panel, c->panel));
        }
        for (dim panel = panels.start; panel < panels.end; panel++) {
            const span columns = open_panel(&block, g, c, &b, panel);
            const real *dy = p->dy + b.outputs[0] + columns.start;
            if (c->paired)
                pack_twice(scratch, c->panel, dy, outputs, b.count, columns.end - columns.start);
            else if (p->pack_dy)
                copy_matrix(scratch, c->panel, dy, outputs, 1, b.count, block.columns, 1);
            block.b = p->pack_dy ? scratch : dy, block.b_step = p->pack_dy ? c->panel : outputs;
            block.column = columns.start << c->paired;
            multiply(&block);
        }
    }
}
