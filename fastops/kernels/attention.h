// What attention's forward and backward share: their tasks, and the scores of one block.
//
// A block's scores are kept as (keys, queries), so each query has a lane: softmax then needs no sums across
// lanes, and only the queries have to be transposed.
#ifndef FASTOPS_ATTENTION_H
#define FASTOPS_ATTENTION_H

#include "pack.h"
#include "random.h"
#include "tile.h"

// fastops/_plan/attention.py has the same numbers. They shape the sums and the dropout masks.
#define QUERY_BLOCK 64
#define KEY_BLOCK 96
#define HIDING ((real) - 1e30) // as in fastops/files/onnx/attention.py

// Strides are for (sequence, head, row); features are contiguous. With `offsets` all sequences lie along the
// rows of a single one, and `queries` and `keys` both count all of those.
RECORD(attending, {
    const real *q, *k, *v, *mask; // the mask is added to the scores; its fourth stride is for the keys
    dim q_strides[3], k_strides[3], v_strides[3], mask_strides[4], y_strides[3];
    const dim *offsets;
    const uint64_t *key; // of the dropout, if there is one
    const double *rate;
    dim sequences, heads, queries, keys, depth, width; // `depth` features in q and k, and `width` in v and y
    dim replaces; // a term of HIDING or less takes its score's place, as after a `where`
    // With `distances`, the mask has so many terms for each head: for how far a key lies after its query,
    // with 0 in the middle. Further keys take the outermost ones.
    dim distances;
    dim reach; // unless it is 0, a query sees only the keys that are nearer than this
    dim causal, row_block, head_block, panel;
    double scale;
});

// One head of one sequence.
typedef struct {
    dim sequence, head, first_row; // `sequence` is 0 with offsets, and `first_row` is 0 without
    dim queries, keys;
    dim first_query, number; // among all queries of all heads; and the sequence's, with offsets too
} head;

INLINE dim row_of(const dim *strides, head h, dim row) {
    return h.sequence * strides[0] + h.head * strides[1] + (h.first_row + row) * strides[2];
}

// The sequence that a row belongs to.
INLINE dim sequence_at(const dim *offsets, dim sequences, dim row) {
    dim low = 0;
    for (dim high = sequences; high - low > 1;) {
        const dim middle = (low + high) / 2;
        *(offsets[middle] <= row ? &low : &high) = middle;
    }
    return low;
}

// A task has a range of heads, and a range of all sequences' rows: their queries or, with `of_keys`, their
// keys. It takes the pieces of `unit` rows that begin in that range, so no sum depends on the tasks.
typedef struct {
    span heads, rows;
    dim length, unit, sequence, next_head;
} pieces;

INLINE pieces open_pieces(const attending *a, dim task, int of_keys, dim unit) {
    pieces p = {.length = of_keys ? a->keys : a->queries, .unit = unit};
    p.heads = next_block(&task, a->head_block, a->heads), p.next_head = p.heads.start;
    p.rows = block_of(task, a->row_block, a->offsets ? p.length : a->sequences * p.length);
    p.sequence = a->offsets ? sequence_at(a->offsets, a->sequences, p.rows.start) : p.rows.start / p.length;
    return p;
}

// Gives the task's next head, and the rows of it that are the task's; or 0 at the end.
static int next_head(const attending *a, pieces *p, head *h, span *own) {
    for (; p->sequence < a->sequences; p->sequence++, p->next_head = p->heads.start) {
        const dim start = a->offsets ? a->offsets[p->sequence] : p->sequence * p->length,
                  length = a->offsets ? a->offsets[p->sequence + 1] - start : p->length;
        if (start >= p->rows.end) break;
        *own = (span){round_up(max_dim(p->rows.start - start, 0), p->unit),
                      min_dim(round_up(p->rows.end - start, p->unit), length)};
        if (own->start >= own->end || p->next_head == p->heads.end) continue;
        *h = a->offsets ? (head){0, p->next_head++, start, length, length, 0, p->sequence}
                        : (head){p->sequence, p->next_head++, 0, a->queries, a->keys, 0, p->sequence};
        h->first_query = (h->sequence * a->heads + h->head) * a->queries + h->first_row;
        return 1;
    }
    return 0;
}

typedef struct {
    const real *at;
    dim rows, row_stride, steps, step_stride;
} left_matrix;

