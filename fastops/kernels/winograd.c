// Winograd's F(2x2, 3x3) and F(4x4, 3x3) for stride 1, on channels-last images.
//
// An output tile of SIDE x SIDE takes (SIDE + 2)^2 products a channel pair in place of 9 SIDE^2. The points
// are 0, +-1 and infinity for SIDE 2, and 0, +-NEAR, +-FAR and infinity for SIDE 4, which round less than +-1
// and +-2. fastops/_plan/winograd.py transforms the filter at the same points.
#include "tile.h"

#define NEAR 0.625
#define FAR 1.5

INLINE void winograd_in(const int SIDE, vec *d) {
    if (SIDE == 2) {
        vec d0 = d[0], d1 = d[1], d2 = d[2];
        d[0] = d2 - d0, d[1] = d2 + d1, d[2] = d2 - d1, d[3] = d[3] - d1;
        return;
    }
    const vec both = vset(NEAR * NEAR * FAR * FAR), minus_sum = vset(-NEAR * NEAR - FAR * FAR);
    vec near_even = vfma(vset(-FAR * FAR), d[2], d[4]), near_odd = vfma(vset(-FAR * FAR), d[1], d[3]);
    vec far_even = vfma(vset(-NEAR * NEAR), d[2], d[4]), far_odd = vfma(vset(-NEAR * NEAR), d[1], d[3]);
    d[0] = vfma(both, d[0], vfma(minus_sum, d[2], d[4]));
    d[5] = vfma(both, d[1], vfma(minus_sum, d[3], d[5]));
    d[1] = vfma(vset(NEAR), near_odd, near_even), d[2] = vfma(vset(-NEAR), near_odd, near_even);
    d[3] = vfma(vset(FAR), far_odd, far_even), d[4] = vfma(vset(-FAR), far_odd, far_even);
}

INLINE void winograd_out(const int SIDE, vec *m) {
    vec near_sum = m[1] + m[2], near_gap = m[1] - m[2];
    if (SIDE == 2) {
        m[0] += near_sum, m[1] = near_gap + m[3];
        return;
    }
    vec far_sum = m[3] + m[4], far_gap = m[3] - m[4];
    m[0] += near_sum + far_sum;
    m[1] = vfma(vset(NEAR), near_gap, vset(FAR) * far_gap);
    m[2] = vfma(vset(NEAR * NEAR), near_sum, vset(FAR * FAR) * far_sum);
    m[3] = vfma(vset(NEAR * NEAR * NEAR), near_gap, vfma(vset(FAR * FAR * FAR), far_gap, m[5]));
}

RECORD(winograd_problem, {
    const real *x;
    const real *filter; // (panels, points, channels, panel)
    real *y;
    dim images, height, width, channels, out_height, out_width, columns, pad_y, pad_x;
    dim side, panel, panel_block, tile_block;
    dim fetch_filter; // it is too large to be waiting in L2
    epilogue post;
});

typedef struct {
    dim image, y, x; // of the tile's first output pixel
} tile_corner;

// One vector of channels of one tile; its points go `to_point` apart. WHOLE: no edge of any kind.
INLINE void transform_input(const int SIDE, const int WHOLE, const winograd_problem *p, tile_corner at,
                            dim channel, dim n, real *to, dim to_point) {
    const dim top = at.y - p->pad_y, left = at.x - p->pad_x, height = p->height, width = p->width,
              pixel = p->channels;
    const dim corner = ((at.image * height + top) * width + left) * pixel + channel;
    const real *x = p->x;
    vec half[6][6], line[6];
    FOR_UNROLLED (i, SIDE + 2) {
        const int row_inside = WHOLE || (uint64_t)(top + i) < (uint64_t)height;
        FOR_UNROLLED (j, SIDE + 2) {
            const int inside = WHOLE || (row_inside && (uint64_t)(left + j) < (uint64_t)width);
            half[i][j] = inside ? vload_n(x + corner + (i * width + j) * pixel, n) : vzero();
        }
        winograd_in(SIDE, half[i]);
    }
    FOR_UNROLLED (j, SIDE + 2) {
        FOR_UNROLLED (i, SIDE + 2) line[i] = half[i][j];
        winograd_in(SIDE, line);
        FOR_UNROLLED (i, SIDE + 2) vstore(to + (i * (SIDE + 2) + j) * to_point, line[i]);
    }
}

