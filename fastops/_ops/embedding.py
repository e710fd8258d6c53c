"""Rows of a learned table, and its gradient: as a whole table, or as only the rows that were looked up."""

from collections.abc import Sequence

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import FLOAT, INTEGER
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing
from fastops._ops.lowering import Lowering
from fastops._ops.shapes import concatenate, reshape
from fastops._ops.updates import Gradient
from fastops._plan import int8_filter, moves
from fastops._plan.buffer import Buffer
from fastops._support import checks
from fastops._support.arrays import INT64


class LookUp(Op):
    """table[indices]. The row `padding`, or -1, has no gradient."""

    name = "embedding"
    inputs = dict(table=FLOAT, indices=INTEGER)
    attributes = dict(padding=checks.integer, sparse=checks.flag)

    def __call__(self, table: Value, indices: Value, *, padding: int, sparse: bool) -> Value:
        self.infer(table, indices, padding=padding, sparse=sparse)
        return self.node(table, indexing.in_range(indices, table.shape[0]), padding=padding, sparse=sparse)

    def infer(self, table: Value, indices: Value, *, padding: int, sparse: bool) -> Value:
        schema.check_rank("the table", table, 2, filled=True)
        checks.integer("padding", padding, -1, table.shape[0] - 1)
        return Value((*indices.shape, table.shape[1]), table.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        (rows, columns), count = node.inputs[0].shape, node.inputs[1].size
        return [
            TABLE_GRAD(reshape(dy, (count, columns)), reshape(node.inputs[1], (count,)), rows=rows, **node.attributes)
        ]

    def lower(self, b: Lowering, node: Node, table: Buffer, indices: Buffer) -> Buffer:
        y = b.output(node.outputs[0])
        if not int8_filter.looks_up(b, table, indices, y):
            indexing.emit_take(b, table.reshape(1, *table.shape), indices, y.reshape(1, indices.size, table.shape[1]))
        return y

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        return not batched[0]


class TableGrad(Op):
    """Takes dy and the indices. It gives a whole table, whatever `sparse` says: see `sparse_gradient`."""

    def infer(self, dy: Value, indices: Value, *, rows: int, padding: int, sparse: bool) -> Value:
        return Value((rows, dy.shape[1]), dy.dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], g: Value) -> Gradients:
        indices = node.inputs[1]
        padded = ew.equal(reshape(indices, (indices.size, 1)), node.attributes["padding"])
        return [ew.where(padded, 0, look_up.node(g, indices, padding=-1, sparse=False))]

    def lower(self, b: Lowering, node: Node, dy: Buffer, indices: Buffer) -> Buffer:
        table = b.output(node.outputs[0])
        indexing.emit_scatter_add(b, dy, indices, table.reshape(1, *table.shape), node.attributes["padding"])
        return table


class DistinctRows(Op):
    """The distinct indices that are not -1, and then -1s; and each index's place among those, or -1."""

    name = "distinct_rows"

    def infer(self, indices: Value) -> Sequence[Value]:
        return Value(indices.shape, INT64), Value(indices.shape, INT64)

    def lower(self, b: Lowering, node: Node, indices: Buffer) -> list[Buffer | None]:
        (rows, places), bits = map(b.output, node.outputs), indices.size.bit_length() + 1
        b.emit(
            self.name, INT64, detail=("{}", indices.size), scratch=[8 << bits], indices=moves.dense(b, indices),
            rows=rows, places=places, count=indices.size, bits=bits,
        )  # fmt: skip
        return [rows, places]


look_up, TABLE_GRAD, DISTINCT_ROWS = LookUp(), TableGrad(), DistinctRows()


def embedding(table: Value, indices: Value, padding: int, sparse: bool, culprit: str) -> Value:
    checked = indexing.check_indices(indices, axis=None, size=table.shape[0], culprit=culprit)
    return look_up(table, checked, padding=padding, sparse=sparse)


def sparse_gradient(whole: Value) -> Gradient | None:
    """A parameter's gradient as the rows that sparse look-ups took, if there were any."""
    graph, terms, uses, mixed = current(), [whole], list[Node](), False
    for term in terms:
        if total := graph.made_by(term, ew.add):
            terms += total.inputs
        elif (use := graph.made_by(term, TABLE_GRAD)) and use.attributes["sparse"]:
            uses.append(use)
        else:
            mixed = True
    if not uses:
        return None
    if mixed:
        raise ValueError(
            f"the table of {uses[0].layers[0]!r} has sparse=True, but is tied to a dense use, whose gradient "
            "reaches all of its rows; leave sparse out"
        )
    credited, graph.layers = graph.layers, uses[0].layers
    rows, places = DISTINCT_ROWS(concatenate(*map(_without_padding, uses), axis=0))
    dy = concatenate(*(use.inputs[0] for use in uses), axis=0)
    sums = TABLE_GRAD(dy, places, rows=rows.size, padding=-1, sparse=False)
    graph.layers = credited
    return Gradient(sums, rows)


def _without_padding(use: Node) -> Value:
    indices, padding = use.inputs[1], use.attributes["padding"]
    return indices if padding < 0 else ew.where(ew.equal(indices, padding), -1, indices)
