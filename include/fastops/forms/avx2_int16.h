// int16 on AVX2, for Winograd's form. form.h lists what a form defines.
#define WORD_STEPS 2
#define GROUP_WORDS 1
#define IS_INT16 1

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    return vadd_to(sum, (vec)_mm256_madd_epi16((__m256i)*a, (__m256i)*b));
}
