// Which of the built instruction sets this machine can run. Compiled for the baseline, like all of this
// folder.
#include "fastops/table.h"

static int always(void) { return 1; }
extern const fo_table fo_generic_32, fo_generic_64;

#if defined(__x86_64__)
extern const fo_table fo_avx2_32, fo_avx2_64, fo_avx512_32, fo_avx512_64;

// The builtin reports a feature only if the OS also saves its registers (XCR0).
static int has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static int has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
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
