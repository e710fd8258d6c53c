// Rounding, and the inverse trigonometric, hyperbolic and gamma functions. NaN in gives NaN out.
// Unless stated, errors are within 4 ULP; tests/kernels/test_accuracy.py checks that.
#ifndef FASTOPS_SPECIAL_H
#define FASTOPS_SPECIAL_H

#define PI 3.14159265358979324

// To the nearest whole number, and at a tie to the even one.
INLINE vec vrint(vec x) {
    const vec whole_from = vset((real)(1ull << MANTISSA_BITS)), size = vabs(x);
    return vselect(vless(size, whole_from), vcopysign((size + whole_from) - whole_from, x), x);
}

INLINE vec vfloor(vec x) {
    const vec near = vrint(x);
    return vselect(vless(x, near), near - vset(1), near);
}

INLINE vec vnextafter(vec x, vec towards) {
    const vec grown = (vec)((vbits)x + 1), shrunk = (vec)((vbits)x - 1);
    const vec moved = vselect(vless(vzero(), vcopysign(vset(1), x) * (towards - x)), grown, shrunk);
    const vec next = vif_equal(x, vzero(), vcopysign((vec)((vbits)vzero() + 1), towards), moved);
    return vif_nan(x, x, vif_nan(towards, towards, vif_equal(x, towards, towards, next)));
}

// Within 2 ULP, and exact for a whole x. The power of two comes in halves, each of which is a normal number.
INLINE vec vexp2(vec x) {
    const vec shifter = vset((real)(3ull << (MANTISSA_BITS - 1)) + EXPONENT_BIAS),
              limit = vset(EXPONENT_BIAS + 2);
    const vec near = vmin(limit, vmax(-limit, x)), whole = vrint(near), half = vrint(whole * vset(0.5));
    const vec first = (vec)((vbits)(half + shifter) << MANTISSA_BITS),
              second = (vec)((vbits)(whole - half + shifter) << MANTISSA_BITS);
    return vexp((near - whole) * vset((real)LN2)) * first * second;
}

// Newton's method for r = |x|^(-1/3) needs no division. Its first guess takes a third of the bits, which are
// nearly a logarithm. A last step on the root itself makes that of a cube exact.
INLINE vec vcbrt(vec x) {
    const vec size = vabs(x), third = vset((real)(1.0 / 3));
    vbits share = (vbits)size >> 2;
    FOR_UNROLLED (i, BY_DTYPE(3, 4)) share += share >> (2 << i);
    vec r = (vec)((real_bits)((EXPONENT_BIAS - 0.05) * 4 / 3 * (1ull << MANTISSA_BITS)) - share);
    FOR_UNROLLED (i, BY_DTYPE(3, 4)) r = vfma(r * third, vfma(-(size * r), r * r, vset(1)), r);
    const vec y = size * r * r, better = vfma(vfma(-(y * y), y, size), r * r * third, y);
    return vif_equal(x + x, x, x, vcopysign(vselect(vless(vabs(better), vset(INFINITY)), better, y), x));
}

// log(x) * scale. A result that is whole but for its rounding errors is made so, since users floor it.
INLINE vec vscaled_log(vec x, vec scale) {
    const vec y = vlog(x) * scale, whole = vrint(y);
    return vselect(vless_equal(vabs(y - whole), vabs(whole) * vset(BY_DTYPE(FLT_EPSILON, DBL_EPSILON))),
                   whole, y);
}

// Within 2 ULP. The squares are taken at a scale at which they neither overflow nor vanish.
INLINE vec vhypot(vec a, vec b) {
    const vec large = vset(BY_DTYPE(0x1p50, 0x1p400)), up = vset(BY_DTYPE(0x1p80, 0x1p600)), one = vset(1);
    const vec larger = vmax(vabs(a), vabs(b)), infinity = vset(INFINITY);
    const vmask is_large = vless(large, larger), is_small = vless(larger, one / large);
    const vec scale = vselect(is_large, one / up, vselect(is_small, up, one)), x = a * scale, y = b * scale;
    const vec size = vsqrt(vfma(x, x, y * y)) * vselect(is_large, up, vselect(is_small, one / up, one));
    return vselect(vless_equal(infinity, vabs(a)), infinity,
                   vselect(vless_equal(infinity, vabs(b)), infinity, size));
}

