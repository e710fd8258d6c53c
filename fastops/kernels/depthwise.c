// Convolution with vectors along the output channels of many groups: depthwise, or with a few channels a
// group.
#include "depthwise_rows.h"
#include "window.h"

#define SPREAD_VECTORS 4 // of outputs, whose inputs are spread at once; as in fastops/_plan/conv.py

// Unless each output reads the input of its own number, the box under a block is first spread: copied so that
// a pixel has one row for each input channel of a group, in which each output's lane holds that input.
RECORD(spreading, {
    const real *sources; // for each lane of the outputs' vectors, its group's first input; or none
    dim outputs, box_height, box_width;
});

INLINE dim spread_lanes(const spreading *s) {
    return s->sources ? min_dim(round_up(s->outputs, LANES), SPREAD_VECTORS * LANES) : s->outputs;
}

static input_layout spread_layout(const window *g, const spreading *s) {
    if (!s->sources) return in_place(g, 1);
    const dim inputs = g->channels / g->groups, pixel = inputs * spread_lanes(s), row = s->box_width * pixel;
    return (input_layout){s->box_height * row, row, pixel, inputs, spread_lanes(s), 1};
}

// Fills one vector of each of `count` pixels.
INLINE void spread_vector(real *to, dim to_pixel, const real *from, dim channels, dim count, vec sources) {
    const dim low = (dim)sources[0], high = (dim)sources[LANES - 1];
    for (dim first = low; first <= high; first += LANES) { // each later vector of x takes over its lanes
        const vec index = sources - vset((real)first);
        const vmask earlier = vless(index, vzero());
        const vlanes picked = vlanes_of(index);
        const dim n = min_dim(channels - first, LANES);
        for (dim i = 0; i < count; i++) {
            const vec x = vpick(vload_n(from + i * channels + first, n), picked);
            vstore(to + i * to_pixel, first == low ? x : vselect(earlier, vload(to + i * to_pixel), x));
        }
    }
}

// Returns where output channel `channels.start` of the block finds its input.
static const real *spread(const window *g, const spreading *s, const pixel_block *b, span channels,
                          real *box) {
    if (!s->sources) return g->x + channels.start;
    for (dim i = 0; i < length(b->images) && length(b->columns) > 0; i++) {
        for (dim y = b->rows.start; y < b->rows.end; y++) {
            const real *from =
                g->x + (((b->images.start + i) * g->height + y) * g->width + b->columns.start) * g->channels;
            real *to = box + i * b->in.image + (y - b->rows.start) * b->in.row;
            for (dim c = 0; c < length(channels); c += LANES) {
                for (dim step = 0; step < b->in.tap_steps; step++)
                    spread_vector(to + step * b->in.step + c, b->in.pixel, from, g->channels,
                                  length(b->columns),
                                  vload(s->sources + channels.start + c) + vset((real)step));
            }
        }
    }
    return box;
}

// Here the product's B is the filter, whose row for step k lies at b + filter_rows[k], and A has lanes too.
INLINE void depthwise_tile(const int ROWS, const int VECTORS, product *p, const dim *filter_rows, dim row,
                           dim column, dim n) {
    vec sum[MAX_TILE_ROWS][TILE_VECTORS];
    const real *x[MAX_TILE_ROWS];
    FOR_UNROLLED (i, ROWS) x[i] = p->a + p->a_rows[row + i] + column;
    FOR_TILE(sum[i][j] = vzero())
    if (p->ahead.count) take_turn(&p->ahead);
    for (dim k = 0; k < p->depth; k++) {
        const dim step = p->a_steps[k];
        FOR_UNROLLED (j, VECTORS) {
            const vec weight = vload(p->b + filter_rows[k] + column + j * LANES);
            FOR_UNROLLED (i, ROWS) sum[i][j] = vfma(vload_n(x[i] + step + j * LANES, n), weight, sum[i][j]);
        }
    }
    store_tile(ROWS, VECTORS, sum, p, row, p->column + column, (VECTORS - 1) * LANES + n);
}

INLINE void depthwise_strip(const int ROWS, const int VECTORS, product *p, const dim *filter_rows, dim row) {
    dim c = 0;
    for (; VECTORS > 1 && c + VECTORS * LANES <= p->columns; c += VECTORS * LANES)
        depthwise_tile(ROWS, VECTORS, p, filter_rows, row, c, LANES);
    for (; c + LANES <= p->columns; c += LANES) depthwise_tile(ROWS, 1, p, filter_rows, row, c, LANES);
    if (c < p->columns) depthwise_tile(ROWS, 1, p, filter_rows, row, c, p->columns % LANES);
}

