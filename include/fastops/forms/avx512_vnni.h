// int8 with AVX-512 VNNI. form.h lists what a form defines.
#define WORD_STEPS 4
#define GROUP_WORDS 1
#define LOWEST_BYTE 0

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    return in_vector((vec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)*a, (__m512i)*b));
}
