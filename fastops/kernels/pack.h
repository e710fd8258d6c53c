// Moving blocks between layouts.
#ifndef FASTOPS_PACK_H
#define FASTOPS_PACK_H

#include "fastops/kernel.h"

INLINE void copy_run(real *to, const real *from, dim count) {
    dim i = 0;
    for (; i + LANES <= count; i += LANES) vstore(to + i, vload(from + i));
    if (i < count) vstore_part(to + i, vload_part(from + i, count - i), count - i);
}

INLINE void zero_run(real *to, dim count) {
    FOR_VECTORS (i, n, 0, count) vstore_n(to + i, vzero(), n);
}

// to[i * to_row + j] = from[j * from_column + i] for one square of at most LANES x LANES.
// `stored` lanes of each row are written: those past `columns` get zero.
INLINE void transpose_square(real *to, dim to_row, const real *from, dim from_column, dim rows, dim columns,
                             dim stored) {
    vec square[LANES];
    FOR_UNROLLED (j, LANES) square[j] = j < columns ? vload_n(from + j * from_column, rows) : vzero();
    vtranspose(square);
    FOR_UNROLLED (i, LANES) {
        if (i < rows) vstore_n(to + i * to_row, square[i], stored);
    }
}

// to[i * to_row + j] = from[i * from_row + j * from_column]. With `pad`, zeros fill each row's last vector.
static void copy_matrix(real *to, dim to_row, const real *from, dim from_row, dim from_column, dim rows,
                        dim columns, int pad) {
    if (columns == 1 && !pad) {
        for (dim i = 0; i < rows; i++) to[i * to_row] = from[i * from_row];
    } else if (from_column == 1) {
        for (dim i = 0; i < rows; i++, to += to_row, from += from_row) {
            FOR_VECTORS (j, n, 0, columns) vstore_n(to + j, vload_n(from + j, n), pad ? LANES : n);
        }
    } else if (from_column == 0 && !pad) {
        for (dim i = 0; i < rows; i++, to += to_row, from += from_row) {
            FOR_VECTORS (j, n, 0, columns) vstore_n(to + j, vset(*from), n);
        }
    } else if (rows <= LANES / 4 && !pad) { // a square would be mostly empty
        for (dim i = 0; i < rows; i++) {
            for (dim j = 0; j < columns; j++) to[i * to_row + j] = from[i * from_row + j * from_column];
        }
    } else if (columns <= max_dim(LANES / 4, 4) && columns < LANES && !pad) {
        for (dim j = 0; j < columns; j++) {
            for (dim i = 0; i < rows; i++) to[i * to_row + j] = from[i * from_row + j * from_column];
        }
    } else if (from_row == 1) {
        FOR_VECTORS (j, width, 0, columns) {
            const real *source = from + j * from_column;
            FOR_VECTORS (i, height, 0, rows) {
                if (width == LANES && height == LANES)
                    transpose_square(to + i * to_row + j, to_row, source + i, from_column, LANES, LANES,
                                     LANES);
                else
                    transpose_square(to + i * to_row + j, to_row, source + i, from_column, height, width,
                                     pad ? LANES : width);
            }
        }
    } else {
        for (dim i = 0; i < rows; i++, to += to_row, from += from_row) {
            if (pad && columns % LANES) vstore(to + columns / LANES * LANES, vzero());
            for (dim j = 0; j < columns; j++) to[j] = from[j * from_column];
        }
    }
}

// Copies a (depth, columns) matrix into panels of (depth, panel), as `multiply` reads them.
static void pack_panels(real *to, dim panel, const real *from, dim from_step, dim from_column, dim depth,
                        dim columns) {
    // A few rows at a time across all panels, when that is the order in which the source lies.
    const dim rows = from_column == 1 && columns > panel ? 8 : depth;
    for (dim k = 0; k < depth; k += rows) {
        for (dim j = 0; j < columns; j += panel) {
            copy_matrix(to + j * depth + k * panel, panel, from + k * from_step + j * from_column, from_step,
                        from_column, min_dim(rows, depth - k), min_dim(panel, columns - j), 1);
        }
    }
}

#endif