// Within 6 ULP. The compiler shares all that the two have in common.
INLINE vec vtan(vec x) {
    if (vany(vless(vset(LARGEST_ANGLE), vabs(x)))) return vsine(x, 0) / vsine(x, 1);
    return vsine_of_small(x, 0) / vsine_of_small(x, 1);
}

// Within 4 ULP. The angle is brought to within pi / 8 of 0, where its Taylor series is summed.
INLINE vec varctan2(vec y, vec x) {
    const vec across = vabs(x), up = vabs(y), one = vset(1), larger = vmax(across, up);
    const vec scale = vselect(vless(one, larger), vset(0.5), vset(0x1p60)); // for their sum and difference
    const vec low = vif_equal(across, up, vif_equal(up, vzero(), vzero(), one), vmin(across, up) * scale),
              high = vif_equal(across, up, one, larger * scale);
    const vmask is_far = vless(high * vset((real)0.41421356237309505), low);
    const vec t = vselect(is_far, low - high, low) / vselect(is_far, low + high, high),
              minus_square = -(t * t);
    vec series = vzero();
    FOR_UNROLLED (i, BY_DTYPE(8, 20))
        series = vfma(series, minus_square, vset((real)(1.0 / (2 * (BY_DTYPE(8, 20) - i) + 1))));
    vec angle = vfma(series * minus_square, t, t) + vselect(is_far, vset((real)(PI / 4)), vzero());
    angle = vselect(vless(across, up), vset((real)(PI / 2)) - angle, angle);
    angle = vselect(vless(vcopysign(one, x), vzero()), vset((real)PI) - angle, angle);
    return vif_nan(x, x, vif_nan(y, y, vcopysign(angle, y)));
}

// The cosine of the angle that has this sine.
INLINE vec vcomplement(vec x) { return vsqrt((vset(1) - x) * (vset(1) + x)); }

// e^size / 2 for a large size, where e^size itself may overflow.
NOINLINE vec vhalf_exp(vec size) {
    const vec root = vexp_whole(size * vset(0.5));
    return root * vset(0.5) * root;
}

// Within 6 ULP, as is the next.
INLINE vec vsinh(vec x) {
    const vmask is_large = vless(vset(40), vabs(x));
    const vec rise = vexpm1(vmin(vset(40), vabs(x))), y = (rise + rise / (rise + vset(1))) * vset(0.5);
    return vcopysign(vany(is_large) ? vselect(is_large, vhalf_exp(vabs(x)), y) : y, x);
}

INLINE vec vcosh(vec x) {
    const vmask is_large = vless(vset(40), vabs(x));
    const vec power = vexp(vmin(vset(40), vabs(x))), y = vfma(power, vset(0.5), vset(0.5) / power);
    return vany(is_large) ? vselect(is_large, vhalf_exp(vabs(x)), y) : y;
}

// log(1 + rise), where 1 + rise is twice `size` if that is large.
NOINLINE vec vlog_of_area(vec size, vec rise) {
    const vmask is_large = vless(vset(0x1p54), size);
    return vlog1p_whole(vselect(is_large, size, rise)) + vselect(is_large, vset((real)LN2), vzero());
}

// Within 6 ULP, as is the next.
INLINE vec varcsinh(vec x) {
    const vec square = x * x;
    return vcopysign(vlog_of_area(vabs(x), vabs(x) + square / (vset(1) + vsqrt(vset(1) + square))), x);
}