NOINLINE void depthwise_part(product *p, const dim *filter_rows) {
    dim row = 0;
    if (p->columns < 2 * LANES)
        for (; row + 8 <= p->rows; row += 8) depthwise_strip(8, 1, p, filter_rows, row);
    for (; row + 4 <= p->rows; row += 4) depthwise_strip(4, 2, p, filter_rows, row);
    for (; row < p->rows; row++) depthwise_strip(1, TILE_VECTORS, p, filter_rows, row);
}

#define SLIDING_ROWS (WIDE_LANES ? 8 : 6) // at most; each takes a register for its sum and one for its input

// The same for neighbouring pixels that lie `slide` apart. Where a step lies that far from the one before it,
// each pixel takes over its neighbour's input, and only the last one loads.
INLINE void sliding_tile(const int ROWS, product *p, const dim *filter_rows, dim slide, dim row, dim column,
                         dim n) {
    vec sum[MAX_TILE_ROWS][TILE_VECTORS], x[SLIDING_ROWS];
    FOR_UNROLLED (i, ROWS) sum[i][0] = vzero();
    if (p->ahead.count) take_turn(&p->ahead);
    for (dim k = 0; k < p->depth;) {
        const real *from = p->a + p->a_rows[row] + column + p->a_steps[k];
        FOR_UNROLLED (i, ROWS - 1) x[i + 1] = vload_n(from, n), from += slide;
        do {
            FOR_UNROLLED (i, ROWS - 1) x[i] = x[i + 1];
            x[ROWS - 1] = vload_n(from, n), from += slide;
            const vec weight = vload(p->b + filter_rows[k] + column);
            FOR_UNROLLED (i, ROWS) sum[i][0] = vfma(x[i], weight, sum[i][0]);
        } while (++k < p->depth && p->a_steps[k] == p->a_steps[k - 1] + slide);
    }
    store_tile(ROWS, 1, sum, p, row, p->column + column, n);
}

INLINE void sliding_strip(const int ROWS, product *p, const dim *filter_rows, dim slide, dim row) {
    dim c = 0;
    for (; c + LANES <= p->columns; c += LANES) sliding_tile(ROWS, p, filter_rows, slide, row, c, LANES);
    if (c < p->columns) sliding_tile(ROWS, p, filter_rows, slide, row, c, p->columns % LANES);
}

// Cuts each row of `width` pixels, at least 3, into strips of nearly equal length.
NOINLINE void sliding_part(product *p, const dim *filter_rows, dim slide, dim width) {
    const dim strips = ceil_div(width, SLIDING_ROWS), shortest = width / strips, longer = width % strips;
    for (dim row = 0, strip = 0; row < p->rows; strip = strip + 1 < strips ? strip + 1 : 0) {
        const dim rows = shortest + (strip < longer);
        FOR_UNROLLED (i, SLIDING_ROWS - 2) {
            if (rows == i + 3) sliding_strip(i + 3, p, filter_rows, slide, row);
        }
        row += rows;
    }
}

KERNEL(depthwise, {
    window g;
    spreading s;
    const real *filter; // (taps, inputs of a group, outputs rounded up to whole vectors)
    real *y;
    dim chain_steps, fetch_x, by_rows;
    epilogue post;
}) {
    const window *g = &p->g;
    if (p->by_rows) {
        depthwise_by_rows(g, p->filter, p->y, p->post, task);
        return;
    }
    pixel_block b = prepare_blocks(g, spread_layout(g, &p->s), &scratch);
    const dim depth = g->taps_y * g->taps_x * b.in.tap_steps, outputs = p->s.outputs,
              lanes = spread_lanes(&p->s);
    dim *steps = carve(&scratch, depth, sizeof(dim)), *filter_rows = carve(&scratch, depth, sizeof(dim));
    open_block(g, &b, task);
    product block = {.c = p->y, .scale = 1};
    if (p->fetch_x) look_at_block(&block.ahead, g, task + 1, NULL);
    pace_lookahead(&block.ahead, b.count * ceil_div(outputs, LANES) / 8 * LOOKAHEAD_STEPS);
    for (dim index = 0; index * lanes < outputs; index++) {
        const span channels = block_of(index, lanes, outputs);
        block.a = spread(g, &p->s, &b, channels, scratch), block.b = p->filter + channels.start;
        block.column = channels.start, block.columns = length(channels);
        for (const block_part *part = b.parts; part < b.parts + b.part_count; part++) {
            const dim count =
                list_steps(g, &b, part, (span){0, depth}, round_up(outputs, LANES), steps, filter_rows);
            block.a_rows = b.pixels + part->first, block.c_rows = b.outputs + part->first,
            block.rows = part->count;
            const int slides = g->stride_x == g->dilation_x && b.in.tap_steps == 1 && part->width >= 3 &&
                               length(part->taps_x) >= (WIDE_LANES ? 3 : 4);
            dim k = 0;
            do { // once even for an empty sum, which still has an epilogue
                block.a_steps = steps + k, block.depth = min_dim(p->chain_steps, count - k);
                block.post = partial_epilogue(p->post, p->y, k == 0, k + block.depth == count);
                if (slides)
                    sliding_part(&block, filter_rows + k, g->stride_x * b.in.pixel, part->width);
                else
                    depthwise_part(&block, filter_rows + k);
            } while ((k += block.depth) < count);
        }
    }
}

