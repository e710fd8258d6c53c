"""Indexing by integer arrays."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from fastops._graph.graph import Composite, Gradients, Node, Op, current
from fastops._graph.lowering import Lowering
from fastops._graph.value import Value
from fastops._ops import shapes, weights
from fastops._plan import moves
from fastops._plan.buffer import CHANNELS_LAST, Buffer, ceil_div
from fastops._plan.builder import Builder
from fastops._plan.target import Target
from fastops._support.arrays import INT64, Shape


def out_of_range(index: object, axis: int | None, size: int) -> str:
    place = f"a table of {size} rows" if axis is None else f"axis {axis}, of size {size}"
    return f"index {index} is out of range for {place}"


class CheckIndices(Op):
    """Indices into an axis of `size`, counted from its start. One that is out of range stops the run.

    Without an `axis` they are a table's rows, which cannot be counted from the end.
    """

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        axis, size, culprit = node.attributes.values()
        y, least = b.temp(x.shape, x.dtype), 0 if axis is None else -size
        guard = b.guard(lambda _, index: IndexError(f"{culprit}: {out_of_range(index, axis, size)}"))
        arguments = dict(x=moves.dense(b, x), y=y, size=x.size, least=least, limit=size)
        b.emit("check_indices", x.dtype, detail=str(x.size), **arguments, **guard)
        return y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return True


def _look_up(b: Builder, kernel: str, x: Buffer, indices: Buffer, y: Buffer, table: Shape, **arguments: Any) -> None:
    """Tasks own rows of y."""
    (tables, rows, columns), written = table, y.shape[0] * y.shape[1]
    vectors = ceil_div(columns, b.table(x.dtype).lanes)
    cycles = (tables * indices.size * Target.LOOKUP_CYCLES + written) * vectors * Target.PASS_CYCLES
    block = b.block(written, cycles)
    b.emit(
        kernel, x.dtype, ceil_div(written, block) if y.size else 0, cycles,
        detail=f"{indices.size} of {rows}x{columns}", x=moves.dense(b, x), y=y, indices=moves.dense(b, indices),
        tables=tables, rows=rows, columns=columns, count=indices.size, block=block, **arguments,
    )  # fmt: skip


def emit_take(b: Builder, x: Buffer, indices: Buffer, y: Buffer) -> None:
    """Of (tables, rows, columns), into (tables, indices, columns)."""
    _look_up(b, "take", x, indices, y, x.shape)


def emit_scatter_add(b: Lowering, x: Buffer, indices: Buffer, y: Buffer, ignored: int = -1) -> None:
    lost = b.temp_like(y) if indices.size > Target.LONGEST_CHAIN else None
    _look_up(b, "scatter_add", x, indices, y, y.shape, lost=lost, ignored=ignored)


class Take(Op):
    """x[:, indices] of (tables, rows, columns), for a vector of indices that are known to be in range."""

    def infer(self, x: Value, indices: Value) -> Value:
        return Value((x.shape[0], indices.size, x.shape[2]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [scatter_add(dy, node.inputs[1], rows=node.inputs[0].shape[1])]

    def lower(self, b: Lowering, node: Node, x: Buffer, indices: Buffer) -> Buffer:
        source, order = weights.unchanging(x, None), indices.storage.array
        if (
            source
            and indices.storage.prepared is not None
            and order is not None
            and order.size == x.shape[1] == indices.size
        ):
            # Weights in another order, as ONNX has an LSTM's, are made once and can then be packed once.
            form = order.tobytes(), indices.strides
            y = b.prepared(source, form, x, lambda b, y: emit_take(b, x, indices, y))
            y.storage.prepared = source.prepared
            return y
        emit_take(b, x, indices, y := b.output(node.outputs[0]))
        return y


class ScatterAdd(Op):
    def infer(self, x: Value, indices: Value, *, rows: int) -> Value:
        return Value((x.shape[0], rows, x.shape[2]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [take(dy, node.inputs[1])]

    def lower(self, b: Lowering, node: Node, x: Buffer, indices: Buffer) -> Buffer:
        emit_scatter_add(b, x, indices, y := b.output(node.outputs[0]))
        return y


class Places(Composite):
    """The places along an axis of `size`, padded as np.pad does it."""

    def infer(self, *, size: int, before: int, after: int, mode: str) -> Value:
        return Value((before + size + after,), INT64)

    def expand(self, *, size: int, before: int, after: int, mode: Any) -> Value:
        return current().constant(np.pad(np.arange(size), (before, after), mode), INT64)


check_indices, take, scatter_add = CheckIndices("check_indices"), Take("take"), ScatterAdd("scatter_add")
PLACES, PADDING_MODES = Places("places"), ("edge", "reflect", "symmetric", "wrap")


def places(size: int, before: int = 0, after: int = 0, mode: str = "edge") -> Value:
    return PLACES(size=size, before=before, after=after, mode=mode)


def gather(x: Value, first: int, end: int, places: Value) -> Value:
    """The axes of `places` replace those of x from `first` to `end`, which the places count through in C's order."""
    table = shapes.reshape(x, (prod(x.shape[:first]), prod(x.shape[first:end]), prod(x.shape[end:])))
    taken = take(table, shapes.reshape(places, (places.size,)))
    return shapes.reshape(taken, (*x.shape[:first], *places.shape, *x.shape[end:]))


def pixels_at(x: Value, axis: int, places: Value) -> Value:
    """Those rows (axis 2) or columns (axis 3) of images, with the channels last in memory."""
    taken = gather(shapes.transpose(x, CHANNELS_LAST), axis - 1, axis, places)
    return shapes.transpose(taken, shapes.inverse(CHANNELS_LAST))
