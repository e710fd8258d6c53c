// int8 on AVX-512 without VNNI, as in avx2_int8.h. form.h lists what a form defines.
#define WORD_STEPS 4
#define GROUP_WORDS 2
#define LOWEST_BYTE 0

#undef TILE_ROWS_3
#undef TILE_ROWS_4
#define TILE_ROWS_3 6
#define TILE_ROWS_4 4

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    const __m512i halves = _mm512_add_epi16(_mm512_maddubs_epi16((__m512i)a[0], (__m512i)b[0]),
                                            _mm512_maddubs_epi16((__m512i)a[1], (__m512i)b[1]));
    return vadd_to(sum, (vec)_mm512_madd_epi16(halves, _mm512_set1_epi16(1)));
}
