// Dropout and noise.
#include "random.h"
#include "pack.h"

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

// Its own gradient too: the same key gives the same mask.
KERNEL(dropout, {
    const real *x;
    real *y;
    const uint64_t *key;
    const double *rate;
    dim size, block;
}) {
    span s = block_of(task, p->block, p->size);
    if (*p->rate == 0) {
        copy_run(p->y + s.start, p->x + s.start, s.end - s.start);
        return;
    }
    for (dim start = s.start; start < s.end; start += RANDOM_RUN) {
        real factor[RANDOM_RUN];
        draw_factors(factor, RANDOM_RUN, key_of_run(p->key, start), *p->rate);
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
