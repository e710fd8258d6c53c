// NumPy's elementary functions over their whole domains, from the pieces in math.h. NaN in gives NaN out.
// Each bound holds wherever the result is a normal number; tests/kernels/test_accuracy.py checks it.
#ifndef FASTOPS_ELEMENTARY_H
#define FASTOPS_ELEMENTARY_H

// Taylor series, highest power first. Each leaves out less than a tenth of an ULP on its interval.
#if FO_REAL_BITS == 64
static const real ATANH_TAIL[] = {2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13,
                                  2. / 11, 2. / 9,  2. / 7,  2. / 5,  2. / 3};
static const real SINE_TAIL[] = {1. / 355687428096000, -1. / 1307674368000, 1. / 6227020800, -1. / 39916800,
                                 1. / 362880,          -1. / 5040,          1. / 120,        -1. / 6};
static const real COSINE_TAIL[] = {1. / 20922789888000, -1. / 87178291200, 1. / 479001600, -1. / 3628800,
                                   1. / 40320,          -1. / 720,         1. / 24,        -1. / 2};
// pi / 2 in parts, of which all but the last give exact products with whole numbers below LARGEST_ANGLE.
static const real QUARTER_TURN[] = {0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69,
                                    0x1.b839a252049c1p-104};
#else
static const real ATANH_TAIL[] = {2. / 9, 2. / 7, 2. / 5, 2. / 3};
static const real SINE_TAIL[] = {1. / 362880, -1. / 5040, 1. / 120, -1. / 6};
static const real COSINE_TAIL[] = {-1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -1. / 2};
static const real QUARTER_TURN[] = {0x1.92p+0, 0x1.fb4p-12, 0x1.444p-24, 0x1.68c234p-39};
#endif
#define LARGEST_ANGLE BY_DTYPE(0x1p13, 0x1p20)

INLINE vec vif_equal(vec a, vec b, vec yes, vec no) {
    return vselect(vless_equal(a, b), vselect(vless_equal(b, a), yes, no), no);
}

INLINE vec vif_nan(vec x, vec yes, vec no) { return vselect(vless_equal(x, x), no, yes); }

// A gradient dy after one more step of the chain rule. If it is 0 it stays so, whatever the slope was.
INLINE vec vchained(vec dy, vec result) { return vselect(vless_equal(vabs(dy), vzero()), dy, result); }

// x, or NaN where it has overflowed. An infinite variance would silently normalise all values to 0.
INLINE vec vfinite_or_nan(vec x) { return x + x * vzero(); }
INLINE real inverse_deviation(double variance, double eps) {
    return isinf(variance) ? (real)NAN : (real)(1 / sqrt(variance + eps));
}
INLINE int vany(vmask m) { return vsum(vselect(m, vset(1), vzero())) != 0; }

// Within 2 ULP. A positive x takes half the power first, since 2^n can overflow where the result does not.
INLINE vec vexp_whole(vec x) {
    const vmask positive = vless(vzero(), x);
    vec r = vmin(vset((EXPONENT_BIAS + 2) * LN2), x), power, slope;
    vexp_parts_each(1, &r, &power, &slope);
    power = vselect(positive, (vec)((vbits)power - ((real_bits)1 << MANTISSA_BITS)), power);
    return power * (vfma(r, slope, vset(1)) * vselect(positive, vset(2), vset(1)));
}

// Within 4 ULP.
INLINE vec vexpm1_whole(vec x) {
    const vmask large = vless(vset(40), x); // from here on the 1 makes no difference
    return vany(large) ? vselect(large, vexp_whole(x), vexpm1(vmin(vset(40), x))) : vexpm1(x);
}

// Within 2 ULP. x = 2^n (1 + f) with 1 + f within a factor sqrt(2) of 1, and log(1 + f) = 2 atanh(f / (2 +
// f)).
INLINE vec vlog(vec x) {
    const vec shifter = vset((real)(1ull << MANTISSA_BITS)), infinity = vset(INFINITY);
    const vbits lowest = (vbits)vset(0.70710678118654752), moved = (vbits)x + ((vbits)vset(1) - lowest);
    const vec n = (vec)(moved >> MANTISSA_BITS | (vbits)shifter) - (shifter + vset(EXPONENT_BIAS));
    const vec f = (vec)((moved & (((real_bits)1 << MANTISSA_BITS) - 1)) + lowest) - vset(1);
    const vec s = f / (vset(2) + f), square = s * s;
    const vec small = vfma(-s, vfma(-square, POLYNOMIAL(ATANH_TAIL, square), f), n * vset(LN2_LOW));
    const vec finite = vfma(n, vset(LN2_HIGH), f + small);
    const vec not_positive = vselect(vless(x, vzero()), vset(NAN), -infinity);
    return vselect(vless_equal(x, vzero()), not_positive, vselect(vless(x, infinity), finite, x));
}

