"""Lowers a chain of elementwise operations to one `map` primitive; see fastops/kernels/map.c."""

import struct
from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

import numpy as np

from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder
from fastops._plan.repeats import repeatable
from fastops._plan.target import Target
from fastops._support.arrays import BOOL, Shape
from fastops._support.symbolic import minimum, round_up, same

MOST_INPUTS, MOST_OUTPUTS = 24, 10  # as the kernel declares them
UNIT_VECTORS = 4  # MAP_UNIT, there
NAMED_STEPS = 8


class Instruction(NamedTuple):
    """Operands are numbered: the inputs, the constants, and then the results of the steps."""

    operation: str
    operands: tuple[int, ...]
    cycles: float  # for one vector
    alpha: float = 1.0
    threshold: float = inf


def best_order(inputs: Sequence[Buffer], shape: Shape) -> Shape | None:
    """The memory order of the results: the one that most inputs have, and of equals the first."""
    orders = [x.order for x in inputs if same(x.shape, shape) and all(x.strides)] or [
        x.broadcast_to(shape).order for x in inputs
    ]
    return max(orders, key=orders.count, default=None)


@repeatable
def emit(
    b: Builder,
    dtype: np.dtype,
    steps: Sequence[Instruction],
    inputs: Sequence[Buffer],
    constants: Sequence[float],
    outputs: dict[int, Buffer],
) -> None:
    """`outputs` has a buffer for each operand number that is wanted; they are dense and alike.

    The inputs broadcast to them. Python ints among the constants are int64, which the float64 kernel takes.
    """
    like, table = next(iter(outputs.values())), b.table(dtype)
    if 0 in like.shape:
        return
    inputs = [_transposed(b, x, like) for x in inputs]
    layouts = [_axes(x, like) for x in inputs]
    bools = sum([(y.dtype == BOOL) << place for place, y in enumerate(outputs.values())])
    unit, streaming = UNIT_VECTORS * table.lanes, not bools and like.nbytes >= Target.STREAMING_BYTES
    code, registers = _encode(table.operations, steps, len(inputs), len(constants), list(outputs), streaming)
    moving = registers + len(outputs) + sum(map(bool, layouts))
    chunk = max(min(Target.CHUNK_BYTES, b.target.all_chunks_bytes // moving) // dtype.itemsize // unit, 1) * unit
    chunk = room = minimum(chunk, round_up(like.size, unit))
    if len(steps) == 1 and not bools and all(axes in ([], [(like.size, 1)]) for axes in layouts):
        chunk, room = round_up(like.size, unit), unit  # only the ends pass through the scratch
    longest_period = Target.LONGEST_PERIOD * any([len(axes) == 2 for axes in layouts])
    room += table.lanes + longest_period
    places = len(inputs) + len(outputs) + len(constants) + registers
    names = " ".join(step.operation for step in steps[:NAMED_STEPS])
    more = f" and {len(steps) - NAMED_STEPS} more" if len(steps) > NAMED_STEPS else ""
    b.emit_flat(
        "map", like._replace(dtype=dtype), sum(step.cycles for step in steps) + moving - registers,
        detail=(f"{names}{more} {{}}", like.size), scratch=[16 * places, places * room * dtype.itemsize],
        **{f"x{index}": x for index, x in enumerate(inputs)},
        **{f"y{index}": y for index, y in enumerate(outputs.values())},
        layouts=b.numbers([word for axes in layouts for word in (len(axes), *sum(axes, ()))]),
        constants=b.numbers(constants, dtype), steps=b.numbers(code),
        inputs=len(inputs), outputs=len(outputs), constant_count=len(constants), registers=registers,
        step_count=len(steps), chunk=chunk, room=room, streaming=streaming, bools=bools, longest_period=longest_period,
    )  # fmt: skip


def _axes(x: Buffer, like: Buffer) -> list[tuple[int, int]]:
    """(size, stride in x) of each axis of `like`, fastest first, merged where possible. A single number has none."""
    strides, axes = x.broadcast_to(like.shape).strides, list[tuple[int, int]]()
    for axis in reversed(like.order):
        if like.shape[axis] == 1:
            continue
        if axes and strides[axis] == prod(axes[-1]):
            axes[-1] = (axes[-1][0] * like.shape[axis], axes[-1][1])
        else:
            axes.append((like.shape[axis], strides[axis]))
    return axes if any(stride for _, stride in axes) else []


def _transposed(b: Builder, x: Buffer, like: Buffer) -> Buffer:
    """x in the results' order, if its own contiguous axis is another."""
    if x.strides is like.strides or not same(x.shape, like.shape):
        return x
    strides = [stride for _, stride in _axes(x, like)]
    repays = 1 in strides[1:] and all(strides) and x.size >= Target.SMALLEST_TRANSPOSED
    return moves.dense(b, x, like.order) if repays else x


def _encode(
    numbers: dict[str, int],
    steps: Sequence[Instruction],
    inputs: int,
    constants: int,
    outputs: list[int],
    streaming: bool,
) -> tuple[list[int], int]:
    """The kernel's `map_step`s, and how many registers they use."""
    first_register, first_result = inputs + len(outputs) + constants, inputs + constants
    places = [*range(inputs), *range(inputs + len(outputs), first_register)]
    last_reader = {operand: index for index, step in enumerate(steps) for operand in step.operands}
    free: list[int] = []
    code, registers = list[int](), 0
    for index, step in enumerate(steps):
        operands = [places[operand] for operand in step.operands]
        spent = {places[operand] for operand in step.operands if last_reader[operand] == index}
        free += sorted(place for place in spent if place >= first_register)
        if first_result + index in outputs:
            places.append(inputs + outputs.index(first_result + index))
        else:
            places.append(free.pop() if free else first_register + registers)
            registers = max(registers, places[-1] - first_register + 1)
        a, b, c = [*operands, 0, 0][:3]
        streams = first_result + index not in last_reader and streaming
        settings = struct.unpack("2q", struct.pack("2d", step.alpha, step.threshold))
        code += [numbers[step.operation], places[-1], a, b, c, streams, *settings]
    return code, registers