typedef struct {
    const real *at;
    dim columns, step_stride, panel_stride;
} right_matrix;

// The block that a task is working on.
typedef struct {
    head h;
    dim query, queries, lanes; // `lanes` is `queries`, rounded up to whole vectors
    dim key, keys;
    dim *tables;
    real *q_room, *scores; // the scores are (keys, QUERY_BLOCK)
    right_matrix transposed_q;
} score_block;

// For rows of q, k, v or their gradients, packed either way.
INLINE real *carve_rows(const attending *a, void **scratch) {
    return carve(scratch, KEY_BLOCK * round_up(max_dim(a->depth, a->width), a->panel), sizeof(real));
}

INLINE real *carve_scores(void **scratch) { return carve(scratch, KEY_BLOCK * QUERY_BLOCK, sizeof(real)); }

INLINE score_block carve_block(const attending *a, void **scratch) {
    score_block b = {.tables = carve(scratch, 3 * KEY_BLOCK + max_dim(a->depth, a->width), sizeof(dim))};
    b.q_room = carve_rows(a, scratch), b.scores = carve_scores(scratch);
    return b;
}

#define CROWDED_BYTES 1024 // rows at a multiple of this fall into few sets of L1

// Rows of q, k, v or dy as the steps of a product. They are packed into `room` only if need be.
INLINE right_matrix as_steps(const attending *a, real *room, const real *x, dim stride, dim rows,
                             dim columns) {
    if (columns % LANES == 0 && stride * (dim)sizeof(real) % CROWDED_BYTES)
        return (right_matrix){x, columns, stride, a->panel};
    pack_panels(room, a->panel, x, stride, 1, rows, columns);
    return (right_matrix){room, columns, a->panel, rows * a->panel};
}

// The same rows as the lanes of a product.
INLINE right_matrix as_lanes(const attending *a, real *room, const real *x, dim stride, dim rows,
                             dim columns) {
    pack_panels(room, a->panel, x, 1, stride, columns, rows);
    return (right_matrix){room, round_up(rows, LANES), a->panel, columns * a->panel};
}

// c = scale * left @ right, or with `adds` c plus that.
static void multiply_block(const attending *a, const score_block *b, real *c, dim c_row, left_matrix left,
                           right_matrix right, real scale, int adds) {
    dim *a_rows = b->tables, *c_rows = a_rows + KEY_BLOCK, *a_steps = c_rows + KEY_BLOCK;
    fill_offsets(a_rows, left.rows, 0, left.row_stride), fill_offsets(c_rows, left.rows, 0, c_row);
    fill_offsets(a_steps, left.steps, 0, left.step_stride);
    product p = {.a = left.at, .a_rows = a_rows, .a_steps = a_steps, .c = c, .c_rows = c_rows};
    p.b = right.at, p.b_step = right.step_stride, p.b_panel = right.panel_stride, p.panel = a->panel;
    p.rows = left.rows, p.depth = left.steps, p.columns = right.columns, p.scale = scale;
    p.in_fours = left.step_stride == 1, p.c_is_near = 1, p.post.addend = adds ? c : NULL;
    multiply(&p);
}

// Something of the scores' shape, with a row for each key or for each query.
INLINE left_matrix by_keys(const score_block *b, const real *scores) {
    return (left_matrix){scores, b->keys, QUERY_BLOCK, b->queries, 1};
}

INLINE left_matrix by_queries(const score_block *b, const real *scores) {
    return (left_matrix){scores, b->queries, 1, b->keys, QUERY_BLOCK};
}

// The keys that a block of queries can see. There is at least one, even if it is then hidden.
INLINE span keys_in_sight(const attending *a, head h, dim query) {
    const dim end = min_dim(query + QUERY_BLOCK, h.queries);
    const dim last = a->causal ? end : a->reach ? end + a->reach - 1 : h.keys;
    return (span){a->reach ? min_dim(max_dim(query - a->reach + 1, 0), h.keys - 1) : 0,
                  min_dim(last, h.keys)};
}

// Moves to the queries from `query` on.
INLINE void begin_queries(const attending *a, score_block *b, dim query) {
    b->query = query, b->queries = min_dim(QUERY_BLOCK, b->h.queries - query);
    b->lanes = round_up(b->queries, LANES);
    const real *q = a->q + row_of(a->q_strides, b->h, query);
    b->transposed_q = as_lanes(a, b->q_room, q, a->q_strides[2], b->queries, a->depth);
}

