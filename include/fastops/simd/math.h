// Vector exp, log and their relatives. NaN in gives NaN out. tests/kernels/test_accuracy.py holds the bounds.
#ifndef FASTOPS_MATH_H
#define FASTOPS_MATH_H

// From tools/fit_polynomials.py, highest power first.
#if FO_REAL_BITS == 64
static const real EXP_TAIL[] = {2.0914685161418068e-9,
                                2.5105214474751414e-8,
                                2.755727364745109e-7,
                                2.7557255406285044e-6,
                                2.4801587325544319e-5,
                                0.00019841269874815833,
                                0.0013888888888883749,
                                0.0083333333333261365,
                                0.04166666666666667,
                                0.16666666666666671,
                                0.5};
static const real LOG1P_TAIL[] = {-2.2938856818471438e-5, 0.00026529597054253104, -0.0014569248473329174,
                                  0.0050810904785489942,  -0.012732150528247673,  0.024682950191684934,
                                  -0.039125051152339442,  0.053223522460321214,   -0.065040103660368558,
                                  0.074448170199422268,   -0.082561854162782504,  0.090718352925342604,
                                  -0.099963243475501368,  0.11110571142855806,    -0.12499941281507687,
                                  0.14285709745445545,    -0.1666666643097834,    0.1999999999247163,
                                  -0.2499999999987205,    0.33333333333332466,    -0.49999999999999999};
static const real NORMAL_TAIL[] = {
    1.8027949615639527e-10,  -6.2660230817650621e-10, -4.7926164292484009e-10, 4.8931585909074041e-9,
    -3.3131920873975071e-9,  -2.1337771912191389e-8,  3.8727588758867349e-8,   6.7942209860565685e-8,
    -2.5537631266674189e-7,  -1.5742140741165042e-7,  1.4800370531897178e-6,   1.7916642330594819e-7,
    -8.786169533969892e-6,   -4.7706477741305077e-7,  5.7773733408321891e-5,   3.3336078153621917e-5,
    -0.00040770461435295755, -0.00086992309185516115, 0.0018850472416789274,   0.015099143722734541,
    0.046630464489914391,    0.096784350185553627,    0.15197416049297303,     0.18882128260393787};
#else
static const real EXP_TAIL[] = {0.00139261818, 0.00836317763, 0.0416665546, 0.16666577, 0.5};
static const real LOG1P_TAIL[] = {-0.0044662116, 0.0252240543, -0.0667577251, 0.115618454, -0.158475657,
                                  0.198541062,   -0.249865262, 0.333328419,   -0.49999997};
static const real NORMAL_TAIL[] = {4.02213785e-5, 3.18925108e-5, -0.000392715219, -0.000868289992,
                                   0.00187921089, 0.0150984333,  0.0466314023,    0.0967844536,
                                   0.151974119,   0.18882128};
#endif

#define MANTISSA_BITS BY_DTYPE(23, 52)
#define EXPONENT_BIAS BY_DTYPE(127, 1023)
#define REAL_MAX BY_DTYPE(FLT_MAX, DBL_MAX)
#define LN2 0.69314718055994531
#define LN2_HIGH BY_DTYPE(0.693359375, 0.693147180369123816490) // its product with an exponent is exact
#define LN2_LOW BY_DTYPE(-2.12194440e-4, 1.90821492927058770002e-10)
#define POLYNOMIAL(table, x) vpolynomial(table, sizeof table / sizeof(real), x)

// x, with the largest finite numbers in place of infinities.
INLINE vec vfinite(vec x) { return vmin(vset(REAL_MAX), vmax(vset(-REAL_MAX), x)); }

// weight * x, where a weight of 0 gives 0 for an infinite x too.
INLINE vec vweighted(vec weight, vec x) {
    return weight * vselect(vless_equal(vabs(weight), vzero()), vfinite(x), x);
}

// A polynomial is one long chain of dependent steps. Functions whose names end in _each take N <= BUNCH
// vectors through each step together, which keeps the FMA units busy, and give the same bits as N single
// calls.
#define BUNCH 4
#define EACH(statement)                                                                                      \
    FOR_UNROLLED (v, N) statement
#define POLYNOMIAL_EACH(table, x, sum) vpolynomial_each(N, table, sizeof table / sizeof(real), x, sum)

INLINE void vpolynomial_each(const int N, const real *coefficients, int count, const vec *x, vec *sum) {
    EACH(sum[v] = vset(coefficients[0]));
    FOR_UNROLLED (i, count - 1) {
        EACH(sum[v] = vfma(sum[v], x[v], vset(coefficients[i + 1])));
    }
}

INLINE vec vpolynomial(const real *coefficients, int count, vec x) {
    vec sum;
    vpolynomial_each(1, coefficients, count, &x, &sum);
    return sum;
}

