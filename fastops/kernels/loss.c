// Elementwise losses: each task writes its part of the gradient and the sum of its losses.
#include "fastops/kernel.h"

// Elements that are summed in `real` before they are added in double; as in fastops/losses.py.
#define LOSS_RUN (32 * LANES)

RECORD(loss_pass, {
    const real *x, *target;
    const real *pos_weight; // like x, or none
    real *grad;
    double *partials;
    dim size, block;
});

INLINE void loss_block(const int BINARY, loss_pass p, dim task) {
    const vec mean = vset((real)(1 / (double)p.size)), one = vset(1);
    double loss = 0;
    span s = block_of(task, p.block, p.size);
    for (dim start = s.start; start < s.end; start += LOSS_RUN) {
        vec sum = vzero();
        FOR_VECTORS (i, n, start, min_dim(start + LOSS_RUN, s.end)) {
            vec x = vload_n(p.x + i, n), target = vload_n(p.target + i, n), value, slope;
            if (BINARY) {
                vec on = p.pos_weight ? vweighted(target, vload_n(p.pos_weight + i, n)) : target,
                    off = one - target;
                vec decay = vexp(vnegative_abs(x)), wrong_side = vselect(vless(x, vzero()), on, off);
                value = vfirst(vfma(on + off, vlog1p(decay), vweighted(wrong_side, vabs(x))), n, 0);
                slope = off * vsigmoid_of(x, decay) - on * vsigmoid_of(-x, decay);
            } else {
                value = (x - target) * (x - target);
                slope = (x - target) * vset(2);
            }
            sum += value;
            vstore_n(p.grad + i, slope * mean, n);
        }
        loss += vsum(sum);
    }
    p.partials[task] = loss;
}

KERNEL(mse_loss, { loss_pass pass; }) { loss_block(0, p->pass, task); }
KERNEL(bce_loss, { loss_pass pass; }) { loss_block(1, p->pass, task); }
