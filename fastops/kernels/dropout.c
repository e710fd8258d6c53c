// Counter-based dropout: whether an element is kept depends on a key and its position, not on the thread.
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

// Makes this run's key from (seed, runs so far, rank) and counts the run.
KERNEL(dropout_key, { uint64_t *state, *key; }) {
    *p->key = mix64(mix64(mix64(p->state[0]) + p->state[1]++) + p->state[2]);
}

#define DROPOUT_RUN 256 // elements that share a 64-bit key; `block` is a multiple of it

// Its own gradient too: the same key gives the same mask.
KERNEL(dropout, {
    const real *x;
    real *y;
    const uint64_t *key;
    dim size, block;
    double probability;
}) {
    const real kept = p->probability < 1 ? (real)(1 / (1 - p->probability)) : 0;
    const int32_t bar = (int32_t)(p->probability * (1 << 30));
    span s = block_of(task, p->block, p->size);
    for (dim start = s.start; start < s.end; start += DROPOUT_RUN) {
        const uint64_t key = mix64(*p->key + (uint64_t)start * 0x9e3779b97f4a7c15u);
        real factor[DROPOUT_RUN];
        for (uint32_t i = 0; i < DROPOUT_RUN; i++) {
            uint32_t draw = mix32(((uint32_t)key + i * 0x9e3779b9u) ^ (uint32_t)(key >> 32));
            factor[i] = (int32_t)(draw >> 2) >= bar ? kept : 0;
        }
        FOR_VECTORS (i, n, 0, min_dim(DROPOUT_RUN, s.end - start)) {
            vstore_n(p->y + start + i, vweighted(vload(factor + i), vload_n(p->x + start + i, n)), n);
        }
    }
}
