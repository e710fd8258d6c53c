"""Lowers direct convolutions and their filters' gradients.

Images are channels-last, and filters (groups, taps, channels, columns).
"""

from collections.abc import Callable, Sequence
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from fastops._plan import gemm, moves, reduce, sparse, window
from fastops._plan.buffer import SAMPLE_SCALE, Buffer
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.forms import INT8_WORD
from fastops._plan.registry import Table
from fastops._plan.repeats import repeatable
from fastops._plan.target import Target
from fastops._plan.window import Blocks, Geometry
from fastops._support.arrays import Shape
from fastops._support.symbolic import (
    cached,
    ceil_div,
    clipped,
    even_block,
    maximum,
    minimum,
    round_up,
    select,
)

DEPTHWISE_RUN, SPREAD_VECTORS = 16, 4  # as in fastops/kernels/depthwise.c
LARGEST_SPREAD = 1 << 24  # channels; their numbers are stored as floats


def as_filter(weight: Buffer, groups: int) -> Buffer:
    """Dense (outputs, channels of a group, taps_y, taps_x) in the filter's axis order."""
    outputs, channels, *taps = weight.shape
    return weight.reshape(groups, outputs // groups, channels, prod(taps)).transpose(0, 3, 2, 1)


class Variant(NamedTuple):
    """The kernel, and how it fills its lanes."""

    cycles: float
    depthwise: bool  # vectors run across the groups
    panel: int  # lanes; a depthwise filter is one panel
    paired: bool = False  # input channels are read in pairs; see fastops/kernels/tile.h


def variants(table: Table, channels: int, outputs: int, groups: int, pixels: int, visits: int) -> list[Variant]:
    """Each way to make so many output pixels, with its cycles for that alone."""
    inputs, columns, found = channels // groups, outputs // groups, []
    multiplied = groups > 1 and min(inputs, columns) == 1 and columns < table.lanes
    store = Target.GROUP_STORE_CYCLES if multiplied else Target.STORE_CYCLES
    for paired in (False, True)[: 1 + (table.takes_pairs and inputs % 2 == 0)]:
        vectors = ceil_div(columns << paired, table.lanes)
        step = Target.NARROW_STEP_CYCLES if vectors == 1 else Target.STEP_CYCLES
        cycles = groups * vectors * (visits * (inputs >> paired) * step + pixels * store)
        found.append(Variant(cycles / Target.PAIRING_GAIN**paired, False, table.panel(columns << paired), paired))
    if groups > 1 and channels < LARGEST_SPREAD:
        each = visits * inputs * Target.DEPTHWISE_STEP_CYCLES + pixels * Target.STORE_CYCLES
        found.append(Variant(ceil_div(outputs, table.lanes) * each, True, round_up(outputs, table.lanes)))
    return found


def cheapest(found: Sequence[Variant]) -> Variant:
    return min(sorted(found, key=lambda variant: variant[1:]), key=lambda variant: variant.cycles)


def spreading_cycles(table: Table, x: Shape, y: Shape, g: Geometry) -> float:
    """What the depthwise form pays first, unless each output has the input of its own number."""
    if not _spreads(x, y, g):
        return 0
    blocks = _cut(table, x, y, g, True, Target.BLOCK_PIXELS)
    picks = x[1] // g.groups * ceil_div(y[1], table.lanes) * ceil_div(x[1], y[1])
    return blocks.number * prod(blocks.box) * picks * Target.SPREAD_CYCLES


@cached
def best_variant(table: Table, x: Shape, y: Shape, g: Geometry) -> Variant:
    found = variants(table, x[1], y[1], g.groups, y[0] * y[2] * y[3], window.visits(x, y, g))
    if found[-1].depthwise:
        found[-1] = found[-1]._replace(cycles=found[-1].cycles + spreading_cycles(table, x, y, g))
    return cheapest(found)


def _spreads(x: Shape, y: Shape, g: Geometry) -> bool:
    return not g.groups == x[1] == y[1]


def _spread_lanes(table: Table, outputs: int) -> int:
    return min(round_up(outputs, table.lanes), SPREAD_VECTORS * table.lanes)


def _cut(table: Table, x: Shape, y: Shape, g: Geometry, depthwise: bool, most_pixels: int) -> Blocks:
    spreads = depthwise and _spreads(x, y, g)
    pixel = x[1] // g.groups * _spread_lanes(table, y[1]) if spreads else x[1]
    return window.cut(x, y, g, pixel * table.itemsize, most_pixels, spreads)


def _window(blocks: Blocks, x: Buffer, y: Buffer) -> dict[str, Any]:
    return dict(blocks.arguments, x=x, out_image=y.strides[0], out_row=y.strides[2], out_pixel=window.pixel_stride(y))


def _in_steps(table: Table, x: Buffer, y: Buffer, g: Geometry, axis: int) -> dict[str, Any]:
    """The description for readers, who count numbers along this axis of x, and not words."""
    return window.describe((*x.shape[:axis], x.shape[axis] * table.word_steps, *x.shape[axis + 1 :]), y.shape, g)


def _depthwise_arguments(b: Builder, blocks: Blocks, x: Buffer, y: Buffer, g: Geometry) -> dict[str, Any]:
    table, inputs, outputs = b.table(x.dtype), x.shape[1] // g.groups, y.shape[1]
    steps = prod(g.taps) * inputs
    scratch = [*blocks.scratch(steps), 8 * steps, 8 * steps]
    arguments = dict(_window(blocks, x, y), outputs=outputs, scratch=scratch)
    if _spreads(x.shape, y.shape, g):
        groups = np.minimum(np.arange(round_up(outputs, table.lanes)) // (outputs // g.groups), g.groups - 1)
        arguments.update(sources=b.fixed((groups * inputs).astype(x.dtype)))
        arguments.update(box_height=blocks.box[1], box_width=blocks.box[2])
        scratch.append(prod(blocks.box) * inputs * _spread_lanes(table, outputs) * table.itemsize)
    return arguments


def pack(
    b: Builder,
    variant: Variant,
    source: Unchanging | None,
    like: Buffer,
    make_filter: Callable[[Builder], Buffer],
    places: Sequence[int] | None = None,
) -> Buffer:
    """The filter as the form's kernel reads it: (panels, steps, panel)."""
    if not variant.depthwise:
        return gemm.pack_filter(b, source, like, make_filter, variant.panel, variant.paired, places)
    groups, taps, channels, columns = like.shape
    like = like._replace(shape=(1, taps, channels, groups * columns))
    return gemm.pack_filter(
        b, source, like, lambda b: moves.reshape(b, make_filter(b).transpose(1, 2, 0, 3), *like.shape), variant.panel,
        places=places,
    )  # fmt: skip


def _chain(steps: int) -> int:
    """The steps that are summed in registers. The chains' results are added in one more, which must be no longer."""
    return even_block(steps, max(Target.CHAIN_STEPS, isqrt(steps)))


def _chain_box(taps: Shape, each: int) -> dict[str, int]:
    """About such a chain, as whole rows of taps, or whole taps, or some of the steps that `each` tap has."""
    most = max(Target.CHAIN_STEPS, isqrt(prod(taps) * each))
    chain_y, chain_x = even_block(taps[0], most // (taps[1] * each)), even_block(taps[1], most // each)
    return dict(chain_y=chain_y, chain_x=chain_x, chain_steps=even_block(each, most))


def _has_short_rows(x: Shape, y: Shape, g: Geometry) -> bool:
    """Whether fastops/kernels/depthwise_rows.h takes it. That sums all taps in one chain."""
    short = (g.taps[1], g.dilation[1]) == (3, 1) and g.stride[1] <= 2 and prod(g.taps) <= Target.CHAIN_STEPS
    return short and not _spreads(x, y, g)


def _skips(table: Table, variant: Variant, x: Buffer, y: Buffer, g: Geometry) -> bool:
    """Whether its tasks may skip the zeros of x."""
    return g.groups == 1 and not variant.paired and sparse.suits(table, variant.panel, x.shape[1], y.shape[1])


@repeatable
def convolve(b: Builder, variant: Variant, x: Buffer, packed: Buffer, y: Buffer, g: Geometry, **post: Any) -> None:
    """y = the epilogue of the convolution. y's pixels may have gaps between them, and the padding may be negative."""
    table, resident, pixels = b.table(x.dtype), b.target.resident_bytes, y.size // y.shape[1]
    post.update(filter=packed, y=y)
    if variant.depthwise and _has_short_rows(x.shape, y.shape, g):
        # It waits for memory, so a thread is best left with the rows that it wrote: one image gives no spare tasks.
        tasks = minimum(b.task_goal(variant.cycles), maximum(b.threads, y.shape[0]))
        blocks = window.cut(x.shape, y.shape, g, 0, even_block(pixels, ceil_div(pixels, tasks), y.shape[3]), False)
        b.emit("depthwise", x.dtype, blocks.number, variant.cycles, by_rows=True, **_window(blocks, x, y), **post)
        return
    fetch_x = x.nbytes > resident
    if variant.depthwise:
        blocks = _cut(table, x.shape, y.shape, g, True, minimum(Target.BLOCK_PIXELS, b.block(pixels, variant.cycles)))
        arguments = dict(_depthwise_arguments(b, blocks, x, y, g), fetch_x=fetch_x)
        b.emit(
            "depthwise",
            x.dtype,
            blocks.number,
            variant.cycles,
            chain_steps=_chain(packed.shape[1]),
            **arguments,
            **post,
        )
        return
    (panels, steps, _), goal = packed.shape, b.task_goal(variant.cycles)
    skips = _skips(table, variant, x, y, g)
    fetch_filter, pixel_bytes = packed.nbytes > resident // 2, x.shape[1] * table.itemsize
    if skips and fetch_filter:  # sparse tiles are soon through a filter, and then wait for the next, or for their lists
        goal, pixel_bytes = minimum(goal, b.threads), min(pixel_bytes, Target.SPARSE_PIXEL_BYTES)
    # Threads split the larger of the images and the filter, so that each touches only its part of that one.
    panel_parts = select(packed.size > x.size + y.size, minimum(panels, goal), 1)
    most_pixels = clipped(ceil_div(pixels * panel_parts, goal), Target.FEWEST_PIXELS, Target.BLOCK_PIXELS)
    blocks = window.cut(x.shape, y.shape, g, pixel_bytes, most_pixels, False)
    panel_block = even_block(panels, ceil_div(panels, ceil_div(goal, blocks.number)))
    # Short sums are soon done, so the output is better written a pixel at a time than a panel at a time.
    together = 1 if variant.paired or g.groups > 1 else max(b.target.l1_bytes // (packed.nbytes // panels), 1)
    # The CPU fetches ahead by itself where x and y are each passed once, from end to end.
    streams = g.taps == g.stride == (1, 1) and together >= panels
    scratch, chain = blocks.scratch(steps), _chain_box(g.taps, steps // prod(g.taps))
    if x.dtype == INT8_WORD:  # exact sums stay whole
        chain = dict(chain_y=g.taps[0], chain_x=g.taps[1], chain_steps=x.shape[1], sums_tap=panels * variant.panel)
        scratch += [4 * chain["sums_tap"], SAMPLE_SCALE.itemsize * blocks.pixels]
    if skips:
        scratch.append(sparse.room(table, blocks.pixels, prod(chain.values())))
    b.emit(
        "conv", x.dtype, blocks.number * ceil_div(panels, panel_block), variant.cycles, scratch=scratch,
        columns=y.shape[1] // g.groups, panel=variant.panel, paired=variant.paired, panel_block=panel_block,
        filter_panel=packed.strides[0], fetch_filter=fetch_filter, together=together,
        by_pixels=panel_parts == 1, fetch_x=not streams and fetch_x, fetch_y=not streams, **chain,
        **sparse.allowed(b.target, table, skips), **_window(blocks, x, y) | _in_steps(table, x, y, g, 1), **post,
    )  # fmt: skip


def forward(
    b: Builder,
    x: Buffer,
    y: Buffer,
    g: Geometry,
    source: Unchanging | None,
    make_filter: Callable[[Builder], Buffer],
    **post: Any,
) -> None:
    if y.size:
        variant = best_variant(b.table(x.dtype), x.shape, y.shape, g)
        like = x._replace(shape=(g.groups, prod(g.taps), x.shape[1] // g.groups, y.shape[1] // g.groups))
        packed = pack(b, variant, source, like, make_filter)
        if _skips(b.table(x.dtype), variant, x, y, g):
            post["b_is_finite"] = sparse.is_finite(b.table(x.dtype), source, packed, y.shape[1])
        convolve(b, variant, x, packed, y, g, **post)


def _suits_taps(blocks: Blocks, x: Shape, g: Geometry, paired: bool) -> bool:
    """Whether the filter's gradient is best summed by taps, not by parts; see fastops/kernels/conv_grad.c."""
    near = (g.padding[0] <= x[2]) & (g.padding[1] <= x[3])  # addresses are counted from the padding's corner
    short_parts = blocks.parts > maximum(blocks.pixels // Target.LONG_PART, 1)
    return near & short_parts & (x[1] // g.groups >> paired >= Target.FEWEST_TAP_STEPS)


@repeatable
def filter_grad(b: Builder, x: Buffer, dy: Buffer, dw: Buffer, g: Geometry) -> None:
    table, outputs = b.table(x.dtype), dy.shape[1]
    variant, columns = best_variant(table, x.shape, dy.shape, g), outputs // g.groups
    cycles, depthwise, panel, paired = variant
    blocks = _cut(table, x.shape, dy.shape, g, depthwise, Target.GRAD_BLOCK_PIXELS)
    if (by_taps := not depthwise and _suits_taps(blocks, x.shape, g, paired)) is not False:
        pixel_bytes = select(by_taps, minimum(x.shape[1], Target.TAP_CHANNELS), x.shape[1]) * table.itemsize
        blocks = window.cut(x.shape, dy.shape, g, pixel_bytes, Target.GRAD_BLOCK_PIXELS, False)
    # To a partial sum, in one block.
    additions = select(by_taps, 1, blocks.parts + blocks.pixels // DEPTHWISE_RUN * depthwise)
    splits = b.split_count(blocks.number, cycles, dw.nbytes, 1 / maximum(additions, 1))
    partials = b.temp((splits, dw.size), dw.dtype)
    arguments = dict(dy=dy, partials=partials, splits=splits, fetch_x=x.nbytes + dy.nbytes > b.target.resident_bytes)
    if depthwise:
        parts = select(splits < b.threads, ceil_div(b.task_goal(cycles), maximum(splits, 1)), 1)
        block = even_block(outputs, ceil_div(outputs, parts), _spread_lanes(table, outputs))
        b.emit(
            "depthwise_filter_grad", x.dtype, splits * ceil_div(outputs, block), cycles, channel_block=block,
            **_depthwise_arguments(b, blocks, x, dy, g), **arguments,
        )  # fmt: skip
    elif splits:
        steps, panels = dw.size // outputs >> paired, g.groups * ceil_div(columns << paired, panel)
        # Enough tasks for the threads, each with a part of the gradient that stays in L2 through its split.
        parts = maximum(ceil_div(b.task_goal(cycles), splits), ceil_div(dw.nbytes, b.target.gradient_bytes))
        skips = _skips(table, variant, x, dy, g)
        panel_block = even_block(panels, maximum(ceil_div(panels, parts), Target.SPARSE_PANELS if skips else 1))
        step_parts = ceil_div(parts, ceil_div(panels, panel_block))
        step_block = even_block(steps, maximum(ceil_div(steps, step_parts), Target.FEWEST_PIXELS))
        reused = not table.wide_lanes and outputs > panel and step_block >= Target.MANY_ROWS
        packs = paired or columns % table.lanes != 0 or outputs * table.itemsize > Target.NARROW_ROW_BYTES or reused
        scratch = [*blocks.scratch(steps), 8 * step_block, 8 * step_block, blocks.pixels * panel * table.itemsize]
        if skips:
            scratch.append(sparse.room(table, step_block, blocks.pixels))
        b.emit(
            "conv_filter_grad", x.dtype, splits * ceil_div(panels, panel_block) * ceil_div(steps, step_block), cycles,
            scratch=scratch, **sparse.allowed(b.target, table, skips),
            columns=columns, panel=panel, paired=paired, panel_block=panel_block, step_block=step_block, pack_dy=packs,
            by_taps=by_taps, **_window(blocks, x, dy) | _in_steps(table, x, dy, g, 0), **arguments,
        )  # fmt: skip
    join_splits(b, partials, dw, paired)


def join_splits(b: Builder, partials: Buffer, dw: Buffer, paired: bool = False) -> None:
    """dw = the sum of splits of (taps, channels, outputs). With pairs, a step's two channels are a last axis."""
    outputs, channels, *taps = dw.shape
    inputs = channels >> paired, 1 << paired
    for is_single in b.cases(partials.shape[0] == 1):
        total = partials._replace(shape=(dw.size,), strides=(1,)) if is_single else b.temp((dw.size,), dw.dtype)
        if not is_single:
            reduce.sum_rows(b, partials, total)
        total = total.reshape(prod(taps), inputs[0], outputs, inputs[1]).transpose(2, 1, 3, 0)
        moves.copy(b, total, dw.reshape(outputs, *inputs, prod(taps)))
