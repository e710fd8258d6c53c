// Softmax, or its logarithm, along contiguous rows or down the middle axis of (outer, length, inner).
#include "softmax.h"
#include "lookahead.h"

// Each pass ends in a long chain across the lanes. So `together` rows, at most LANES, take each pass in turn,
// and their chains overlap.
KERNEL(softmax, {
    const real *x;
    real *y;
    dim rows, columns, block, together, logarithm;
}) {
    const softmax_args q = *p;
    const span rows = block_of(task, q.block, q.rows);
    for (dim first = rows.start; first < rows.end; first += q.together) {
        const dim count = min_dim(q.together, rows.end - first);
        const real *x = q.x + first * q.columns;
        real *y = q.y + first * q.columns, largest[LANES], rest[LANES] = {0};
        for (dim i = 0; i < count; i++) largest[i] = row_largest(x + i * q.columns, q.columns);
        for (dim i = 0; i < count; i++)
            rest[i] = exponentiate_below(y + i * q.columns, x + i * q.columns, q.columns, largest[i], 1).rest;
        const vec rests = vload(rest);
        vstore(rest, q.logarithm ? vlog1p_whole(rests) : vset(1) / (vset(1) + rests));
        for (dim i = 0; i < count; i++, x += q.columns, y += q.columns) {
            const vec top = vset(largest[i]), last = vset(rest[i]);
            // The last lanes are made again: loading them would wait for the masked store of the row before.
            const dim whole = q.columns / LANES * LANES;
            for (dim j = 0; j < whole; j += LANES)
                vstore(y + j, q.logarithm ? below(vload(x + j), top) - last : vload(y + j) * last);
            if (whole == q.columns) continue;
            const vec gap = below(vload_part(x + whole, q.columns - whole), top);
            vstore_part(y + whole, q.logarithm ? gap - last : vexp(gap) * last, q.columns - whole);
        }
    }
}

KERNEL(softmax_grad, {
    const real *y, *dy;
    real *dx;
    dim rows, columns, block;
}) {
    const dim columns = p->columns;
    span s = block_of(task, p->block, p->rows);
    for (dim i = s.start; i < s.end; i++) {
        const real *y = p->y + i * columns, *dy = p->dy + i * columns;
        long_sum along = empty_sum();
        FOR_VECTORS (j, n, 0, columns) add_product(&along, vload_n(y + j, n), vload_n(dy + j, n));
        const vec sum = vset(whole_sum(along));
        FOR_VECTORS (j, n, 0, columns)
            vstore_n(p->dx + i * columns + j, vload_n(y + j, n) * (vload_n(dy + j, n) - sum), n);
    }
}

// Each lane has a softmax of its own. A task takes a range of `inner` through a range of `outer`.
RECORD(middle_axis, {
    dim outer, length, inner, outer_block, inner_block;
    dim by_bunches; // a short axis takes a few vectors through all passes, so that arithmetic overlaps the
                    // fetching
});

#define BUNCH_AHEAD_BYTES 512

// Fetches the bunch that comes a few after the one at `at`. The address is an integer, since it may be past
// the end.
INLINE void fetch_bunch(const middle_axis *a, const real *array, dim at) {
    for (dim row = 0; row < a->length; row++) {
        const uintptr_t start = (uintptr_t)(array + at + row * a->inner) + BUNCH_AHEAD_BYTES;
        for (int byte = 0; byte < BUNCH * VECTOR_BYTES; byte += LINE_BYTES)
            __builtin_prefetch((const void *)(start + byte), 0, 2);
    }
}

INLINE void exponentiate_down(const int N, real *y, const real *x, const vec *tops, exponentials *sums,
                              dim n) {
    vec e[BUNCH];
    EACH(e[v] = below(vload_n(x + v * LANES, n), tops[v]));
    vexp_each(N, e);
    EACH((y ? vstore_n(y + v * LANES, e[v], n) : (void)0, add_exponential(sums + v, e[v])));
}

