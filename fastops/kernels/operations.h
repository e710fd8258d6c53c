// The elementwise operations that `map` knows. A condition is a real that is 0 or 1.
#ifndef FASTOPS_OPERATIONS_H
#define FASTOPS_OPERATIONS_H

#include "epilogue.h"
#include "fastops/simd/special.h"

// The settings of an activation.
typedef struct {
    vec alpha; // ELU's alpha, or softplus's beta
    vec alpha_low, inverse, threshold;
    int negative;
} settings;

INLINE settings read_settings(double alpha, double threshold) {
    const real rounded = (real)alpha;
    return (settings){vset(rounded), vset((real)(alpha - rounded)), vset((real)(1 / alpha)),
                      vset((real)threshold), rounded < 0};
}

// e^-|beta x|. The exponential would magnify the rounding error of z = beta x, so that is put back.
INLINE vec softplus_decay(settings s, vec x, vec z) {
    vec lost = vfma(s.alpha_low, x, vfma(s.alpha, x, -z));
    lost = vselect(vless(vabs(z), vset(1000)), vselect(vless(z, vzero()), lost, -lost), vzero());
    return vexp(vnegative_abs(z)) * (vset(1) + lost);
}

INLINE vec scaled_softplus(settings s, vec x) {
    const vec z = s.alpha * x, linear = s.negative ? vmin(vzero(), x) : relu(x);
    return vselect(vless(s.threshold, z), x, vfma(vlog1p(softplus_decay(s, x, z)), s.inverse, linear));
}

INLINE vec scaled_softplus_slope(settings s, vec x) {
    const vec z = s.alpha * x;
    return vselect(vless(s.threshold, z), vset(1), vsigmoid_of(z, softplus_decay(s, x, z)));
}

// scale * sigmoid'(x), in a form that keeps its precision in both tails.
INLINE vec sigmoid_slope(vec x, real scale) {
    const vec decay = vexp(vnegative_abs(x)), sum = vset(1) + decay;
    return decay * vset(scale) / (sum * sum);
}

INLINE vec silu_slope(vec x) {
    const vec decay = vexp(vnegative_abs(x)), share = vset(1) / (vset(1) + decay);
    return share * vfma(vfinite(x) * decay, share, vselect(vless(x, vzero()), decay, vset(1)));
}

INLINE vec hardswish_slope(vec x) {
    const vec between = vfma(x, vset((real)(1.0 / 3)), vset(0.5));
    return vselect(vless_equal(x, vset(-3)), vzero(), vselect(vless_equal(vset(3), x), vset(1), between));
}

// on * softplus(-x) + off * softplus(x).
INLINE vec binary_cross_entropy(vec x, vec on, vec off) {
    const vec wrong_side = vselect(vless(x, vzero()), on, off);
    return vfma(on + off, vlog1p(vexp(vnegative_abs(x))), vweighted(wrong_side, vabs(x)));
}

INLINE vec binary_cross_entropy_slope(vec x, vec on, vec off) {
    const vec decay = vexp(vnegative_abs(x));
    return vselect(vless(x, vzero()), off * decay - on, off - on * decay) / (vset(1) + decay);
}

INLINE vec condition(vmask m) { return vselect(m, vset(1), vzero()); }

// Each entry is (name, vectors to a turn of its loop, its value from the operands a, b, c and the settings
// s). fastops/_ops/elementwise.py, activations.py and special.py have their gradients, under the same names.
// clang-format off
#define REAL_OPERATIONS(X) \
    X(copy, 4, a) \
    X(add, 4, a + b) \
    X(subtract, 4, a - b) \
    X(multiply, 4, a * b) \
    X(divide, 2, a / b) \
    X(negative, 4, -a) \
    X(weighted, 2, vweighted(a, b)) \
    X(chain_multiply, 4, vchained(a, a * b)) \
    X(chain_divide, 2, vchained(a, a / b)) \
    X(chain_both, 2, vchained(a, vchained(b, a * b))) \
    X(floor_divide, 1, vdivide_floored(a, b, 0)) \
    X(remainder, 1, vdivide_floored(a, b, 1)) \
    X(absolute, 4, vabs(a)) \
    X(sign, 2, vif_nan(a, a, condition(vless(vzero(), a)) - condition(vless(a, vzero())))) \
    X(maximum, 2, vif_nan(a, a, vmax(a, b))) \
    X(minimum, 2, vif_nan(a, a, vmin(a, b))) \
    X(larger_share, 2, vselect(vless(a, b), vzero(), vselect(vless_equal(a, b), vset(0.5), vset(1)))) \
    X(less, 4, condition(vless(a, b))) \
    X(less_equal, 4, condition(vless_equal(a, b))) \
    X(equal, 2, vif_equal(a, b, vset(1), vzero())) \
    X(where, 4, vselect(vless(vzero(), a), b, c)) \
    X(sqrt, 1, vsqrt(a)) \
    X(exp, 1, vexp_whole(a)) \
    X(expm1, 1, vexpm1_whole(a)) \
    X(log, 1, vlog(a)) \
    X(log1p, 1, vlog1p_whole(a)) \
    X(arctanh, 1, (vlog1p_whole(a) - vlog1p_whole(-a)) * vset(0.5)) \
    X(logaddexp, 1, vlogaddexp(a, b)) \
    X(power, 1, vpow(a, b)) \
    X(sin, 1, vsine(a, 0)) \
    X(cos, 1, vsine(a, 1)) \
    X(tan, 1, vtan(a)) \
    X(floor, 2, vfloor(a)) \
    X(rint, 2, vrint(a)) \
    X(copysign, 2, vcopysign(a, b)) \
    X(nextafter, 1, vnextafter(a, b)) \
    X(scaled_log, 1, vscaled_log(a, s.alpha)) \
    X(exp2, 1, vexp2(a)) \
    X(cbrt, 1, vcbrt(a)) \
    X(hypot, 1, vhypot(a, b)) \
    X(arctan2, 1, varctan2(a, b)) \
    X(arcsin, 1, varctan2(a, vcomplement(a))) \
    X(arccos, 1, varctan2(vcomplement(a), a)) \
    X(sinh, 1, vsinh(a)) \
    X(cosh, 1, vcosh(a)) \
    X(arcsinh, 1, varcsinh(a)) \
    X(arccosh, 1, varccosh(a)) \
    X(erfc, 1, verfc(a)) \
    X(relu, 4, relu(a)) \
    X(relu_grad, 4, relu_grad(b, a)) \
    X(softplus_gate, 1, vchained(b, b * -vexpm1(-a))) \
    X(scaled_softplus, 1, scaled_softplus(s, a)) \
    X(scaled_softplus_slope, 1, scaled_softplus_slope(s, a)) \
    X(tanh, 1, vtanh(a)) \
    X(tanh_slope, 1, sigmoid_slope(a + a, 4)) \
    X(sigmoid, 1, vsigmoid(a)) \
    X(sigmoid_slope, 1, sigmoid_slope(a, 1)) \
    X(elu, 1, vselect(vless(vzero(), a), a, s.alpha * vexpm1(vmin(vzero(), a)))) \
    X(elu_slope, 1, vselect(vless(vzero(), a), vset(1), s.alpha * vexp(vmin(vzero(), a)))) \
    X(erf, 1, verf(a)) \
    X(silu, 1, above_lowest(a) * vsigmoid(a)) \
    X(silu_slope, 1, silu_slope(a)) \
    X(hardsigmoid, 2, hardsigmoid(a)) \
    X(hardswish, 2, hardswish(a)) \
    X(hardswish_slope, 2, hardswish_slope(a)) \
    X(binary_cross_entropy, 1, binary_cross_entropy(a, b, c)) \
    X(binary_cross_entropy_slope, 1, binary_cross_entropy_slope(a, b, c))

