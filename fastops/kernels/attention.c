// y = dropout(softmax(scale * q k^T + mask)) v and its gradients, a block of scores at a time.
#include "attention.h"

// Turns a block's scores into exponentials, below each query's largest score so far. `shrink` is what that
// does to the earlier ones.
static void add_to_softmax(const score_block *b, int is_first, real *largest, real *sums, real *shrink) {
    const int N = BUNCH;
    for (dim i = 0; i < b->lanes; i += LANES) {
        real *const start = b->scores + i, *const end = start + b->keys * QUERY_BLOCK;
        const vec before = !is_first ? vload(largest + i) : vset(-REAL_MAX); // finite, even if all are hidden
        vec top[BUNCH], e[BUNCH], sum = vzero();
        EACH(top[v] = before);
        for (real *s = start; s < end; s += N * QUERY_BLOCK)
            EACH(top[v] = vmax(vload(s + v * QUERY_BLOCK), top[v]));
        const vec now = vmax(vmax(top[0], top[1]), vmax(top[2], top[3]));
        for (real *s = start; s < end; s += N * QUERY_BLOCK) {
            exponentiate_keys(e, s, now);
            EACH(vstore(s + v * QUERY_BLOCK, e[v]));
            sum += (e[0] + e[1]) + (e[2] + e[3]);
        }
        if (!is_first) {
            const vec factor = vexp(before - now);
            vstore(shrink + i, factor), sum = vfma(vload(sums + i), factor, sum);
        }
        vstore(largest + i, now), vstore(sums + i, sum);
    }
}

INLINE void scale_rows(real *y, dim y_row, const real *factors, dim rows, dim columns) {
    for (dim i = 0; i < rows; i++, y += y_row) {
        FOR_VECTORS (j, n, 0, columns) vstore_n(y + j, vload_n(y + j, n) * vset(factors[i]), n);
    }
}

INLINE void fetch_rows(const real *x, const dim *strides, head h, span rows, dim columns) {
    for (dim i = rows.start; i < rows.end; i++) {
        for (dim j = 0; j < columns; j += LINE_BYTES / sizeof(real))
            __builtin_prefetch(x + row_of(strides, h, i) + j, 0, 2);
    }
}

// A short sequence's head is a few lines here and there, which no prefetcher follows.
static void fetch_next_head(const attending *a, head h, span queries, const real *y) {
    const span keys = {0, h.keys};
    h.head++;
    fetch_rows(a->q, a->q_strides, h, queries, a->depth), fetch_rows(a->k, a->k_strides, h, keys, a->depth);
    fetch_rows(a->v, a->v_strides, h, keys, a->width), fetch_rows(y, a->y_strides, h, queries, a->width);
}

// For the gradient, each query's largest score and the inverse of its sum may be kept. They stay apart,
// because a score of -1e30 would swallow the logarithm of the sum.
KERNEL(attention, {
    attending a;
    real *y, *largest, *inverse; // the last two are (sequences, heads, queries)
}) {
    const attending *a = &p->a;
    score_block b = carve_block(a, &scratch);
    real *v_room = scratch, largest[QUERY_BLOCK], sums[QUERY_BLOCK], factors[QUERY_BLOCK];
    pieces work = open_pieces(a, task, 0, QUERY_BLOCK);
    for (span own; next_head(a, &work, &b.h, &own);) {
        if (b.h.keys <= KEY_BLOCK && work.next_head < work.heads.end) fetch_next_head(a, b.h, own, p->y);
        for (dim query = own.start; query < own.end; query += QUERY_BLOCK) {
            const span seen = keys_in_sight(a, b.h, query);
            const dim y_row = a->y_strides[2];
            begin_queries(a, &b, query);
            real *y = p->y + row_of(a->y_strides, b.h, query);
            for (dim key = seen.start; key < seen.end; key += KEY_BLOCK) {
                score_keys(a, &b, key, seen.end);
                add_to_softmax(&b, key == seen.start, largest, sums, factors);
                if (key != seen.start) scale_rows(y, y_row, factors, b.queries, a->width);
                for (dim j = 0; drops(a) && j < b.keys; j++) {
                    real *e = b.scores + j * QUERY_BLOCK;
                    draw_key_factors(a, &b, key + j, factors);
                    for (dim i = 0; i < b.lanes; i += LANES) vstore(e + i, vload(e + i) * vload(factors + i));
                }
                const real *v = a->v + row_of(a->v_strides, b.h, key);
                multiply_block(a, &b, y, y_row, by_queries(&b, b.scores),
                               as_steps(a, v_room, v, a->v_strides[2], b.keys, a->width), 1,
                               key != seen.start);
            }
            for (dim i = 0; i < b.lanes; i += LANES) {
                const vec sum = vload(sums + i); // 0 for a query that sees no key
                vstore(factors + i, vselect(vless_equal(sum, vzero()), vzero(), vset(1) / sum));
            }
            scale_rows(y, y_row, factors, b.queries, a->width);
            if (!p->largest) continue;
            copy_run(p->largest + b.h.first_query + query, largest, b.queries);
            copy_run(p->inverse + b.h.first_query + query, factors, b.queries);
        }
    }
}