INLINE void transform_output(const int SIDE, const winograd_problem *p, tile_corner at, dim column, dim n,
                             const real *from, dim from_point) {
    vec half[6][6], out[4][6];
    FOR_UNROLLED (j, SIDE + 2) {
        FOR_UNROLLED (i, SIDE + 2) half[j][i] = vload(from + (i * (SIDE + 2) + j) * from_point);
        winograd_out(SIDE, half[j]);
    }
    FOR_UNROLLED (i, SIDE) {
        FOR_UNROLLED (j, SIDE + 2) out[i][j] = half[j][i];
        winograd_out(SIDE, out[i]);
    }
    const epilogue e = p->post;
    const dim pixel = p->columns, row = p->out_width * pixel,
              corner = (at.image * p->out_height + at.y) * row + at.x * pixel;
    const dim height = min_dim(SIDE, p->out_height - at.y), width = min_dim(SIDE, p->out_width - at.x);
    real *y = p->y;
    if (n == LANES && e.activation <= RELU) {
        const vec bias = e.bias ? vload(e.bias + column) : vzero();
        FOR_UNROLLED (i, SIDE) {
            FOR_UNROLLED (j, SIDE) {
                if (i >= height || j >= width) continue;
                const dim to = corner + i * row + j * pixel + column;
                vec value = out[i][j] + bias;
                if (e.addend) value += vload(e.addend + to);
                vstore(y + to, e.activation ? relu(value) : value);
            }
        }
        return;
    }
    FOR_UNROLLED (i, SIDE) {
        real sums[4 * LANES];
        dim pixels[4];
        FOR_UNROLLED (j, SIDE) vstore(sums + j * LANES, out[i][j]), pixels[j] = corner + i * row + j * pixel;
        if (i < height) finish_block(&p->post, sums, LANES, 1, y, pixels, width, column, n);
    }
}

// A task transforms a block of tiles, and then makes a range of panels of output channels from them.
INLINE void winograd_block(const int SIDE, const winograd_problem *p, dim task, void *scratch) {
    const dim across = ceil_div(p->out_width, SIDE), down = ceil_div(p->out_height, SIDE),
              points = (SIDE + 2) * (SIDE + 2);
    const span tiles = next_block(&task, p->tile_block, p->images * down * across);
    const span panels = block_of(task, p->panel_block, ceil_div(p->columns, p->panel));
    const dim count = tiles.end - tiles.start, in_tile = round_up(p->channels, LANES);
    // An odd number of vectors between points spreads a tile's points over the cache's sets.
    const dim in_point = (count * in_tile / LANES | 1) * LANES,
              out_point = (count * p->panel / LANES | 1) * LANES;
    tile_corner *corners = carve(&scratch, count, sizeof(tile_corner));
    dim *a_rows = carve(&scratch, count, sizeof(dim)), *c_rows = carve(&scratch, count, sizeof(dim));
    dim *a_steps = carve(&scratch, p->channels, sizeof(dim));
    real *inputs = carve(&scratch, points * in_point, sizeof(real)), *outputs = scratch;
    fill_offsets(a_rows, count, 0, in_tile), fill_offsets(c_rows, count, 0, p->panel),
        fill_offsets(a_steps, p->channels, 0, 1);

    tile_corner at = {tiles.start / across / down, tiles.start / across % down * SIDE,
                      tiles.start % across * SIDE};
    for (dim t = 0; t < count; t++) {
        corners[t] = at;
        const int inside = at.y >= p->pad_y && at.x >= p->pad_x && at.y - p->pad_y + SIDE + 2 <= p->height &&
                           at.x - p->pad_x + SIDE + 2 <= p->width;
        FOR_VECTORS (c, n, 0, p->channels) {
            if (inside && n == LANES)
                transform_input(SIDE, 1, p, at, c, LANES, inputs + t * in_tile + c, in_point);
            else
                transform_input(SIDE, 0, p, at, c, n, inputs + t * in_tile + c, in_point);
        }
        if ((at.x += SIDE) >= p->out_width) at.x = 0, at.y += SIDE;
        if (at.y >= p->out_height) at.y = 0, at.image++;
    }
    product block = {.a_rows = a_rows,
                     .a_steps = a_steps,
                     .b_step = p->panel,
                     .panel = p->panel,
                     .c_rows = c_rows,
                     .rows = count,
                     .depth = p->channels,
                     .scale = 1};
    for (dim panel = panels.start; panel < panels.end; panel++) {
        const span columns = block_of(panel, p->panel, p->columns);
        block.columns = round_up(columns.end - columns.start, LANES);
        for (dim point = 0; point < points; point++) {
            block.a = inputs + point * in_point, block.c = outputs + point * out_point;
            block.b = p->filter + (panel * points + point) * p->channels * p->panel;
            if (p->fetch_filter) {
                block.ahead = (lookahead){.count = 0};
                look_at(&block.ahead, block.b, p->channels * p->panel, p->channels, p->panel, p->panel, 1);
                pace_lookahead(&block.ahead, tile_steps(count, p->channels, p->panel, p->panel));
            }
            multiply(&block);
        }
        for (dim t = 0; t < count; t++) {
            FOR_VECTORS (c, n, columns.start, columns.end)
                transform_output(SIDE, p, corners[t], c, n, outputs + t * p->panel + c - columns.start,
                                 out_point);
        }
    }
}

KERNEL(winograd, { winograd_problem problem; }) {
    if (p->problem.side == 2)
        winograd_block(2, &p->problem, task, scratch);
    else
        winograd_block(4, &p->problem, task, scratch);
}
