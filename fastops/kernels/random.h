// Counter-based random numbers: what an element draws depends on a key and its position, not on the thread.
#ifndef FASTOPS_RANDOM_H
#define FASTOPS_RANDOM_H

#include "fastops/kernel.h"

// SplitMix64's finaliser.
INLINE uint64_t mix64(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
}

// MurmurHash3's finaliser; on 32 bits, so that the compiler vectorises it.
INLINE uint32_t mix32(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

INLINE uint64_t key_of_run(const uint64_t *key, dim start) {
    return mix64(*key + (uint64_t)start * 0x9e3779b97f4a7c15u);
}

INLINE uint32_t draw(uint64_t key, uint32_t i) {
    return mix32(((uint32_t)key + i * 0x9e3779b9u) ^ (uint32_t)(key >> 32));
}

// What dropout multiplies the elements of a run by.
INLINE void draw_factors(real *factors, dim count, uint64_t key, double rate) {
    const real kept = rate < 1 ? (real)(1 / (1 - rate)) : 0;
    const int32_t bar = rate > 0 && rate < 1 ? (int32_t)(rate * (1 << 30)) : 0;
    for (uint32_t i = 0; i < (uint32_t)count; i++)
        factors[i] = (int32_t)(draw(key, i) >> 2) >= bar ? kept : 0;
}

#endif
