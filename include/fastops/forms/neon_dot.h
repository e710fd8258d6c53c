// int8 with NEON's dot product, whose operands are both signed. form.h lists what a form defines.
#define WORD_STEPS 4
#define GROUP_WORDS 1
#define LOWEST_BYTE (-128)

INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    return (vec)vdotq_s32((int32x4_t)sum, (int8x16_t)*a, (int8x16_t)*b);
}
