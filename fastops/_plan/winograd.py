"""Lowers 3x3 convolutions of frozen models to Winograd's form, where that is faster."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from fastops._plan import gemm
from fastops._plan.buffer import Buffer, ceil_div, even_block, round_up
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.conv import Geometry

# The finite points for each side of an output tile, as in fastops/kernels/winograd.c.
POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
RESIDENT_BYTES = 768 << 10
BLOCK_BYTES = 256 << 10  # a block's transformed tiles stay in L2
CACHE_RATE, MEMORY_RATE = 12, 5  # bytes a cycle at which one core draws a small filter, and a large one
MOST_CHANNELS = 1024  # the kernel sums them in one chain, whose rounding error grows with its length


def best_side(b: Builder, x: Buffer, y: Buffer, g: Geometry) -> int:
    """The side of the fastest tile, or 0 for the direct form. The choice follows the shapes alone."""
    if (
        (g.taps, g.stride, g.dilation, g.groups) != ((3, 3), (1, 1), (1, 1), 1)
        or y.size == 0
        or x.shape[1] > MOST_CHANNELS
    ):
        return 0
    table, channels, (images, outputs, height, width) = b.table(x.dtype), x.shape[1], y.shape
    vectors_in, vectors_out = ceil_div(channels, table.lanes), ceil_div(outputs, table.lanes)

    def cycles(side: int) -> float:
        points = (side + 2) ** 2 if side else 9
        tiles = images * ceil_div(height, side or 1) * ceil_div(width, side or 1)
        filter_bytes = points * channels * outputs * table.itemsize
        fetch = filter_bytes / (MEMORY_RATE if filter_bytes > RESIDENT_BYTES else CACHE_RATE)
        transforms = (4 * vectors_in + 6 * vectors_out) if side else 0
        compute = points * max(tiles, 2) * (channels * vectors_out / 2 + transforms)
        return max(compute, fetch) + 0.2 * min(compute, fetch)  # the two mostly overlap

    return min((0, 2, 4), key=cycles)


def _filter_transform(side: int) -> np.ndarray:
    """(points, 9): takes a 3x3 filter to its values at the tile's points."""
    finite = POINTS[side]
    rows = [np.array([1, p, p * p]) / prod(p - q for q in finite if q != p) for p in finite]
    one_axis = np.array([*rows, [0, 0, 1]])
    return np.kron(one_axis, one_axis)


def forward(
    b: Builder,
    x: Buffer,
    y: Buffer,
    g: Geometry,
    side: int,
    source: Unchanging | None,
    make_filter: Callable[[Builder], Buffer],
    **post: Any,
) -> None:
    table, (images, channels, height, width), (_, outputs, out_height, out_width) = b.table(x.dtype), x.shape, y.shape
    points, panel = (side + 2) ** 2, table.panel(outputs)
    panels = ceil_div(outputs, panel)

    def fill(b: Builder, transformed: Buffer) -> None:
        taps = gemm.pack_filter(b, None, x._replace(shape=(1, 3, 3, channels, outputs)), make_filter, panel)
        matrix = b.fixed(np.broadcast_to(_filter_transform(side).astype(x.dtype), (panels, points, 9)))
        gemm.matmul(b, matrix, taps.reshape(panels, 9, channels * panel), transformed)

    transformed = b.prepared(source, "winograd", x._replace(shape=(panels, points, channels * panel)), fill)
    tiles = images * ceil_div(out_height, side) * ceil_div(out_width, side)
    cycles = tiles * points * ceil_div(outputs, table.lanes) * (channels / 2 + 10)
    goal, strip = b.task_goal(cycles), table.tile_rows[panel // table.lanes - 1]
    in_tile = round_up(channels, table.lanes)
    # Each block reads the whole filter, so a large filter wants large blocks, and is split among the threads.
    filter_bytes = transformed.nbytes
    budget = min(max(filter_bytes, 48 << 10), BLOCK_BYTES * (2 if filter_bytes > 4 * BLOCK_BYTES else 1))
    most_tiles = max(budget // (points * (in_tile + panel) * table.itemsize) // strip, 1) * strip
    if filter_bytes > RESIDENT_BYTES:
        most_tiles = max(4 * strip, 4 * BLOCK_BYTES // (points * (in_tile + panel) * table.itemsize))
    panel_parts = min(panels, b.threads) if transformed.size > 2 * x.size else 1
    blocks = round_up(ceil_div(tiles, most_tiles), ceil_div(min(goal, b.threads), panel_parts))
    tile_block, panel_block = ceil_div(tiles, blocks), even_block(panels, ceil_div(panels, panel_parts))
    staged = [points * (tile_block * row + table.lanes) * table.itemsize for row in (in_tile, panel)]
    b.emit(
        "winograd", x.dtype, ceil_div(tiles, tile_block) * ceil_div(panels, panel_block), cycles,
        detail=f"{images}x{channels}x{height}x{width} to {outputs}, tiles of {side}", flops=18 * y.size * channels,
        scratch=[24 * tile_block, 8 * tile_block, 8 * tile_block, 8 * channels, *staged],
        x=x, filter=transformed, y=y, images=images, height=height, width=width, channels=channels,
        out_height=out_height, out_width=out_width, columns=outputs, pad_y=g.padding[0], pad_x=g.padding[1],
        side=side, panel=panel, panel_block=panel_block, tile_block=tile_block,
        fetch_filter=filter_bytes > RESIDENT_BYTES, **post,
    )  # fmt: skip
