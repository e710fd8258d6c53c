// AVX2 with FMA: 16 registers of 32 bytes. vec.h lists the operations.
#include <immintrin.h>

#define VECTOR_BYTES 32
#define TILE_VECTORS 4
#define TILE_ROWS_1 9
#define TILE_ROWS_2 6
#define TILE_ROWS_3 3 // these two are only for products with so few rows
#define TILE_ROWS_4 2
#define DOT_ROWS 3

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef vec vmask;
#define OP(name) BY_DTYPE(_mm256_##name##_ps, _mm256_##name##_pd)

INLINE __m256i first_lanes(dim n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)n * BY_DTYPE(1, 2)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vec vset(real x) { return OP(set1)(x); }
INLINE vec vload(const real *p) { return OP(loadu)(p); }
INLINE void vstore(real *p, vec x) { OP(storeu)(p, x); }
INLINE vec vload_part(const real *p, dim n) { return OP(maskload)(p, first_lanes(n)); }

// In pieces, because a masked store takes some 40 micro-operations on AMD cores.
INLINE void vstore_part(real *p, vec x, dim n) {
    char *to = (char *)p;
    dim bytes = n * (dim)sizeof(real);
    __m128 piece = _mm256_castps256_ps128((__m256)x);
    if (bytes & 16) memcpy(to, &piece, 16), to += 16, piece = _mm256_extractf128_ps((__m256)x, 1);
    if (bytes & 8) memcpy(to, &piece, 8), to += 8, piece = _mm_movehl_ps(piece, piece);
    if (bytes & 4) memcpy(to, &piece, 4);
}

INLINE void vstore_bytes(uint8_t *p, vec x) {
    const __m256i fours = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64((__m128i *)p,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

INLINE void vstream(real *p, vec x) { OP(stream)(p, x); }
INLINE void vstream_done(void) { _mm_sfence(); }
INLINE vec vfma(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }

// Spelled out, because GCC moves an unrolled tile's sums from register to register.
#define UNROLLS_TILES 1
INLINE vec vaccumulate(vec a, vec b, vec sum) {
    __asm__ volatile("vfmadd231p" BY_DTYPE("s", "d") " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vec vsqrt(vec x) { return OP(sqrt)(x); }
INLINE vec vmax(vec a, vec b) { return OP(max)(a, b); }
INLINE vec vmin(vec a, vec b) { return OP(min)(a, b); }
INLINE vmask vless(vec a, vec b) { return OP(cmp)(a, b, _CMP_LT_OQ); }
INLINE vmask vless_equal(vec a, vec b) { return OP(cmp)(a, b, _CMP_LE_OQ); }
INLINE vec vselect(vmask m, vec yes, vec no) { return OP(blendv)(no, yes, m); }

typedef __m256i vlanes; // counted in floats
INLINE vec vpick(vec x, vlanes lanes) { return (vec)_mm256_permutevar8x32_ps((__m256)x, lanes); }

INLINE vlanes vlanes_of(vec numbers) {
#if FO_REAL_BITS == 32
    return _mm256_cvttps_epi32(numbers);
#else
    const __m256i low = _mm256_cvtepu32_epi64(_mm256_cvttpd_epi32(numbers + numbers));
    return _mm256_or_si256(low, _mm256_slli_epi64(_mm256_add_epi64(low, _mm256_set1_epi64x(1)), 32));
#endif
}

#if FO_REAL_BITS == 32
// For each set of lanes, as the bits of m: their numbers, a byte each.
#define LANE_OF(m, i) ((uint64_t)((m) >> i & 1) * i << 8 * __builtin_popcount((m) & ((1 << i) - 1)))
#define LANES_1(m)                                                                                           \
    LANE_OF(m, 1) | LANE_OF(m, 2) | LANE_OF(m, 3) | LANE_OF(m, 4) | LANE_OF(m, 5) | LANE_OF(m, 6) |          \
        LANE_OF(m, 7)
#define LANES_4(m) LANES_1(m), LANES_1(m + 1), LANES_1(m + 2), LANES_1(m + 3)
#define LANES_16(m) LANES_4(m), LANES_4(m + 4), LANES_4(m + 8), LANES_4(m + 12)
#define LANES_64(m) LANES_16(m), LANES_16(m + 16), LANES_16(m + 32), LANES_16(m + 48)

#define LISTS_NONZEROS 1
INLINE dim vlist_nonzeros(real *values, uint8_t *numbers, vec x, dim first) {
    static const uint64_t sets[256] = {LANES_64(0), LANES_64(64), LANES_64(128), LANES_64(192)};
    const unsigned set = (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(x, vset(0), _CMP_NEQ_UQ));
    const uint64_t counted = sets[set] + (uint64_t)first * 0x0101010101010101u;
    vstore(values, vpick(x, _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(sets + set)))));
    memcpy(numbers, &counted, sizeof counted);
    return __builtin_popcount(set);
}
#endif

INLINE vec low_halves(vec a, vec b) { return OP(permute2f128)(a, b, 0x20); }
INLINE vec high_halves(vec a, vec b) { return OP(permute2f128)(a, b, 0x31); }
INLINE vec low_pairs(vec a, vec b) { return (vec)_mm256_unpacklo_pd((__m256d)a, (__m256d)b); }
INLINE vec high_pairs(vec a, vec b) { return (vec)_mm256_unpackhi_pd((__m256d)a, (__m256d)b); }

INLINE real vsum(vec x) {
    x += high_halves(x, x);
    x += high_pairs(x, x);
    return BY_DTYPE(x[0] + x[1], x[0]);
}

INLINE void vsum4(real *sums, vec a, vec b, vec c, vec d) {
    vec ab = OP(unpacklo)(a, b) + OP(unpackhi)(a, b), cd = OP(unpacklo)(c, d) + OP(unpackhi)(c, d);
#if FO_REAL_BITS == 32
    vec all = low_pairs(ab, cd) + high_pairs(ab, cd);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
#else
    vstore(sums, low_halves(ab, cd) + high_halves(ab, cd));
#endif
}

INLINE void vtranspose(vec *r) {
    vec t[LANES];
    FOR_UNROLLED (i, LANES / 2) {
        t[2 * i] = OP(unpacklo)(r[2 * i], r[2 * i + 1]);
        t[2 * i + 1] = OP(unpackhi)(r[2 * i], r[2 * i + 1]);
    }
#if FO_REAL_BITS == 32
    FOR_UNROLLED (i, 2) {
        vec a = t[4 * i], b = t[4 * i + 1], c = t[4 * i + 2], d = t[4 * i + 3];
        t[4 * i] = low_pairs(a, c), t[4 * i + 1] = high_pairs(a, c);
        t[4 * i + 2] = low_pairs(b, d), t[4 * i + 3] = high_pairs(b, d);
    }
#endif
    FOR_UNROLLED (i, LANES / 2) {
        r[i] = low_halves(t[i], t[i + LANES / 2]);
        r[i + LANES / 2] = high_halves(t[i], t[i + LANES / 2]);
    }
}
