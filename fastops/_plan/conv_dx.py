"""Lowers the gradient for a convolution's input, in the fastest of three forms.

By phases: each of the stride's phases of dx is a convolution of dy, at stride 1, with some of the taps flipped.
Folded: a matrix product makes each output pixel's shares for all inputs under it, and each input gathers its own.
That fills the lanes with taps, so it suits few input channels, large kernels and large strides.
Widened: where a group has one input channel, each output gets a copy of it. Their dx is depthwise, and they are added.
"""

from itertools import pairwise, product
from math import gcd, inf, prod
from typing import Any, NamedTuple

from fastops._plan import conv, gemm, moves, reduce, window
from fastops._plan.buffer import CHANNELS_LAST, Buffer
from fastops._plan.builder import Builder
from fastops._plan.pipeline import dimensions
from fastops._plan.registry import Table
from fastops._plan.repeats import repeatable
from fastops._plan.target import Target
from fastops._plan.window import Geometry
from fastops._support.arrays import INT64, Shape
from fastops._support.symbolic import cached, ceil_div, maximum, minimum, settled


class _Phase(NamedTuple):
    """Along one axis, the inputs `first + i * stride` and the taps that reach them, last tap first."""

    first: int
    inputs: int
    taps: range
    padding: int
    dilation: int


