// bfloat16 on Arm. Its sums round to odd, and the matrix instruction gives the bits of two dot products.
// form.h lists what a form defines.
#include "fastops/forms/neon_squares.h"

#define WORD_STEPS 2
#define GROUP_WORDS 1

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    __asm__("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(*b), "w"((*a)[0])); // as in neon_dot.h
    return sum;
}

INLINE vec vsquare_products(vec rows, vec columns, vec square) {
    return vbfmmlaq_f32(square, vreinterpretq_bf16_f32(rows), vreinterpretq_bf16_f32(columns));
}

// The words of two vectors' numbers, in their order: each takes two neighbours.
INLINE vec vround_neighbours(vec first, vec second) {
    return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}

// Each word takes its own lane of both.
INLINE vec vround_pairs(vec first, vec second) {
    return vround_neighbours(vzip1q_f32(first, second), vzip2q_f32(first, second));
}
