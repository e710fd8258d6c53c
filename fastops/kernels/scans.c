// Running sums and products along the middle axis of a dense (outer, length, inner); and sliding ones.
#include "fastops/kernel.h"

// y[i] = a[i] * y[i - 1] + b[i], from the end if it is `reversed`. Without `a` that is a running sum. Without
// `b` it is a running product, which starts from 1.
RECORD(scanning, {
    const item *a, *b;
    item *y;
    dim outer, length, inner, outer_block, inner_block, reversed;
});

// Floats are carried in double, so that the error of a float32 sum does not grow with its length.
#define DEFINE_SCAN(name, stored, carried)                                                                   \
    INLINE void name##_block(const int HAS_A, const int HAS_B, const scanning s, dim task, carried *sums) {  \
        const span columns = next_block(&task, s.inner_block, s.inner),                                      \
                   outer = block_of(task, s.outer_block, s.outer);                                           \
        const stored *a = (const stored *)s.a, *b = (const stored *)s.b;                                     \
        stored *restrict y = (stored *)s.y;                                                                  \
        const dim step = s.reversed ? -s.inner : s.inner, count = length(columns);                           \
        for (dim i = outer.start; i < outer.end; i++) {                                                      \
            dim at = (i * s.length + (s.reversed ? s.length - 1 : 0)) * s.inner + columns.start;             \
            carried sum = !HAS_B;                                                                            \
            if (count == 1) {                                                                                \
                for (dim k = 0; k < s.length; k++, at += step)                                               \
                    y[at] = (stored)(sum = SCAN_STEP(carried, sum, at));                                     \
                continue;                                                                                    \
            }                                                                                                \
            for (dim j = 0; j < count; j++) sums[j] = sum;                                                   \
            for (dim k = 0; k < s.length; k++, at += step) {                                                 \
                for (dim j = 0; j < count; j++)                                                              \
                    y[at + j] = (stored)(sums[j] = SCAN_STEP(carried, sums[j], at + j));                     \
            }                                                                                                \
        }                                                                                                    \
    }
#define SCAN_STEP(carried, sum, at)                                                                          \
    (!HAS_A   ? (sum) + (carried)b[at]                                                                       \
     : !HAS_B ? (sum) * (carried)a[at]                                                                       \
              : (sum) * (carried)a[at] + (carried)b[at])

DEFINE_SCAN(scan_reals, real, double)

KERNEL(scan, { scanning s; }) {
    if (!p->s.a)
        scan_reals_block(0, 1, p->s, task, scratch);
    else if (!p->s.b)
        scan_reals_block(1, 0, p->s, task, scratch);
    else
        scan_reals_block(1, 1, p->s, task, scratch);
}

typedef real_bits __attribute__((may_alias)) whole; // unsigned, so that it wraps around as NumPy's int64 does
DEFINE_SCAN(scan_wholes, whole, whole)

KERNEL(scan_integers, { scanning s; }) {
    if (FO_REAL_BITS == 32) return;
    if (p->s.a)
        scan_wholes_block(1, 0, p->s, task, scratch);
    else
        scan_wholes_block(0, 1, p->s, task, scratch);
}

#define CORRELATE_CHAIN 256 // taps, after which their sum joins the total

INLINE void correlate_vectors(const int VECTORS, real *y, const real *x, const real *taps, dim count, dim n) {
    vec total[8], sum[8];
    FOR_UNROLLED (v, VECTORS) total[v] = vzero();
    for (dim k = 0; k < count;) {
        FOR_UNROLLED (v, VECTORS) sum[v] = vzero();
        for (const dim end = min_dim(k + CORRELATE_CHAIN, count); k < end; k++) {
            FOR_UNROLLED (v, VECTORS) sum[v] = vfma(vset(taps[k]), vload_n(x + k + v * LANES, n), sum[v]);
        }
        FOR_UNROLLED (v, VECTORS) total[v] += sum[v];
    }
    FOR_UNROLLED (v, VECTORS) vstore_n(y + v * LANES, total[v], n);
}

// y[i] = the sum of x[i + k] * taps[k]. Vectors run along i, where a convolution's run along its channels.
KERNEL(correlate, {
    const real *x, *taps;
    real *y;
    dim count, size, block;
}) {
    const span s = block_of(task, p->block, p->size);
    dim i = s.start;
    for (; i + 8 * LANES <= s.end; i += 8 * LANES)
        correlate_vectors(8, p->y + i, p->x + i, p->taps, p->count, LANES);
    FOR_VECTORS (rest, n, i, s.end) correlate_vectors(1, p->y + rest, p->x + rest, p->taps, p->count, n);
}
