// Makes int8 operands: activations as they pass, and weights once.
#include "long_sum.h"
#include "tile.h"

#define GROUP_STEPS 8  // each pixel's channels are padded to a multiple, on every CPU
#define WEIGHT_SUM 126 // see `quantise_filter`

// A sample is a row of a matrix or an image. A task takes a block of samples, or one part of one's pixels.
RECORD(samples, {
    const real *x;
    const real *balance; // absent, or a factor for each channel, padded to whole vectors
    real *ranges;        // if a sample has several parts: (samples, parts, 2)
    dim count, x_sample, pixels, channels;
    dim sample_block, parts;
});

// It includes zero. With a NaN among the numbers, or an infinity, `high` is NaN.
typedef struct {
    real low, high;
} range;

typedef struct {
    vec low, high, poison; // the last is zero, or NaN
} vrange;

INLINE vrange widened(vrange r, vec x) {
    return (vrange){vmin(x, r.low), vmax(x, r.high), vfma(x, vzero(), r.poison)};
}

INLINE vec balanced(vec x, const real *balance, dim channel) {
    return balance ? x * vload(balance + channel) : x;
}

INLINE range range_of_runs(const real *x, dim runs, dim count, const real *balance) {
    const int N = 4;
    vrange each[4];
    EACH(each[v] = ((vrange){vzero(), vzero(), vzero()}));
    for (; runs--; x += count) {
        dim at = 0;
        for (; at + N * LANES <= count; at += N * LANES)
            EACH(each[v] = widened(each[v], balanced(vload(x + at + v * LANES), balance, at + v * LANES)));
        FOR_VECTORS (i, n, at, count) each[0] = widened(each[0], balanced(vload_n(x + i, n), balance, i));
    }
    vrange all = each[0];
    EACH(all = ((vrange){vmin(each[v].low, all.low), vmax(each[v].high, all.high),
                         each[v].poison + all.poison}));
    return (range){-vlargest(-all.low), vlargest(all.high) + vsum(all.poison)};
}

static range range_of(const samples *s, const real *x, dim pixels) {
    return s->balance ? range_of_runs(x, pixels, s->channels, s->balance)
                      : range_of_runs(x, 1, pixels * s->channels, NULL);
}

KERNEL(sample_ranges, { samples s; }) {
    const samples *s = &p->s;
    const span pixels = part_of(task % s->parts, s->parts, s->pixels);
    const range r =
        range_of(s, s->x + task / s->parts * s->x_sample + pixels.start * s->channels, length(pixels));
    s->ranges[2 * task] = r.low, s->ranges[2 * task + 1] = r.high;
}

static range joined_range(const real *ranges, dim parts) {
    range r = {0, 0};
    for (; parts--; ranges += 2) {
        if (ranges[0] < r.low) r.low = ranges[0];
        if (ranges[1] > r.high || isnan(ranges[1])) r.high = ranges[1];
    }
    return r;
}

// Writes `count` bytes, and then stands for zero up to a multiple of GROUP_STEPS.
INLINE void quantise_run(uint8_t *to, const real *from, dim count, const real *balance, real inverse,
                         real zero) {
    const vec factor = vset(inverse), shift = vset(ROUNDER + zero), top = vset(ROUNDER + LOWEST_BYTE + 255);
    dim i = 0;
    for (; i + LANES <= count; i += LANES)
        vstore_bytes(to + i, vmin(top, balanced(vload(from + i), balance, i) * factor + shift));
    for (const dim end = round_up(count, GROUP_STEPS); i < end; i += LANES) {
        uint8_t last[LANES];
        vstore_bytes(
            last,
            vmin(top, (i < count ? balanced(vload_part(from + i, count - i), balance, i) : vzero()) * factor +
                          shift));
        memcpy(to + i, last, min_dim(end - i, LANES));
    }
}

// Spreads each sample's range over all 256 bytes, with one of them exactly zero.
KERNEL(quantise, {
    samples s;
    word *y;
    sample_scale *scales;
    dim y_sample;
}) {
    const samples *s = &p->s;
    const dim part = task % s->parts, pitch = round_up(s->channels, GROUP_STEPS);
    const span block = block_of(task / s->parts, s->sample_block, s->count),
               pixels = part_of(part, s->parts, s->pixels);
    for (dim i = block.start; i < block.end; i++) {
        const real *x = s->x + i * s->x_sample;
        const range r =
            s->parts > 1 ? joined_range(s->ranges + 2 * i * s->parts, s->parts) : range_of(s, x, s->pixels);
        const real step = r.high * (1.0f / 255) - r.low * (1.0f / 255),
                   scale = step < FLT_MIN ? FLT_MIN : step;
        const real inverse = isnan(scale) ? 0 : 1 / scale,
                   zero = (ROUNDER - r.low * inverse) - ROUNDER + LOWEST_BYTE;
        if (part == 0) p->scales[i] = (sample_scale){scale, isnan(zero) ? 0 : (int32_t)zero};
        uint8_t *y = (uint8_t *)(p->y + i * p->y_sample);
        const dim together = pitch == s->channels && !s->balance ? pixels.end - pixels.start : 1;
        for (dim at = pixels.start; at < pixels.end; at += together)
            quantise_run(y + at * pitch, x + at * s->channels, together * s->channels, s->balance, inverse,
                         zero);
    }
}

