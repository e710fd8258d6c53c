// Rounds the operands of Winograd's form to int16. Its transforms would magnify the errors of int8.
//
// At each point, a tile's channels and a column's weights are each scaled to a length of LENGTH. So no
// element overflows an int16, and no sum an int32. A word holds two channels that lie a vector apart.
#include "tile.h"

#define LENGTH 32700.0f // rounding adds at most 16, for 1,024 channels

INLINE vec vwords(vec low, vec high) {
    return (vec)(((vbits)(low + vset(ROUNDER)) & 0xffff) | (vbits)(high + vset(ROUNDER)) << 16);
}

// Both arrays are padded to whole vectors.
INLINE real sum_of_squares(const real *x, const real *balance, dim channels, real factor) {
    vec sum = vzero();
    for (dim c = 0; c < channels; c += LANES) {
        const vec each = vload(x + c) * vload(balance + c) * vset(factor);
        sum = vfma(each, each, sum);
    }
    return vsum(sum);
}

// Turns rows of floats into words in place, and gives each row's scale. That is not finite if the row is not.
static void round_rows(real *x, dim rows, dim pitch, dim channels, const real *balance,
                       sample_scale *scales) {
    for (dim i = 0; i < rows; i++) scales[i].scale = sum_of_squares(x + i * pitch, balance, channels, 1);
    for (dim i = 0; i < rows; i++, x += pitch) {
        real squares = scales[i].scale, factor = 1;
        if (!(squares > 0x1p-80f && squares < 0x1p100f)) { // they have left the range of a float, or nearly
            factor = squares < 1 ? 0x1p50f : 0x1p-70f;
            squares = sum_of_squares(x, balance, channels, factor) + 0x1p-100f;
        }
        const real step = sqrtf(squares) * (1 / LENGTH);
        const vec inverse = vset(factor / step);
        scales[i].scale = factor == 1 ? step : step / factor;
        for (dim c = 0; c < channels; c += 2 * LANES) {
            const vec high =
                c + LANES < channels ? vload(x + c + LANES) * vload(balance + c + LANES) : vzero();
            vstore(x + c / 2, vwords(vload(x + c) * vload(balance + c) * inverse, high * inverse));
        }
    }
}

// A task takes one point of one panel, from (channels, panel) to (words, panel) and then a row of scales.
KERNEL(round_points, {
    const real *filter, *balance;
    word *words;
    dim channels, columns, panel, points, filter_point, words_point;
}) {
    const dim panel = p->panel, padded = round_up(p->channels, 2 * LANES);
    for (dim j = 0; j < length(block_of(task / p->points, panel, p->columns)); j += LANES) {
        const real *from = p->filter + task * p->filter_point + j;
        word *to = p->words + task * p->words_point + j;
#define WEIGHT(c) ((c) < p->channels ? vload(from + (c) * panel) / vset(p->balance[c]) : vzero())
        vec largest = vset(0x1p-100f), squares = vset(0x1p-20f);
        for (dim c = 0; c < p->channels; c++) largest = vmax(vabs(WEIGHT(c)), largest);
        for (dim c = 0; c < p->channels; c++)
            squares = vfma(WEIGHT(c) / largest, WEIGHT(c) / largest, squares);
        const vec scale = vsqrt(squares) * vset(1 / LENGTH) * largest;
        for (dim k = 0; k < padded / 2; k++) {
            const dim c = k + k / LANES * LANES;
            vstore(to + k * panel, vwords(WEIGHT(c) / scale, WEIGHT(c + LANES) / scale));
        }
#undef WEIGHT
        vstore(to + padded / 2 * panel, scale);
    }
}
