"""Lowers 3x3 convolutions and their gradients to Winograd's form; see fastops/kernels/winograd.c."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastops._plan import conv, quantisation, window
from fastops._plan.arena import LINE
from fastops._plan.buffer import SAMPLE_SCALE, Buffer
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.forms import INT16_WORD
from fastops._plan.pipeline import dimensions
from fastops._plan.registry import Table
from fastops._plan.target import Target
from fastops._plan.window import Geometry
from fastops._support.arrays import Shape
from fastops._support.symbolic import best, cached, ceil_div, even_block, maximum, minimum, round_up, select, settled

CORNER_BYTES = 24  # of a `tile_corner`


def _tiles(y: Shape, side: int) -> int:
    return y[0] * ceil_div(y[2], side) * ceil_div(y[3], side)


def _cycles(table: Table, x: Shape, y: Shape, side: int) -> float:
    vectors_in, vectors_out = ceil_div(x[1], table.lanes), ceil_div(y[1], table.lanes)
    each = x[1] * vectors_out * Target.STEP_CYCLES / table.word_steps
    each += (vectors_in * table.word_steps + vectors_out) * Target.TRANSFORM_CYCLES  # rounding costs as much again
    return (side + 2) ** 2 * maximum(_tiles(y, side), 2) * each


def applies(channels: int, g: Geometry) -> bool:
    plain = (g.taps, g.stride, g.dilation, g.groups, g.surplus) == ((3, 3), (1, 1), (1, 1), 1, (0, 0))
    return plain and channels <= Target.WINOGRAD_CHANNELS


@cached
def best_side(table: Table, x: Shape, y: Shape, g: Geometry, prepared: bool) -> int:
    """The side of the fastest tile, or 0 for the direct form. The choice follows the shapes alone.

    Unless the filter is `prepared` once for all runs, each run pays for transforming it, or its gradient.
    """
    if prepared and g.groups > 1 and min(x[1], y[1]) >= g.groups * Target.WINOGRAD_GROUP_CHANNELS:
        x, y = ((shape[0], shape[1] // g.groups, *shape[2:]) for shape in (x, y))
        g = g._replace(groups=1)
    if 0 in y or not applies(x[1], g):
        return 0

    def cycles(side: int) -> float:
        filter_bytes = ((side + 2) ** 2 / table.word_steps if side else 9) * x[1] * y[1] * table.itemsize
        fetch = filter_bytes / (Target.MEMORY_RATE if filter_bytes > Target.CACHED_FILTER_BYTES else Target.CACHE_RATE)
        compute = _cycles(table, x, y, side) if side else conv.best_variant(table.base or table, x, y, g).cycles
        return maximum(compute, fetch) + Target.UNHIDDEN_SHARE * minimum(compute, fetch) + (0 if prepared else fetch)

    return settled(best([(0,), (2,), (4,)], lambda choice: cycles(*choice))[0])


def transposed(g: Geometry) -> Geometry:
    """The convolution of dy that gives dx, where g can take Winograd's form."""
    return g._replace(padding=(2 - g.padding[0], 2 - g.padding[1]))


def _point(table: Table, elements: int) -> int:
    """The elements from one point to the next: an odd number of cache lines."""
    line = LINE // table.itemsize
    return (ceil_div(elements, line) | 1) * line


def _scratch(table: Table, side: int, *elements: int) -> list[int]:
    return [(side + 2) ** 2 * _point(table, each) * table.itemsize for each in elements]


def _tiling(b: Builder, x: Buffer, y: Buffer, g: Geometry, side: int) -> dict[str, Any]:
    (images, channels, height, width), (_, outputs, out_height, out_width) = x.shape, y.shape
    description = window.describe(x.shape, y.shape, g)
    text, *sizes = description["detail"]
    return dict(
        description, detail=(f"{text}, tiles of {side}", *sizes), x=x, images=images, height=height, width=width,
        channels=channels, out_height=out_height, out_width=out_width, columns=outputs, pad_y=g.padding[0],
        pad_x=g.padding[1], x_pixel=window.pixel_stride(x), y_pixel=window.pixel_stride(y), side=side,
        fetch_images=x.nbytes + y.nbytes > b.target.resident_bytes,
    )  # fmt: skip


