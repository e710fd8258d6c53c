// Resizing channels-last images. Each output is a weighted sum of a few rows and columns, which come as
// tables. So every kind of interpolation is the same here, and so is its gradient, with the tables
// transposed.
#include "long_sum.h"

// Along one axis, output i takes the terms [starts[i], starts[i + 1]).
typedef struct {
    const dim *starts, *sources;
    const real *weights;
} axis_terms;

#define KEPT_ROWS 4 // no output of an interpolation takes more, and those are neighbours

// N vectors of the weighted sum of the runs at `pitch` times each source, of which only `mask` counts.
INLINE void mix_vectors(const int N, const int LONG, vec *value, const real *from, dim pitch, dim mask,
                        const axis_terms *t, dim output, dim n) {
    long_sum sum[BUNCH];
    EACH(sum[v] = empty_sum());
    for (dim k = t->starts[output]; k < t->starts[output + 1]; k++) {
        const real *run = from + (t->sources[k] & mask) * pitch;
        EACH(sum[v].run = vfma(vload_n(run + v * LANES, n), vset(t->weights[k]), sum[v].run));
        if (LONG) EACH(count_term(&sum[v]));
    }
    EACH(value[v] = LONG ? lane_sums(sum[v]) : sum[v].run);
}

// Mixes runs of `count` values into to[i * count] for each of the `outputs`.
NOINLINE void mix(real *to, const real *from, dim count, dim mask, axis_terms t, span outputs) {
    const int N = BUNCH;
    vec value[BUNCH];
    for (dim i = outputs.start; i < outputs.end; i++, to += count) {
        const int is_long = t.starts[i + 1] - t.starts[i] > LONG_SUM_RUN;
        dim c = 0;
        for (; !is_long && c + N * LANES <= count; c += N * LANES) {
            mix_vectors(N, 0, value, from + c, count, mask, &t, i, LANES);
            EACH(vstore(to + c + v * LANES, value[v]));
        }
        FOR_VECTORS (j, n, c, count) {
            if (is_long)
                mix_vectors(1, 1, value, from + j, count, mask, &t, i, n);
            else
                mix_vectors(1, 0, value, from + j, count, mask, &t, i, n);
            vstore_n(to + j, value[0], n);
        }
    }
}

// A task takes rows of y, counted through all images. Mixing across goes a pixel at a time, so it is done
// where there are fewer rows: after mixing down or, with `across_first`, once for each row of x.
KERNEL(resample, {
    const real *x, *down_weights, *across_weights;
    const dim *down_starts, *down_sources, *across_starts, *across_sources;
    real *y;
    dim images, height, width, channels, out_height, out_width, row_block, across_first;
}) {
    const axis_terms down = {p->down_starts, p->down_sources, p->down_weights};
    const axis_terms across = {p->across_starts, p->across_sources, p->across_weights};
    const dim length = p->width * p->channels, out_length = p->out_width * p->channels;
    const span rows = block_of(task, p->row_block, p->images * p->out_height), columns = {0, p->out_width};
    real *mixed = scratch;
    const real *kept[KEPT_ROWS] = {NULL}; // the row of x that each row of the scratch was made from
    for (dim row = rows.start; row < rows.end; row++) {
        const real *image = p->x + row / p->out_height * p->height * length;
        const dim i = row % p->out_height;
        if (!p->across_first) {
            mix(mixed, image, length, -1, down, (span){i, i + 1});
            mix(p->y + row * out_length, mixed, p->channels, -1, across, columns);
            continue;
        }
        for (dim k = down.starts[i]; k < down.starts[i + 1]; k++) {
            const real *source = image + down.sources[k] * length;
            const dim slot = down.sources[k] % KEPT_ROWS;
            if (kept[slot] != source)
                mix(mixed + slot * out_length, kept[slot] = source, p->channels, -1, across, columns);
        }
        mix(p->y + row * out_length, mixed, out_length, KEPT_ROWS - 1, down, (span){i, i + 1});
    }
}
