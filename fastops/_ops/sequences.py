"""Ragged batches: all sequences' rows back to back, and offsets that are known only at run time."""

from collections.abc import Sequence
from functools import partial
from math import prod

from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.lowering import Lowering
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes
from fastops._plan import moves
from fastops._plan.buffer import Buffer, ceil_div
from fastops._plan.target import Target
from fastops._support import checks
from fastops._support.arrays import INT64

POOLING_MODES = ("sum", "mean", "max", "first")  # in the order of fastops/kernels/sequences.c


def _bad_offsets(culprit: str, rows: int, position: int, value: int) -> ValueError:
    if position < 0:
        return ValueError(f"{culprit}: offsets must end at the number of rows, {rows}, got {value}")
    if position == 0:
        return ValueError(f"{culprit}: offsets must start at 0, got {value}")
    return ValueError(f"{culprit}: offsets must not fall, but offsets[{position}], {value}, is below the one before")


class CheckOffsets(Op):
    """Offsets that rise from 0 to `rows`. Any others stop the run."""

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        rows, culprit = node.attributes.values()
        y, guard = b.temp(x.shape, INT64), b.guard(partial(_bad_offsets, culprit, rows))
        b.emit(self.name, INT64, detail=str(x.size), x=moves.dense(b, x), y=y, sequences=x.size - 1, rows=rows, **guard)
        return y


class Places(Op):
    """Each row's place in its sequence, and the number of that sequence."""

    def infer(self, offsets: Value, *, rows: int) -> Sequence[Value]:
        return Value((rows,), INT64), Value((rows,), INT64)

    def lower(self, b: Lowering, node: Node, offsets: Buffer) -> list[Buffer | None]:
        positions, owners = map(b.output_if_needed, node.outputs)
        arguments = dict(offsets=offsets, positions=positions, owners=owners, sequences=offsets.size - 1)
        b.emit("sequence_places", INT64, detail=str(node.attributes["rows"]), **arguments)
        return [positions, owners]


class Pool(Op):
    """(rows, ...) give (sequences, ...). Equal maxima share the gradient."""

    def infer(self, x: Value, offsets: Value, *, mode: str) -> Value:
        return Value((offsets.size - 1, *x.shape[1:]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (x, offsets), mode = node.inputs, node.attributes["mode"]
        positions, owners = PLACES(offsets, rows=x.shape[0])

        def for_each_row(y: Value) -> Value:
            return indexing.gather(y, 0, 1, owners)

        def as_column(integers: Value) -> Value:
            return shapes.reshape(ew.cast(integers, x.dtype), (integers.size, *[1] * (x.ndim - 1)))

        if mode == "max":
            chosen = ew.equal(x, for_each_row(node.outputs[0]))
            return [ew.where(chosen, for_each_row(ew.divide(dy, self(chosen, offsets, mode="sum"))), 0)]
        if mode == "first":
            return [ew.where(ew.equal(as_column(positions), 0), for_each_row(dy), 0)]
        if mode == "mean":
            lengths = ew.subtract(*(shapes.view(offsets, 0, start, offsets.size - 1) for start in (1, 0)))
            dy = ew.divide(dy, ew.at_least(as_column(lengths), 1))
        return [for_each_row(dy)]

    def lower(self, b: Lowering, node: Node, x: Buffer, offsets: Buffer) -> Buffer:
        y, mode = b.output(node.outputs[0]), node.attributes["mode"]
        sequences, columns = y.shape[0], prod(y.shape[1:])
        cycles = (x.shape[0] + sequences) * ceil_div(columns, b.table(x.dtype).lanes) * Target.PASS_CYCLES
        block = b.block(sequences, cycles)
        b.emit(
            self.name, x.dtype, ceil_div(sequences, block), cycles, detail=f"{mode} {x.shape[0]}x{columns}",
            x=moves.dense(b, x), y=y, offsets=offsets, sequences=sequences, columns=columns, block=block,
            mode=POOLING_MODES.index(mode),
        )  # fmt: skip
        return y


CHECK_OFFSETS, PLACES, POOL = CheckOffsets("check_offsets"), Places("sequence_positions"), Pool("sequence_pool")


def checked(offsets: Value | None, rows: int, culprit: str) -> Value:
    if offsets is None or offsets.dtype != INT64:
        raise TypeError(f"offsets must be integers, got {offsets and offsets.dtype}")
    if offsets.ndim != 1 or not offsets.size:
        raise ValueError(f"offsets must have shape (sequences + 1,), got {offsets.shape}")
    return CHECK_OFFSETS(offsets, rows=rows, culprit=culprit)


def rows_of(shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("x must have shape (rows, ...), got ()")
    return shape[0]


def positions(offsets: Value, rows: int) -> Value:
    return PLACES(checked(offsets, rows, "sequence_positions"), rows=rows)[0]


def pool(x: Value, offsets: Value, mode: str) -> Value:
    mode = checks.choice("mode", mode, POOLING_MODES)
    return POOL(x, checked(offsets, rows_of(x.shape), "sequence_pool"), mode=mode)
