// Direct convolution on channels-last images. Backward-data is this forward pass with a flipped filter.
#include "conv_panels.h"

// The steps that are summed in registers: whole rows of taps, or whole taps of one row, or some of one tap's.
typedef struct {
    span taps_y, taps_x, steps;
} chain;

// Points the product at what falls to one part of a chain, and says if there is any. `filter` is the panel's.
static int open_part(product *block, const window *g, const pixel_block *b, const block_part *part,
                     const chain *c, const word *filter, const epilogue *post) {
    const dim each = b->in.tap_steps, row = g->taps_x * each;
    const span ys = overlap(part->taps_y, c->taps_y), xs = overlap(part->taps_x, c->taps_x);
    block->a_rows = b->pixels + part->first, block->c_rows = b->outputs + part->first;
    block->rows = part->count;
    if (length(ys) <= 0 || length(xs) <= 0) {
        if (length(part->taps_y) || c->taps_y.start || c->taps_x.start || c->steps.start) return 0;
        block->depth = block->more_runs = 0, block->post = *post; // all its taps are in the padding
    } else {
        const dim at = ys.start * row + xs.start * each + c->steps.start,
                  first = part->taps_y.start * row + part->taps_x.start * each;
        const int last = ys.end == part->taps_y.end && xs.end == part->taps_x.end && c->steps.end == each;
        block->a_steps = b->steps + at - first, block->b = filter + at * block->b_step;
        set_runs(block, length(ys), length(xs) * length(c->steps), row);
        block->post = partial_epilogue(*post, block->c, at == first, last);
    }
    return 1;
}

// Gives each of a part's pixels its image's scale, and each column the sum of the taps that the part has.
static void scale_part(product *block, const window *g, const pixel_block *b, const block_part *part,
                       const scaling *whole, dim sums_tap, void *scratch) {
    int32_t *sums = carve(&scratch, sums_tap, sizeof(int32_t));
    sample_scale *pixels = scratch;
    block->scales = (scaling){pixels, whole->column_scales, sums, whole->low, whole->high};
    const dim each = part->count / length(b->images), first = block->column,
              end = round_up(first + block->columns, LANES);
    for (dim image = b->images.start; image < b->images.end; image++) {
        for (dim i = 0; i < each; i++) *pixels++ = whole->sample_scales[image];
    }
    for (dim j = first; j < end; j += LANES) {
        vbits sum = {0}, tap;
        for (dim y = part->taps_y.start; y < part->taps_y.end; y++) {
            for (dim x = part->taps_x.start; x < part->taps_x.end; x++)
                memcpy(&tap, whole->column_sums + (y * g->taps_x + x) * sums_tap + j, sizeof tap), sum += tap;
        }
        memcpy(sums + j, &sum, sizeof sum);
    }
}

// A task takes one block of pixels and a range of the filter's panels, which pack_filter laid out.
KERNEL(conv, {
    window g;
    conv_panels c;
    const word *filter;
    real *y;
    scaling
        scales; // for each image, and with the sums of each tap, `sums_tap` apart; int8 sums are one chain
    dim sums_tap;
    skipping skip;
    dim filter_panel, chain_y, chain_x, chain_steps;
    dim together;  // panels of one group that each strip of pixels meets in turn
    dim by_pixels; // neighbouring tasks, which one thread takes, share their pixels rather than their panels
    dim fetch_x, fetch_filter, fetch_y; // the operand is neither waiting in L2 nor on its way there
    epilogue post;
}) {
    const window *g = &p->g;
    const conv_panels *c = &p->c;
    const dim blocks = block_count(g), ranges = ceil_div(panel_count(g, c), c->panel_block);
    const dim pixels = p->by_pixels ? task / ranges : task % blocks;
    const span panels =
        block_of(p->by_pixels ? task % ranges : task / blocks, c->panel_block, panel_count(g, c));
    pixel_block b = prepare_blocks(g, in_place(g, 1 + c->paired), &scratch);
    open_block(g, &b, pixels);
    const dim each = b.in.tap_steps, chains = ceil_div(g->taps_y, p->chain_y) *
                                              ceil_div(g->taps_x, p->chain_x) *
                                              ceil_div(each, p->chain_steps);
    product block = {.a_steps = b.steps, .c = p->y, .scale = 1, .c_is_near = !p->fetch_y};
    block.b_step = block.panel = c->panel, block.pairing = c->paired ? PAIRED_STEPS : UNPAIRED;
    block.b_panel = p->filter_panel, block.in_fours = !c->paired && each % 4 == 0;
    sparse_product sparse;
    sparse.rules = &p->skip, sparse.unpacked.at = NULL;
    block.a = g->x, block.a_rows = b.pixels, block.rows = b.count,
    block.depth = each; // each pixel's first tap
    const double density = SKIPS_ZEROS && p->skip.handicap ? sample_density(&block) : 1;
    const int skips = SKIPS_ZEROS && skipping_pays(&p->skip, density, &block, length(panels) * c->panel, 0);
    dim largest = 0; // that part goes first, since it has the time to fetch the filter
    for (dim i = 1; skips && i < b.part_count; i++)
        largest = b.parts[i].count > b.parts[largest].count ? i : largest;
    const dim together = skips ? length(panels) : p->together; // a list serves them all
    for (dim panel = panels.start; panel < panels.end; panel += together) {
        const word *filter = block.b = p->filter + panel * p->filter_panel;
        const dim last = min_dim(panel + together, panels.end) - 1;
        block.column = open_panel(&block, g, c, last).start - (last - panel) * c->panel;
        block.columns += (last - panel) * c->panel;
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
            if (p->fetch_x && index + 1 == chains && last + 1 == panels.end)
                look_at_block(&block.ahead, g, pixels + 1, NULL);
            if (p->fetch_filter && !skips)
                look_at(&block.ahead, filter, (start + depth) * c->panel, depth, c->panel, c->panel, 1);
            if (block.ahead.count)
                pace_lookahead(&block.ahead, tile_steps(b.count, depth, block.columns, c->panel));
            sparse.following = index + 1 < chains ? filter + (start + depth) * c->panel
                                                  : p->filter + (last + 1) * p->filter_panel;
            for (dim turn = 0; turn < b.part_count; turn++) {
                const dim i = turn == 0 ? largest : turn - (turn <= largest);
                if (QUANTISED) scale_part(&block, g, &b, b.parts + i, &p->scales, p->sums_tap, scratch);
                if (!open_part(&block, g, &b, b.parts + i, &steps, filter, &p->post)) continue;
                sparse.fetches_b = p->fetch_filter && turn == 0;
                if (!skips || !skipping_pays(&p->skip, density, &block, block.columns, 0) ||
                    !multiply_sparse(&block, &sparse, scratch))
                    multiply(&block);
            }
        }
    }
}