// The sum has done that already, except where a score was NaN or infinite.
static void replace_hidden_scores(const attending *a, const score_block *b) {
    vec odd = vzero();
    for (dim j = 0; j < b->keys; j++) {
        for (dim i = 0; i < b->lanes; i += LANES)
            odd = vselect(vless(vload(b->scores + j * QUERY_BLOCK + i), vset(INFINITY)), odd, vset(1));
    }
    for (dim j = 0, keys = vsum(odd) != 0 ? b->keys : 0; j < keys; j++) {
        for (dim i = 0; i < b->queries; i++) {
            const real term =
                a->mask[row_of(a->mask_strides, b->h, b->query + i) + (b->key + j) * a->mask_strides[3]];
            if (term <= HIDING) b->scores[j * QUERY_BLOCK + i] = term;
        }
    }
}

// A block's scores have the same distance along each diagonal. Key j and query i lie on number keys - 1 - j +
// i.
INLINE dim term_of_diagonal(const attending *a, const score_block *b, dim diagonal) {
    return min_dim(max_dim(b->key + b->keys - 1 - diagonal - b->query + a->distances / 2, 0),
                   a->distances - 1);
}

static void fill_by_distance(const attending *a, const score_block *b) {
    const real *terms = a->mask + b->h.head * a->mask_strides[1];
    real diagonals[KEY_BLOCK + QUERY_BLOCK];
    for (dim at = 0; at < b->keys - 1 + b->lanes; at++)
        diagonals[at] = terms[term_of_diagonal(a, b, at) * a->mask_strides[3]];
    for (dim j = 0; j < b->keys; j++) {
        for (dim i = 0; i < b->lanes; i += LANES)
            vstore(b->scores + j * QUERY_BLOCK + i, vload(diagonals + b->keys - 1 - j + i));
    }
}

// Hides a key from some of the block's queries.
INLINE void hide(const score_block *b, dim j, dim first, dim end) {
    FOR_VECTORS (i, n, max_dim(first, 0), min_dim(end, b->queries))
        vstore_n(b->scores + j * QUERY_BLOCK + i, vset(-INFINITY), n);
}

// Moves to the keys from `key` on, and makes their scores. Hidden ones are -infinity, as are the rows that
// fill the last bunch.
static void score_keys(const attending *a, score_block *b, dim key, dim seen) {
    b->key = key, b->keys = min_dim(KEY_BLOCK, seen - key);
    if (a->distances) {
        fill_by_distance(a, b);
    } else if (a->mask) {
        const dim *strides = a->mask_strides;
        copy_matrix(b->scores, QUERY_BLOCK, a->mask + row_of(strides, b->h, b->query) + key * strides[3],
                    strides[3], strides[2], b->keys, strides[2] ? b->queries : b->lanes, strides[2] != 0);
    }
    const left_matrix keys = {a->k + row_of(a->k_strides, b->h, key), b->keys, a->k_strides[2], a->depth, 1};
    multiply_block(a, b, b->scores, QUERY_BLOCK, keys, b->transposed_q, (real)a->scale, a->mask != NULL);
    if (a->replaces) replace_hidden_scores(a, b);
    for (dim j = 0; (a->causal || a->reach) && j < b->keys; j++) {
        const dim level = key + j - b->query; // the query at this key's own place
        hide(b, j, 0, a->causal ? level : level - a->reach + 1);
        if (a->reach) hide(b, j, level + a->reach, b->queries);
    }
    for (dim j = b->keys; j % BUNCH; j++) {
        for (dim i = 0; i < b->lanes; i += LANES) vstore(b->scores + j * QUERY_BLOCK + i, vset(-INFINITY));
    }
}

// e^(score - largest) for a bunch of keys.
INLINE void exponentiate_keys(vec *e, const real *scores, vec largest) {
    const int N = BUNCH;
    EACH(e[v] = vload(scores + v * QUERY_BLOCK) - largest);
    vexp_each(N, e);
}

INLINE int drops(const attending *a) { return a->key && *a->rate != 0; }

// Dropout's factor for one key and each query of a block.
INLINE void draw_key_factors(const attending *a, const score_block *b, dim key, real *factors) {
    const dim run = (b->h.first_query + b->query) * a->keys + key;
    draw_factors(factors, b->lanes, key_of_run(a->key, run), *a->rate);
}

#endif
