// Plain C on the compiler's 16-byte vectors, for any CPU. vec.h lists the operations.
#ifndef VECTOR_BYTES // tests/support/emulated.h has wider ones
#define VECTOR_BYTES 16
#define TILE_VECTORS 2
#define TILE_ROWS_1 6
#define TILE_ROWS_2 4
#define TILE_ROWS_3 0
#define TILE_ROWS_4 0
#endif
#define DOT_ROWS 2

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits vmask __attribute__((vector_size(VECTOR_BYTES)));

INLINE vec vset(real x) {
    real_bits bits;
    memcpy(&bits, &x, sizeof bits);
    return (vec)((vmask){0} + bits);
}

INLINE vec vload(const real *p) {
    vec x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void vstore(real *p, vec x) { memcpy(p, &x, sizeof x); }
#include "fastops/simd/no_masks.h"
INLINE vec vfma(vec a, vec b, vec c) { return a * b + c; }
INLINE vmask vless(vec a, vec b) { return (vmask)(a < b); }
INLINE vmask vless_equal(vec a, vec b) { return (vmask)(a <= b); }
INLINE vec vselect(vmask m, vec yes, vec no) { return (vec)((m & (vmask)yes) | (~m & (vmask)no)); }
INLINE vec vmax(vec a, vec b) { return vselect(vless(b, a), a, b); }
INLINE vec vmin(vec a, vec b) { return vselect(vless(a, b), a, b); }

INLINE real vsum(vec x) {
    FOR_UNROLLED (level, __builtin_ctz(LANES)) {
        // Outside the loop's bound, where a sanitizer's check of the shift would stop the unrolling.
        const int half = LANES >> (level + 1);
        FOR_UNROLLED (i, half) x[i] += x[i + half];
    }
    return x[0];
}

INLINE void vstore_bytes(uint8_t *p, vec x) {
    FOR_UNROLLED (i, LANES) p[i] = (uint8_t)((vmask)x)[i];
}

INLINE vec vsqrt(vec x) {
    FOR_UNROLLED (i, LANES) x[i] = BY_DTYPE(sqrtf, sqrt)(x[i]);
    return x;
}

typedef vec vlanes;
INLINE vlanes vlanes_of(vec numbers) { return numbers; }

INLINE vec vpick(vec x, vlanes lanes) {
    vec picked = x;
    FOR_UNROLLED (i, LANES) picked = vselect((vmask)(lanes == vset(i)), vset(x[i]), picked);
    return picked;
}

INLINE void vsum4(real *sums, vec a, vec b, vec c, vec d) {
    sums[0] = vsum(a), sums[1] = vsum(b), sums[2] = vsum(c), sums[3] = vsum(d);
}

INLINE void vtranspose(vec *r) {
    vec t[LANES];
    FOR_UNROLLED (i, LANES) t[i] = r[i];
    FOR_UNROLLED (i, LANES) {
        FOR_UNROLLED (j, LANES) r[i][j] = t[j][i];
    }
}
