// The yardstick of the benchmarks: nothing but multiply-adds.
#include "fastops/kernel.h"

#define PEAK_CHAINS 12

// y[task] gets a value that depends on all repeats * PEAK_CHAINS vector multiply-adds.
KERNEL(fma_peak, {
    real *y;
    dim repeats;
    double factor;
}) {
    const vec factor = vset((real)p->factor), one = vset(1);
    vec chain[PEAK_CHAINS], total = vzero();
    FOR_UNROLLED (i, PEAK_CHAINS) chain[i] = vset((real)i);
    for (dim round = 0; round < p->repeats; round++)
        FOR_UNROLLED (i, PEAK_CHAINS) chain[i] = vfma(chain[i], factor, one);
    FOR_UNROLLED (i, PEAK_CHAINS) total += chain[i];
    p->y[task] = vsum(total);
}