// Within 3 ULP: what 1 + x rounds away is put back.
INLINE vec vlog1p_whole(vec x) {
    const vec sum = vset(1) + x, lost = (x - (sum - vset(1))) / sum;
    return vlog(sum) + vif_nan(lost, vzero(), lost);
}

INLINE vec vlogaddexp(vec a, vec b) {
    return vmax(a, b) + vlog1p(vexp(vif_equal(a, b, vzero(), vnegative_abs(a - b)))); // both may be infinite
}

// C's pow, to about 2 |y log x| + 2 ULP.
INLINE vec vpow(vec x, vec y) {
    const vec whole_from = vset((real)(1ull << MANTISSA_BITS)), size = vabs(y), half = size * vset(0.5);
    const vec rounded = vselect(vless(size, whole_from), (size + whole_from) - whole_from, size);
    const vec half_rounded = vselect(vless(half, whole_from), (half + whole_from) - whole_from, half);
    const vec power = vif_equal(vabs(x), vset(1), vset(1), vexp_whole(y * vlog(vabs(x))));
    const vec of_whole = vif_equal(half, half_rounded, power, vcopysign(power, x));
    const vec of_fraction =
        vselect(vless(x, vzero()), vif_equal(x, vset(-INFINITY), power, vset(NAN)), power);
    return vif_equal(y, vzero(), vset(1), vif_equal(size, rounded, of_whole, of_fraction));
}

NOINLINE vec sine_of_large(vec x, vec others, int quarters) {
    for (int i = 0; i < LANES; i++) {
        if (fabs(x[i]) > LARGEST_ANGLE) others[i] = (real)(quarters ? cos(x[i]) : sin(x[i]));
    }
    return others;
}

INLINE vec vsine_of_small(vec x, int quarters) {
    const vec shifter = vset((real)(3ull << (MANTISSA_BITS - 1))); // leaves a whole number in the low bits
    const vec shifted = vfma(x, vset(0.63661977236758134), shifter), n = shifted - shifter;
    const vbits quadrant = (vbits)shifted + (real_bits)quarters;
    vec r = x;
    FOR_UNROLLED (part, 4) r = vfma(n, vset(-QUARTER_TURN[part]), r);
    const vec square = r * r, sine = vfma(POLYNOMIAL(SINE_TAIL, square) * square, r, r);
    const vec cosine = vfma(POLYNOMIAL(COSINE_TAIL, square), square, vset(1));
    const vbits odd = -(quadrant & 1), size = ((vbits)cosine & odd) | ((vbits)sine & ~odd);
    return (vec)(size ^ ((quadrant << (FO_REAL_BITS - 2)) & SIGN_BIT));
}

// sin(x + quarters * pi / 2), for 0 or 1 quarters, within 3 ULP.
INLINE vec vsine(vec x, int quarters) {
    const vec y = vsine_of_small(x, quarters);
    return vany(vless(vset(LARGEST_ANGLE), vabs(x))) ? sine_of_large(x, y, quarters) : y;
}

// a // b or a % b, by Python's rules. No vector form is exact, so this goes lane by lane.
NOINLINE vec vdivide_floored(vec a, vec b, int wants_remainder) {
    for (int i = 0; i < LANES; i++) {
        real remainder = BY_DTYPE(fmodf, fmod)(a[i], b[i]), quotient = (a[i] - remainder) / b[i];
        if (remainder != 0 && (remainder < 0) != (b[i] < 0)) remainder += b[i], quotient -= 1;
        a[i] = wants_remainder ? remainder : b[i] == 0 ? a[i] / b[i] : BY_DTYPE(roundf, round)(quotient);
    }
    return a;
}

#endif
