// AVX-512 (F, DQ, BW and VL): 32 registers of 64 bytes. vec.h lists the operations.
#include <immintrin.h>

#define VECTOR_BYTES 64
#define TILE_VECTORS 4
#define TILE_ROWS_1 9 // each row's address takes a general register, and x86-64 has no more to spare
#define TILE_ROWS_2 9
#define TILE_ROWS_3 8
#define TILE_ROWS_4 6
#define DOT_ROWS 6
#define WIDE_LANES 1

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits vbits __attribute__((vector_size(VECTOR_BYTES)));
typedef BY_DTYPE(__mmask16, __mmask8) vmask;
#define OP(name) BY_DTYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#if FO_REAL_BITS == 32
#define LANE_INDICES ((vbits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define LANE_INDICES ((vbits){0, 1, 2, 3, 4, 5, 6, 7})
#endif
#define COMPARE BY_DTYPE(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)

INLINE vec vset(real x) { return OP(set1)(x); }
INLINE vec vload(const real *p) { return OP(loadu)(p); }
INLINE void vstore(real *p, vec x) { OP(storeu)(p, x); }
INLINE vec vload_part(const real *p, dim n) { return OP(maskz_loadu)((vmask)((1u << n) - 1), p); }
INLINE void vstore_part(real *p, vec x, dim n) { OP(mask_storeu)(p, (vmask)((1u << n) - 1), x); }
INLINE void vstore_bytes(uint8_t *p, vec x) {
    _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8((__m512i)x));
}
INLINE void vstream(real *p, vec x) { OP(stream)(p, x); }
INLINE void vstream_done(void) { _mm_sfence(); }
INLINE vec vfma(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
INLINE vec vsqrt(vec x) { return OP(sqrt)(x); }
INLINE vec vmax(vec a, vec b) { return OP(max)(a, b); }
INLINE vec vmin(vec a, vec b) { return OP(min)(a, b); }
INLINE vmask vless(vec a, vec b) { return COMPARE(a, b, _CMP_LT_OQ); }
INLINE vmask vless_equal(vec a, vec b) { return COMPARE(a, b, _CMP_LE_OQ); }
INLINE vec vselect(vmask m, vec yes, vec no) { return OP(mask_blend)(m, no, yes); }
INLINE real vsum(vec x) { return OP(reduce_add)(x); }

typedef __m512i vlanes;
INLINE vlanes vlanes_of(vec numbers) { return BY_DTYPE(_mm512_cvttps_epi32, _mm512_cvttpd_epi64)(numbers); }
INLINE vec vpick(vec x, vlanes lanes) { return OP(permutexvar)(lanes, x); }

#define LISTS_NONZEROS 1
INLINE dim vlist_nonzeros(real *values, uint8_t *numbers, vec x, dim first) {
    const vmask set = COMPARE(x, vset(0), _CMP_NEQ_UQ);
    const __m512i kept = (__m512i)OP(maskz_compress)(set, (vec)(LANE_INDICES + (real_bits)first));
    const __m128i bytes = BY_DTYPE(_mm512_cvtepi32_epi8, _mm512_cvtepi64_epi8)(kept);
    vstore(values, OP(maskz_compress)(set, x)); // compressing straight to memory is slow on Zen 4
    memcpy(numbers, &bytes, LANES);
    return __builtin_popcount(set);
}

INLINE vec vload_last(const real *p, dim n) {
    return OP(maskz_loadu)((vmask)(~0u << (LANES - n)),
                           (const void *)((uintptr_t)p - (LANES - n) * sizeof(real)));
}

INLINE vec vload_pair(const real *p) {
    return (vec)BY_DTYPE(_mm512_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)p)),
                         _mm512_broadcast_f64x2(_mm_loadu_pd(p)));
}

INLINE vec vadd_pairs(vec a, vec b) {
    const vbits evens = LANE_INDICES * 2;
    return OP(permutex2var)(a, (__m512i)evens, b) + OP(permutex2var)(a, (__m512i)(evens + 1), b);
}

INLINE vec vmake_pairs(vec x) { return OP(permutexvar)((__m512i)(LANE_INDICES / 2), x); }

// The even, or the odd, 16-byte quarters of a and then of b.
INLINE vec even_quarters(vec a, vec b) { return (vec)_mm512_shuffle_f32x4((__m512)a, (__m512)b, 0x88); }
INLINE vec odd_quarters(vec a, vec b) { return (vec)_mm512_shuffle_f32x4((__m512)a, (__m512)b, 0xdd); }
INLINE vec low_pairs(vec a, vec b) { return (vec)_mm512_unpacklo_pd((__m512d)a, (__m512d)b); }
INLINE vec high_pairs(vec a, vec b) { return (vec)_mm512_unpackhi_pd((__m512d)a, (__m512d)b); }

INLINE void vsum4(real *sums, vec a, vec b, vec c, vec d) {
    vec ab = OP(unpacklo)(a, b) + OP(unpackhi)(a, b), cd = OP(unpacklo)(c, d) + OP(unpackhi)(c, d);
#if FO_REAL_BITS == 32
    vec all = low_pairs(ab, cd) + high_pairs(ab, cd);
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
#else
    vec all = even_quarters(ab, cd) + odd_quarters(ab, cd);
    _mm256_storeu_pd(sums, _mm512_castpd512_pd256(even_quarters(all, all) + odd_quarters(all, all)));
#endif
}

INLINE void vtranspose(vec *r) {
    enum { QUARTER = LANES / 4 };
    vec t[LANES];
    FOR_UNROLLED (i, LANES / 2) {
        t[2 * i] = OP(unpacklo)(r[2 * i], r[2 * i + 1]);
        t[2 * i + 1] = OP(unpackhi)(r[2 * i], r[2 * i + 1]);
    }
#if FO_REAL_BITS == 32
    FOR_UNROLLED (i, 4) {
        vec a = t[4 * i], b = t[4 * i + 1], c = t[4 * i + 2], d = t[4 * i + 3];
        t[4 * i] = low_pairs(a, c), t[4 * i + 1] = high_pairs(a, c);
        t[4 * i + 2] = low_pairs(b, d), t[4 * i + 3] = high_pairs(b, d);
    }
#endif
    FOR_UNROLLED (i, QUARTER) {
        vec a = t[i], b = t[i + QUARTER], c = t[i + 2 * QUARTER], d = t[i + 3 * QUARTER];
        vec ab0 = even_quarters(a, b), ab1 = odd_quarters(a, b), cd0 = even_quarters(c, d),
            cd1 = odd_quarters(c, d);
        r[i] = even_quarters(ab0, cd0), r[i + QUARTER] = even_quarters(ab1, cd1);
        r[i + 2 * QUARTER] = odd_quarters(ab0, cd0), r[i + 3 * QUARTER] = odd_quarters(ab1, cd1);
    }
}
