"""Lowers direct convolutions. Images are channels-last and filters (groups, taps_y, taps_x, channels, columns)."""

from collections.abc import Callable
from functools import lru_cache
from math import gcd, isqrt, prod
from typing import Any, NamedTuple

from fastops._plan import gemm, moves, reduce
from fastops._plan.buffer import Buffer, Shape, ceil_div, even_block, round_up
from fastops._plan.builder import Builder, Unchanging
from fastops._plan.registry import Table
from fastops._plan.target import Target

Pair = tuple[int, int]

DEPTHWISE_RUN = 16  # as in fastops/kernels/depthwise.c


class Geometry(NamedTuple):
    taps: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def reach(self, axis: int, outputs: int) -> int:
        """The inputs that so many neighbouring outputs span."""
        return (outputs - 1) * self.stride[axis] + (self.taps[axis] - 1) * self.dilation[axis] + 1

    def is_depthwise(self, channels: int, outputs: int) -> bool:
        return self.groups == channels == outputs and channels > 1


def as_filter(weight: Buffer, groups: int) -> Buffer:
    """(outputs, channels of a group, taps_y, taps_x) in the filter's axis order."""
    return weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]).transpose(0, 3, 4, 2, 1)


class _Blocks(NamedTuple):
    number: int
    pixels: int  # at most, in one block
    scratch: list[int]
    arguments: dict[str, Any]  # the kernels' `window`


def _cut_pixels(x: Buffer, y: Buffer, g: Geometry, most_pixels: int) -> _Blocks:
    """Cuts y into blocks of whole images, or of whole rows, or of parts of a row."""
    number, pixels, scratch, arguments = _blocks(x.shape, y.shape, y.strides, x.dtype.itemsize, g, most_pixels)
    return _Blocks(number, pixels, scratch, dict(arguments, x=x))


