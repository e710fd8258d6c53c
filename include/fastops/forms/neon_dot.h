// int8 with NEON's dot product, whose operands are both signed. form.h lists what a form defines.
#define WORD_STEPS 4
#define GROUP_WORDS 1
#define LOWEST_BYTE (-128)

// Assembly, since GCC copies every sum to cast it. All lanes of A's vector are alike, so the first will do.
INLINE vec vproducts(const vec *a, const vec *b, vec sum) {
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(*b), "w"((*a)[0]));
    return sum;
}