// What dropout multiplies each weight by, as a dense (sequences, heads, queries, keys).
KERNEL(attention_dropout, {
    attending a;
    real *y;
}) {
    const attending *a = &p->a;
    score_block b = {.scores = scratch};
    pieces work = open_pieces(a, task, 0, QUERY_BLOCK);
    for (span own; next_head(a, &work, &b.h, &own);) {
        for (b.query = own.start; b.query < own.end; b.query += QUERY_BLOCK) {
            b.lanes = min_dim(QUERY_BLOCK, own.end - b.query);
            for (dim key = 0; key < a->keys; key += KEY_BLOCK) {
                const dim keys = min_dim(KEY_BLOCK, a->keys - key);
                for (dim j = 0; j < keys; j++) draw_key_factors(a, &b, key + j, b.scores + j * QUERY_BLOCK);
                copy_matrix(p->y + (b.h.first_query + b.query) * a->keys + key, a->keys, b.scores, 1,
                            QUERY_BLOCK, b.lanes, keys, 0);
            }
        }
    }
}

// Makes the block's weights again, after dropout, in the place of its scores, and turns `d`, their gradient,
// into that of the scores. `along` is each query's sum of y * dy.
static void score_gradients(const attending *a, const score_block *b, real *d, const real *largest,
                            const real *inverse, const real *along) {
    const int N = BUNCH, dropping = drops(a);
    real factors[BUNCH][QUERY_BLOCK];
    for (dim j = 0; j < b->keys; j += N) {
        if (dropping) EACH(draw_key_factors(a, b, b->key + j + v, factors[v]));
        FOR_VECTORS (i, n, 0, b->queries) {
            real *weights = b->scores + j * QUERY_BLOCK + i, *ds = d + j * QUERY_BLOCK + i;
            const vec share = vload_n(inverse + i, n), mean = vload(along + i);
            const vec top = vload_n(largest + i, n);
            const vmask constant =
                vless_equal(top, vset(a->replaces ? HIDING : -INFINITY)); // all were replaced
            vec e[BUNCH];
            exponentiate_keys(e, weights, top);
            FOR_UNROLLED (v, N) {
                const vec weight = e[v] * share, factor = dropping ? vload(factors[v] + i) : vset(1);
                vstore(weights + v * QUERY_BLOCK, weight * factor);
                const vec gradient = weight * vfma(vload(ds + v * QUERY_BLOCK), factor, -mean);
                vstore(ds + v * QUERY_BLOCK, vselect(constant, vzero(), gradient));
            }
        }
    }
}

static void sum_products_of_rows(real *sums, const real *x, const real *y, dim stride, dim rows,
                                 dim columns) {
    zero_run(sums, round_up(rows, LANES));
    for (dim i = 0; i < rows; i++, x += stride, y += stride) {
        vec sum = vzero();
        FOR_VECTORS (j, n, 0, columns) sum = vfma(vload_n(x + j, n), vload_n(y + j, n), sum);
        sums[i] = vsum(sum);
    }
}

INLINE void zero_rows(real *y, dim y_row, dim rows, dim columns) {
    for (dim i = 0; i < rows; i++) zero_run(y + i * y_row, columns);
}

// `d_mask` is a head's (queries, keys), or with `summed` their sum over the queries.
static void store_mask_gradient(const score_block *b, real *d_mask, const real *d, int summed) {
    if (!summed) {
        copy_matrix(d_mask + b->query * b->h.keys + b->key, b->h.keys, d, 1, QUERY_BLOCK, b->queries, b->keys,
                    0);
        return;
    }
    for (dim j = 0; j < b->keys; j++) {
        vec sum = vzero();
        FOR_VECTORS (i, n, 0, b->queries) sum += vload_n(d + j * QUERY_BLOCK + i, n);
        d_mask[b->key + j] += vsum(sum);
    }
}

// `d_terms` has one for each distance.
static void add_up_diagonals(const attending *a, const score_block *b, real *d_terms, const real *d) {
    real sums[KEY_BLOCK + QUERY_BLOCK] = {0};
    for (dim j = 0; j < b->keys; j++) {
        real *own = sums + b->keys - 1 - j;
        FOR_VECTORS (i, n, 0, b->queries)
            vstore_n(own + i, vload_n(own + i, n) + vload_n(d + j * QUERY_BLOCK + i, n), n);
    }
    for (dim at = 0; at < b->keys - 1 + b->queries; at++) d_terms[term_of_diagonal(a, b, at)] += sums[at];
}