@lru_cache(256)  # a network repeats its layers
def _blocks(x: Shape, y: Shape, y_strides: Shape, size: int, g: Geometry, most_pixels: int) -> _Blocks:
    (images, channels, height, width), (out_height, out_width) = x, y[2:]
    staged = any(g.padding[a] or g.reach(a, y[2 + a]) > x[2 + a] for a in (0, 1))
    # Pixels a multiple of 1 KiB apart would fall into very few sets of the cache.
    pixel = channels + (64 // size if staged and channels * size % 1024 == 0 else 0)
    block = [1, 1, 1]

    def stage_bytes() -> int:
        return block[0] * g.reach(0, block[1]) * g.reach(1, block[2]) * pixel * size

    for axis, total in (2, out_width), (1, out_height), (0, images):
        first = stage_bytes()
        block[axis] = 2
        fitting = 1 + (Target.BLOCK_BYTES - first) // (stage_bytes() - first)
        block[axis] = 1
        # Enough pixels to fill some tiles, whatever they take.
        block[axis] = even_block(total, min(max(fitting, ceil_div(24, prod(block))), most_pixels // prod(block)))
        if block[axis] < total:
            break
    if 1 < block[0] < images:  # few blocks divide evenly among threads and slabs only if they are a power of two
        block[0] = ceil_div(images, 1 << (ceil_div(images, block[0]) - 1).bit_length())
    count = prod(ceil_div(total, part) for total, part in zip((images, out_height, out_width), block))
    depth = prod(g.taps) * channels // g.groups
    arguments = dict(
        images=images, height=height, width=width, channels=channels, groups=g.groups,
        out_height=out_height, out_width=out_width,
        out_image=y_strides[0], out_row=y_strides[2], out_pixel=y_strides[3],
        block_images=block[0], block_height=block[1], block_width=block[2], staged_pixel=pixel * staged,
        detail=f"{images}x{channels}x{height}x{width} to {y[1]}, {g.taps[0]}x{g.taps[1]}",
        flops=2 * prod(y) * depth,
    )  # fmt: skip
    for name, pair in ("taps", g.taps), ("stride", g.stride), ("dilation", g.dilation), ("pad", g.padding):
        arguments[f"{name}_y"], arguments[f"{name}_x"] = pair
    return _Blocks(count, prod(block), [8 * prod(block), 8 * prod(block), 8 * depth, stage_bytes() * staged], arguments)


@lru_cache(256)
def _choose_panels(table: Table, x: Shape, y: Shape, g: Geometry) -> tuple[int, bool, float]:
    """A panel's lanes, whether input channels are read in pairs (fastops/kernels/tile.h), and the cycles of it all."""
    channels, columns = x[1] // g.groups, y[1] // g.groups

    def cycles(paired: bool) -> float:
        vectors, steps = ceil_div(columns << paired, table.lanes), prod(g.taps) * channels >> paired
        return prod(y) / columns * vectors * (steps * (0.7 if vectors == 1 else 0.5) + 4)

    paired = table.wide_lanes and channels % 2 == 0 and cycles(True) < Target.PAIRING_GAIN * cycles(False)
    return table.panel(columns << paired), paired, cycles(paired)


def _chain(steps: int) -> int:
    """The steps that are summed in registers. The chains' results are added in one more, which must be no longer."""
    return even_block(steps, max(Target.CHAIN_STEPS, isqrt(steps)))


def forward(
    b: Builder,
    x: Buffer,
    y: Buffer,
    g: Geometry,
    source: Unchanging | None,
    make_filter: Callable[[Builder], Buffer],
    **post: Any,
) -> None:
    """y = the epilogue of the convolution. y's pixels may have gaps between them, and the padding may be negative."""
    if y.size == 0:
        return
    table, channels, outputs = b.table(x.dtype), x.shape[1], y.shape[1]
    pixels, depth = y.size // outputs, prod(g.taps) * channels // g.groups
    if g.is_depthwise(channels, outputs):
        like = x._replace(shape=(1, *g.taps, 1, channels))
        row = round_up(channels, table.lanes)
        packed = gemm.pack_filter(b, source, like, lambda b: make_filter(b).transpose(4, 1, 2, 3, 0), row)
        cycles = pixels * row / table.lanes * (depth + 4)
        blocks = _cut_pixels(x, y, g, min(Target.BLOCK_PIXELS, b.block(pixels, cycles)))
        arguments = dict(blocks.arguments, filter=packed, y=y, k_block=_chain(depth), **post)
        b.emit("depthwise", x.dtype, blocks.number, cycles, scratch=blocks.scratch, **arguments)
        return

    columns = outputs // g.groups
    panel, paired, cycles = _choose_panels(table, x.shape, y.shape, g)
    like = x._replace(shape=(g.groups, *g.taps, channels // g.groups, columns))
    packed = gemm.pack_filter(b, source, like, make_filter, panel, paired)
    panels, goal = packed.shape[0], b.task_goal(cycles)
    # Tasks split the larger of the input and the filter, so that each reads only its part of that one.
    panel_parts = min(panels, goal) if packed.size > x.size else 1
    most_pixels = min(Target.BLOCK_PIXELS, max(ceil_div(pixels * panel_parts, goal), 24))
    blocks = _cut_pixels(x, y, g, most_pixels)
    panel_block = even_block(panels, ceil_div(panels, ceil_div(goal, blocks.number)))
    k_block = _chain(packed.shape[1])
    b.emit(
        "conv", x.dtype, blocks.number * ceil_div(panels, panel_block), cycles, scratch=blocks.scratch,
        filter=packed, y=y, columns=columns, panel=panel, paired=paired, panel_block=panel_block, k_block=k_block,
        fetch_x=x.nbytes > b.target.resident_bytes,
        fetch_filter=packed.nbytes > b.target.resident_bytes // 2, **blocks.arguments, **post,
    )  # fmt: skip


class _Phase(NamedTuple):
    """Along one axis, the inputs `first + i * stride` and the taps that reach them, last tap first."""

    first: int
    inputs: int
    last_tap: int
    taps: int
    tap_step: int
    padding: int
    dilation: int


@lru_cache(256)
def _phases(g: Geometry, axis: int, size: int) -> list[_Phase]:
    """Only those that a tap reaches."""
    stride, padding, dilation = g.stride[axis], g.padding[axis], g.dilation[axis]
    common, phases = gcd(stride, dilation), []
    for lowest in range(min(stride // common, g.taps[axis])):
        first, taps = (lowest * dilation - padding) % stride, range(lowest, g.taps[axis], stride // common)
        if first < size:
            inputs, before = ceil_div(size - first, stride), (taps[-1] * dilation - first - padding) // stride
            phases.append(_Phase(first, inputs, taps[-1], len(taps), taps.step, before, dilation // common))
    return phases


def input_grad(b: Builder, dy: Buffer, weight: Buffer, dx: Buffer, g: Geometry, **post: Any) -> None:
    """Each of the stride's phases of dx is a convolution of dy, at stride 1, with some of the taps flipped."""
    flipped = as_filter(weight, g.groups).transpose(0, 1, 2, 4, 3)
    phases = [_phases(g, axis, size) for axis, size in enumerate(dx.shape[2:])]
    if tuple(sum(phase.inputs for phase in axis) for axis in phases) != dx.shape[2:]:
        moves.combine(b, None, dx, **post)  # for the pixels that no tap reaches
    for down in phases[0]:
        for across in phases[1]:
            taps, part = flipped, dict(post, y=dx)
            for axis, phase in enumerate((down, across)):
                taps = taps.slice(1 + axis, phase.last_tap, phase.taps, -phase.tap_step)
                for name, whole in part.items():
                    if isinstance(whole, Buffer):
                        part[name] = whole.slice(2 + axis, phase.first, phase.inputs, g.stride[axis])
            padding, dilation = (down.padding, across.padding), (down.dilation, across.dilation)
            geometry = Geometry((down.taps, across.taps), (1, 1), padding, dilation, g.groups)
            forward(b, dy, part.pop("y"), geometry, None, lambda _, taps=taps: taps, **part)  # type: ignore[misc]


def filter_grad(b: Builder, x: Buffer, dy: Buffer, dw: Buffer, g: Geometry) -> None:
    table, channels, outputs = b.table(x.dtype), x.shape[1], dy.shape[1]
    depthwise, columns = g.is_depthwise(channels, outputs), outputs // g.groups
    panel, paired, cycles = _choose_panels(table, x.shape, dy.shape, g)
    if depthwise:
        cycles = dy.size / outputs * ceil_div(outputs, table.lanes) * (prod(g.taps) + 4)
    blocks = _cut_pixels(x, dy, g, Target.GRAD_BLOCK_PIXELS)
    run = 1 / ceil_div(blocks.pixels, DEPTHWISE_RUN) if depthwise else 1  # in blocks
    slabs = b.slab_count(blocks.number, cycles, dw.nbytes, run)
    partials = b.temp((slabs, dw.size), x.dtype)
    arguments = dict(blocks.arguments, dy=dy, partials=partials, slabs=slabs)
    if depthwise:
        b.emit("depthwise_filter_grad", x.dtype, slabs, cycles, scratch=blocks.scratch, **arguments)
    elif slabs:
        steps, panels = dw.size // outputs >> paired, g.groups * ceil_div(columns << paired, panel)
        # Enough tasks for the threads, each with a part of the gradient that stays in L2 through its slab.
        parts = max(ceil_div(b.task_goal(cycles), slabs), ceil_div(dw.nbytes, b.target.gradient_bytes))
        panel_block = even_block(panels, ceil_div(panels, parts))
        step_block = even_block(steps, max(ceil_div(steps, ceil_div(parts, ceil_div(panels, panel_block))), 24))
        reused = not table.wide_lanes and outputs > panel and step_block >= Target.MANY_ROWS
        pack = paired or columns % table.lanes != 0 or outputs * table.itemsize > 512 or reused
        b.emit(
            "conv_filter_grad", x.dtype, slabs * ceil_div(panels, panel_block) * ceil_div(steps, step_block), cycles,
            scratch=[*blocks.scratch, 8 * step_block, blocks.pixels * panel * table.itemsize * pack],
            columns=columns, panel=panel, paired=paired, panel_block=panel_block, step_block=step_block, pack_dy=pack,
            fetch_x=x.nbytes + dy.nbytes > b.target.resident_bytes, **arguments,
        )  # fmt: skip
    total = partials
    if slabs != 1:
        total = b.temp((dw.size,), x.dtype)
        reduce.sum_rows(b, partials, total)
    inputs = channels // g.groups >> paired, 1 << paired
    total = total.reshape(*g.taps, inputs[0], outputs, inputs[1]).transpose(3, 2, 4, 0, 1)
    moves.copy(b, total, dw.reshape(outputs, *inputs, *g.taps))
