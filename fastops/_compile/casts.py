"""Converts only the part of a held array that is used, such as a few rows of a float64 table in a float32 model."""

from collections.abc import Sequence

from fastops._graph.graph import Graph, Node
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops import indexing, shapes
from fastops._ops.elementwise import cast

VIEWS = (shapes.alias, ew.detach, shapes.reshape, shapes.transpose)
SELECTIONS = (shapes.view, indexing.take)


def postpone(graph: Graph, nodes: Sequence[Node], kept: Sequence[Value]) -> list[Node]:
    """Selects before it casts. The nodes that this leaves without a reader are still there."""
    uncast: dict[Value, Value] = {}
    result: list[Node] = []
    for node in nodes:
        x, y = next(iter(node.inputs), None), next(iter(node.outputs), None)
        if node.op is cast and x in graph.held and y:
            uncast[y] = x
        elif (
            x in uncast
            and y
            and node.op in (*VIEWS, *SELECTIONS)
            and not (node.op is indexing.take and y.size >= x.size)
        ):
            uncast[y] = twin = Value(y.shape, uncast[x].dtype)
            result.append(node._replace(inputs=(uncast[x], *node.inputs[1:]), outputs=(twin,)))
            if node.op in SELECTIONS:
                node = Node(cast, (twin,), {"dtype": y.dtype}, (y,), node.layers)
        result.append(node)
    return result
