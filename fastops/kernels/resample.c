// Resizing channels-last images. Each output is a weighted sum of a few rows and columns, which come as
// tables. So every kind of interpolation is the same here, and so is its gradient, with the tables
// transposed.
#include "epilogue.h"
#include "long_sum.h"

// Along one axis, output i takes the terms [starts[i], starts[i + 1]).
typedef struct {
    const dim *starts, *sources;
    const real *weights;
} axis_terms;

// to = the weighted sum of the runs of `count` values at `pitch` times each source.
INLINE void mix(const int LONG, real *to, const real *from, dim pitch, dim count, axis_terms t, dim output,
                const epilogue *post, dim at) {
    const dim first = t.starts[output], end = t.starts[output + 1];
    FOR_VECTORS (c, n, 0, count) {
        long_sum sum = empty_sum();
        for (dim k = first; k < end; k++) {
            sum.run = vfma(vload_n(from + t.sources[k] * pitch + c, n), vset(t.weights[k]), sum.run);
            if (LONG) count_term(&sum);
        }
        const vec value = LONG ? lane_sums(sum) : sum.run;
        vstore_n(to + c, post ? finish(post, value, at + c, c, n) : value, n);
    }
}

// A task takes rows of y, counted through all images. Each is first mixed from rows of x, in the scratch.
KERNEL(resample, {
    const real *x, *down_weights, *across_weights;
    const dim *down_starts, *down_sources, *across_starts, *across_sources;
    real *y;
    dim images, height, width, channels, out_height, out_width, row_block;
    dim most_terms;
    epilogue post;
}) {
    const resample_args q = *p;
    const axis_terms down = {q.down_starts, q.down_sources, q.down_weights};
    const axis_terms across = {q.across_starts, q.across_sources, q.across_weights};
    const dim length = q.width * q.channels;
    const span rows = block_of(task, q.row_block, q.images * q.out_height);
    real *mixed = scratch;
    for (dim row = rows.start; row < rows.end; row++) {
        const real *image = q.x + row / q.out_height * q.height * length;
        if (q.most_terms > LONG_SUM_RUN)
            mix(1, mixed, image, length, length, down, row % q.out_height, NULL, 0);
        else
            mix(0, mixed, image, length, length, down, row % q.out_height, NULL, 0);
        for (dim column = 0, at = row * q.out_width * q.channels; column < q.out_width; column++) {
            if (q.most_terms > LONG_SUM_RUN)
                mix(1, q.y + at, mixed, q.channels, q.channels, across, column, &q.post, at);
            else
                mix(0, q.y + at, mixed, q.channels, q.channels, across, column, &q.post, at);
            at += q.channels;
        }
    }
}
