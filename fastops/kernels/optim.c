// Parameter updates, one pass each. `rates` holds the step's hyper-parameters, so that a schedule needs no
// new plan.
#include "fastops/kernel.h"

// fastops/optimizers.py fills `rates` in this order.
enum { RATE_LR, RATE_DECAY, RATE_BETA1, RATE_BETA2, RATE_EPS, RATE_NESTEROV = RATE_BETA2 };

// A task updates a block of the gradient's `size` elements. With `rows` the weights are a table, the gradient
// has only those of its rows, up to the first -1, and a block is whole rows.
RECORD(updating, {
    const dim *rows;
    dim size, block, columns;
});

#define ROWS_AHEAD 8 // of a large table, which come from memory

// Takes the next stretch of the gradient off `rest`; its weights lie `shift` further on. Returns 0 at the
// end.
INLINE int next_stretch(const updating *u, span *rest, span *stretch, dim *shift,
                        const real *const arrays[3]) {
    *stretch = *rest, *shift = 0;
    if (rest->start == rest->end) return 0;
    if (u->rows) {
        const dim place = rest->start / u->columns;
        if (u->rows[place] < 0) return 0;
        stretch->end = stretch->start + u->columns, *shift = (u->rows[place] - place) * u->columns;
        const dim later = (place + ROWS_AHEAD) * u->columns < rest->end ? u->rows[place + ROWS_AHEAD] : -1;
        for (int k = 0; later >= 0 && k < 3 && arrays[k]; k++) {
            for (dim j = 0; j < u->columns; j += LANES)
                __builtin_prefetch(arrays[k] + later * u->columns + j, 1);
        }
    }
    rest->start = stretch->end;
    return 1;
}

// Visits a task's vectors: n lanes at i in the gradient, and at i + shift in the weights and their moments.
#define FOR_UPDATES(i, n, shift, u, ...)                                                                     \
    span rest = block_of(task, (u).block, (u).size), stretch;                                                \
    for (dim shift; next_stretch(&(u), &rest, &stretch, &shift, (const real *const[3]){__VA_ARGS__});)       \
        FOR_VECTORS (i, n, stretch.start, stretch.end)

KERNEL(sgd, {
    real *w, *velocity; // no velocity: no momentum
    const real *grad;
    const double *rates;
    updating u;
}) {
    const sgd_args q = *p;
    const vec minus_lr = vset((real)-q.rates[RATE_LR]), decay = vset((real)q.rates[RATE_DECAY]);
    const vec momentum = vset((real)q.rates[RATE_BETA1]);
    const int decays = q.rates[RATE_DECAY] != 0, nesterov = q.rates[RATE_NESTEROV] != 0;
    const int has_momentum = q.velocity && q.rates[RATE_BETA1] != 0;
    FOR_UPDATES (i, n, shift, q.u, q.w, q.velocity) {
        const dim at = i + shift;
        vec w = vload_n(q.w + at, n), g = vload_n(q.grad + i, n);
        if (decays) g = vfma(decay, w, g);
        if (has_momentum) {
            vec velocity = vfma(momentum, vload_n(q.velocity + at, n), g);
            vstore_n(q.velocity + at, velocity, n);
            g = nesterov ? vfma(momentum, velocity, g) : velocity;
        }
        vstore_n(q.w + at, vfma(minus_lr, g, w), n);
    }
}

// Counts a step for each active parameter, and works out its two bias corrections.
KERNEL(adam_advance, {
    dim *steps;
    const dim *active;
    double *corrections; // (count, 2)
    const double *rates;
    dim count;
}) {
    double first = 0, second = 0;
    for (dim i = 0, known = -1; i < p->count; i++) {
        dim step = ++p->steps[p->active[i]];
        if (step != known) {
            first = 1 / (1 - pow(p->rates[RATE_BETA1], (double)step));
            second = 1 / sqrt(1 - pow(p->rates[RATE_BETA2], (double)step));
            known = step;
        }
        p->corrections[2 * i] = first, p->corrections[2 * i + 1] = second;
    }
}

KERNEL(adam, {
    real *w, *mean, *square;
    const real *grad;
    const double *rates, *corrections;
    updating u;
    dim decoupled; // AdamW's weight decay
}) {
    const adam_args q = *p;
    const double lr = q.rates[RATE_LR], decay = q.rates[RATE_DECAY], beta1 = q.rates[RATE_BETA1],
                 beta2 = q.rates[RATE_BETA2];
    const vec minus_step = vset((real)(-lr * q.corrections[0])), correction = vset((real)q.corrections[1]);
    const vec shrink = vset(q.decoupled ? (real)(1 - lr * decay) : 1), eps = vset((real)q.rates[RATE_EPS]);
    const int coupled = decay != 0 && !q.decoupled;
    FOR_UPDATES (i, n, shift, q.u, q.w, q.mean, q.square) {
        const dim at = i + shift;
        vec w = vload_n(q.w + at, n), g = vload_n(q.grad + i, n), mean = vload_n(q.mean + at, n);
        if (coupled) g = vfma(vset((real)decay), w, g);
        mean = vfma(g - mean, vset((real)(1 - beta1)), mean);
        vec square = vfma(vset((real)(1 - beta2)) * g, g, vset((real)beta2) * vload_n(q.square + at, n));
        vstore_n(q.mean + at, mean, n);
        vstore_n(q.square + at, square, n);
        vstore_n(q.w + at, vfma(minus_step, mean / vfma(vsqrt(square), correction, eps), w * shrink), n);
    }
}

// RATE_BETA1 is the momentum, and RATE_BETA2 is alpha.
KERNEL(rmsprop, {
    real *w, *square, *velocity; // no velocity: no momentum
    const real *grad;
    const double *rates;
    updating u;
}) {
    const rmsprop_args q = *p;
    const double decay = q.rates[RATE_DECAY], momentum = q.rates[RATE_BETA1], alpha = q.rates[RATE_BETA2];
    const vec minus_lr = vset((real)-q.rates[RATE_LR]), eps = vset((real)q.rates[RATE_EPS]);
    FOR_UPDATES (i, n, shift, q.u, q.w, q.square, q.velocity) {
        const dim at = i + shift;
        vec w = vload_n(q.w + at, n), g = vload_n(q.grad + i, n);
        if (decay != 0) g = vfma(vset((real)decay), w, g);
        const vec square =
            vfma(vset((real)(1 - alpha)) * g, g, vset((real)alpha) * vload_n(q.square + at, n));
        vstore_n(q.square + at, square, n);
        g /= vsqrt(square) + eps;
        if (q.velocity && momentum != 0) {
            g = vfma(vset((real)momentum), vload_n(q.velocity + at, n), g);
            vstore_n(q.velocity + at, g, n);
        }
        vstore_n(q.w + at, vfma(minus_lr, g, w), n);
    }
}

// Scales a gradient by max_norm / (norm + 1e-6), where that is below 1.
KERNEL(clip, {
    real *grad;
    const double *squared_norm, *max_norm;
    dim size, block;
}) {
    const double factor = *p->max_norm / (sqrt(*p->squared_norm) + 1e-6);
    if (factor >= 1 || isinf(*p->max_norm)) return;
    span s = block_of(task, p->block, p->size);
    FOR_VECTORS (i, n, s.start, s.end) vstore_n(p->grad + i, vload_n(p->grad + i, n) * vset((real)factor), n);
}
