// Products of a matrix in compressed rows, SciPy's CSR, with a dense one.
#include "pack.h"

// Row i has values[k] in column indices[k], for k from starts[i] to before starts[i + 1].
RECORD(compressed, {
    const dim *starts, *indices;
    dim rows, width; // of the sparse matrix
});

// The kernels below read only its copy of the starts, and so come after it. A bad start fails at -1 - its
// row.
KERNEL(check_csr, {
    compressed a;
    dim *y;
    dim count; // of the indices
    guard check;
}) {
    const compressed a = p->a;
    for (dim i = 0; i <= a.rows; i++) {
        if (a.starts[i] < (i ? a.starts[i - 1] : 0) || a.starts[i] > (i ? p->count : 0)) {
            fail(&p->check, -1 - i, a.starts[i]);
            return;
        }
        p->y[i] = a.starts[i];
    }
    dim any_outside = 0;
    for (dim k = 0, end = a.starts[a.rows]; k < end; k++)
        any_outside |= (uint64_t)a.indices[k] >= (uint64_t)a.width;
    for (dim k = 0; any_outside; k++) {
        if ((uint64_t)a.indices[k] >= (uint64_t)a.width) fail(&p->check, k, a.indices[k]), any_outside = 0;
    }
}

// The first row of part `index`. The parts have about as many elements and rows each.
static dim first_row_of(const compressed *a, dim index, dim parts) {
    const dim goal = (a->starts[a->rows] + a->rows) * index / parts;
    dim low = 0, high = a->rows;
    while (low < high) {
        const dim middle = (low + high) / 2;
        if (a->starts[middle] + middle < goal)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

#define CSR_CHAIN 256 // terms of a row, after which their sum joins the total

INLINE real csr_dot(const real *values, const dim *indices, const real *x, span terms) {
    double total = 0;
    for (dim k = terms.start; k < terms.end;) {
        real sum[4] = {0};
        const dim end = min_dim(k + CSR_CHAIN, terms.end);
        for (; k + 4 <= end; k += 4) {
            FOR_UNROLLED (v, 4) sum[v] += values[k + v] * x[indices[k + v]];
        }
        for (; k < end; k++) sum[0] += values[k] * x[indices[k]];
        total += (sum[0] + sum[1]) + (sum[2] + sum[3]);
    }
    return (real)total;
}

// VECTORS vectors of one row of the result, of which the last has n lanes.
INLINE void csr_row(const int VECTORS, real *y, const real *values, const dim *indices, const real *x,
                    dim columns, span terms, dim n) {
    vec total[4], sum[4];
    FOR_UNROLLED (v, VECTORS) total[v] = vzero();
    for (dim k = terms.start; k < terms.end;) {
        FOR_UNROLLED (v, VECTORS) sum[v] = vzero();
        for (const dim end = min_dim(k + CSR_CHAIN, terms.end); k < end; k++) {
            FOR_UNROLLED (v, VECTORS)
                sum[v] = vfma(vset(values[k]), vload_n(x + indices[k] * columns + v * LANES, n), sum[v]);
        }
        FOR_UNROLLED (v, VECTORS) total[v] += sum[v];
    }
    FOR_UNROLLED (v, VECTORS) vstore_n(y + v * LANES, total[v], n);
}

// y (rows, columns) = a @ x (width, columns).
KERNEL(csr_product, {
    compressed a;
    const real *values, *x;
    real *y;
    dim columns, parts;
}) {
    const csr_product_args q = *p;
    for (dim i = first_row_of(&q.a, task, q.parts), end = first_row_of(&q.a, task + 1, q.parts); i < end;
         i++) {
        const span terms = {q.a.starts[i], q.a.starts[i + 1]};
        real *y = q.y + i * q.columns;
        if (q.columns == 1) {
            *y = csr_dot(q.values, q.a.indices, q.x, terms);
            continue;
        }
        dim j = 0;
        for (; j + 4 * LANES <= q.columns; j += 4 * LANES)
            csr_row(4, y + j, q.values, q.a.indices, q.x + j, q.columns, terms, LANES);
        FOR_VECTORS (rest, n, j, q.columns)
            csr_row(1, y + rest, q.values, q.a.indices, q.x + rest, q.columns, terms, n);
    }
}

// y (parts, width, columns) = each part's share of a.T @ x (rows, columns). A task takes a block of a part's
// columns.
KERNEL(csr_transposed_product, {
    compressed a;
    const real *values, *x;
    real *y;
    dim columns, parts, column_block;
}) {
    const csr_transposed_product_args q = *p;
    const span own = next_block(&task, q.column_block, q.columns);
    real *restrict y = q.y + task * q.a.width * q.columns;
    if (length(own) == q.columns)
        zero_run(y, q.a.width * q.columns);
    else
        for (dim i = 0; i < q.a.width; i++) zero_run(y + i * q.columns + own.start, length(own));
    for (dim i = first_row_of(&q.a, task, q.parts), end = first_row_of(&q.a, task + 1, q.parts); i < end;
         i++) {
        const span terms = {q.a.starts[i], q.a.starts[i + 1]};
        if (q.columns == 1) {
            const real factor = q.x[i];
            for (dim k = terms.start; k < terms.end; k++) y[q.a.indices[k]] += q.values[k] * factor;
            continue;
        }
        FOR_VECTORS (j, n, own.start, own.end) {
            const vec factors = vload_n(q.x + i * q.columns + j, n);
            for (dim k = terms.start; k < terms.end; k++) {
                real *sum = y + q.a.indices[k] * q.columns + j;
                vstore_n(sum, vfma(vset(q.values[k]), factors, vload_n(sum, n)), n);
            }
        }
    }
}
