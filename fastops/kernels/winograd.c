// 3x3 convolution at stride 1 in Winograd's form, on channels-last images. dx is the forward pass with a
// flipped filter.
#include "pack.h"
#include "tile.h"
#include "winograd.h"
#if IS_INT16
#include "winograd_int16.c"
#endif

RECORD(tiling, {
    const real *x;
    dim images, height, width, channels, out_height, out_width, columns, pad_y, pad_x;
    dim x_pixel, y_pixel; // strides; above the channels if the images are parts of wider ones
    dim side, panel, panel_block, tile_block;
    dim fetch_images; // they are too large to be waiting in L2
});

typedef struct {
    dim image, y, x; // of the tile's first output pixel
} tile_corner;

INLINE dim tile_count(const tiling *g) {
    return g->images * ceil_div(g->out_height, g->side) * ceil_div(g->out_width, g->side);
}

static void find_corners(const tiling *g, span tiles, tile_corner *corners) {
    const dim across = ceil_div(g->out_width, g->side), down = ceil_div(g->out_height, g->side);
    tile_corner at = {tiles.start / across / down, tiles.start / across % down * g->side,
                      tiles.start % across * g->side};
    for (dim t = tiles.start; t < tiles.end; t++) {
        *corners++ = at;
        if ((at.x += g->side) >= g->out_width) at.x = 0, at.y += g->side;
        if (at.y >= g->out_height) at.y = 0, at.image++;
    }
}

// Transformed tiles: the vector of tile t at point q lies at at[q * point + t * tile].
typedef struct {
    real *at;
    dim point, tile;
} transformed;

INLINE transformed carve_points(void **scratch, dim side, dim tiles, dim lanes) {
    const dim line =
        LINE_BYTES / sizeof(real); // an odd number of them between points spreads a tile over L1's sets
    const dim point = (ceil_div(tiles * lanes, line) | 1) * line;
    return (transformed){carve(scratch, (side + 2) * (side + 2) * point, sizeof(real)), point, lanes};
}

#define POINT(v, lane) ((v).at + (lane) + (i * (SIDE + 2) + j) * (v).point)
#define WITH_SIDE(g, function, ...) ((g)->side == 2 ? function(2, __VA_ARGS__) : function(4, __VA_ARGS__))

// The window whose first pixel is (top, left) of an image, and zeros outside the image.
typedef struct {
    const real *image;
    dim top, left, height, width, pixel;
} patch;

INLINE vec load_patch(const int WHOLE, patch p, dim i, dim j, dim channel, dim n) {
    const int inside =
        WHOLE || ((uint64_t)(p.top + i) < (uint64_t)p.height && (uint64_t)(p.left + j) < (uint64_t)p.width);
    return inside ? vload_n(p.image + ((p.top + i) * p.width + p.left + j) * p.pixel + channel, n) : vzero();
}

INLINE int is_whole(patch p, dim size, dim n) {
    return n == LANES && p.top >= 0 && p.left >= 0 && p.top + size <= p.height && p.left + size <= p.width;
}

INLINE void inputs_of(const int SIDE, const tiling *g, const tile_corner *corners, dim count, span channels,
                      transformed v) {
    for (const tile_corner *at = corners; at < corners + count; at++, v.at += v.tile) {
        const patch x = {g->x + at->image * g->height * g->width * g->x_pixel,
                         at->y - g->pad_y,
                         at->x - g->pad_x,
                         g->height,
                         g->width,
                         g->x_pixel};
        FOR_VECTORS (c, n, channels.start, channels.end) {
            if (is_whole(x, SIDE + 2, n))
                TRANSFORM_SQUARE(winograd_in, SIDE + 2, SIDE + 2, value = load_patch(1, x, i, j, c, LANES),
                                 vstore(POINT(v, c - channels.start), value));
            else
                TRANSFORM_SQUARE(winograd_in, SIDE + 2, SIDE + 2, value = load_patch(0, x, i, j, c, n),
                                 vstore(POINT(v, c - channels.start), value));
        }
    }
}

NOINLINE void transform_inputs(const tiling *g, const tile_corner *corners, dim count, span channels,
                               transformed v) {
    WITH_SIDE(g, inputs_of, g, corners, count, channels, v);
}