INLINE void softmax_columns(const middle_axis *a, real *y, const real *x, dim width, int logarithm, vec *tops,
                            exponentials *sums) {
    const dim vectors = ceil_div(width, LANES), inner = a->inner, size = a->length * inner;
    for (dim v = 0; v < vectors; v++)
        tops[v] = vset(-INFINITY), sums[v] = (exponentials){empty_sum(), vzero()};
    for (dim row = 0; row < size; row += inner) {
        FOR_VECTORS (j, n, 0, width) tops[j / LANES] = vmax(vload_n(x + row + j, n), tops[j / LANES]);
    }
    for (dim row = 0; row < size; row += inner) {
        dim j = 0;
        for (; j + BUNCH * LANES <= width; j += BUNCH * LANES)
            exponentiate_down(BUNCH, logarithm ? NULL : y + row + j, x + row + j, tops + j / LANES,
                              sums + j / LANES, LANES);
        FOR_VECTORS (k, n, j, width)
            exponentiate_down(1, logarithm ? NULL : y + row + k, x + row + k, tops + k / LANES,
                              sums + k / LANES, n);
    }
    for (dim v = 0; v < vectors; v++) { // `most` becomes the last factor, or term
        vec rest = lane_sums(sums[v].others);
        rest = vif_equal(tops[v], vset(INFINITY), vif_equal(rest, vzero(), rest, vset(NAN)), rest);
        sums[v].most = logarithm ? vlog1p_whole(rest) : vset(1) / (vset(1) + rest);
    }
    for (dim row = 0; row < size; row += inner) {
        FOR_VECTORS (j, n, 0, width) {
            const vec last = sums[j / LANES].most;
            vstore_n(y + row + j,
                     logarithm ? below(vload_n(x + row + j, n), tops[j / LANES]) - last
                               : vload_n(y + row + j, n) * last,
                     n);
        }
    }
}

KERNEL(softmax_down, {
    const real *x;
    real *y;
    middle_axis a;
    dim logarithm;
}) {
    const middle_axis a = p->a;
    const span inner = next_block(&task, a.inner_block, a.inner),
               outer = block_of(task, a.outer_block, a.outer);
    vec *tops = carve(&scratch, ceil_div(a.inner_block, LANES), sizeof(vec));
    for (dim i = outer.start; i < outer.end; i++) {
        const dim end = i * a.length * a.inner + inner.end;
        dim at = end - (inner.end - inner.start);
        for (; a.by_bunches && at + BUNCH * LANES <= end; at += BUNCH * LANES) {
            vec own_tops[BUNCH];
            exponentials own_sums[BUNCH];
            fetch_bunch(&a, p->x, at), fetch_bunch(&a, p->y, at);
            softmax_columns(&a, p->y + at, p->x + at, BUNCH * LANES, p->logarithm != 0, own_tops, own_sums);
        }
        if (at < end) softmax_columns(&a, p->y + at, p->x + at, end - at, p->logarithm != 0, tops, scratch);
    }
}

INLINE void softmax_grad_columns(const middle_axis *a, real *dx, const real *y, const real *dy, dim width,
                                 long_sum *along) {
    const dim inner = a->inner, size = a->length * inner;
    for (dim v = 0; v * LANES < width; v++) along[v] = empty_sum();
    for (dim row = 0; row < size; row += inner) {
        FOR_VECTORS (j, n, 0, width)
            add_product(along + j / LANES, vload_n(y + row + j, n), vload_n(dy + row + j, n));
    }
    for (dim row = 0; row < size; row += inner) {
        FOR_VECTORS (j, n, 0, width)
            vstore_n(dx + row + j,
                     vload_n(y + row + j, n) * (vload_n(dy + row + j, n) - lane_sums(along[j / LANES])), n);
    }
}

KERNEL(softmax_down_grad, {
    const real *y, *dy;
    real *dx;
    middle_axis a;
}) {
    const middle_axis a = p->a;
    const span inner = next_block(&task, a.inner_block, a.inner),
               outer = block_of(task, a.outer_block, a.outer);
    for (dim i = outer.start; i < outer.end; i++) {
        const dim end = i * a.length * a.inner + inner.end;
        dim at = end - (inner.end - inner.start);
        for (long_sum along[BUNCH]; a.by_bunches && at + BUNCH * LANES <= end; at += BUNCH * LANES) {
            fetch_bunch(&a, p->y, at), fetch_bunch(&a, p->dy, at), fetch_bunch(&a, p->dx, at);
            softmax_grad_columns(&a, p->dx + at, p->y + at, p->dy + at, BUNCH * LANES, along);
        }
        if (at < end) softmax_grad_columns(&a, p->dx + at, p->y + at, p->dy + at, end - at, scratch);
    }
}
