// Makes bfloat16 operands.
#include "round.h"

// Rounds a matrix whose rows are contiguous. A word takes two neighbours in a row or, with `down`, in a
// column. The blocks count y's words.
KERNEL(round_pairs, {
    const real *x;
    word *y;
    dim rows, columns, x_row, y_row;
    dim down, row_block, column_block;
}) {
    const round_pairs_args q = *p;
    const span columns = next_block(&task, q.column_block, q.down ? q.columns : ceil_div(q.columns, 2)),
               rows = block_of(task, q.row_block, q.down ? ceil_div(q.rows, 2) : q.rows);
    for (dim i = rows.start; i < rows.end; i++) {
        const real *from = q.x + (i << q.down) * q.x_row;
        FOR_VECTORS (j, n, columns.start, columns.end)
            vstore_n(q.y + i * q.y_row + j,
                     q.down ? round_rows(from + j, q.x_row, 2 * i + 1 < q.rows, n)
                            : round_run(from + 2 * j, q.columns - 2 * j),
                     n);
    }
}