// These have loops of their own, which take several vectors through each step together.
#define BUNCHED_OPERATIONS(X) X(softplus, , ) X(softplus_grad, , ) X(gelu, , ) X(gelu_slope, , )

#if FO_REAL_BITS == 64
// These are only in float64. int64 values travel as the bits of doubles, and wrap around as NumPy's do.
#define WIDE_OPERATIONS(X) \
    X(gammaln, 1, vgammaln(a)) \
    X(polygamma, 1, vpolygamma(a, (int)s.alpha[0])) \
    X(integer_bitwise_and, 2, (vec)((vbits)a & (vbits)b)) \
    X(integer_bitwise_or, 2, (vec)((vbits)a | (vbits)b)) \
    X(integer_bitwise_xor, 2, (vec)((vbits)a ^ (vbits)b)) \
    X(integer_left_shift, 1, (vec)((vbits)a << ((vbits)b & 63) & (vbits)((vbits)b < 64))) \
    X(integer_right_shift, 1, (vec)((vintegers)a >> (((vintegers)b | ((vbits)b > 63)) & 63))) \
    X(integer_add, 1, (vec)((vbits)a + (vbits)b)) \
    X(integer_subtract, 1, (vec)((vbits)a - (vbits)b)) \
    X(integer_multiply, 1, (vec)((vbits)a * (vbits)b)) \
    X(integer_floor_divide, 1, divide_integers(a, b, 0)) \
    X(integer_remainder, 1, divide_integers(a, b, 1)) \
    X(integer_less, 1, (vec)((vbits)((vintegers)a < (vintegers)b) & (vbits)vset(1))) \
    X(integer_less_equal, 1, (vec)((vbits)((vintegers)a <= (vintegers)b) & (vbits)vset(1))) \
    X(integer_equal, 1, (vec)((vbits)((vintegers)a == (vintegers)b) & (vbits)vset(1)))
// clang-format on

typedef dim vintegers __attribute__((vector_size(VECTOR_BYTES)));

// As in NumPy, the quotient is rounded down, and a divisor of 0 gives 0.
NOINLINE vec divide_integers(vec dividends, vec divisors, int wants_remainder) {
    vintegers a = (vintegers)dividends, b = (vintegers)divisors;
    for (int i = 0; i < LANES; i++) {
        dim quotient = b[i] ? (dim)(0 - (uint64_t)a[i]) : 0, remainder = 0; // C may trap on a divisor of -1
        if (b[i] != 0 && b[i] != -1) quotient = a[i] / b[i], remainder = a[i] % b[i];
        if (remainder && (remainder < 0) != (b[i] < 0)) quotient -= 1, remainder += b[i];
        a[i] = wants_remainder ? remainder : quotient;
    }
    return (vec)a;
}
#else
#define WIDE_OPERATIONS(X)
#endif

#define OPERATIONS(X) REAL_OPERATIONS(X) BUNCHED_OPERATIONS(X) WIDE_OPERATIONS(X)
#define OPERATION_NUMBER(name, turn, value) OPERATION_##name,
#define OPERATION_NAME(name, turn, value) #name " "

enum { OPERATIONS(OPERATION_NUMBER) };
static const char operation_names[] = OPERATIONS(OPERATION_NAME); // the planner reads the numbers from this

#endif
