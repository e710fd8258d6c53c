"""Lowers sums, maxima, minima and products over any axes."""

from collections.abc import Sequence
from math import prod
from typing import Any

from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder
from fastops._plan.pipeline import dimensions
from fastops._plan.repeats import repeatable
from fastops._plan.target import Target
from fastops._support.arrays import FLOAT64, INT64, Shape
from fastops._support.symbolic import ceil_div, clipped, even_block, maximum, select

KINDS = ("sum", "max", "min", "prod")  # as in fastops/kernels/reduce.c
DOUBLE_LANES = 32  # of sum_in_double, there


@repeatable
def over_axes(b: Builder, kind: str, x: Buffer, axes: Shape, y: Buffer) -> None:
    """y is dense, and has the elements of the other axes in the order in which x has them in memory."""
    runs: list[tuple[int, bool]] = []  # (elements, whether they are reduced) of neighbouring axes, slowest first
    for axis in x.order:
        if x.shape[axis] != 1:
            reduced = axis in axes
            runs.append((x.shape[axis] * (runs.pop()[0] if runs and runs[-1][1] == reduced else 1), reduced))
    x = x.transpose(*x.order)
    sizes = [size for size, _ in runs]
    places = [place for place, (_, reduced) in enumerate(runs) if reduced] or [len(runs)]
    for place in reversed(places):
        outer, length, inner = prod(sizes[:place]), prod(sizes[place : place + 1]), prod(sizes[place + 1 :])
        result = y if place == places[0] else b.temp((outer, inner), x.dtype)
        _middle_axis(b, kind, moves.reshape(b, x, outer, length, inner), result)
        x, sizes[place : place + 1] = result, [1]


def _middle_axis(b: Builder, kind: str, x: Buffer, y: Buffer) -> None:
    (outer, length, inner), lanes = x.shape, b.table(x.dtype).lanes
    if y.size == 0:
        return
    if kind == "sum" and outer == 1 and inner > 1 and x.dtype != INT64:
        sum_rows(b, x.reshape(length, inner), y)
        return
    if x.strides[2 if inner > 1 else 1] != 1:
        x = moves.dense(b, x)
    vectors = length * ceil_div(inner, lanes) if inner > 1 else ceil_div(length, lanes)
    cycles = outer * (vectors * Target.PASS_CYCLES + Target.JOIN_CYCLES)
    split = maximum(b.split(length, cycles / outer, y.nbytes, lanes, run=length), Target.SHORTEST_SPLIT)
    count = _count(length, split)
    for has_partials in b.cases(count > 1):
        splits = maximum(count, 2) if has_partials else 1
        result = b.temp((outer, splits, inner), x.dtype) if has_partials else y
        outer_block = b.block(outer, cycles / splits)
        tasks = splits * ceil_div(outer, outer_block)
        inner_block = even_block(inner, ceil_div(inner * tasks, b.task_goal(cycles)), lanes)
        b.emit(
            "reduce_integers" if x.dtype == INT64 else "reduce", x.dtype, tasks * ceil_div(inner, inner_block), cycles,
            detail=(kind + " {}x{}x{}", outer, length, inner), x=x, y=result, kind=KINDS.index(kind),
            outer=outer, length=length, inner=inner, x_outer=x.strides[0], x_step=x.strides[1],
            outer_block=outer_block, split=split, inner_block=inner_block,
        )  # fmt: skip
        if has_partials:
            _middle_axis(b, kind, result, y)


def _count(items: int, split: int) -> int:
    """The upper bound always holds. Stating it shows a plan for many sizes that partial sums need no more splits."""
    return clipped(ceil_div(items, split), 1, Target.MOST_SPLITS)


def sum_rows(b: Builder, x: Buffer, y: Buffer, **epilogue: Any) -> None:
    """y = the epilogue of the sum of the rows of the matrix x."""
    (rows, columns), lanes = x.shape, b.table(x.dtype).lanes
    if x.strides[1] != 1:
        x = moves.dense(b, x)
    cycles = rows * ceil_div(columns, lanes) * Target.PASS_CYCLES
    split = b.split(rows, cycles, columns * x.dtype.itemsize, run=rows)  # the kernel takes any length
    split = maximum(split, Target.SHORTEST_ROW_SPLIT)
    count = _count(rows, split)
    for has_partials in b.cases(count > 1):
        splits = maximum(count, 2) if has_partials else 1
        result = b.temp((splits, columns), x.dtype) if has_partials else y
        block = select(splits < b.threads, b.block(columns, cycles, 4 * lanes), maximum(columns, 1))
        b.emit(
            "sum_rows", x.dtype, splits * ceil_div(columns, block), cycles, detail=dimensions(rows, columns),
            x=x, y=result, rows=rows, columns=columns, x_row=x.strides[0], row_split=split, column_block=block,
            **({} if has_partials else epilogue),
        )  # fmt: skip
        if has_partials:
            sum_rows(b, result, y, **epilogue)


def sum_partials(b: Builder, partials: Buffer, scale: float = 1.0) -> Buffer:
    total = b.temp((), FLOAT64)
    b.emit("sum_partials", FLOAT64, partials=partials, total=total, count=partials.size, scale=scale)
    return total


def sum_in_double(b: Builder, arrays: Sequence[Buffer], squares: bool, scale: float = 1.0) -> Buffer:
    """scale * the sum of all elements of the dense arrays, or of their squares, as one float64."""
    cycles = [x.size / b.table(x.dtype).lanes * 2 * Target.PASS_CYCLES for x in arrays]
    blocks = [b.split(x.size, work, 8, Target.FLAT_BLOCK, run=DOUBLE_LANES) for x, work in zip(arrays, cycles)]
    counts = [ceil_div(x.size, block) for x, block in zip(arrays, blocks)]
    partials, start = b.temp((sum(counts),), FLOAT64), 0
    for x, work, block, count in zip(arrays, cycles, blocks, counts):
        arguments = dict(x=x, partials=partials.slice(0, start, count), size=x.size, block=block, squares=squares)
        b.emit("sum_in_double", x.dtype, count, work, detail=("{} squares" if squares else "{}", x.size), **arguments)
        start += count
    return sum_partials(b, partials, scale)
