// Attention for a single query, as of one token against a long cache. Here the lanes run along the features
// and then along the keys, where attention.c would fill one of them.
#include "attention.h"
#include "long_sum.h"

// scores[j] = q . k[j], four keys at a time. The last four may repeat one.
static void score_row(real *scores, const real *q, const real *k, dim k_row, dim keys, dim depth) {
    for (dim j = 0; j < keys; j += 4) {
        const real *rows[4];
        vec sum[4];
        FOR_UNROLLED (v, 4) rows[v] = k + min_dim(j + v, keys - 1) * k_row, sum[v] = vzero();
        FOR_VECTORS (i, n, 0, depth) {
            const vec query = vload_n(q + i, n);
            FOR_UNROLLED (v, 4) sum[v] = vfma(query, vload_n(rows[v] + i, n), sum[v]);
        }
        vsum4(scores + j, sum[0], sum[1], sum[2], sum[3]);
    }
}

// Turns the products into exponentials below the largest score, and returns the inverse of their sum.
static real weigh_keys(const attending *a, real *scores, const real *mask) {
    const real scale = (real)a->scale;
    FOR_VECTORS (j, n, 0, a->keys) vstore_n(scores + j, vload_n(scores + j, n) * vset(scale), n);
    for (dim j = 0; mask && j < a->keys; j++) {
        const real term = mask[j * a->mask_strides[3]];
        scores[j] = a->replaces && term <= HIDING ? term : scores[j] + term;
    }
    const dim lanes = round_up(a->keys, LANES);
    for (dim j = a->keys; j < lanes; j++) scores[j] = -INFINITY;
    vec top = vset(-REAL_MAX); // finite, even if all are hidden
    for (dim j = 0; j < lanes; j += LANES) top = vmax(vload(scores + j), top);
    real tops[LANES], largest = -REAL_MAX;
    vstore(tops, top);
    for (dim lane = 0; lane < LANES; lane++) largest = tops[lane] > largest ? tops[lane] : largest;
    long_sum sum = empty_sum();
    for (dim j = 0; j < lanes; j += LANES) {
        const vec e = vexp(vload(scores + j) - vset(largest));
        vstore(scores + j, e), add_term(&sum, e);
    }
    const real total = whole_sum(sum);
    return total <= 0 ? 0 : 1 / total; // 0 if it sees no key
}

// N vectors of the weighted sum of the values. Each block of keys is one chain.
INLINE void mix_values(const int N, const attending *a, real *y, const real *values, const real *weights,
                       real inverse, dim n) {
    long_sum sum[BUNCH];
    EACH(sum[v] = empty_sum());
    for (dim start = 0; start < a->keys; start += KEY_BLOCK) {
        vec block[BUNCH];
        EACH(block[v] = vzero());
        for (dim j = start; j < min_dim(start + KEY_BLOCK, a->keys); j++) {
            const real *row = values + j * a->v_strides[2];
            EACH(block[v] = vfma(vset(weights[j]), vload_n(row + v * LANES, n), block[v]));
        }
        EACH(add_term(&sum[v], block[v]));
    }
    EACH(vstore_n(y + v * LANES, lane_sums(sum[v]) * vset(inverse), n));
}

// It takes no offsets, dropout or causal mask. The scratch holds a score for each key, and LANES + 4 more.
KERNEL(attention_row, {
    attending a;
    real *y;
}) {
    const attending *a = &p->a;
    const span own = block_of(task, a->head_block, a->sequences * a->heads);
    for (dim at = own.start; at < own.end; at++) {
        const head h = {.sequence = at / a->heads, .head = at % a->heads};
        score_row(scratch, a->q + row_of(a->q_strides, h, 0), a->k + row_of(a->k_strides, h, 0),
                  a->k_strides[2], a->keys, a->depth);
        const real inverse = weigh_keys(a, scratch, a->mask ? a->mask + row_of(a->mask_strides, h, 0) : NULL);
        const real *v = a->v + row_of(a->v_strides, h, 0);
        real *y = p->y + row_of(a->y_strides, h, 0);
        dim c = 0;
        for (; c + BUNCH * LANES <= a->width; c += BUNCH * LANES)
            mix_values(BUNCH, a, y + c, v + c, scratch, inverse, LANES);
        FOR_VECTORS (j, n, c, a->width) mix_values(1, a, y + j, v + j, scratch, inverse, n);
    }
}