#define DEPTHWISE_STEPS 9 // whose sums are in registers at once
// Pixels that are taken through all channels while they are in L1; as in fastops/_plan/conv.py.
#define DEPTHWISE_RUN 16

// Adds a run of pixels to the partial sums of up to DEPTHWISE_STEPS of the `count` listed steps, for one
// vector of channels.
INLINE void depthwise_steps(const pixel_block *b, span pixels, const real *input, const dim *steps, dim count,
                            const real *dy, real *partials, const dim *partial_rows, dim n) {
    vec sum[DEPTHWISE_STEPS];
    const real *x[DEPTHWISE_STEPS]; // past the last step, it is summed again and dropped
    FOR_UNROLLED (t, DEPTHWISE_STEPS) sum[t] = vzero(), x[t] = input + steps[min_dim(t, count - 1)];
    for (dim i = pixels.start; i < pixels.end; i++) {
        const vec gradient = vload_n(dy + b->outputs[i], n);
        FOR_UNROLLED (t, DEPTHWISE_STEPS) sum[t] = vfma(vload_n(x[t] + b->pixels[i], n), gradient, sum[t]);
    }
    FOR_UNROLLED (t, DEPTHWISE_STEPS) {
        if (t < count)
            vstore_n(partials + partial_rows[t], sum[t] + vload_n(partials + partial_rows[t], n), n);
    }
}

// partials[split, step, output channel], as in conv_filter_grad.
KERNEL(depthwise_filter_grad, {
    window g;
    spreading s;
    const real *dy;
    real *partials;
    dim splits, channel_block, fetch_x; // a block of channels is a multiple of those that are spread at once
}) {
    const window *g = &p->g;
    pixel_block b = prepare_blocks(g, spread_layout(g, &p->s), &scratch);
    const dim depth = g->taps_y * g->taps_x * b.in.tap_steps, outputs = p->s.outputs,
              lanes = spread_lanes(&p->s);
    dim *steps = carve(&scratch, depth, sizeof(dim)), *rows = carve(&scratch, depth, sizeof(dim));
    const span own = next_block(&task, p->channel_block, outputs),
               blocks = part_of(task, p->splits, block_count(g));
    real *partials = p->partials + task * depth * outputs;
    for (dim k = 0; k < depth; k++) zero_run(partials + k * outputs + own.start, length(own));
    for (dim index = blocks.start; index < blocks.end; index++) {
        open_block(g, &b, index);
        lookahead ahead = {.count = 0};
        if (p->fetch_x) look_at_block(&ahead, g, index + 1, p->dy);
        pace_lookahead(&ahead, b.count / DEPTHWISE_RUN * ceil_div(outputs, LANES) * LOOKAHEAD_STEPS);
        for (dim first = own.start; first < own.end; first += lanes) {
            const span channels = {first, min_dim(first + lanes, own.end)};
            const real *x = spread(g, &p->s, &b, channels, scratch);
            for (const block_part *part = b.parts; part < b.parts + b.part_count; part++) {
                const dim count = list_steps(g, &b, part, (span){0, depth}, outputs, steps, rows),
                          end = part->first + part->count;
                for (dim start = part->first; start < end; start += DEPTHWISE_RUN) {
                    const span pixels = {start, min_dim(start + DEPTHWISE_RUN, end)};
                    FOR_VECTORS (c, n, first, channels.end) {
                        if (ahead.count) take_turn(&ahead);
                        for (dim k = 0; k < count; k += DEPTHWISE_STEPS) {
                            if (n == LANES)
                                depthwise_steps(&b, pixels, x + c - first, steps + k, count - k, p->dy + c,
                                                partials + c, rows + k, LANES);
                            else
                                depthwise_steps(&b, pixels, x + c - first, steps + k, count - k, p->dy + c,
                                                partials + c, rows + k, n % LANES);
                        }
                    }
                }
            }
        }
    }
}
