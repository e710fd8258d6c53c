// Packs weights of shape (groups, taps, channels, columns), with any strides, as the tiles read them:
// (groups, panels, taps, channels, panel). With `paired`, a row holds two channels as (column, channel).
#include "pack.h"

// As copy_matrix with padding, but each two rows of the source are interleaved into one.
static void interleave_rows(real *to, dim to_row, const real *from, dim from_row, dim from_column, dim rows,
                            dim columns) {
    for (dim i = 0; i < rows; i += 2, to += to_row, from += 2 * from_row) {
        vstore(to + (2 * columns - 1) / LANES * LANES, vzero());
        for (dim j = 0; j < columns; j++)
            to[2 * j] = from[j * from_column], to[2 * j + 1] = from[j * from_column + from_row];
    }
}

// Lane l of the packed rows comes from the `count` contiguous elements at from + lanes[l], which count
// through (row, tap). Such a row goes to to + places[tap] * to_tap + row * to_row.
static void transpose_taps(real *to, dim to_tap, dim to_row, const dim *places, dim taps, const real *from,
                           const dim *lanes, dim used, dim count) {
    dim tap = 0;
    FOR_VECTORS (start, n, 0, count) {
        vec square[LANES];
        FOR_UNROLLED (l, LANES) square[l] = l < used ? vload_n(from + lanes[l] + start, n) : vzero();
        vtranspose(square);
        FOR_UNROLLED (i, LANES) {
            if (i >= n) continue;
            vstore(to + (places ? places[tap] : tap) * to_tap, square[i]);
            if (++tap == taps) tap = 0, to += to_row;
        }
    }
}

// A task packs a range of one panel's channels.
KERNEL(pack_filter, {
    const item *w;
    item *packed;
    const dim *places; // if given, where each tap goes
    dim taps, channels, columns;
    dim w_group, w_tap, w_channel, w_column;
    dim panel, paired, channel_block;
}) {
    const pack_filter_args q = *p;
    const span channels = next_block(&task, q.channel_block, q.channels);
    real *to = q.packed + ((task * q.taps * q.channels + channels.start) >> q.paired) * q.panel;
    const span columns = next_block(&task, q.panel >> q.paired, q.columns);
    const dim height = channels.end - channels.start, width = columns.end - columns.start,
              to_tap = (q.channels >> q.paired) * q.panel;
    const real *corner = q.w + task * q.w_group + channels.start * q.w_channel + columns.start * q.w_column;
    if (q.taps > 1 && q.w_tap == 1) { // as users keep weights
        const dim together = q.w_channel == q.taps && !q.paired ? height : 1;
        dim lanes[LANES];
        for (dim l = 0; l < LANES; l++)
            lanes[l] = (l >> q.paired) * q.w_column + (l & q.paired) * q.w_channel;
        for (dim row = 0; row < height >> q.paired; row += together) {
            FOR_VECTORS (j, n, 0, width << q.paired)
                transpose_taps(to + row * q.panel + j, to_tap, q.panel, q.places, q.taps,
                               corner + (row << q.paired) * q.w_channel + (j >> q.paired) * q.w_column, lanes,
                               n, together * q.taps);
        }
        return;
    }
    for (dim tap = 0; tap < q.taps; tap++) {
        real *rows = to + (q.places ? q.places[tap] : tap) * to_tap;
        if (q.paired)
            interleave_rows(rows, q.panel, corner + tap * q.w_tap, q.w_channel, q.w_column, height, width);
        else
            copy_matrix(rows, q.panel, corner + tap * q.w_tap, q.w_channel, q.w_column, height, width, 1);
    }
}