// The steps of a vector of columns from `channel` on, with zeros after the tap's last.
INLINE void load_group(vec *w, const real *tap, dim channel, dim channels, dim panel) {
    FOR_UNROLLED (k, GROUP_STEPS)
        w[k] = channel + k < channels ? vload(tap + (channel + k) * panel) : vzero();
}

// Turns a float filter's panels into words. A task takes one vector of columns.
//
// Without VNNI, steps {0, 1, 4, 5} of each eight meet in one int16, and so do {2, 3, 6, 7}. A column's scale
// keeps the positive weights of any such four, and the negative ones, to WEIGHT_SUM together. Rounding adds
// at most 2, and 128 * 255 fits. All CPUs scale alike, so that weights which one has quantised suit any
// other. The scale that is stored is then fitted to the integers by least squares: weights that are alike all
// round the same way, and their errors would add up.
KERNEL(quantise_filter, {
    const real *w; // (panels, taps * channels, panel)
    word *packed;  // (panels, taps * words, panel)
    real *scales;  // (columns,), in whole vectors; NaN for a column with a weight that is not finite
    int32_t *sums; // (taps, sums_tap): of each tap's integers
    dim taps, channels, panel, sums_tap;
}) {
    const dim column = task * LANES, panel = p->panel,
              words = round_up(p->channels, GROUP_STEPS) / WORD_STEPS;
    const real *from = p->w + column / panel * p->taps * p->channels * panel + column % panel;
    vec w[GROUP_STEPS], largest = vzero(), poison = vzero();
    for (dim tap = 0; tap < p->taps; tap++) {
        for (dim channel = 0; channel < p->channels; channel += GROUP_STEPS) {
            load_group(w, from + tap * p->channels * panel, channel, p->channels, panel);
            FOR_UNROLLED (half, 2) {
                vec above = vzero(), below = vzero();
                FOR_UNROLLED (k, 4) {
                    const vec each = w[2 * half + k % 2 + k / 2 * 4] * vset(1.0f / WEIGHT_SUM);
                    above += vmax(each, vzero()), below -= vmin(each, vzero()), poison += each * vzero();
                }
                largest = vmax(vmax(above, below), largest);
            }
        }
    }
    const vec scale = vmax(largest, vset(FLT_MIN)) + poison, inverse = vset(1) / scale;
    const vmask finite = vless_equal(poison, vzero());
    long_sum along = empty_sum(), squares = empty_sum(); // of integer * its rounding error, and integer^2
    word *to = p->packed + column / panel * p->taps * words * panel + column % panel;
    for (dim tap = 0; tap < p->taps; tap++) {
        vbits sum = {0};
        for (dim channel = 0; channel < p->channels; channel += GROUP_STEPS, to += 2 * panel) {
            load_group(w, from + tap * p->channels * panel, channel, p->channels, panel);
            vbits packed[2] = {{0}, {0}};
            FOR_UNROLLED (k, GROUP_STEPS) {
                const vec exact = vselect(finite, w[k] * inverse, vzero()), shifted = exact + vset(ROUNDER);
                const vec rounded = shifted - vset(ROUNDER);
                const vbits whole = (vbits)shifted - (vbits)vset(ROUNDER);
                add_term(&along, rounded * (exact - rounded)), add_term(&squares, rounded * rounded);
                sum += whole, packed[k / 4] |= (whole & 255) << k % 4 * 8;
            }
            vstore(to, (vec)packed[0]), vstore(to + panel, (vec)packed[1]);
        }
        memcpy(p->sums + tap * p->sums_tap + column, &sum, sizeof sum);
    }
    vstore(p->scales + column, scale + scale * (lane_sums(along) / vmax(lane_sums(squares), vset(1))));
}

// y = table[indices], for a table whose rows are a filter's columns, each in a panel of its own.
KERNEL(take_rows, {
    const word *words;
    const real *scales, *balance; // for each row; and absent, or for each of its `width` elements
    const dim *indices;
    real *y;
    dim count, width, block;
}) {
    const span s = block_of(task, p->block, p->count);
    const dim width = p->width, pitch = round_up(width, GROUP_STEPS);
    for (dim i = s.start; i < s.end; i++) {
        const int8_t *restrict row = (const int8_t *)p->words + p->indices[i] * pitch;
        const real scale = p->scales[p->indices[i]];
        real *restrict y = p->y + i * width;
        for (dim j = 0; j < width; j++) y[j] = row[j] * scale;
        for (dim j = 0; p->balance && j < width; j++) y[j] *= p->balance[j];
    }
}
