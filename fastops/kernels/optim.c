// Parameter updates, one pass each. `rates` holds the step's hyper-parameters, so that a schedule needs no
// new plan.
#include "fastops/kernel.h"

// fastops/optimizers.py fills `rates` in this order.
enum { RATE_LR, RATE_DECAY, RATE_BETA1, RATE_BETA2, RATE_EPS, RATE_NESTEROV = RATE_BETA2 };

KERNEL(sgd, {
    real *w, *velocity; // no velocity: no momentum
    const real *grad;
    const double *rates;
    dim size, block;
}) {
    const sgd_args q = *p;
    const vec minus_lr = vset((real)-q.rates[RATE_LR]), decay = vset((real)q.rates[RATE_DECAY]);
    const vec momentum = vset((real)q.rates[RATE_BETA1]);
    const int decays = q.rates[RATE_DECAY] != 0, nesterov = q.rates[RATE_NESTEROV] != 0;
    const int has_momentum = q.velocity && q.rates[RATE_BETA1] != 0;
    span s = block_of(task, q.block, q.size);
    FOR_VECTORS (i, n, s.start, s.end) {
        vec w = vload_n(q.w + i, n), g = vload_n(q.grad + i, n);
        if (decays) g = vfma(decay, w, g);
        if (has_momentum) {
            vec velocity = vfma(momentum, vload_n(q.velocity + i, n), g);
            vstore_n(q.velocity + i, velocity, n);
            g = nesterov ? vfma(momentum, velocity, g) : velocity;
        }
        vstore_n(q.w + i, vfma(minus_lr, g, w), n);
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
    dim size, block, decoupled; // decoupled: AdamW's weight decay
}) {
    const adam_args q = *p;
    const double lr = q.rates[RATE_LR], decay = q.rates[RATE_DECAY], beta1 = q.rates[RATE_BETA1],
                 beta2 = q.rates[RATE_BETA2];
    const vec minus_step = vset((real)(-lr * q.corrections[0])), correction = vset((real)q.corrections[1]);
    const vec shrink = vset(q.decoupled ? (real)(1 - lr * decay) : 1), eps = vset((real)q.rates[RATE_EPS]);
    const int coupled = decay != 0 && !q.decoupled;
    span s = block_of(task, q.block, q.size);
    FOR_VECTORS (i, n, s.start, s.end) {
        vec w = vload_n(q.w + i, n), g = vload_n(q.grad + i, n), mean = vload_n(q.mean + i, n);
        if (coupled) g = vfma(vset((real)decay), w, g);
        mean = vfma(g - mean, vset((real)(1 - beta1)), mean);
        vec square = vfma(vset((real)(1 - beta2)) * g, g, vset((real)beta2) * vload_n(q.square + i, n));
        vstore_n(q.mean + i, mean, n);
        vstore_n(q.square + i, square, n);
        vstore_n(q.w + i, vfma(minus_step, mean / vfma(vsqrt(square), correction, eps), w * shrink), n);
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
