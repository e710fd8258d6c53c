"""Indexing by integers."""

from typing import Any

from fastops._graph.graph import Graph, Node, current
from fastops._graph.value import Value
from fastops._ops import embedding, indexing, shapes
from fastops._support import checks, symbolic
from fastops.files.listing import Step
from fastops.files.operations.table import check_rank, culprit, floats, integers, operation


def _save_check(node: Node, _: Graph) -> Step:
    """Without the culprit, which is a line in a file of the user's."""
    return Step(node.op.name, node.inputs, dict(axis=node.attributes["axis"], size=node.attributes["size"]))


@operation("check_indices", indexing.check_indices, save=_save_check)
def _check_indices(x: Value, *, axis: Any, size: Any) -> Value:
    axis, size = None if axis is None else checks.integer("axis", axis), checks.size("size", size)
    return indexing.check_indices(integers(x), axis=axis, size=size, culprit=culprit("indexing"))


def _in_range(indices: Value, rows: int) -> Value:
    """Checked in every run, unless they are constants, or have just been."""
    graph, source = current(), integers(indices)
    while turn := graph.made_by(source, shapes.RESHAPE):
        source = turn.inputs[0]
    if made := graph.made_by(source, indexing.check_indices) or graph.made_by(source, indexing.PLACES):
        if symbolic.same(made.attributes["size"], rows):
            return indices
    elif graph.is_constant(source) and not isinstance(rows, symbolic.Size):
        array = graph.held[source].array
        if ((array >= 0) & (array < rows)).all():
            return indices
    return _check_indices(indices, axis=None, size=rows)


@operation("take", indexing.take)
def _take(x: Value, indices: Value) -> Value:
    check_rank("x", x, 3)
    check_rank("indices", indices, 1)
    return indexing.take(x, _in_range(indices, x.shape[1]))


@operation("embedding", embedding.LOOK_UP)
def _embedding(table: Value, indices: Value, *, padding: Any, sparse: Any) -> Value:
    check_rank("the table", table, 2, filled=True)
    padding, sparse = checks.integer("padding", padding, -1, table.shape[0] - 1), checks.flag("sparse", sparse)
    return embedding.LOOK_UP(*floats(table), _in_range(indices, table.shape[0]), padding=padding, sparse=sparse)


@operation("places", indexing.PLACES)
def _places(*, size: Any, before: Any, after: Any, mode: Any) -> Value:
    size, before, after = (checks.size("a size", each) for each in (size, before, after))
    return indexing.places(size, before, after, checks.choice("mode", mode, indexing.PADDING_MODES))
