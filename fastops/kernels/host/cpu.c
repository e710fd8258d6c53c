// Which of the built instruction sets and narrow forms this machine can run. Compiled for the baseline, like
// all of this folder.
#include "fastops/system.h"
#include "fastops/table.h"

#define OPTIONAL static __attribute__((unused)) // the compiler may lack the form that needs it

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

// Leaf 7 of CPUID has the bits of the narrow forms. Older compilers have no names for them.
enum { EAX, EBX, ECX, EDX };
static int has_bit(unsigned subleaf, int in, int bit) {
    unsigned r[4];
    if (!__get_cpuid_count(7, 0, r, r + 1, r + 2, r + 3) || r[EAX] < subleaf) return 0;
    return __get_cpuid_count(7, subleaf, r, r + 1, r + 2, r + 3) && r[in] >> bit & 1;
}

OPTIONAL int has_avx512_vnni(void) { return has_avx512() && has_bit(0, ECX, 11); }
OPTIONAL int has_avx_vnni(void) { return has_avx2() && has_bit(1, EAX, 4); }
OPTIONAL int has_avx512_bf16(void) { return has_avx512() && has_bit(1, EAX, 5); }

static int is_from(unsigned wanted) {
    unsigned vendor = 0;
    return __get_cpuid_max(0, &vendor) && vendor == wanted;
}

// Intel's cores run vdpbf16ps no faster than the multiply-adds that it stands for.
OPTIONAL int is_amd(void) { return is_from(signature_AMD_ebx); }

// Before Zen 3, which brought VAES, AMD's cores run vpmaddwd at half the rate of their multiply-adds.
OPTIONAL int multiplies_int16_fast(void) { return !is_amd() || has_bit(0, ECX, 9); }

extern const fo_table fo_avx512_vnni, fo_avx512_int8, fo_avx512_int16, fo_avx512_bf16, fo_avx_vnni,
    fo_avx2_int8, fo_avx2_int16;
#elif defined(__aarch64__)
extern const fo_table fo_neon_32, fo_neon_64, fo_neon_i8mm, fo_neon_dot, fo_neon_bf16;

OPTIONAL int has_neon_dot(void) { return fo_arm_has(FO_ARM_DOT); }
OPTIONAL int has_neon_i8mm(void) { return has_neon_dot() && fo_arm_has(FO_ARM_I8MM); }
OPTIONAL int has_neon_bf16(void) { return fo_arm_has(FO_ARM_BF16); }

// Apple's cores get no more done with the matrix instructions than with the dot product, or with floats.
OPTIONAL int multiplies_squares_fast(void) { return !fo_arm_is_apple(); }
#endif

int fo_is_early_intel(void) {
#if defined(__x86_64__)
    return is_from(signature_INTEL_ebx) && !has_bit(0, ECX, 8); // Ice Lake brought GFNI
#else
    return 0;
#endif
}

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

// setup.py defines FO_HAS_... for each form that the compiler can build.
const fo_form fo_forms[] = {
#ifdef FO_HAS_AVX512_VNNI
    {"avx512_vnni", "avx512", "int8", has_avx512_vnni, always, &fo_avx512_vnni},
#endif
#ifdef FO_HAS_AVX512_INT8
    {"avx512_int8", "avx512", "int8", has_avx512, always, &fo_avx512_int8},
#endif
#ifdef FO_HAS_AVX512_INT16
    {"avx512_int16", "avx512", "int16", has_avx512, always, &fo_avx512_int16},
#endif
#ifdef FO_HAS_AVX512_BF16
    {"avx512_bf16", "avx512", "bfloat16", has_avx512_bf16, is_amd, &fo_avx512_bf16},
#endif
#ifdef FO_HAS_AVX_VNNI
    {"avx_vnni", "avx2", "int8", has_avx_vnni, always, &fo_avx_vnni},
#endif
#ifdef FO_HAS_AVX2_INT8
    {"avx2_int8", "avx2", "int8", has_avx2, always, &fo_avx2_int8},
#endif
#ifdef FO_HAS_AVX2_INT16
    {"avx2_int16", "avx2", "int16", has_avx2, multiplies_int16_fast, &fo_avx2_int16},
#endif
#ifdef FO_HAS_NEON_I8MM
    {"neon_i8mm", "neon", "int8", has_neon_i8mm, multiplies_squares_fast, &fo_neon_i8mm},
#endif
#ifdef FO_HAS_NEON_DOT
    {"neon_dot", "neon", "int8", has_neon_dot, always, &fo_neon_dot},
#endif
#ifdef FO_HAS_NEON_BF16
    {"neon_bf16", "neon", "bfloat16", has_neon_bf16, multiplies_squares_fast, &fo_neon_bf16},
#endif
    {.name = NULL},
};
