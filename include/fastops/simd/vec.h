// `real` and `vec` for the target that FO_ISA_HEADER and FO_REAL_BITS name.
//
// A `vec` is a compiler vector, so + - * / work on it. Each instruction set's header adds the same things:
//
//   VECTOR_BYTES, TILE_VECTORS, TILE_ROWS_1..4, DOT_ROWS    the register tiles
//   vset, vload, vstore                     any alignment
//   vload_part, vstore_part                 the first n lanes; no other memory is touched, other lanes load 0
//   vstore_bytes                            float32: the lowest byte of each lane
//   vstream, vstream_done                   an aligned store that bypasses the cache, and its fence
//   vfma(a, b, c), vsqrt
//   vmax(a, b), vmin(a, b)                  NaN if b is NaN
//   vmask, vless, vless_equal, vselect      comparisons are false for NaN
//   vsum, vsum4                             sums across lanes
//   vlanes, vlanes_of, vpick(x, lanes)      the lanes of x with these numbers; any value for a number outside
//   vtranspose                              LANES vectors, in place
//
// One with LISTS_NONZEROS has its own vlist_nonzeros.
// A target with WIDE_LANES has partial accesses that cost no more than whole ones, and four more operations.
// One with UNROLLS_TILES has steps so short that a loop's own instructions count, and its own vaccumulate.
#ifndef FASTOPS_VEC_H
#define FASTOPS_VEC_H

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))

// A loop with a constant bound whose arrays must end up in registers.
#ifdef __clang__
#define FOR_UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define FOR_UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); i++)
#endif

typedef int64_t dim;
#if FO_REAL_BITS == 32
typedef float real;
typedef uint32_t real_bits;
#define BY_DTYPE(float32, float64) float32
#else
typedef double real;
typedef uint64_t real_bits;
#define BY_DTYPE(float32, float64) float64
#endif

#define LANES (VECTOR_BYTES * 8 / FO_REAL_BITS)
#include FO_ISA_HEADER

typedef real_bits vbits __attribute__((vector_size(VECTOR_BYTES)));
#define SIGN_BIT ((real_bits)1 << (FO_REAL_BITS - 1))

#ifndef WIDE_LANES
#define WIDE_LANES 0
// These say what the four do. Only a target with WIDE_LANES is planned to use them.
INLINE vec vload_last(const real *p, dim n) { // into the last n lanes, after zeros
    vec x = {0};
    for (dim i = 0; i < n; i++) x[LANES - n + i] = p[i];
    return x;
}

INLINE vec vload_pair(const real *p) {
    vec x = vset(0);
    for (int i = 0; i < LANES; i++) x[i] = p[i % 2];
    return x;
}

INLINE vec vadd_pairs(vec a, vec b) {
    vec x = a;
    for (int i = 0; i < LANES / 2; i++)
        x[i] = a[2 * i] + a[2 * i + 1], x[LANES / 2 + i] = b[2 * i] + b[2 * i + 1];
    return x;
}

INLINE vec vmake_pairs(vec x) {
    for (int i = LANES - 1; i > 0; i--) x[i] = x[i / 2];
    return x;
}
#endif

#ifndef UNROLLS_TILES
#define UNROLLS_TILES 0
#define vaccumulate vfma
#endif

#ifndef LISTS_NONZEROS
// Writes the lanes that are not zero side by side, and their numbers, counted from `first`. Returns how many
// they are. It may write LANES of each.
INLINE dim vlist_nonzeros(real *values, uint8_t *numbers, vec x, dim first) {
    dim count = 0;
    FOR_UNROLLED (i, LANES) values[count] = x[i], numbers[count] = (uint8_t)(first + i), count += x[i] != 0;
    return count;
}
#endif

INLINE vec vzero(void) { return vset(0); }
INLINE vec vabs(vec x) { return (vec)((vbits)x & ~SIGN_BIT); }
INLINE vec vnegative_abs(vec x) { return (vec)((vbits)x | SIGN_BIT); }
INLINE vec vcopysign(vec size, vec sign) { return (vec)((vbits)vabs(size) | ((vbits)sign & SIGN_BIT)); }

INLINE vec vload_n(const real *p, dim n) {
    return __builtin_expect(n >= LANES, 1) ? vload(p) : vload_part(p, n);
}

INLINE void vstore_n(real *p, vec x, dim n) {
    if (__builtin_expect(n >= LANES, 1))
        vstore(p, x);
    else
        vstore_part(p, x, n);
}

INLINE vec vlane_numbers(void) {
    static const real numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vload(numbers);
}

// The first n lanes of x, and `rest` in the others.
INLINE vec vfirst(vec x, dim n, real rest) {
    return n >= LANES ? x : vselect(vless(vlane_numbers(), vset((real)n)), x, vset(rest));
}

// The largest lane, where none is NaN.
INLINE real vlargest(vec x) {
    FOR_UNROLLED (level, __builtin_ctz(LANES))
        x = vmax(x, vpick(x, vlanes_of(vfirst(vlane_numbers() + vset(LANES >> (level + 1)), LANES / 2, 0))));
    return x[0];
}

#endif
