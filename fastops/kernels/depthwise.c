// Depthwise convolution: each channel has a filter of its own, so vectors run along the channels.
#include "window.h"

#define DEPTHWISE_CHAINS 8

// `to` says where the results go, and with what epilogue.
INLINE void depthwise_pixels(const int PIXELS, const pixel_block *b, dim first, span taps, const real *filter,
                             dim filter_row, const product *to, dim channel, dim n) {
    vec sum[DEPTHWISE_CHAINS][TILE_VECTORS];
    const real *x[DEPTHWISE_CHAINS];
    FOR_UNROLLED (i, PIXELS) sum[i][0] = vzero(), x[i] = b->x + b->pixels[first + i] + channel;
    for (dim tap = taps.start; tap < taps.end; tap++) {
        const vec weight = vload(filter + tap * filter_row + channel);
        FOR_UNROLLED (i, PIXELS) sum[i][0] = vfma(vload_n(x[i] + b->steps[tap], n), weight, sum[i][0]);
    }
    store_tile(PIXELS, 1, sum, to, first, channel, n);
}

RECORD(depthwise_problem, {
    window g;
    const real *filter; // (taps, channels rounded up to whole vectors)
    real *y;
    dim k_block; // taps that are summed in one chain
    epilogue post;
});

NOINLINE void depthwise_block(const depthwise_problem *p, const pixel_block b, dim task, span taps,
                              epilogue post) {
    const dim channels = p->g.channels, filter_row = round_up(channels, LANES);
    product to = {.c = p->y, .c_rows = b.outputs, .scale = 1, .post = post};
    look_at_block(&to.ahead, &p->g, task + 1);
    pace_lookahead(&to.ahead, b.count / DEPTHWISE_CHAINS * (channels / LANES) * LOOKAHEAD_STEPS);
    dim i = 0;
    for (; i + DEPTHWISE_CHAINS <= b.count; i += DEPTHWISE_CHAINS) {
        dim c = 0;
        for (; c + LANES <= channels; c += LANES) {
            if (to.ahead.count) take_turn(&to.ahead);
            depthwise_pixels(DEPTHWISE_CHAINS, &b, i, taps, p->filter, filter_row, &to, c, LANES);
        }
        if (c < channels)
            depthwise_pixels(DEPTHWISE_CHAINS, &b, i, taps, p->filter, filter_row, &to, c, channels % LANES);
    }
    for (; i < b.count; i++) {
        FOR_VECTORS (c, n, 0, channels) depthwise_pixels(1, &b, i, taps, p->filter, filter_row, &to, c, n);
    }
}

KERNEL(depthwise, { depthwise_problem problem; }) {
    const depthwise_problem *q = &p->problem;
    const dim all_taps = q->g.taps_y * q->g.taps_x;
    pixel_block b = prepare_blocks(&q->g, 1, &scratch);
    open_block(&q->g, &b, task);
    for (dim index = 0; index * q->k_block < all_taps; index++) {
        const span taps = block_of(index, q->k_block, all_taps);
        depthwise_block(q, b, task, taps, partial_epilogue(q->post, q->y, index == 0, taps.end == all_taps));
    }
}

#define DEPTHWISE_TAPS 9 // taps whose sums are in registers at once
// Pixels that are taken through all channels while they are in L1; as in fastops/_plan/conv.py.
#define DEPTHWISE_RUN 16

// Adds a run of pixels to the partial sums of up to DEPTHWISE_TAPS taps, from `first` on, for one vector of
// channels.
INLINE void depthwise_taps(const pixel_block *b, span pixels, dim first, dim taps, const real *dy,
                           real *partials, dim channels, dim channel, dim n) {
    vec sum[DEPTHWISE_TAPS];
    const real *x[DEPTHWISE_TAPS]; // past the last tap, it is summed again and dropped
    FOR_UNROLLED (t, DEPTHWISE_TAPS)
        sum[t] = vzero(), x[t] = b->x + channel + b->steps[min_dim(first + t, taps - 1)];
    for (dim i = pixels.start; i < pixels.end; i++) {
        const vec gradient = vload_n(dy + i * channels + channel, n);
        FOR_UNROLLED (t, DEPTHWISE_TAPS) sum[t] = vfma(vload_n(x[t] + b->pixels[i], n), gradient, sum[t]);
    }
    FOR_UNROLLED (t, DEPTHWISE_TAPS) {
        if (first + t >= taps) continue;
        real *to = partials + (first + t) * channels + channel;
        vstore_n(to, sum[t] + vload_n(to, n), n);
    }
}

// partials[slab, tap, channel], as in conv_filter_grad.
KERNEL(depthwise_filter_grad, {
    window g;
    const real *dy;
    real *partials;
    dim slabs;
}) {
    const dim taps = p->g.taps_y * p->g.taps_x, channels = p->g.channels;
    const span blocks = part_of(task, p->slabs, block_count(&p->g));
    real *partials = p->partials + task * taps * channels;
    pixel_block b = prepare_blocks(&p->g, 1, &scratch);
    zero_run(partials, taps * channels);
    for (dim index = blocks.start; index < blocks.end; index++) {
        open_block(&p->g, &b, index);
        lookahead ahead = {.count = 0};
        look_at(&ahead, p->dy, b.outputs[0] + b.count * channels, b.count, channels, channels, 1);
        look_at_block(&ahead, &p->g, index + 1);
        pace_lookahead(&ahead, b.count / DEPTHWISE_RUN * ceil_div(channels, LANES) * LOOKAHEAD_STEPS);
        const real *dy = p->dy + b.outputs[0];
        for (dim run = 0; run * DEPTHWISE_RUN < b.count; run++) {
            const span pixels = block_of(run, DEPTHWISE_RUN, b.count);
            FOR_VECTORS (c, n, 0, channels) {
                if (ahead.count) take_turn(&ahead);
                for (dim tap = 0; tap < taps; tap += DEPTHWISE_TAPS) {
                    if (n == LANES)
                        depthwise_taps(&b, pixels, tap, taps, dy, partials, channels, c, LANES);
                    else
                        depthwise_taps(&b, pixels, tap, taps, dy, partials, channels, c, n % LANES);
                }
            }
        }
    }
}