// e^x = power * (1 + r * slope), where power is 2^n and |r| <= ln(2) / 2. r takes the place of x.
INLINE void vexp_parts_each(const int N, vec *x, vec *power, vec *slope) {
    // Adding this rounds to an integer and leaves n + bias in the low bits.
    const vec shifter = vset((real)(3ull << (MANTISSA_BITS - 1)) + EXPONENT_BIAS);
    vec n[BUNCH];
    EACH(x[v] = vmax(vset(-EXPONENT_BIAS * LN2), x[v])); // from here down, power is 0
    EACH(n[v] = vfma(x[v], vset(1 / LN2), shifter));
    EACH((power[v] = (vec)((vbits)n[v] << MANTISSA_BITS), n[v] -= shifter));
    EACH(x[v] = vfma(n[v], vset(-LN2_HIGH), x[v]));
    EACH(x[v] = vfma(n[v], vset(-LN2_LOW), x[v]));
    POLYNOMIAL_EACH(EXP_TAIL, x, slope);
    EACH(slope[v] = vfma(slope[v], x[v], vset(1)));
}

// For x <= 0, and on up to half the largest number.
INLINE void vexp_each(const int N, vec *x) {
    vec power[BUNCH], slope[BUNCH];
    vexp_parts_each(N, x, power, slope);
    EACH(x[v] = power[v] * vfma(x[v], slope[v], vset(1)));
}

// For x <= 0.
INLINE void vexpm1_each(const int N, vec *x) {
    vec power[BUNCH], slope[BUNCH];
    vexp_parts_each(N, x, power, slope);
    EACH(x[v] = vfma(power[v], x[v] * slope[v], power[v] - vset(1)));
}

// For t in [0, 1].
INLINE void vlog1p_each(const int N, vec *t) {
    vec tail[BUNCH];
    POLYNOMIAL_EACH(LOG1P_TAIL, t, tail);
    EACH(t[v] *= vfma(tail[v], t[v], vset(1)));
}

INLINE vec vexp(vec x) { return vexp_each(1, &x), x; }
INLINE vec vexpm1(vec x) { return vexpm1_each(1, &x), x; }
INLINE vec vlog1p(vec t) { return vlog1p_each(1, &t), t; }

// log(1 + e^x), within 4 ULP wherever the result is normal.
INLINE void vsoftplus_each(const int N, vec *x) {
    vec t[BUNCH];
    EACH(t[v] = vnegative_abs(x[v]));
    vexp_each(N, t);
    vlog1p_each(N, t);
    EACH(x[v] = vmax(x[v], vzero()) + t[v]); // a NaN comes by t alone, so no order of operands picks its sign
}
INLINE vec vsoftplus(vec x) { return vsoftplus_each(1, &x), x; }

// 1 / (1 + e^-x) given decay = e^-|x|, within 4 ULP wherever the result is normal.
INLINE vec vsigmoid_of(vec x, vec decay) {
    return vselect(vless(x, vzero()), decay, vset(1)) / (vset(1) + decay);
}
INLINE vec vsigmoid(vec x) { return vsigmoid_of(x, vexp(vnegative_abs(x))); }

// Within 4 ULP wherever the result is normal.
INLINE vec vtanh(vec x) {
    vec m = vexpm1(vnegative_abs(x + x));
    return vcopysign(m / (m + vset(2)), x);
}

// The standard normal distribution function given bell = e^(-x^2 / 2), to about x^2 / 2 + 6 ULP.
INLINE void vnormal_cdf_each(const int N, const vec *x, const vec *bell, vec *cdf) {
    vec t[BUNCH], u[BUNCH];
    EACH((t[v] = vset(4) / (vset(4) + vabs(x[v])), u[v] = vfma(t[v], vset(2), vset(-1))));
    POLYNOMIAL_EACH(NORMAL_TAIL, u, cdf);
    EACH(cdf[v] = cdf[v] * t[v] * bell[v]);
    EACH(cdf[v] = vselect(vless(x[v], vzero()), cdf[v], vset(1) - cdf[v]));
}

INLINE vec vnormal_cdf(vec x, vec bell) {
    vec cdf;
    return vnormal_cdf_each(1, &x, &bell, &cdf), cdf;
}

// For x * f(x), where f falls to 0 at -infinity: so does the product.
INLINE vec above_lowest(vec x) { return vmax(vset(-REAL_MAX), x); }

// GELU or, with SLOPE, its slope.
INLINE void vgelu_each(const int N, const int SLOPE, vec *x) {
    vec bell[BUNCH], cdf[BUNCH];
    EACH(bell[v] = x[v] * x[v] * vset(-0.5));
    vexp_each(N, bell);
    vnormal_cdf_each(N, x, bell, cdf);
    EACH(x[v] = SLOPE ? vfma(vfinite(x[v]) * vset(0.39894228040143268), bell[v], cdf[v])
                      : above_lowest(x[v]) * cdf[v]);
}

// Within 6 ULP. Near 0, where 1 - 2 cdf would cancel, it sums the Taylor series.
INLINE vec verf(vec x) {
    const vec minus_square = -(x * x);
    vec series = vset(1);
    FOR_UNROLLED (i, BY_DTYPE(7, 13)) {
        const double n = BY_DTYPE(7, 13) - i;
        series = vfma(series * minus_square, vset((real)((2 * n - 1) / (n * (2 * n + 1)))), vset(1));
    }
    const vec tail = vnormal_cdf(vnegative_abs(x) * vset((real)1.4142135623730951), vexp(minus_square));
    const vec far = vcopysign(vfma(tail, vset(-2), vset(1)), x);
    return vselect(vless(vabs(x), vset(0.625)), x * vset((real)1.1283791670955126) * series, far);
}

#endif
