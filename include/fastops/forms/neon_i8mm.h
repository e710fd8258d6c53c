// int8 with Arm's matrix instruction, and its dot product for what is left. form.h lists what a form defines.
#include "fastops/forms/neon_dot.h"
#include "fastops/forms/neon_squares.h"

INLINE vec vsquare_products(vec rows, vec columns, vec square) {
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(square) : "w"(rows), "w"(columns));
    return square;
}
