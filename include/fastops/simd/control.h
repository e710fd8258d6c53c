// Per-thread CPU controls that need no more than the baseline instruction set.
#ifndef FASTOPS_CONTROL_H
#define FASTOPS_CONTROL_H

#include <stdint.h>

// KERNEL_FLOAT_MODE: round to nearest, no traps, subnormals count as zero. Subnormal arithmetic is many times
// slower, and Adam's moments decay into it.
#if defined(__x86_64__)
#include <xmmintrin.h>
#define KERNEL_FLOAT_MODE 0x9fc0
static inline uint64_t get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline void spin_pause(void) { _mm_pause(); }
#elif defined(__aarch64__)
#define KERNEL_FLOAT_MODE (1u << 24)
static inline uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline void spin_pause(void) { __asm__ volatile("yield"); }
#else
#define KERNEL_FLOAT_MODE 0
static inline uint64_t get_float_mode(void) { return 0; }
static inline void set_float_mode(uint64_t mode) {}
static inline void spin_pause(void) {}
#endif

#endif
