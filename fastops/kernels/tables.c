// The tables that pooling, resizing and a folded dx walk by. They follow from sizes alone, so a plan for one
// size makes them once, and a plan for many in each run.
#include "tables.h"

static inline dim floor_quotient(dim a, dim b) { return a / b - (a % b < 0); } // b is positive
static inline dim ceil_quotient(dim a, dim b) { return -floor_quotient(-a, b); }
static inline dim clipped(dim x, dim low, dim high) { return x < low ? low : x > high ? high : x; }

enum { EDGE, REFLECT, SYMMETRIC, WRAP };

// The places along an axis, padded as np.pad does it.
KERNEL(padded_places, {
    dim *y;
    dim count, size, before, mode;
}) {
    const dim period = p->mode == WRAP ? p->size : max_dim(2 * p->size - 2 * (p->mode == REFLECT), 1);
    for (dim i = 0; i < p->count; i++) {
        dim at = i - p->before;
        if ((at < 0 || at >= p->size) && p->mode != EDGE) {
            at -= floor_quotient(at, period) * period;
            if (at >= p->size) at = period - at - (p->mode == SYMMETRIC);
        }
        p->y[i] = clipped(at, 0, p->size - 1);
    }
}

// Without a kernel the windows are adaptive. With a dilation, the inputs under each window have been
// gathered, `kernel` for each, and the windows lie over those.
KERNEL(pool_windows, {
    pool_window *y;
    dim count, size, kernel, stride, before, after, dilation, count_padding, divisor;
}) {
    for (dim i = 0; i < p->count; i++) {
        pool_window w = {i * p->size / p->count, ceil_quotient((i + 1) * p->size, p->count), 0};
        if (p->kernel) {
            const dim start = i * p->stride - p->before, first = p->dilation > 1 ? i * p->kernel : start;
            w.start = first + max_dim(ceil_quotient(-start, p->dilation), 0);
            w.end = max_dim(first + min_dim(ceil_quotient(p->size - start, p->dilation), p->kernel), w.start);
            w.count = min_dim(ceil_quotient(p->size + p->after - start, p->dilation), p->kernel);
        }
        w.count = p->divisor ? p->divisor : p->count_padding ? w.count : w.end - w.start;
        p->y[i] = w;
    }
}

// For each input, the outputs whose windows hold it.
KERNEL(pool_holders, {
    const pool_window *windows;
    span *y;
    dim count, size;
}) {
    span over = {0, 0};
    for (dim i = 0; i < p->size; i++) {
        while (over.start < p->count && p->windows[over.start].end <= i) over.start++;
        while (over.end < p->count && p->windows[over.end].start <= i) over.end++;
        p->y[i] = over;
    }
}

// `output` and `tap` are the strides of the shares. An input's first share is that of the last tap to reach
// it.
KERNEL(share_runs, {
    share_run *y;
    dim inputs, outputs, taps, stride, padding, dilation, output, tap;
}) {
    for (dim i = 0; i < p->inputs; i++) {
        share_run run = {0, 0};
        for (dim t = p->taps - 1; t >= 0; t--) {
            const dim reach = i + p->padding - t * p->dilation, at = reach / p->stride;
            if (reach < 0 || at * p->stride != reach || at >= p->outputs) continue;
            if (run.count++ == 0) run.first = at * p->output + t * p->tap;
        }
        p->y[i] = run;
    }
}

enum { NEAREST, NEAREST_EXACT, LINEAR, CUBIC }; // any other kind adds `rounding`, and rounds down
enum { HALF_PIXEL, HALF_PIXEL_SYMMETRIC, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC };

RECORD(interpolation, {
    dim kind, coordinates, inputs, outputs;
    double step, rounding, slope;
});

// Where output i lies among the inputs.
static double coordinate(const interpolation *a, dim i) {
    const double n = (double)a->inputs, m = (double)a->outputs, at = (double)i;
    switch (a->coordinates) {
    case HALF_PIXEL_SYMMETRIC: return (at + 0.5 - m / 2) * a->step + n / 2 - 0.5;
    case ALIGN_CORNERS: return at * ((n - 1) / fmax(m - 1, 1));
    case ASYMMETRIC: return at * a->step;
    default: return a->coordinates == PYTORCH_HALF_PIXEL && m == 1 ? 0 : (at + 0.5) * a->step - 0.5;
    }
}

// The weight of a source at this distance: a hat, or Keys's cubic.
static double weight_at(const interpolation *a, double gap) {
    if (a->kind == LINEAR) return 1 - gap;
    if (gap > 1) return a->slope * (gap - 1) * ((gap - 2) * (gap - 2));
    return ((a->slope + 2) * gap - a->slope - 3) * (gap * gap) + 1;
}

// Output i's inputs, and their weights that are not 0. Returns how many there are.
static int terms_of(const interpolation *a, dim i, dim *sources, double *weights) {
    double first;
    if (a->kind <= NEAREST_EXACT) // in float32, which decides the ties as PyTorch does
        first = (float)((double)i + 0.5 * (a->kind == NEAREST_EXACT)) * (float)a->step;
    else
        first = coordinate(a, i) + a->rounding;
    const int taps = a->kind == LINEAR ? 2 : a->kind == CUBIC ? 4 : 1;
    int count = 0;
    for (int t = 0; t < taps; t++) {
        const dim source = (dim)floor(first) + t - (a->kind == CUBIC);
        sources[count] = clipped(source, 0, a->inputs - 1);
        weights[count] = taps == 1 ? 1 : weight_at(a, fabs((double)source - first));
        count += weights[count] != 0;
    }
    return count;
}

// resample.c's `axis_terms`: for each output or, if `transposed`, for each input.
KERNEL(resample_terms, {
    interpolation axis;
    dim *starts, *sources;
    real *weights;
    dim transposed;
}) {
    const dim targets = p->transposed ? p->axis.inputs : p->axis.outputs;
    dim sources[4];
    double weights[4];
    for (dim i = 0; i <= targets; i++) p->starts[i] = 0;
    for (dim i = 0; i < p->axis.outputs; i++) { // a counting sort: first each target's end
        for (int t = terms_of(&p->axis, i, sources, weights); t-- > 0;)
            p->starts[p->transposed ? sources[t] : i]++;
    }
    for (dim i = 1; i <= targets; i++) p->starts[i] += p->starts[i - 1];
    for (dim i = p->axis.outputs; i-- > 0;) {
        for (int t = terms_of(&p->axis, i, sources, weights); t-- > 0;) {
            const dim at = --p->starts[p->transposed ? sources[t] : i];
            p->sources[at] = p->transposed ? i : sources[t], p->weights[at] = (real)weights[t];
        }
    }
}
