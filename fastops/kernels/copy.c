// Copies between layouts and dtypes.
#include "pack.h"

// A stack of matrices; the destination's rows are contiguous.
KERNEL(copy, {
    const real *x;
    real *y;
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

// As copy_matrix with padding, but each two rows of the source are interleaved into one.
static void interleave_rows(real *to, dim to_row, const real *from, dim from_row, dim from_column, dim rows,
                            dim columns) {
    for (dim i = 0; i < rows; i += 2, to += to_row, from += 2 * from_row) {
        vstore(to + (2 * columns - 1) / LANES * LANES, vzero());
        for (dim j = 0; j < columns; j++)
            to[2 * j] = from[j * from_column], to[2 * j + 1] = from[j * from_column + from_row];
    }
}

// Weights of shape (groups, taps_y, taps_x, channels, columns), with any strides, become
// (groups, panels, taps_y, taps_x, channels, panel). With `paired`, a row holds two channels as (column,
// channel). A task packs a range of one panel's channels.
KERNEL(pack_filter, {
    const real *w;
    real *packed;
    dim taps_y, taps_x, channels, columns;
    dim w_group, w_y, w_x, w_channel, w_column;
    dim panel, paired, channel_block;
}) {
    const span channels = next_block(&task, p->channel_block, p->channels);
    real *to =
        p->packed + ((task * p->taps_y * p->taps_x * p->channels + channels.start) >> p->paired) * p->panel;
    const span columns = next_block(&task, p->panel >> p->paired, p->columns);
    const dim height = channels.end - channels.start, width = columns.end - columns.start;
    const real *corner =
        p->w + task * p->w_group + channels.start * p->w_channel + columns.start * p->w_column;
    for (dim y = 0; y < p->taps_y; y++) {
        for (dim x = 0; x < p->taps_x; x++, to += (p->channels >> p->paired) * p->panel) {
            const real *from = corner + y * p->w_y + x * p->w_x;
            if (p->paired)
                interleave_rows(to, p->panel, from, p->w_channel, p->w_column, height, width);
            else
                copy_matrix(to, p->panel, from, p->w_channel, p->w_column, height, width, 1);
        }
    }
}