INLINE void gradients_of(const int SIDE, const tiling *g, const real *dy, const tile_corner *corners,
                         dim count, span columns, transformed v) {
    for (const tile_corner *at = corners; at < corners + count; at++, v.at += v.tile) {
        const patch y = {dy + at->image * g->out_height * g->out_width * g->columns,
                         at->y,
                         at->x,
                         g->out_height,
                         g->out_width,
                         g->columns};
        FOR_VECTORS (c, n, columns.start, columns.end) {
            if (is_whole(y, SIDE, n))
                TRANSFORM_SQUARE(winograd_out_back, SIDE, SIDE + 2, value = load_patch(1, y, i, j, c, LANES),
                                 vstore(POINT(v, c - columns.start), value));
            else
                TRANSFORM_SQUARE(winograd_out_back, SIDE, SIDE + 2, value = load_patch(0, y, i, j, c, n),
                                 vstore(POINT(v, c - columns.start), value));
        }
    }
}

INLINE void outputs_of(const int SIDE, const tiling *g, real *y, const epilogue *post,
                       const tile_corner *corners, dim count, span columns, transformed v) {
    const epilogue e = *post;
    const dim pixel = g->y_pixel, row = g->out_width * pixel;
    for (const tile_corner *at = corners; at < corners + count; at++, v.at += v.tile) {
        const dim corner = (at->image * g->out_height + at->y) * row + at->x * pixel;
        const dim height = min_dim(SIDE, g->out_height - at->y), width = min_dim(SIDE, g->out_width - at->x);
        FOR_VECTORS (c, n, columns.start, columns.end) {
            vec out[4][4];
            TRANSFORM_SQUARE(winograd_out, SIDE + 2, SIDE, value = vload(POINT(v, c - columns.start)),
                             out[i][j] = value);
            if (e.activation > RELU) {
                real sums[16 * LANES];
                dim pixels[4];
                FOR_UNROLLED (i, SIDE) {
                    FOR_UNROLLED (j, SIDE) vstore(sums + (4 * i + j) * LANES, out[i][j]);
                }
                for (dim i = 0; i < height; i++) {
                    fill_offsets(pixels, SIDE, corner + i * row, pixel);
                    finish_block(post, sums + 4 * i * LANES, LANES, 1, y, pixels, width, c, n);
                }
                continue;
            }
            const vec bias = e.bias ? vload_n(e.bias + c, n) : vzero();
            FOR_UNROLLED (i, SIDE) {
                FOR_UNROLLED (j, SIDE) {
                    if (i >= height || j >= width) continue;
                    const dim to = corner + i * row + j * pixel + c;
                    vec value = out[i][j] + bias;
                    if (e.addend) value += vload_n(e.addend + to, n);
                    if (e.activation)
                        value = e.gate ? relu_grad(value, vload_n(e.gate + to, n)) : bounded_relu(&e, value);
                    vstore_n(y + to, value, n);
                }
            }
        }
    }
}

// Looks at the rows of `images` that the tiles from `first` to `last` reach, with `extra` more below.
static void look_at_rows(lookahead *l, const real *images, dim height, dim row, tile_corner first,
                         tile_corner last, dim above, dim rows) {
    const dim start = first.image * height + max_dim(first.y - above, 0),
              end = last.image * height + min_dim(last.y - above + rows, height);
    look_at(l, images, start * row, end - start, row, row, 1);
}

static void look_at_tiles(lookahead *l, const tiling *g, span tiles, const real *x, const real *y) {
    tile_corner first, last;
    if (!g->fetch_images || !(x || y) || tiles.start >= tiles.end) return;
    find_corners(g, (span){tiles.start, tiles.start + 1}, &first),
        find_corners(g, (span){tiles.end - 1, tiles.end}, &last);
    if (x) look_at_rows(l, x, g->height, g->width * g->x_pixel, first, last, g->pad_y, g->side + 2);
    if (y) look_at_rows(l, y, g->out_height, g->out_width * g->y_pixel, first, last, 0, g->side);
}

INLINE void filter_of(const int SIDE, const real *taps, int flipped, transformed v) {
    TRANSFORM_SQUARE(winograd_filter_values, 3, SIDE + 2,
                     value = vload(taps + (flipped ? 8 - 3 * i - j : 3 * i + j) * LANES),
                     vstore(POINT(v, 0), value));
}

