// Activations and other passes over flat arrays. A result may be written over an operand.
#include "epilogue.h"

typedef struct {
    vec alpha; // ELU's alpha, or softplus's beta
    vec alpha_low, inverse, threshold;
    int negative;
} activation_constants;

// e^-|beta x|. The exponential would magnify the rounding error of z = beta x, so that is put back.
INLINE vec softplus_decay(const activation_constants *c, vec x, vec z) {
    vec lost = vfma(c->alpha_low, x, vfma(c->alpha, x, -z));
    lost = vselect(vless(vabs(z), vset(1000)), vselect(vless(z, vzero()), lost, -lost), vzero());
    return vexp(vnegative_abs(z)) * (vset(1) + lost);
}

INLINE vec activation_value(const int KIND, const activation_constants *c, vec x) {
    switch (KIND) {
    case RELU: return relu(x);
    case SOFTPLUS: return vsoftplus(x);
    case SOFTPLUS_BETA: {
        vec z = c->alpha * x, linear = c->negative ? vmin(vzero(), x) : relu(x);
        return vselect(vless(c->threshold, z), x, vfma(vlog1p(softplus_decay(c, x, z)), c->inverse, linear));
    }
    case TANH: return vtanh(x);
    case SIGMOID: return vsigmoid(x);
    case ELU: return vselect(vless(vzero(), x), x, c->alpha * vexpm1(vmin(vzero(), x)));
    default: return vmax(vset(-REAL_MAX), x) * vnormal_cdf(x, vexp(x * x * vset(-0.5))); // 0 at -infinity
    }
}

INLINE vec activation_gradient(const int KIND, const activation_constants *c, vec x, vec dy) {
    switch (KIND) {
    case RELU: return relu_grad(dy, x);
    case SOFTPLUS: return dy * vsigmoid(x);
    case SOFTPLUS_BETA: {
        vec z = c->alpha * x;
        return vselect(vless(c->threshold, z), dy, dy * vsigmoid_of(z, softplus_decay(c, x, z)));
    }
    case TANH:
    case SIGMOID: { // tanh'(x) = 4 sigmoid'(2x), and this form of sigmoid' keeps its precision in both tails
        vec decay = vexp(vnegative_abs(KIND == TANH ? x + x : x)), sum = vset(1) + decay;
        return dy * (decay * vset(KIND == TANH ? 4 : 1) / (sum * sum));
    }
    case ELU: return vselect(vless(vzero(), x), dy, dy * c->alpha * vexp(vmin(vzero(), x)));
    default: {
        vec bell = vexp(x * x * vset(-0.5));
        return dy * vfma(vfinite(x) * vset(0.39894228040143268), bell, vnormal_cdf(x, bell));
    }
    }
}

RECORD(activation_pass, {
    const real *x, *dy; // with dy, y is the gradient for x
    real *y;
    dim size, block, kind;
    dim streaming; // the arrays are far larger than the cache
    double alpha, threshold;
});

INLINE vec activation_at(const int KIND, const int GRAD, const activation_constants *c, const real *x,
                         const real *dy, dim i, dim n) {
    return GRAD ? activation_gradient(KIND, c, vload_n(x + i, n), vload_n(dy + i, n))
                : activation_value(KIND, c, vload_n(x + i, n));
}

// BUNCH whole vectors of plain softplus, or of its gradient.
INLINE void softplus_bunch(const int GRAD, const real *x, const real *dy, dim i, vec *result) {
    const int N = BUNCH;
    EACH(result[v] = vload(x + i + v * LANES));
    if (!GRAD) {
        vsoftplus_each(N, result);
        return;
    }
    vec decay[BUNCH];
    EACH(decay[v] = vnegative_abs(result[v]));
    vexp_each(N, decay);
    EACH(result[v] = vload(dy + i + v * LANES) * vsigmoid_of(result[v], decay[v]));
}

INLINE void put_aligned(real *y, vec value, int streaming) {
    if (streaming)
        vstream(y, value);
    else
        vstore(y, value);
}

INLINE void activation_loop(const int KIND, const int GRAD, const activation_pass *p, span s) {
    const real alpha = (real)p->alpha, *x = p->x, *dy = p->dy;
    const activation_constants c = {vset(alpha), vset((real)(p->alpha - alpha)), vset((real)(1 / p->alpha)),
                                    vset((real)p->threshold), alpha < 0};
    real *y = p->y;
    const int streaming = p->streaming != 0;
    // Up to the first aligned store.
    dim i = s.start, n = min_dim((dim)(-(uintptr_t)(y + i) % VECTOR_BYTES / sizeof(real)), s.end - i);
    while (i < s.end) {
        if (n) vstore_part(y + i, activation_at(KIND, GRAD, &c, x, dy, i, n), n);
        for (i += n; KIND == SOFTPLUS && i + BUNCH * LANES <= s.end; i += BUNCH * LANES) {
            vec result[BUNCH];
            softplus_bunch(GRAD, x, dy, i, result);
            FOR_UNROLLED (v, BUNCH) put_aligned(y + i + v * LANES, result[v], streaming);
        }
        for (; i + LANES <= s.end; i += LANES)
            put_aligned(y + i, activation_at(KIND, GRAD, &c, x, dy, i, LANES), streaming);
        n = s.end - i;
    }
    if (streaming) vstream_done();
}

INLINE void activation_block(const int GRAD, const activation_pass *p, dim task) {
    span s = block_of(task, p->block, p->size);
    switch (p->kind) {
    case RELU: activation_loop(RELU, GRAD, p, s); break;
    case SOFTPLUS: activation_loop(SOFTPLUS, GRAD, p, s); break;
    case SOFTPLUS_BETA: activation_loop(SOFTPLUS_BETA, GRAD, p, s); break;
    case TANH: activation_loop(TANH, GRAD, p, s); break;
    case SIGMOID: activation_loop(SIGMOID, GRAD, p, s); break;
    case ELU: activation_loop(ELU, GRAD, p, s); break;
    default: activation_loop(GELU, GRAD, p, s);
    }
}

KERNEL(activate, { activation_pass pass; }) { activation_block(0, &p->pass, task); }
KERNEL(activate_grad, { activation_pass pass; }) { activation_block(1, &p->pass, task); }

// An epilogue on its own: y = finish(x), or finish(0) without x.
KERNEL(combine, {
    const real *x;
    real *y;
    dim size, block;
    epilogue post;
}) {
    const combine_args q = *p;
    span s = block_of(task, q.block, q.size);
    FOR_VECTORS (i, n, s.start, s.end)
        vstore_n(q.y + i, finish(&q.post, q.x ? vload_n(q.x + i, n) : vzero(), i, 0, n), n);
}
