"""Ragged batches: all sequences' rows back to back, and offsets that are known only at run time."""

from collections.abc import Sequence
from functools import partial
from math import prod

from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import FLOAT, INTEGER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes
from fastops._ops.lowering import Lowering
from fastops._plan import moves
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import INT64
from fastops._support.symbolic import ceil_div

POOLING_MODES = ("sum", "mean", "max", "first")  # in the order of fastops/kernels/sequences.c


def _bad_offsets(culprit: str, rows: int, position: int, value: int) -> ValueError:
    if position < 0:
        return ValueError(f"{culprit}: offsets must end at the number of rows, {rows}, got {value}")
    if position == 0:
        return ValueError(f"{culprit}: offsets must start at 0, got {value}")
    return ValueError(f"{culprit}: offsets must not fall, but offsets[{position}], {value}, is below the one before")


class CheckOffsets(Op):
    """Offsets that rise from 0 to `rows`. Any others stop the run."""

    name = "check_offsets"
    inputs = dict(offsets=INTEGER)
    attributes = dict(rows=checks.size)

    def __call__(self, offsets: Value, rows: int, culprit: str = "") -> Value:
        earlier = current().made_by(offsets, self)
        if earlier and symbolic.same(earlier.attributes["rows"], rows):
            return offsets
        return self.node(offsets, rows=rows, culprit=culprit or current().culprit("offsets"))

    def infer(self, offsets: Value, *, rows: int, culprit: str) -> Value:
        if offsets.ndim != 1 or symbolic.same(offsets.size, 0):
            raise ValueError(f"offsets must have shape (sequences + 1,), got {offsets.shape}")
        return Value(offsets.shape, INT64)

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        rows, culprit = node.attributes["rows"], node.attributes["culprit"]
        y, guard = b.temp(x.shape, INT64), b.guard(partial(_bad_offsets, culprit), rows)
        b.emit(
            self.name, INT64, detail=("{}", x.size), x=moves.dense(b, x), y=y, sequences=x.size - 1, rows=rows, **guard
        )
        return y


class SequencePositions(Op):
    """Each row's place in its sequence. Its node also gives the number of that sequence."""

    name = "sequence_positions"
    inputs = dict(offsets=INTEGER)
    attributes = dict(rows=checks.size)

    def __call__(self, offsets: Value, rows: int) -> Value:
        return self.node(check_offsets(offsets, rows, self.name), rows=rows)[0]

    def infer(self, offsets: Value, *, rows: int) -> Sequence[Value]:
        return Value((rows,), INT64), Value((rows,), INT64)

    def lower(self, b: Lowering, node: Node, offsets: Buffer) -> list[Buffer | None]:
        positions, owners = map(b.output_if_needed, node.outputs)
        arguments = dict(offsets=offsets, positions=positions, owners=owners, sequences=offsets.size - 1)
        b.emit("sequence_places", INT64, detail=("{}", node.attributes["rows"]), **arguments)
        return [positions, owners]


class SequencePool(Op):
    """(rows, ...) give (sequences, ...). Equal maxima share the gradient."""

    name = "sequence_pool"
    inputs = dict(x=FLOAT, offsets=INTEGER)
    attributes = dict(mode=checks.one_of(*POOLING_MODES))

    def __call__(self, x: Value, offsets: Value, mode: str) -> Value:
        return self.node(x, check_offsets(offsets, rows_of(x.shape), self.name), mode=mode)

    def infer(self, x: Value, offsets: Value, *, mode: str) -> Value:
        return Value((offsets.size - 1, *x.shape[1:]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (x, offsets), mode = node.inputs, node.attributes["mode"]
        positions, owners = sequence_positions.node(offsets, rows=x.shape[0])

        def for_each_row(y: Value) -> Value:
            return indexing.gather(y, 0, 1, owners)

        def as_column(integers: Value) -> Value:
            return shapes.reshape(ew.cast(integers, x.dtype), (integers.size, *[1] * (x.ndim - 1)))

        if mode == "max":
            chosen = ew.equal(x, for_each_row(node.outputs[0]))
            ties = self.node(ew.cast(chosen, x.dtype), offsets, mode="sum")
            return [ew.where(chosen, for_each_row(ew.divide(dy, ties)), 0)]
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
            self.name, x.dtype, ceil_div(sequences, block), cycles, detail=(mode + " {}x{}", x.shape[0], columns),
            x=moves.dense(b, x), y=y, offsets=offsets, sequences=sequences, columns=columns, block=block,
            mode=POOLING_MODES.index(mode),
        )  # fmt: skip
        return y


check_offsets, sequence_positions, sequence_pool = CheckOffsets(), SequencePositions(), SequencePool()


def rows_of(shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("x must have shape (rows, ...), got ()")
    return shape[0]
