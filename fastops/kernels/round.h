// Rounds floats to the words of bfloat16. An odd last number gets a zero beside it.
#ifndef FASTOPS_ROUND_H
#define FASTOPS_ROUND_H

#include "fastops/kernel.h"

// Of up to two vectors of neighbours.
INLINE vec round_run(const real *from, dim count) {
    if (__builtin_expect(count >= 2 * LANES, 1)) return vround_neighbours(vload(from), vload(from + LANES));
    return vround_neighbours(vload_n(from, count),
                             count > LANES ? vload_part(from + LANES, count - LANES) : vzero());
}

// Of n columns of a row, and of the next row if there is one.
INLINE vec round_rows(const real *from, dim row, int has_next, dim n) {
    return vround_pairs(vload_n(from, n), has_next ? vload_n(from + row, n) : vzero());
}

// As pack_panels, for floats of (steps, columns) of which one stride is 1.
static void round_panels(word *to, dim panel, const real *from, dim from_step, dim from_column, dim steps,
                         dim columns) {
    const dim depth = ceil_div(steps, 2);
    if (from_column == 1) {
        for (dim k = 0; k < depth; k++, from += 2 * from_step) {
            for (dim first = 0; first < columns; first += panel) {
                FOR_VECTORS (j, n, 0, min_dim(panel, columns - first))
                    vstore(to + first * depth + k * panel + j,
                           round_rows(from + first + j, from_step, 2 * k + 1 < steps, n));
            }
        }
        return;
    }
    FOR_VECTORS (j, width, 0, columns) {
        word *corner = to + j / panel * panel * depth + j % panel;
        FOR_VECTORS (k, height, 0, depth) {
            vec square[LANES];
            FOR_UNROLLED (i, LANES)
                square[i] =
                    i < width ? round_run(from + (j + i) * from_column + 2 * k, steps - 2 * k) : vzero();
            vtranspose(square);
            FOR_UNROLLED (i, LANES) {
                if (i < height) vstore(corner + (k + i) * panel, square[i]);
            }
        }
    }
}

#endif