enum { WHOLE_HEADS, QUERY_BLOCKS, KEY_BLOCKS }; // as in fastops/_plan/attention.py

// Any gradient may be absent. If there are too few heads to share out, it runs twice: on blocks of queries
// for dq, and on blocks of keys for the others. The sums keep their order, and so their bits.
KERNEL(attention_grad, {
    attending a;
    const real *y, *dy, *largest, *inverse; // dy is laid out like y
    real *dq, *dk, *dv, *d_mask; // d_mask is a dense (sequences, heads, mask_rows, keys or distances)
    dim dq_strides[3], dk_strides[3], dv_strides[3], mask_rows, part;
}) {
    const attending *a = &p->a;
    const real scale = (real)a->scale;
    score_block b = carve_block(a, &scratch);
    real *rooms[4];
    for (int i = 0; i < 4; i++) rooms[i] = carve_rows(a, &scratch);
    real *d = carve_scores(&scratch), along[QUERY_BLOCK];
    const dim units[] = {[WHOLE_HEADS] = a->queries, [QUERY_BLOCKS] = QUERY_BLOCK, [KEY_BLOCKS] = KEY_BLOCK};
    pieces work = open_pieces(a, task, p->part == KEY_BLOCKS, units[p->part]);
    for (span own; next_head(a, &work, &b.h, &own);) {
        const head h = b.h;
        const span queries = p->part == QUERY_BLOCKS ? own : (span){0, h.queries},
                   keys = p->part == KEY_BLOCKS ? own : (span){0, h.keys};
        const dim dk_row = p->dk_strides[2], dv_row = p->dv_strides[2], count = keys.end - keys.start;
        real *d_mask = p->d_mask ? p->d_mask + (h.number * a->heads + h.head) *
                                                   (a->distances ? a->distances : p->mask_rows * h.keys)
                                 : NULL;
        if (p->dk) zero_rows(p->dk + row_of(p->dk_strides, h, keys.start), dk_row, count, a->depth);
        if (p->dv) zero_rows(p->dv + row_of(p->dv_strides, h, keys.start), dv_row, count, a->width);
        if (d_mask && !a->distances) zero_rows(d_mask + keys.start, h.keys, p->mask_rows, count);

        for (dim query = queries.start; query < queries.end; query += QUERY_BLOCK) {
            const span seen = keys_in_sight(a, h, query);
            const dim first = max_dim(keys.start, seen.start / KEY_BLOCK * KEY_BLOCK),
                      end = min_dim(keys.end, seen.end);
            if (first >= end) continue;
            begin_queries(a, &b, query);
            const dim at = row_of(a->y_strides, h, query), y_row = a->y_strides[2];
            sum_products_of_rows(along, p->y + at, p->dy + at, y_row, b.queries, a->width);
            const right_matrix transposed_dy = as_lanes(a, rooms[0], p->dy + at, y_row, b.queries, a->width),
                               dy = as_steps(a, rooms[1], p->dy + at, y_row, b.queries, a->width),
                               q = as_steps(a, rooms[2], a->q + row_of(a->q_strides, h, query),
                                            a->q_strides[2], b.queries, a->depth);
            for (dim key = first; key < end; key += KEY_BLOCK) {
                score_keys(a, &b, key, seen.end);
                const left_matrix v = {a->v + row_of(a->v_strides, h, key), b.keys, a->v_strides[2], a->width,
                                       1};
                multiply_block(a, &b, d, QUERY_BLOCK, v, transposed_dy, 1, 0);
                score_gradients(a, &b, d, p->largest + h.first_query + query,
                                p->inverse + h.first_query + query, along);
                if (p->dv)
                    multiply_block(a, &b, p->dv + row_of(p->dv_strides, h, key), dv_row,
                                   by_keys(&b, b.scores), dy, 1, 1);
                if (p->dk)
                    multiply_block(a, &b, p->dk + row_of(p->dk_strides, h, key), dk_row, by_keys(&b, d), q,
                                   scale, 1);
                if (d_mask && a->distances) add_up_diagonals(a, &b, d_mask, d);
                if (d_mask && !a->distances) store_mask_gradient(&b, d_mask, d, p->mask_rows == 1);
                if (!p->dq) continue;
                const right_matrix k = as_steps(a, rooms[3], a->k + row_of(a->k_strides, h, key),
                                                a->k_strides[2], b.keys, a->depth);
                multiply_block(a, &b, p->dq + row_of(p->dq_strides, h, query), p->dq_strides[2],
                               by_queries(&b, d), k, scale, key != first);
            }
        }
    }
}
