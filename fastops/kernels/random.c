// Counter-based dropout and noise: what an element draws depends on a key and its position, not on the
// thread.
#include "pack.h"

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

// Makes this run's key from (seed, runs so far, rank) and counts the run, unless it is a dropout of rate 0.
// Several threads may be calling one predictor.
KERNEL(random_key, {
    uint64_t *state, *key;
    const double *rate;
}) {
    const uint64_t runs = __atomic_fetch_add(p->state + 1, !p->rate || *p->rate != 0, __ATOMIC_RELAXED);
    *p->key = mix64(mix64(mix64(p->state[0]) + runs) + p->state[2]);
}

#define RANDOM_RUN 256 // elements that share a 64-bit key; a task's `block` is a multiple of it

INLINE uint64_t key_of_run(const uint64_t *key, dim start) {
    return mix64(*key + (uint64_t)start * 0x9e3779b97f4a7c15u);
}

INLINE uint32_t draw(uint64_t key, uint32_t i) {
    return mix32(((uint32_t)key + i * 0x9e3779b9u) ^ (uint32_t)(key >> 32));
}

// Its own gradient too: the same key gives the same mask.
KERNEL(dropout, {
    const real *x;
    real *y;
    const uint64_t *key;
    const double *rate;
    dim size, block;
}) {
    const real kept = *p->rate < 1 ? (real)(1 / (1 - *p->rate)) : 0;
    const int32_t bar = (int32_t)(*p->rate * (1 << 30));
    span s = block_of(task, p->block, p->size);
    if (*p->rate == 0) {
        copy_run(p->y + s.start, p->x + s.start, s.end - s.start);
        return;
    }
    for (dim start = s.start; start < s.end; start += RANDOM_RUN) {
        const uint64_t key = key_of_run(p->key, start);
        real factor[RANDOM_RUN];
        for (uint32_t i = 0; i < RANDOM_RUN; i++) factor[i] = (int32_t)(draw(key, i) >> 2) >= bar ? kept : 0;
        FOR_VECTORS (i, n, 0, min_dim(RANDOM_RUN, s.end - start)) {
            vstore_n(p->y + start + i, vweighted(vload(factor + i), vload_n(p->x + start + i, n)), n);
        }
    }
}

// In [0, 1), with every bit of the mantissa random. float64 adds bits to what float32 draws.
KERNEL(uniform, {
    real *y;
    const uint64_t *key;
    dim size, block;
}) {
    span s = block_of(task, p->block, p->size);
    for (dim start = s.start; start < s.end; start += RANDOM_RUN) {
        const uint64_t key = key_of_run(p->key, start);
        real run[RANDOM_RUN];
        for (uint32_t i = 0; i < RANDOM_RUN; i++) {
            run[i] = (real)(int32_t)(draw(key, i) >> 8) * (real)0x1p-24;
            if (FO_REAL_BITS == 64) run[i] += (real)(int32_t)(draw(key, i + RANDOM_RUN) >> 3) * (real)0x1p-53;
        }
        copy_run(p->y + start, run, min_dim(RANDOM_RUN, s.end - start));
    }
}
