// Pooling on channels-last images. The windows come as tables, so padding, ceil_mode, adaptive and global
// pooling are all the same to the kernels.
#include "epilogue.h"

// Along one axis: output i covers inputs [start, end), and an average divides by the product of both axes'
// counts.
typedef struct {
    dim start, end, count;
} pool_window;

RECORD(pooling, {
    const pool_window *down, *across; // for each output row and column
    dim images, height, width, channels, out_height, out_width;
    dim row_block; // a task's rows of what it writes, counted through all images
    dim widest;    // a maximum's place is (its row in the window) * widest + (its column in the window)
});

// y = the window's first maximum, or a NaN if it holds one. `places`, if given, is laid out like y.
KERNEL(max_pool, {
    pooling g;
    const real *x;
    real *y, *places;
}) {
    const max_pool_args q = *p;
    const dim channels = q.g.channels;
    span rows = block_of(task, q.g.row_block, q.g.images * q.g.out_height);
    for (dim row = rows.start; row < rows.end; row++) {
        const pool_window down = q.g.down[row % q.g.out_height];
        const real *top = q.x + (row / q.g.out_height * q.g.height + down.start) * q.g.width * channels;
        for (dim column = 0; column < q.g.out_width; column++) {
            const pool_window across = q.g.across[column];
            FOR_VECTORS (c, n, 0, channels) {
                vec best = vset(-INFINITY), place = vzero(), first = vzero();
                for (dim i = 0; i < down.end - down.start; i++, first += vset((real)q.g.widest)) {
                    vec here = first;
                    for (dim j = across.start; j < across.end; j++, here += vset(1)) {
                        vec x = vload_n(top + (i * q.g.width + j) * channels + c, n);
                        // A NaN in `best` is only replaced by another NaN.
                        vmask kept = vless_equal(x, vselect(vless_equal(best, best), best, vset(INFINITY)));
                        best = vselect(kept, best, x), place = vselect(kept, place, here);
                    }
                }
                const dim at = (row * q.g.out_width + column) * channels + c;
                vstore_n(q.y + at, best, n);
                if (q.places) vstore_n(q.places + at, place, n);
            }
        }
    }
}

KERNEL(average_pool, {
    pooling g;
    const real *x;
    real *y;
}) {
    const average_pool_args q = *p;
    const dim channels = q.g.channels;
    span rows = block_of(task, q.g.row_block, q.g.images * q.g.out_height);
    for (dim row = rows.start; row < rows.end; row++) {
        const pool_window down = q.g.down[row % q.g.out_height];
        const real *image = q.x + row / q.g.out_height * q.g.height * q.g.width * channels;
        for (dim column = 0; column < q.g.out_width; column++) {
            const pool_window across = q.g.across[column];
            FOR_VECTORS (c, n, 0, channels) {
                vec total = vzero();
                for (dim i = down.start; i < down.end; i++) {
                    vec sum = vzero();
                    for (dim j = across.start; j < across.end; j++)
                        sum += vload_n(image + (i * q.g.width + j) * channels + c, n);
                    total += sum;
                }
                vstore_n(q.y + (row * q.g.out_width + column) * channels + c,
                         total / vset((real)(down.count * across.count)), n);
            }
        }
    }
}

// Each input pixel gathers from the windows that hold it, so threads own their outputs.
// With `places` this is the gradient of max_pool, and without them that of average_pool.
KERNEL(pool_grad, {
    pooling g;
    const span *rows_over, *columns_over; // for each input row and column, the outputs whose windows hold it
    const real *dy, *places;
    real *dx;
    epilogue post;
}) {
    const pool_grad_args q = *p;
    const dim channels = q.g.channels;
    span rows = block_of(task, q.g.row_block, q.g.images * q.g.height);
    for (dim row = rows.start; row < rows.end; row++) {
        const dim y = row % q.g.height, image = row / q.g.height * q.g.out_height;
        const span down = q.rows_over[y];
        for (dim x = 0; x < q.g.width; x++) {
            const span across = q.columns_over[x];
            FOR_VECTORS (c, n, 0, channels) {
                vec sum = vzero();
                for (dim i = down.start; i < down.end; i++) {
                    for (dim j = across.start; j < across.end; j++) {
                        const dim from = ((image + i) * q.g.out_width + j) * channels + c;
                        vec dy = vload_n(q.dy + from, n);
                        if (q.places) {
                            vec here =
                                vset((real)((y - q.g.down[i].start) * q.g.widest + x - q.g.across[j].start));
                            sum += vselect(vless(vabs(vload_n(q.places + from, n) - here), vset(0.5)), dy,
                                           vzero());
                        } else {
                            sum += dy / vset((real)(q.g.down[i].count * q.g.across[j].count));
                        }
                    }
                }
                const dim at = (row * q.g.width + x) * channels + c;
                vstore_n(q.dx + at, finish(&q.post, sum, at, c, n), n);
            }
        }
    }
}