// Weights of shape (9, channels, columns), contiguous along the taps, become (panels, points, channels,
// panel). A task takes a range of one panel's channels.
KERNEL(winograd_filter, {
    const real *w;
    real *filter;
    dim channels, columns, w_channel, w_column, flipped;
    dim side, panel, filter_point, channel_block;
}) {
    const span channels = next_block(&task, p->channel_block, p->channels),
               columns = block_of(task, p->panel, p->columns);
    real *panel = p->filter + task * (p->side + 2) * (p->side + 2) * p->filter_point, taps[9 * LANES];
    for (dim c = channels.start; c < channels.end; c++) {
        FOR_VECTORS (column, n, columns.start, columns.end) {
            copy_matrix(taps, LANES, p->w + c * p->w_channel + column * p->w_column, 1, p->w_column, 9, n, 1);
            const transformed v = {panel + c * p->panel + column - columns.start, p->filter_point, 0};
            WITH_SIDE(p, filter_of, taps, p->flipped, v);
        }
    }
}

// A task transforms a block of tiles, and then makes a range of panels of output channels from them.
KERNEL(winograd, {
    tiling g;
    const word *filter;
    const real *balance; // for int16: a factor for each channel, by which the filter was divided
    real *y;
    dim filter_point, fetch_filter;
    epilogue post;
}) {
    const tiling *g = &p->g;
    const span tiles = next_block(&task, g->tile_block, tile_count(g));
    const span panels = block_of(task, g->panel_block, ceil_div(g->columns, g->panel));
    const dim count = tiles.end - tiles.start, points = (g->side + 2) * (g->side + 2);
    tile_corner *corners = carve(&scratch, count, sizeof(tile_corner));
    dim *a_rows = carve(&scratch, count, sizeof(dim)), *c_rows = carve(&scratch, count, sizeof(dim));
    const dim depth = IS_INT16 ? round_up(g->channels, 2 * LANES) / 2 : g->channels;
    dim *a_steps = carve(&scratch, depth, sizeof(dim));
    const transformed inputs = carve_points(&scratch, g->side, count, round_up(g->channels, LANES)),
                      outputs = carve_points(&scratch, g->side, count, g->panel);
    fill_offsets(a_rows, count, 0, inputs.tile), fill_offsets(c_rows, count, 0, outputs.tile);
    fill_offsets(a_steps, depth, 0, 1);
    find_corners(g, tiles, corners);
    transform_inputs(g, corners, count, (span){0, g->channels}, inputs);
    product block = {
        .a_rows = a_rows, .a_steps = a_steps, .c_rows = c_rows, .rows = count, .depth = depth, .scale = 1};
    block.b_step = block.panel = g->panel, block.in_fours = block.c_is_near = 1;
    for (dim panel = panels.start; panel < panels.end; panel++) {
        const span columns = block_of(panel, g->panel, g->columns);
        block.columns = round_up(columns.end - columns.start, LANES);
        if (!p->fetch_filter && panel == panels.start) {
            look_at_tiles(&block.ahead, g, (span){tiles.end, min_dim(tiles.end + count, tile_count(g))}, g->x,
                          NULL);
            look_at_tiles(&block.ahead, g, tiles, NULL, p->y);
            look_at_tiles(&block.ahead, g, tiles, NULL, p->post.addend);
            look_at_tiles(&block.ahead, g, tiles, NULL, p->post.gate);
            pace_lookahead(&block.ahead,
                           points * tile_steps(count, round_up(depth, LOOKAHEAD_STEPS), g->panel, g->panel));
        }
        for (dim point = 0; point < points; point++) {
            block.a = inputs.at + point * inputs.point, block.c = outputs.at + point * outputs.point;
            block.b = p->filter + (panel * points + point) * p->filter_point;
#if IS_INT16
            sample_scale *scales = (sample_scale *)scratch + point * count;
            if (panel == panels.start)
                round_rows(inputs.at + point * inputs.point, count, inputs.tile, g->channels, p->balance,
                           scales);
            block.scales = (scaling){.sample_scales = scales, .column_scales = block.b + depth * g->panel};
#endif
            if (p->fetch_filter) {
                block.ahead = (lookahead){.count = 0};
                look_at(&block.ahead, block.b, p->filter_point, depth + IS_INT16, g->panel, g->panel, 1);
                pace_lookahead(&block.ahead, tile_steps(count, depth, g->panel, g->panel));
            }
            multiply(&block);
        }
        WITH_SIDE(g, outputs_of, g, p->y, &p->post, corners, count, columns, outputs);
    }
}

