"""Lowers copies, and changes of layout and dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from math import prod
from typing import Any

import numpy as np

from fastops._plan.buffer import Buffer, Storage
from fastops._plan.builder import Builder, task_goal
from fastops._plan.target import Target
from fastops._support.arrays import INT64, Shape
from fastops._support.symbolic import cached, ceil_div, even_block, minimum


class Activation(IntEnum):
    """Those that an epilogue can apply; as in fastops/kernels/epilogue.h."""

    NONE, RELU, SOFTPLUS, GELU, HARDSWISH = range(5)


def copy(b: Builder, x: Buffer, y: Buffer) -> None:
    """y = x, for any strides of x."""
    if 0 in x.shape:
        return
    tasks, cycles, arguments, outer = _cut_copy(x.shape, x.strides, y.strides, b.table(x.dtype).lanes, b.threads)
    b.emit("copy", x.dtype, tasks, cycles, x=x, y=y, outer=b.numbers(sum(outer, ())) if outer else None, **arguments)


@cached
def _cut_copy(
    shape: Shape, x_strides: Shape, y_strides: Shape, lanes: int, threads: int
) -> tuple[int, float, dict[str, Any], list[tuple[int, int, int]]]:
    """The tasks, cycles and arguments of a copy, and the axes along which its matrices are stacked."""
    axes: list[tuple[int, int, int]] = []  # (size, stride in x, stride in y), y's fastest first, merged where possible
    moving = [axis for axis in zip(shape, x_strides, y_strides) if axis[0] != 1]
    for size, x_stride, y_stride in sorted(moving, key=lambda axis: axis[2]):
        if axes and (x_stride, y_stride) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        else:
            axes.append((size, x_stride, y_stride))
    columns, x_column, _ = axes.pop(0) if axes and axes[0][2] == 1 else (1, 1, 1)
    # As rows, take the axis along which x is contiguous: the kernel then transposes whole vectors.
    row_axis = next((index for index, axis in enumerate(axes) if axis[1] == 1), 0)
    rows, x_row, y_row = axes.pop(row_axis) if axes else (1, 0, 0)
    matrices = prod(axis[0] for axis in axes)
    each = Target.PASS_CYCLES if x_column == 1 else Target.TRANSPOSE_CYCLES if x_row == 1 else Target.GATHER_CYCLES
    cycles = prod(shape) / minimum(lanes, columns) * each

    goal = task_goal(threads, cycles)
    transposing = x_column != 1 and x_row == 1
    matrix_block = ceil_div(matrices, goal)
    row_parts = ceil_div(goal, matrices)
    row_block = even_block(
        rows, minimum(ceil_div(rows, row_parts), Target.TRANSPOSED_ROWS if transposing else rows), lanes
    )
    column_block = even_block(
        columns, ceil_div(columns, ceil_div(row_parts, ceil_div(rows, row_block))), Target.COPY_COLUMNS
    )
    tasks = ceil_div(matrices, matrix_block) * ceil_div(rows, row_block) * ceil_div(columns, column_block)
    return tasks, cycles, dict(
        detail=("{}x{}x{} transposed" if transposing else "{}x{}x{}", matrices, rows, columns), outer_axes=len(axes),
        matrices=matrices, rows=rows, columns=columns, x_row=x_row, x_column=x_column, y_row=y_row,
        matrix_block=matrix_block, row_block=row_block, column_block=column_block,
    ), axes  # fmt: skip


def dense(b: Builder, x: Buffer, order: Shape | None = None) -> Buffer:
    """x without gaps in this axis order, by default C's. It is copied only if need be."""
    if x.is_dense(order):
        return x
    y = b.temp(x.shape, x.dtype, order)
    copy(b, x, y)
    return y


def unrepeated(x: Buffer) -> Buffer:
    """x with one element along each axis that is a broadcast."""
    return x._replace(shape=tuple(size if stride else minimum(size, 1) for size, stride in zip(x.shape, x.strides)))


def copy_of(b: Builder, x: Buffer) -> Buffer:
    """In the same memory order. A broadcast stays one."""
    copy(b, source := unrepeated(x), y := b.temp_like(source))
    return y if y.shape == x.shape else y.broadcast_to(x.shape)


def cast(b: Builder, x: Buffer, dtype: np.dtype) -> Buffer:
    if x.dtype == dtype:
        return x
    y = b.temp(x.shape, dtype, x.order)
    kernel = "to_integers" if dtype == INT64 else "from_integers" if x.dtype == INT64 else "convert"
    b.emit_flat(kernel, x if dtype == INT64 else y, 2 * Target.PASS_CYCLES, x=dense(b, x, x.order), y=y)
    return y


def conform(b: Builder, x: Buffer, like: Buffer) -> Buffer:
    """x with the dtype and layout of the dense buffer `like`."""
    return dense(b, cast(b, x, like.dtype), like.order)


def reshape(b: Builder, x: Buffer, *shape: int) -> Buffer:
    return x.try_reshape(shape) or dense(b, x).reshape(*shape)


def combine(b: Builder, x: Buffer | None, y: Buffer, **epilogue: Any) -> None:
    """y = the epilogue of x, or of zeros; all have one dense layout."""
    b.emit_flat("combine", y, 3 * Target.PASS_CYCLES, x=x, y=y, **epilogue)


@contextmanager
def before_epilogue(b: Builder, y: Buffer, **epilogue: Any) -> Iterator[Buffer]:
    """Where kernels that have no epilogue write the dense y. Any that there is follows in a pass of its own."""
    plain = b.temp_like(y) if epilogue else y
    yield plain
    if epilogue:
        combine(b, plain, y, **epilogue)


def private(b: Builder, x: Buffer, taken: set[Storage], order: Shape | None) -> Buffer:
    """x as a whole temporary in this order that is not saved and not among `taken`, which it joins."""
    storage = x.storage
    if (
        storage.slot is not None
        or storage.saved
        or storage in taken
        or x.nbytes != storage.nbytes
        or not x.is_dense(order)
    ):
        source, x = x, b.temp(x.shape, x.dtype, order)
        copy(b, source, x)
    taken.add(x.storage)
    return x


def deliver(b: Builder, results: Sequence[Buffer | None]) -> list[Buffer | None]:
    """Makes results fit to hand out: nothing else keeps them."""
    taken: set[Storage] = set()
    return [result and private(b, result, taken, result.order) for result in results]