def _channels(x: Buffer, group: int, count: int) -> Buffer:
    """A group's part of an image, or of a bias."""
    return x.slice(min(len(x.shape) - 1, 1), group * count, count)


def _of_group(make_filter: Callable[[Builder], Buffer], group: int) -> Callable[[Builder], Buffer]:
    return lambda b: make_filter(b).slice(0, group, 1)


def _rounded(
    b: Builder, source: Unchanging | None, floats: Buffer, fill: Callable[[Builder, Buffer], None], balance: np.ndarray,
    columns: int,
) -> Buffer:  # fmt: skip
    """The transformed filter as words, of which each point has a row of scales at its end."""
    (panels, points, filter_point), table, channels = floats.shape, b.table(INT16_WORD), len(balance)
    panel = table.panel(columns)
    words_point = _point(table, (round_up(channels, 2 * table.lanes) // 2 + 1) * panel)

    def fill_words(b: Builder, words: Buffer) -> None:
        fill(b, transformed := b.temp(floats.shape, floats.dtype))
        b.emit(
            "round_points", INT16_WORD, panels * points, transformed.size / table.lanes * Target.COSTLY_CYCLES,
            filter=transformed, balance=b.fixed(balance), words=words, channels=channels, columns=columns, panel=panel,
            points=points, filter_point=filter_point, words_point=words_point,
        )  # fmt: skip

    like = floats._replace(shape=(panels, points, words_point), dtype=INT16_WORD)
    return b.prepared(source, "winograd", like, fill_words)


def forward(
    b: Builder,
    x: Buffer,
    y: Buffer,
    g: Geometry,
    side: int,
    source: Unchanging | None,
    make_filter: Callable[[Builder], Buffer],
    flipped: bool = False,
    balance: np.ndarray | None = None,
    **post: Any,
) -> None:
    """The images' pixels may have gaps between them. Each group is a convolution of its own.

    With a `balance`, as `int8_filter.balance_of` gives it, the products are of int16.
    """
    table = b.table(x.dtype if balance is None else INT16_WORD)
    channels, outputs = x.shape[1] // g.groups, y.shape[1] // g.groups
    if g.groups > 1:
        for group in range(g.groups):
            own: Any = {name: _channels(x, group, outputs) if isinstance(x, Buffer) else x for name, x in post.items()}
            images = _channels(x, group, channels), _channels(y, group, outputs)
            its_source, its_filter = source and source._replace(key=(source.key, group)), _of_group(make_filter, group)
            forward(b, *images, g._replace(groups=1), side, its_source, its_filter, **own)
        return
    points, panel = (side + 2) ** 2, table.panel(outputs)
    panels, filter_point = ceil_div(outputs, panel), _point(table, channels * panel)

    def fill(b: Builder, transformed: Buffer) -> None:
        w, cycles = make_filter(b), transformed.size / table.lanes * Target.TRANSFORM_CYCLES
        block = b.block(channels, cycles / panels)
        b.emit(
            "winograd_filter", x.dtype, panels * ceil_div(channels, block), cycles,
            detail=dimensions(9 * channels, outputs), w=w, filter=transformed, channels=channels, columns=outputs,
            w_channel=w.strides[2], w_column=w.strides[3], flipped=flipped, side=side, panel=panel,
            filter_point=filter_point, channel_block=block,
        )  # fmt: skip

    floats = x._replace(shape=(panels, points, filter_point))
    if balance is None:
        transformed = b.prepared(source, "winograd", floats, fill)
    else:
        post["balance"] = quantisation.in_vectors(b, balance)
        transformed = _rounded(b, source, floats, fill, balance, outputs)
    tiles, cycles = _tiles(y.shape, side), _cycles(table, x.shape, y.shape, side)
    in_tile = round_up(channels, table.lanes)
    goal, strip = b.task_goal(cycles), table.tile_rows[panel // table.lanes - 1]
    # Each block reads the whole filter, so a large filter wants large blocks, and is split among the threads.
    streamed, tile_bytes = transformed.nbytes > b.target.resident_bytes, points * (in_tile + panel) * table.itemsize
    most_tiles = max(b.target.tiles_bytes // tile_bytes // strip, 1) * strip
    if streamed:
        most_tiles = max(Target.FEWEST_STRIPS * strip, b.target.streamed_tiles_bytes // tile_bytes)
    panel_parts = select(transformed.size > 2 * x.size, minimum(panels, b.threads), 1)
    blocks = round_up(ceil_div(tiles, most_tiles), ceil_div(minimum(goal, b.threads), panel_parts))
    tile_block, panel_block = ceil_div(tiles, blocks), even_block(panels, ceil_div(panels, panel_parts))
    tables = [CORNER_BYTES * tile_block, 8 * tile_block, 8 * tile_block, 8 * in_tile]
    scales = [] if balance is None else [SAMPLE_SCALE.itemsize * points * tile_block]
    b.emit(
        "winograd", table.word, ceil_div(tiles, tile_block) * ceil_div(panels, panel_block), cycles,
        scratch=tables + _scratch(table, side, tile_block * in_tile, tile_block * panel) + scales,
        filter=transformed, filter_point=transformed.shape[2], fetch_filter=streamed, y=y,
        panel=panel, panel_block=panel_block, tile_block=tile_block, **_tiling(b, x, y, g, side), **post,
    )  # fmt: skip


def filter_grad(b: Builder, x: Buffer, dy: Buffer, dw: Buffer, g: Geometry, side: int) -> None:
    table, channels, outputs = b.table(x.dtype), x.shape[1], dy.shape[1]
    tiles, cycles, panel = _tiles(dy.shape, side), _cycles(table, x.shape, dy.shape, side), table.panel(outputs)
    tile_block = even_block(tiles, Target.GRAD_BLOCK_TILES)
    splits = b.split_count(ceil_div(tiles, tile_block), cycles, dw.nbytes)
    panel_block = even_block(ceil_div(outputs, panel), Target.GRAD_CHANNELS // panel)
    most_tasks = splits * ceil_div(outputs, panel_block * panel) * ceil_div(channels, table.lanes)
    is_short = most_tasks < minimum(b.task_goal(cycles), b.threads)  # then tasks take half as many columns
    panel = select(is_short & (panel_block == 1), round_up(panel // 2, table.lanes), panel)
    panel_block = select(is_short, ceil_div(panel_block, 2), panel_block)
    others = splits * ceil_div(outputs, panel_block * panel)
    for_threads = ceil_div(channels, ceil_div(minimum(b.task_goal(cycles), b.threads), others))
    channel_block = even_block(channels, minimum(Target.GRAD_CHANNELS, for_threads), table.lanes)
    tasks = others * ceil_div(channels, channel_block)
    partials = b.temp((splits, dw.size), x.dtype)
    tables = [CORNER_BYTES * tile_block, 8 * channel_block, 8 * channel_block, 8 * tile_block]
    staged = tile_block * channel_block, tile_block * panel, channel_block * panel_block * panel
    b.emit(
        "winograd_filter_grad", x.dtype, tasks, cycles, scratch=tables + _scratch(table, side, *staged),
        dy=dy, partials=partials, splits=splits, channel_block=channel_block,
        panel=panel, panel_block=panel_block, tile_block=tile_block, **_tiling(b, x, dy, g, side),
    )  # fmt: skip
    conv.join_splits(b, partials, dw)