// Takes the sums of one channel and one vector of columns back to the nine taps.
INLINE void taps_of(const int SIDE, transformed sums, real *to, dim to_tap, dim n) {
    TRANSFORM_SQUARE(winograd_filter_back, SIDE + 2, 3, value = vload(POINT(sums, 0)),
                     vstore_n(to + (3 * i + j) * to_tap, value, n));
}

// partials[split, tap, channel, column]. A task owns a range of channels and of panels, for one split of the
// blocks of tiles, and keeps its sums at the points in the scratch.
KERNEL(winograd_filter_grad, {
    tiling g;
    const real *dy;
    real *partials;
    dim channel_block, splits;
}) {
    const tiling *g = &p->g;
    const span channels = next_block(&task, p->channel_block, g->channels);
    const span columns = next_block(&task, g->panel_block * g->panel, g->columns);
    const span blocks = part_of(task, p->splits, ceil_div(tile_count(g), g->tile_block));
    const dim rows = channels.end - channels.start, points = (g->side + 2) * (g->side + 2);
    tile_corner *corners = carve(&scratch, g->tile_block, sizeof(tile_corner));
    dim *a_rows = carve(&scratch, rows, sizeof(dim)), *c_rows = carve(&scratch, rows, sizeof(dim));
    dim *a_steps = carve(&scratch, g->tile_block, sizeof(dim));
    const transformed inputs = carve_points(&scratch, g->side, g->tile_block, round_up(rows, LANES)),
                      gradients = carve_points(&scratch, g->side, g->tile_block, g->panel),
                      sums = carve_points(&scratch, g->side, rows, g->panel_block * g->panel);
    fill_offsets(a_rows, rows, 0, 1), fill_offsets(c_rows, rows, 0, sums.tile);
    fill_offsets(a_steps, g->tile_block, 0, inputs.tile);
    product block = {.a_rows = a_rows, .a_steps = a_steps, .c_rows = c_rows, .rows = rows, .scale = 1};
    block.b_step = block.panel = g->panel;
    for (dim index = blocks.start; index < blocks.end; index++) {
        const span tiles = block_of(index, g->tile_block, tile_count(g));
        block.depth = tiles.end - tiles.start;
        find_corners(g, tiles, corners);
        transform_inputs(g, corners, block.depth, channels, inputs);
        block.ahead = (lookahead){.count = 0};
        look_at_tiles(&block.ahead, g, block_of(index + 1, g->tile_block, tile_count(g)), g->x, p->dy);
        pace_lookahead(&block.ahead, points * tile_steps(rows, round_up(block.depth, LOOKAHEAD_STEPS),
                                                         columns.end - columns.start, g->panel));
        for (dim first = columns.start; first < columns.end; first += g->panel) {
            const span panel = {first, min_dim(first + g->panel, columns.end)};
            WITH_SIDE(g, gradients_of, g, p->dy, corners, block.depth, panel, gradients);
            block.column = first - columns.start, block.columns = round_up(panel.end - first, LANES);
            for (dim point = 0; point < points; point++) {
                block.a = inputs.at + point * inputs.point, block.b = gradients.at + point * gradients.point;
                block.c = sums.at + point * sums.point,
                block.post.addend = index == blocks.start ? NULL : block.c;
                multiply(&block);
            }
        }
    }
    const dim tap = g->channels * g->columns;
    for (dim row = 0; row < rows; row++) {
        FOR_VECTORS (c, n, columns.start, columns.end) {
            const transformed own = {sums.at + row * sums.tile + c - columns.start, sums.point, 0};
            WITH_SIDE(g, taps_of, own, p->partials + task * 9 * tap + (channels.start + row) * g->columns + c,
                      tap, n);
        }
    }
}
