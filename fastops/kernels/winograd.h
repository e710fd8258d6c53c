// The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), along one axis and in place.
//
// An output tile of SIDE x SIDE takes (SIDE + 2)^2 products a channel pair in place of 9 SIDE^2:
//
//     y = out(filter(w) * in(x))        dw = filter_back(the sum over tiles of in(x) * out_back(dy))
//
// where a transform's `back` is its transpose. The points are 0, +-1 and infinity for SIDE 2, and 0, +-NEAR,
// +-FAR and infinity for SIDE 4, which round less than +-1 and +-2.
#ifndef FASTOPS_WINOGRAD_H
#define FASTOPS_WINOGRAD_H

#include "fastops/kernel.h"

#define NEAR 0.625
#define FAR 1.5
// For a finite point, 1 / the product of its distances to the others.
#define ZERO_WEIGHT (1 / (NEAR * NEAR * FAR * FAR))
#define NEAR_WEIGHT (1 / (2 * NEAR * NEAR * (NEAR * NEAR - FAR * FAR)))
#define FAR_WEIGHT (1 / (2 * FAR * FAR * (FAR * FAR - NEAR * NEAR)))

INLINE void winograd_in(const int SIDE, vec *d) {
    if (SIDE == 2) {
        vec d0 = d[0], d1 = d[1], d2 = d[2];
        d[0] = d2 - d0, d[1] = d2 + d1, d[2] = d2 - d1, d[3] = d[3] - d1;
        return;
    }
    const vec both = vset(NEAR * NEAR * FAR * FAR), minus_sum = vset(-NEAR * NEAR - FAR * FAR);
    vec near_even = vfma(vset(-FAR * FAR), d[2], d[4]), near_odd = vfma(vset(-FAR * FAR), d[1], d[3]);
    vec far_even = vfma(vset(-NEAR * NEAR), d[2], d[4]), far_odd = vfma(vset(-NEAR * NEAR), d[1], d[3]);
    d[0] = vfma(both, d[0], vfma(minus_sum, d[2], d[4]));
    d[5] = vfma(both, d[1], vfma(minus_sum, d[3], d[5]));
    d[1] = vfma(vset(NEAR), near_odd, near_even), d[2] = vfma(vset(-NEAR), near_odd, near_even);
    d[3] = vfma(vset(FAR), far_odd, far_even), d[4] = vfma(vset(-FAR), far_odd, far_even);
}

INLINE void winograd_out(const int SIDE, vec *m) {
    vec near_sum = m[1] + m[2], near_gap = m[1] - m[2];
    if (SIDE == 2) {
        m[0] += near_sum, m[1] = near_gap + m[3];
        return;
    }
    vec far_sum = m[3] + m[4], far_gap = m[3] - m[4];
    m[0] += near_sum + far_sum;
    m[1] = vfma(vset(NEAR), near_gap, vset(FAR) * far_gap);
    m[2] = vfma(vset(NEAR * NEAR), near_sum, vset(FAR * FAR) * far_sum);
    m[3] = vfma(vset(NEAR * NEAR * NEAR), near_gap, vfma(vset(FAR * FAR * FAR), far_gap, m[5]));
}

INLINE void winograd_out_back(const int SIDE, vec *d) {
    const vec d0 = d[0], d1 = d[1];
    if (SIDE == 2) {
        d[1] = d0 + d1, d[2] = d0 - d1, d[3] = d1;
        return;
    }
    const vec near_even = vfma(vset(NEAR * NEAR), d[2], d0), near_odd = vfma(vset(NEAR * NEAR), d[3], d1);
    const vec far_even = vfma(vset(FAR * FAR), d[2], d0), far_odd = vfma(vset(FAR * FAR), d[3], d1);
    d[5] = d[3];
    d[1] = vfma(vset(NEAR), near_odd, near_even), d[2] = vfma(vset(-NEAR), near_odd, near_even);
    d[3] = vfma(vset(FAR), far_odd, far_even), d[4] = vfma(vset(-FAR), far_odd, far_even);
}

// The weighted values of w0 + w1 p + w2 p^2 at p = +-point.
INLINE void at_both_signs(vec *to, vec w0, vec w1, vec w2, double point, double weight) {
    const vec even = vfma(vset((real)(point * point)), w2, w0) * vset((real)weight);
    to[0] = vfma(vset((real)(point * weight)), w1, even),
    to[1] = vfma(vset((real)(-point * weight)), w1, even);
}

INLINE void winograd_filter_values(const int SIDE, vec *w) {
    const vec w0 = w[0], w1 = w[1], w2 = w[2];
    w[0] = w0 * vset(SIDE == 2 ? -1 : (real)ZERO_WEIGHT), w[SIDE + 1] = w2;
    at_both_signs(w + 1, w0, w1, w2, SIDE == 2 ? 1 : NEAR, SIDE == 2 ? 0.5 : NEAR_WEIGHT);
    if (SIDE == 4) at_both_signs(w + 3, w0, w1, w2, FAR, FAR_WEIGHT);
}

INLINE void winograd_filter_back(const int SIDE, vec *m) {
    if (SIDE == 2) {
        const vec sum = (m[1] + m[2]) * vset(0.5), gap = (m[1] - m[2]) * vset(0.5);
        m[0] = sum - m[0], m[1] = gap, m[2] = sum + m[3];
        return;
    }
    const vec near = (m[1] + m[2]) * vset((real)NEAR_WEIGHT), far = (m[3] + m[4]) * vset((real)FAR_WEIGHT);
    m[0] = vfma(vset((real)ZERO_WEIGHT), m[0], near + far);
    m[1] =
        vfma(vset((real)(NEAR * NEAR_WEIGHT)), m[1] - m[2], vset((real)(FAR * FAR_WEIGHT)) * (m[3] - m[4]));
    m[2] = vfma(vset(NEAR * NEAR), near, vfma(vset(FAR * FAR), far, m[5]));
}

// Transforms a square of FROM x FROM vectors into one of TO x TO, a row and then a column at a time.
// `load` and `store` are statements on `value`, the vector in row i and column j.
#define TRANSFORM_SQUARE(transform, FROM, TO, load, store)                                                   \
    do {                                                                                                     \
        vec half[6][6], line[6], value;                                                                      \
        FOR_UNROLLED (i, FROM) {                                                                             \
            FOR_UNROLLED (j, FROM) {                                                                         \
                load;                                                                                        \
                half[i][j] = value;                                                                          \
            }                                                                                                \
            transform(SIDE, half[i]);                                                                        \
        }                                                                                                    \
        FOR_UNROLLED (j, TO) {                                                                               \
            FOR_UNROLLED (i, FROM) line[i] = half[i][j];                                                     \
            transform(SIDE, line);                                                                           \
            FOR_UNROLLED (i, TO) {                                                                           \
                value = line[i];                                                                             \
                store;                                                                                       \
            }                                                                                                \
        }                                                                                                    \
    } while (0)

#endif
