// Which of the built instruction sets this machine can run. Compiled for the baseline, like all of this
// folder.
#include "fastops/table.h"

static int always(void) { return 1; }
extern const fo_table fo_generic_32, fo_generic_64;

#if defined(__x86_64__)
#include <cpuid.h>

extern const fo_table fo_avx2_32, fo_avx2_64, fo_avx512_32, fo_avx512_64;

// __builtin_cpu_supports is not used: GCC 12's finds nothing unless the vendor is Intel or AMD.
#define SAVES_YMM 0x06u // in XCR0, where the OS says which registers it saves
#define SAVES_ZMM 0xe6u

static int has_all(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

static int has_vectors(unsigned registers, unsigned features) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return has_all(a, registers) && __get_cpuid_count(7, 0, &a, &b, &c, &d) && has_all(b, features);
}

static int has_avx2(void) { return has_vectors(SAVES_YMM, bit_AVX2); }

static int has_avx512(void) {
    return has_vectors(SAVES_ZMM, bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
}
#elif defined(__aarch64__)
extern const fo_table fo_neon_32, fo_neon_64;
#endif

const fo_isa fo_isas[] = {
#if defined(__x86_64__)
    {"avx512", has_avx512, &fo_avx512_32, &fo_avx512_64},
    {"avx2", has_avx2, &fo_avx2_32, &fo_avx2_64},
#elif defined(__aarch64__)
    {"neon", always, &fo_neon_32, &fo_neon_64},
#endif
    {"generic", always, &fo_generic_32, &fo_generic_64},
};
const int fo_isa_count = sizeof fo_isas / sizeof *fo_isas;