@cached
def _phases(g: Geometry, axis: int, size: int) -> list[_Phase]:
    """The phases of the stride that some tap reaches."""
    stride, padding, dilation = g.stride[axis], g.padding[axis], g.dilation[axis]
    common, phases = gcd(stride, dilation), []
    for lowest in range(min(stride // common, g.taps[axis])):
        first, taps = (lowest * dilation - padding) % stride, range(lowest, g.taps[axis], stride // common)
        if first < size:
            inputs, before = ceil_div(size - first, stride), (taps[-1] * dilation - first - padding) // stride
            phases.append(_Phase(first, inputs, taps[::-1], before, dilation // common))
    return phases


def _phase_geometry(down: _Phase, across: _Phase, groups: int) -> Geometry:
    taps, dilation = (len(down.taps), len(across.taps)), (down.dilation, across.dilation)
    return Geometry(taps, (1, 1), (down.padding, across.padding), dilation, groups)


@cached
def phase_variant(table: Table, x: Shape, y: Shape, g: Geometry) -> conv.Variant:
    """The one that all phases take, with the cycles of them all."""
    (down, across), pixels = (_phases(g, axis, x[2 + axis]) for axis in (0, 1)), x[0] * x[2] * x[3]
    found, count = conv.variants(table, y[1], x[1], g.groups, pixels, window.visits(x, y, g)), len(down) * len(across)
    if not count:
        return found[0]
    first, part = _phase_geometry(down[0], across[0], g.groups), (*x[:2], down[0].inputs, across[0].inputs)
    if found[-1].depthwise:
        spreading = count * conv.spreading_cycles(table, y, part, first)
        found[-1] = found[-1]._replace(cycles=found[-1].cycles + spreading)
    # Under a kernel about as large as dy, few pixels have the same taps, and those make low tiles.
    down_parts, across_parts = (first.stretches(axis, y[2 + axis], part[2 + axis]) for axis in (0, 1))
    blocks = ceil_div(pixels, count * Target.BLOCK_PIXELS)
    parts = count * across_parts * (down_parts * minimum(blocks, x[0]) + maximum(blocks - x[0], 0))
    variant = conv.cheapest(found)
    starting = count * Target.TASK_CYCLES + parts * Target.PART_CYCLES
    return variant._replace(cycles=variant.cycles * maximum(1, Target.LOWEST_TILE * parts / pixels) + starting)


def _tiles_exactly(x: Shape, y: Shape, g: Geometry) -> bool:
    """Whether each input lies under exactly one tap of one output, so that its share only has to be moved."""
    for size, outputs, taps, stride, dilation in zip(x[2:], y[2:], g.taps, g.stride, g.dilation):
        if size != outputs * taps or (outputs > 1 and stride != taps) or (taps > 1 and dilation != 1):
            return False
    return g.groups == 1 and not any(g.padding)


def _folded_cycles(table: Table, x: Shape, y: Shape, g: Geometry) -> float:
    channels, outputs, taps = x[1] // g.groups, y[1] // g.groups, prod(g.taps)
    if taps == 1 or y[2] * y[3] * taps * x[1] * table.itemsize > Target.LARGEST_SHARES_BYTES:
        return inf
    rows, vectors = y[0] * y[2] * y[3], ceil_div(channels, table.lanes)
    shares = (
        gemm.tile_cycles(table, rows, taps * channels, outputs)
        + rows * taps * channels / table.lanes * Target.PASS_CYCLES
    )
    gathering = window.visits(x, y, g) * Target.SHARE_CYCLES + x[0] * x[2] * x[3] * Target.FOLD_CYCLES
    if _tiles_exactly(x, y, g):
        gathering = minimum(
            gathering, prod(x) / min(g.taps[1] * channels, table.lanes) * Target.TRANSPOSE_CYCLES / vectors
        )
    # The phases transpose the whole filter. This form transposes the shares instead, where those are fewer.
    spared = maximum(outputs - rows, 0) * taps * channels / table.lanes * Target.FAR_TRANSPOSE_CYCLES
    return g.groups * (shares + vectors * gathering - spared)


def _widened_cycles(table: Table, x: Shape, y: Shape, g: Geometry) -> float:
    wide = (x[0], y[1], *x[2:])
    if not g.groups == x[1] < y[1] or prod(wide[1:]) * table.itemsize > Target.LARGEST_SHARES_BYTES:
        return inf
    adding = prod(x) * Target.SHORT_ROW_CYCLES + prod(wide) / table.lanes * Target.PASS_CYCLES
    return phase_variant(table, wide, y, g._replace(groups=y[1])).cycles + adding


@repeatable
def input_grad(b: Builder, dy: Buffer, weight: Buffer, dx: Buffer, g: Geometry, **post: Any) -> None:
    if dx.size:
        sizes = b.table(dy.dtype), dx.shape, dy.shape, g
        cycles = {
            _by_phases: phase_variant(*sizes).cycles,
            _folded: _folded_cycles(*sizes),
            _widened: _widened_cycles(*sizes),
        }
        min(cycles, key=cycles.__getitem__)(b, dy, weight, dx, g, **post)


def _sliced(arguments: dict[str, Any], *cut: int) -> dict[str, Any]:
    """The arguments, with `Buffer.slice` applied to each buffer among them."""
    return {name: each.slice(*cut) if isinstance(each, Buffer) else each for name, each in arguments.items()}


def _by_phases(b: Builder, dy: Buffer, weight: Buffer, dx: Buffer, g: Geometry, **post: Any) -> None:
    variant = phase_variant(b.table(dy.dtype), dx.shape, dy.shape, g)
    phases = list(product(*(_phases(g, axis, dx.shape[2 + axis]) for axis in (0, 1))))
    if sum(down.inputs * across.inputs for down, across in phases) != prod(dx.shape[2:]):
        moves.combine(b, None, dx, **post)  # for the pixels that no tap reaches
    # The filter is packed once, with each phase's taps together, and at the end those of no phase.
    order = [y * g.taps[1] + x for down, across in phases for y in down.taps for x in across.taps]
    places = {tap: place for place, tap in enumerate(dict.fromkeys([*order, *range(prod(g.taps))]))}
    transposed = conv.as_filter(weight, g.groups).transpose(0, 1, 3, 2)
    packed = conv.pack(b, variant, None, transposed, lambda _: transposed, [places[tap] for tap in range(len(places))])
    start, tap_steps = 0, packed.shape[1] // len(places)
    for down, across in phases:
        rows = _sliced(dict(post, y=dx), 2, down.first, down.inputs, g.stride[0])
        part = _sliced(rows, 3, across.first, across.inputs, g.stride[1])
        geometry, share = _phase_geometry(down, across, g.groups), variant._replace(cycles=variant.cycles / len(phases))
        steps = prod(geometry.taps) * tap_steps
        conv.convolve(b, share, dy, packed.slice(1, start, steps), part.pop("y"), geometry, **part)
        start += steps


def _chunks(images: int, most: int) -> list[tuple[int, int]]:
    """The start and the count of each chunk. Their number is a power of two if it can be, so it seldom changes."""
    chunks = settled(minimum(1 << (ceil_div(images, maximum(most, 1)) - 1).bit_length(), images))
    starts = [images * chunk // chunks for chunk in range(chunks + 1)]
    return [(start, end - start) for start, end in pairwise(starts)]


def _widened(b: Builder, dy: Buffer, weight: Buffer, dx: Buffer, g: Geometry, **post: Any) -> None:
    (images, outputs), pixels = dy.shape[:2], prod(dx.shape[2:])
    for start, count in _chunks(images, Target.SHARES_BYTES // (pixels * outputs * dx.dtype.itemsize)):
        wide = b.temp((count, outputs, *dx.shape[2:]), dx.dtype, CHANNELS_LAST)
        _by_phases(b, dy.slice(0, start, count), weight, wide, g._replace(groups=outputs))
        copies = wide.transpose(*CHANNELS_LAST).reshape(count * pixels * g.groups, outputs // g.groups)
        with moves.before_epilogue(b, dx.slice(0, start, count), **_sliced(post, 0, start, count)) as sums:
            reduce.over_axes(b, "sum", copies, (1,), sums)


def _share_runs(
    b: Builder, g: Geometry, axis: int, inputs: int, outputs: int, output: int, tap: int
) -> tuple[Buffer, int]:
    """Each input's first share and their number, and the step between them, given the strides of the shares."""
    taps, stride, padding, dilation = (pair[axis] for pair in g[:4])
    (runs,) = b.tables(
        "share_runs", INT64, dict(y=(2 * inputs, INT64)), inputs=inputs, outputs=outputs, taps=taps, stride=stride,
        padding=padding, dilation=dilation, output=output, tap=tap,
    )  # fmt: skip
    common = gcd(stride, dilation)
    return runs, minimum(dilation // common, outputs) * output - min(stride // common, taps) * tap


def _share_tables(b: Builder, x: Shape, y: Shape, g: Geometry) -> dict[str, Any]:
    channels = x[1] // g.groups
    row = prod(g.taps) * channels
    down, down_step = _share_runs(b, g, 0, x[2], y[2], y[3] * row, g.taps[1] * channels)
    across, across_step = _share_runs(b, g, 1, x[3], y[3], row, channels)
    return dict(down=down, across=across, down_step=down_step, across_step=across_step)


def _folded(b: Builder, dy: Buffer, weight: Buffer, dx: Buffer, g: Geometry, **post: Any) -> None:
    (images, outputs, out_height, out_width), (height, width) = dy.shape, dx.shape[2:]
    channels, taps, pixels = weight.shape[1], prod(g.taps), out_height * out_width
    # The weights have (channel, tap) where the shares need (tap, channel). The smaller of the two is transposed.
    turns_shares, row = bool(images * pixels < outputs // g.groups), taps * channels
    right = (weight if turns_shares else moves.dense(b, weight, CHANNELS_LAST).transpose(*CHANNELS_LAST)).reshape(
        g.groups, outputs // g.groups, row
    )
    only_moves = _tiles_exactly(dx.shape, dy.shape, g)
    tables = {} if only_moves else _share_tables(b, dx.shape, dy.shape, g)
    room = max(Target.SHARES_BYTES, weight.nbytes)
    for start, count in _chunks(images, room // (g.groups * pixels * row * dx.dtype.itemsize)):
        left = dy.slice(0, start, count).transpose(*CHANNELS_LAST).reshape(count * pixels, *right.shape[:2])
        shares = b.temp((g.groups, count * pixels, row), dx.dtype)
        gemm.matmul(b, left.transpose(1, 0, 2), right, shares)
        part, part_post = dx.slice(0, start, count), _sliced(post, 0, start, count)
        if only_moves:
            with moves.before_epilogue(b, part, **part_post) as moved:
                patches = window.patches(moved, dy.shape, g)
                patches = patches if turns_shares else patches.transpose(0, 1, 2, 4, 5, 3)
                moves.copy(b, shares.reshape(*patches.shape), patches)
            continue
        if turns_shares:
            shares = moves.dense(b, shares.reshape(g.groups * count * pixels, channels, taps), (0, 2, 1))
        inputs, vectors = count * height * width, g.groups * ceil_div(channels, b.table(dx.dtype).lanes)
        cycles = vectors * (count * pixels * taps * Target.SHARE_CYCLES + inputs * Target.FOLD_CYCLES)
        block = b.block(inputs, cycles)
        b.emit(
            "fold", dx.dtype, ceil_div(inputs, block), cycles, detail=dimensions(count, *dx.shape[1:]),
            shares=shares, images=count, height=height, width=width, groups=g.groups, channels=channels,
            shares_group=count * pixels * row, shares_image=pixels * row, block=block, dx=part, **tables, **part_post,
        )  # fmt: skip
