// int8 on AVX2 without VNNI. form.h lists what a form defines.
//
// Each int16 takes four products. They always fit, because of how kernels/quantise.c scales the weights.
#define WORD_STEPS 4
#define GROUP_WORDS 2
#define LOWEST_BYTE 0

#undef TILE_ROWS_1
#undef TILE_ROWS_2
#undef TILE_ROWS_3
#undef TILE_ROWS_4
#define TILE_ROWS_1 8
#define TILE_ROWS_2 4
#define TILE_ROWS_3 2
#define TILE_ROWS_4 1

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    const __m256i halves = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)a[0], (__m256i)b[0]),
                                            _mm256_maddubs_epi16((__m256i)a[1], (__m256i)b[1]));
    return vadd_to(sum, (vec)_mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
}
