// AArch64 NEON: 32 registers of 16 bytes. vec.h lists the operations.
#include <arm_neon.h>

#define VECTOR_BYTES 16
#define TILE_VECTORS 4
#define TILE_ROWS_1 12
#define TILE_ROWS_2 10
#define TILE_ROWS_3 7
#define TILE_ROWS_4 5 // 20 sums, 4 vectors of B and a register for each row's element of A
#define DOT_ROWS 5

typedef BY_DTYPE(float32x4_t, float64x2_t) vec;
typedef BY_DTYPE(uint32x4_t, uint64x2_t) vmask;
#define OP(name) BY_DTYPE(name##_f32, name##_f64)

INLINE vec vset(real x) { return OP(vdupq_n)(x); }
INLINE vec vload(const real *p) { return OP(vld1q)(p); }
INLINE void vstore(real *p, vec x) { OP(vst1q)(p, x); }
#include "fastops/simd/no_masks.h"

INLINE void vstore_bytes(uint8_t *p, vec x) {
    const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)x, vcreate_u8(0x0c080400));
    memcpy(p, &bytes, 4);
}

INLINE vec vfma(vec a, vec b, vec c) { return OP(vfmaq)(c, a, b); }
INLINE vec vsqrt(vec x) { return OP(vsqrtq)(x); }
INLINE vec vmax(vec a, vec b) { return OP(vmaxq)(a, b); }
INLINE vec vmin(vec a, vec b) { return OP(vminq)(a, b); }
INLINE vmask vless(vec a, vec b) { return OP(vcltq)(a, b); }
INLINE vmask vless_equal(vec a, vec b) { return OP(vcleq)(a, b); }
INLINE vec vselect(vmask m, vec yes, vec no) { return OP(vbslq)(m, yes, no); }
INLINE real vsum(vec x) { return OP(vaddvq)(x); }

typedef uint8x16_t vlanes; // counted in bytes
INLINE vec vpick(vec x, vlanes lanes) { return (vec)vqtbl1q_u8((uint8x16_t)x, lanes); }

INLINE vlanes vlanes_of(vec numbers) {
    const vmask lanes = BY_DTYPE(vcvtq_u32_f32, vcvtq_u64_f64)(numbers);
    return (vlanes)(lanes * BY_DTYPE(0x04040404u, 0x0808080808080808u) +
                    BY_DTYPE(0x03020100u, 0x0706050403020100u));
}

INLINE void vsum4(real *sums, vec a, vec b, vec c, vec d) {
    vec ab = OP(vpaddq)(a, b), cd = OP(vpaddq)(c, d);
#if FO_REAL_BITS == 32
    vstore(sums, vpaddq_f32(ab, cd));
#else
    vstore(sums, ab), vstore(sums + 2, cd);
#endif
}

INLINE void vtranspose(vec *r) {
    FOR_UNROLLED (round, BY_DTYPE(2, 1)) {
        vec t[LANES];
        FOR_UNROLLED (i, LANES / 2) {
            t[2 * i] = OP(vzip1q)(r[i], r[i + LANES / 2]);
            t[2 * i + 1] = OP(vzip2q)(r[i], r[i + LANES / 2]);
        }
        FOR_UNROLLED (i, LANES) r[i] = t[i];
    }
}
