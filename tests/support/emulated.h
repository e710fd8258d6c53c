// Stands for AVX2 or AVX-512 on any CPU, so that a narrow form's kernels can be tested without it.
// SIMDe (Debian's libsimde-dev) gives the form's own instructions. VECTOR_BYTES is 32 or 64.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define TILE_VECTORS 4
#define TILE_ROWS_1 9
#define TILE_ROWS_2 (VECTOR_BYTES == 64 ? 9 : 6)
#define TILE_ROWS_3 (VECTOR_BYTES == 64 ? 8 : 3)
#define TILE_ROWS_4 (VECTOR_BYTES == 64 ? 6 : 2)
#include "fastops/simd/generic.h"

// SIMDe 0.7.4 gives this alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// And it lacks this one.
static __m512bh emulated_cvtne2ps_pbh(__m512 second, __m512 first) {
    uint32_t floats[32];
    uint16_t halves[32];
    memcpy(floats, &first, 64), memcpy(floats + 16, &second, 64);
    for (int i = 0; i < 32; i++) {
        const uint32_t bits = floats[i], size = bits & 0x7fffffff;
        if (size > 0x7f800000)
            halves[i] = bits >> 16 | 0x40;
        else
            halves[i] = size < 0x800000 ? bits >> 16 & 0x8000 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    __m512bh words;
    memcpy(&words, halves, 64);
    return words;
}
#undef _mm512_cvtne2ps_pbh
#define _mm512_cvtne2ps_pbh emulated_cvtne2ps_pbh
