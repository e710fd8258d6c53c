// Group normalisation of (images, pixels, channels). A task has some whole groups of some images, and makes
// all its passes over one image while that is in the cache.
#include "column_sums.h"
#include "epilogue.h"
#include "pack.h"

#define GROUP_SPLIT (256 * NORM_RUN) // pixels that are summed in `real` before they are added in double

RECORD(grouping, {
    const real *x, *weight;
    real *y;
    dim images, pixels, channels, group_size, image_block, channel_block;
    epilogue post;
});

// Of the `count` channels from x on, in whole groups: each one's group's mean and 1 / its standard deviation.
static void group_moments(const grouping *g, const real *x, dim count, double eps, real *means,
                          real *inverses, void *scratch) {
    double *mean = carve(&scratch, count, sizeof(double)), *square = carve(&scratch, count, sizeof(double));
    for (dim split = 0; split * GROUP_SPLIT < g->pixels; split++) {
        const span rows = block_of(split, GROUP_SPLIT, g->pixels);
        const double share = (double)(rows.end - rows.start) / (double)rows.end;
        column_moments(x, rows, g->channels, count, means, inverses);
        for (dim c = 0; c < count; c++) {
            const double gap = split ? means[c] - mean[c] : 0;
            mean[c] = split ? mean[c] + gap * share : means[c];
            square[c] = (split ? square[c] : 0) + inverses[c] + gap * gap * share * (double)rows.start;
        }
    }
    for (dim first = 0, end; first < count; first = end) {
        double centre = 0, spread = 0, squares = 0;
        end = first + g->group_size;
        for (dim c = first; c < end; c++) centre += mean[c] += (double)x[c] - x[first];
        centre /= (double)g->group_size;
        for (dim c = first; c < end; c++)
            spread += (mean[c] - centre) * (mean[c] - centre), squares += square[c];
        const real inverse =
            inverse_deviation((spread + squares / (double)g->pixels) / (double)g->group_size, eps);
        for (dim c = first; c < end; c++) means[c] = (real)(x[first] + centre), inverses[c] = inverse;
    }
}

// y = finish((x - mean) * slope + shift + dy * scale) for `count` channels from `at` on. Without `scales` the
// last term is left out.
INLINE void group_pass(const grouping g, const real *dy, dim at, dim count, const real *means,
                       const real *slopes, const real *shifts, const real *scales) {
    for (dim pixel = 0; pixel < g.pixels; pixel++, at += g.channels) {
        FOR_VECTORS (c, n, 0, count) {
            const vec gap = vload_n(g.x + at + c, n) - vload_n(means + c, n);
            vec value = vfma(gap, vload_n(slopes + c, n), vload_n(shifts + c, n));
            if (scales) value = vfma(vload_n(dy + at + c, n), vload_n(scales + c, n), value);
            vstore_n(g.y + at + c, finish(&g.post, value, at + c, 0, n), n);
        }
    }
}

KERNEL(group_norm, {
    grouping g;
    const real *shift;
    real *moments; // (images, 2, channels): the means, and 1 / the standard deviations
    double eps;
}) {
    const grouping *g = &p->g;
    const span own = next_block(&task, g->channel_block, g->channels);
    const span images = block_of(task, g->image_block, g->images);
    const dim count = own.end - own.start;
    real *slopes = carve(&scratch, count, sizeof(real));
    for (dim image = images.start; image < images.end; image++) {
        const dim at = image * g->pixels * g->channels + own.start;
        real *means = p->moments + 2 * image * g->channels + own.start, *inverses = means + g->channels;
        group_moments(g, g->x + at, count, p->eps, means, inverses, scratch);
        for (dim c = 0; c < count; c++) slopes[c] = inverses[c] * g->weight[own.start + c];
        group_pass(*g, NULL, at, count, means, slopes, p->shift + own.start, NULL);
    }
}

// y, if it is wanted, is the gradient for x.
KERNEL(group_norm_grad, {
    grouping g;
    const real *dy, *moments;
    real *partials; // (images, 2, channels): each image's part of the bias's and of the weight's gradient
}) {
    const grouping *g = &p->g;
    const span own = next_block(&task, g->channel_block, g->channels);
    const span images = block_of(task, g->image_block, g->images);
    const dim count = own.end - own.start;
    const real *weight = g->weight + own.start;
    real *slopes = carve(&scratch, count, sizeof(real)), *shifts = carve(&scratch, count, sizeof(real));
    real *scales = carve(&scratch, count, sizeof(real));
    double *plain = carve(&scratch, count, sizeof(double)), *along = scratch;
    for (dim image = images.start; image < images.end; image++) {
        const dim at = image * g->pixels * g->channels + own.start, row = 2 * image * g->channels + own.start;
        const real *means = p->moments + row, *inverses = means + g->channels;
        real *d_bias = p->partials + row, *d_weight = d_bias + g->channels;
        for (dim c = 0; c < count; c++) plain[c] = along[c] = 0;
        for (dim split = 0; split * GROUP_SPLIT < g->pixels; split++) {
            zero_run(d_bias, count), zero_run(d_weight, count);
            add_grad_sums(g->x + at, p->dy + at, block_of(split, GROUP_SPLIT, g->pixels), g->channels, count,
                          means, inverses, d_bias, d_weight);
            for (dim c = 0; c < count; c++) plain[c] += d_bias[c], along[c] += d_weight[c];
        }
        for (dim first = 0, end; first < count; first = end) {
            const double inverse = inverses[first], share = -inverse / (double)(g->pixels * g->group_size);
            double shift = 0, slope = 0;
            end = first + g->group_size;
            for (dim c = first; c < end; c++) shift += weight[c] * plain[c], slope += weight[c] * along[c];
            for (dim c = first; c < end; c++) {
                d_bias[c] = (real)plain[c], d_weight[c] = (real)along[c], scales[c] = inverses[c] * weight[c];
                shifts[c] = (real)(shift * share), slopes[c] = (real)(slope * share * inverse);
            }
        }
        if (g->y) group_pass(*g, p->dy, at, count, means, slopes, shifts, scales);
    }
}
