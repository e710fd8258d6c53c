// The second half of a convolution's dx in its folded form. A matrix product has made each output pixel's
// shares for all the inputs under it, and here each input pixel gathers its own.
#include "epilogue.h"
#include "long_sum.h"
#include "tables.h"

INLINE vec sum_shares(const int LONG, const real *from, dim rows, dim row_step, dim columns, dim column_step,
                      dim n) {
    long_sum sum = empty_sum();
    for (dim i = 0; i < rows; i++) {
        vec row = vzero();
        for (dim j = 0; j < columns; j++) {
            const vec share = vload_n(from + i * row_step + j * column_step, n);
            if (LONG)
                add_term(&sum, share);
            else
                row += share;
        }
        sum.run += row;
    }
    return lane_sums(sum);
}

// `shares` is (groups, images, out_height, out_width, taps, channels), and dx is channels-last.
KERNEL(fold, {
    const real *shares;
    real *dx;
    const share_run *down, *across;
    dim images, height, width, groups, channels; // of one group
    dim shares_group, shares_image, down_step, across_step;
    dim block; // a task's pixels, counted through all images
    epilogue post;
}) {
    const fold_args q = *p;
    const span pixels = block_of(task, q.block, q.images * q.height * q.width);
    dim x = pixels.start % q.width, y = pixels.start / q.width % q.height,
        image = pixels.start / q.width / q.height;
    for (dim pixel = pixels.start; pixel < pixels.end; pixel++) {
        const share_run down = q.down[y], across = q.across[x];
        for (dim group = 0; group < q.groups; group++) {
            const real *from =
                q.shares + group * q.shares_group + image * q.shares_image + down.first + across.first;
            FOR_VECTORS (c, n, 0, q.channels) {
                const vec sum =
                    max_dim(down.count, across.count) > LONG_SUM_RUN
                        ? sum_shares(1, from + c, down.count, q.down_step, across.count, q.across_step, n)
                        : sum_shares(0, from + c, down.count, q.down_step, across.count, q.across_step, n);
                const dim at = (pixel * q.groups + group) * q.channels + c;
                vstore_n(q.dx + at, finish(&q.post, sum, at, 0, n), n);
            }
        }
        if (++x == q.width) x = 0, y++;
        if (y == q.height) y = 0, image++;
    }
}
