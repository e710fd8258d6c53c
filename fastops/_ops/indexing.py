"""Indexing by integer arrays."""

from collections.abc import Sequence
from typing import Any

from fastops._graph.graph import Gradients, Node, Op
from fastops._graph.lowering import Lowering
from fastops._graph.value import Value
from fastops._plan import moves
from fastops._plan.buffer import Buffer, Shape, ceil_div
from fastops._plan.target import Target


def out_of_range(index: int, axis: int, size: int) -> str:
    return f"index {index} is out of range for axis {axis}, of size {size}"


class CheckIndices(Op):
    """Indices into an axis of `size`, counted from its start. One that is out of range stops the run."""

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        axis, size, culprit = node.attributes.values()
        y = b.temp(x.shape, x.dtype)
        guard = b.guard(lambda _, index: IndexError(f"{culprit}: {out_of_range(index, axis, size)}"))
        b.emit("check_indices", x.dtype, detail=str(x.size), x=moves.dense(b, x), y=y, size=x.size, limit=size, **guard)
        return y


def _look_up(b: Lowering, kernel: str, x: Buffer, indices: Buffer, y: Buffer, table: Shape, **arguments: Any) -> None:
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


class Take(Op):
    """x[:, indices] of (tables, rows, columns), for a vector of indices that are known to be in range."""

    def infer(self, x: Value, indices: Value) -> Value:
        return Value((x.shape[0], indices.size, x.shape[2]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [scatter_add(dy, node.inputs[1], rows=node.inputs[0].shape[1])]

    def lower(self, b: Lowering, node: Node, x: Buffer, indices: Buffer) -> Buffer:
        y = b.output(node.outputs[0])
        _look_up(b, "take", x, indices, y, x.shape)
        return y


class ScatterAdd(Op):
    def infer(self, x: Value, indices: Value, *, rows: int) -> Value:
        return Value((x.shape[0], rows, x.shape[2]), x.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [take(dy, node.inputs[1])]

    def lower(self, b: Lowering, node: Node, x: Buffer, indices: Buffer) -> Buffer:
        y = b.output(node.outputs[0])
        _look_up(
            b,
            "scatter_add",
            x,
            indices,
            y,
            y.shape,
            lost=b.temp_like(y) if indices.size > Target.LONGEST_CHAIN else None,
        )
        return y


check_indices, take, scatter_add = CheckIndices("check_indices"), Take("take"), ScatterAdd("scatter_add")
