// int8 with AVX-VNNI. form.h lists what a form defines.
#define WORD_STEPS 4
#define GROUP_WORDS 1
#define LOWEST_BYTE 0

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    return in_vector((vec)_mm256_dpbusd_epi32((__m256i)sum, (__m256i)*a, (__m256i)*b));
}