INLINE vec varccosh(vec x) {
    const vec t = x - vset(1);
    return vselect(vless(t, vzero()), vset(NAN), vlog_of_area(x, t + vsqrt(t * (x + vset(1)))));
}

// Within 16 ULP. The exponential would magnify the rounding error of x^2, so that is put back.
INLINE vec verfc(vec x) {
    const vec size = vmin(vset(30), vabs(x)), square = size * size;
    const vec high = (vec)((vbits)size >> (MANTISSA_BITS / 2 + 1) << (MANTISSA_BITS / 2 + 1));
    const vec lost = (high * high - square) + (size - high) * (size + high), bell = vexp(-square);
    return vset(2) * vnormal_cdf(x * vset((real)-1.4142135623730951), bell * (vset(1) - lost));
}

#if FO_REAL_BITS == 64
// The gamma functions are only in float64, since their sums cancel. A small argument is raised by
// GAMMA_SHIFT, from where Stirling's series holds, and a negative one is reflected first.
#define GAMMA_SHIFT 10
static const real BERNOULLI[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};

// Within 2e-14 of the result, or of 1.
NOINLINE vec vgammaln(vec x) {
    const vmask is_negative = vless(x, vzero());
    const vec z = vselect(is_negative, vset(1) - x, x);
    const vmask is_small = vless(z, vset(GAMMA_SHIFT));
    vec product = z, series = vzero();
    FOR_UNROLLED (k, GAMMA_SHIFT - 1) product *= z + vset(k + 1);
    const vec far = vselect(is_small, z + vset(GAMMA_SHIFT), z), inverse = vset(1) / far;
    FOR_UNROLLED (i, 7)
        series = vfma(series, inverse * inverse, vset(BERNOULLI[6 - i] / ((14 - 2 * i) * (13 - 2 * i))));
    vec y = vfma(far - vset(0.5), vlog(far) - vset(1), vfma(series, inverse, vset(0.41893853320467274)));
    y -= vlog(vselect(is_small, product, vset(1)));
    y = vif_equal(z, vset(1), vzero(), vif_equal(z, vset(2), vzero(), y));
    if (!vany(is_negative)) return y;
    return vselect(is_negative, vlog(vset(PI) / vabs(vsine((x - vrint(x)) * vset(PI), 0))) - y, y);
}

// Derivative `order` + 1 of gammaln. Beyond the second, a negative x gives NaN.
NOINLINE vec vpolygamma(vec x, int order) {
    const vmask is_negative = vless(x, vzero());
    const vec z = vselect(is_negative, vset(1) - x, x), far = z + vset(GAMMA_SHIFT), inverse = vset(1) / far;
    vec sum = vzero(), power = vset(1); // of Hurwitz's zeta function, at order + 1
    for (int k = 0; k < GAMMA_SHIFT; k++) {
        vec base = z + vset(k), term = base;
        for (int i = 0; i < order; i++) term *= base;
        sum += vset(1) / term;
    }
    double factorial = order % 2 ? 1 : -1, factor = (order + 1) / 2.0;
    for (int i = 1; i <= order; i++) power *= inverse, factorial *= i;
    sum += power * inverse * vset(0.5) + (order ? power / vset(order) : -vlog(far));
    for (int k = 1; k <= 7;
         factor *= (order + 2.0 * k) * (order + 2 * k + 1) / ((2 * k + 1) * (2 * k + 2)), k++)
        power *= inverse * inverse, sum = vfma(power, vset(BERNOULLI[k - 1] * factor), sum);
    const vec y = sum * vset(factorial);
    if (!vany(is_negative)) return y;
    const vec angle = (x - vrint(x)) * vset(PI), ratio = vset(PI) / vsine(angle, 0);
    return vselect(is_negative,
                   order == 0   ? y - ratio * vsine(angle, 1)
                   : order == 1 ? ratio * ratio - y
                                : vset(NAN),
                   y);
}
#endif

#endif
