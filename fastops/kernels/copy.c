// Copies between layouts and dtypes.
#include "pack.h"

// A stack of matrices; the destination's rows are contiguous.
KERNEL(copy, {
    const item *x;
    item *y;
    const dim *outer; // (size, stride in x, stride in y) of each stacking axis, fastest first
    dim outer_axes, matrices, rows, columns;
    dim x_row, x_column, y_row;
    dim matrix_block, row_block, column_block;
}) {
    span columns = next_block(&task, p->column_block, p->columns),
         rows = next_block(&task, p->row_block, p->rows);
    span matrices = block_of(task, p->matrix_block, p->matrices);
    for (dim matrix = matrices.start; matrix < matrices.end; matrix++) {
        const real *x = p->x + rows.start * p->x_row + columns.start * p->x_column;
        real *y = p->y + rows.start * p->y_row + columns.start;
        for (dim axis = 0, rest = matrix; axis < p->outer_axes; axis++) {
            const dim *outer = p->outer + 3 * axis;
            x += rest % outer[0] * outer[1], y += rest % outer[0] * outer[2], rest /= outer[0];
        }
        copy_matrix(y, p->y_row, x, p->x_row, p->x_column, rows.end - rows.start, columns.end - columns.start,
                    0);
    }
}

typedef BY_DTYPE(double, float) other_real;

// From the other dtype to this one.
KERNEL(convert, {
    const other_real *x;
    real *y;
    dim size, block;
}) {
    span s = block_of(task, p->block, p->size);
    for (dim i = s.start; i < s.end; i++) p->y[i] = (real)p->x[i];
}

KERNEL(from_integers, {
    const dim *x;
    real *y;
    dim size, block;
}) {
    span s = block_of(task, p->block, p->size);
    for (dim i = s.start; i < s.end; i++) p->y[i] = (real)p->x[i];
}

// Rounds towards zero; what int64 cannot hold gives its lowest number. With a check, x must be whole, and the
// fault's value is the bits of a double.
KERNEL(to_integers, {
    const real *x;
    dim *y;
    dim size, block;
    guard check;
}) {
    span s = block_of(task, p->block, p->size);
    for (dim i = s.start; i < s.end; i++) p->y[i] = fabs(p->x[i]) < 0x1p63 ? (dim)p->x[i] : INT64_MIN;
    for (dim i = s.start, bits; p->check.fault && i < s.end; i++) {
        if ((real)p->y[i] == p->x[i]) continue;
        memcpy(&bits, &(double){p->x[i]}, sizeof bits);
        fail(&p->check, i, bits);
        return;
    }
}
