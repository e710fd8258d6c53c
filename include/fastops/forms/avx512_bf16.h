// bfloat16 with AVX-512 BF16, which takes subnormal numbers as zero. form.h lists what a form defines.
#define WORD_STEPS 2
#define GROUP_WORDS 1

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    return in_vector((vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)*a, (__m512bh)*b));
}

// The words of two vectors' numbers, in their order: each takes two neighbours.
INLINE vec vround_neighbours(vec first, vec second) {
    return (vec)_mm512_cvtne2ps_pbh((__m512)second, (__m512)first);
}

// Each word takes its own lane of both.
INLINE vec vround_pairs(vec first, vec second) {
    static const int16_t order[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                    8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(order),
                                         (__m512i)vround_neighbours(first, second));
}
